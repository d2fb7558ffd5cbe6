"""Make a model readable in a container, whichever user the image runs as."""

from __future__ import annotations

import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_kiln.downloads import model_files
from vllm_kiln.errors import UnavailableError
from vllm_kiln.leftovers import scratch_folder

MODEL = "/model"


@contextmanager
def model_mounts(folder: Path) -> Iterator[dict[str, Path]]:
    """Map paths in the container to files here.

    Each file is mounted by itself, so neither a symlink out of the folder nor the folder's own mode matters.
    A file that only its owner may read is copied into a private folder; the user's own is never changed.
    """
    with scratch_folder() as private:
        mounts = {}
        for name in model_files.needed_in(folder):
            source = (folder / name).resolve()
            if not source.stat().st_mode & stat.S_IROTH:
                source = _readable_copy(source, private / name)
            mounts[f"{MODEL}/{name}"] = source
        yield mounts


def _readable_copy(source: Path, copy: Path) -> Path:
    try:
        shutil.copyfile(source, copy)
    except OSError as error:
        raise UnavailableError(
            f"The image's user may not read {source}, and copying it failed: {error.strerror}.",
            "Make the model's files readable (`chmod a+r`); its folder can stay private.",
        ) from None
    copy.chmod(0o444)
    return copy
