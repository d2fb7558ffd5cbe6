"""What every command starts from: the user's devices, the site's settings and the cache."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from vllm_kiln._util.cache import find_cache
from vllm_kiln._util.masking import redact
from vllm_kiln._util.progress import Progress
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.device import Device
from vllm_kiln.errors import KilnError, UnavailableError
from vllm_kiln.site.settings import images_folders
from vllm_kiln.site.site import Site, open_site

AnyPath = str | os.PathLike[str]


class Workspace:
    """The settings are read on first use, so that a fault in them is reported by a command."""

    def __init__(self, images: Sequence[Path], environment: Mapping[str, str], progress: Progress) -> None:
        self._given_images = list(images)
        self._environment = dict(environment)
        self.progress = progress
        self.cache = find_cache(self._environment)

    @cached_property
    def images(self) -> list[Path]:
        """The folders of the user's own devices."""
        if self._given_images:
            return self._given_images
        here = Path.cwd()
        folders = images_folders(self._environment, here)
        return [folder.relative_to(here) if folder.is_relative_to(here) else folder for folder in folders]

    @cached_property
    def site(self) -> Site:
        return open_site(self._environment, self.progress)

    @property
    def catalog(self) -> Catalog:
        """It is read again each time, so that an edit to a device file counts."""
        return Catalog(self.images)

    def devices(self, selectors: Sequence[str]) -> list[Device]:
        return self.catalog.select(selectors or ["all"])

    def find_device(self, name: str) -> Device | None:
        """An image or a report may be of a device whose file is not here."""
        catalog = self.catalog
        if any(Catalog.is_same_name(name, known) for known in catalog.names()):
            return catalog.one(name)
        return None

    @contextmanager
    def command(self) -> Iterator[None]:
        """The scope of one command. `clean` cannot run meanwhile."""
        with self.explaining_errors(), self.cache.in_use():
            yield

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Whatever the engine or the disk refuses becomes a `KilnError`, with its secrets masked."""
        try:
            yield
        except Exception as cause:
            if not isinstance(cause, (KilnError, OSError, *_engine_errors())):
                raise
            error = explained(cause, self.cache.root)
            error.problem = redact(error.problem)
            error.remedy = redact(error.remedy)
            error.args = (error.problem,)
            raise error from None


def _engine_errors() -> tuple[type[Exception], ...]:
    """Docker's library is slow to import, and a command that uses no engine needs it only after a failure."""
    from vllm_kiln.engine.client import ENGINE_ERRORS

    return ENGINE_ERRORS


def explained(error: Exception, cache: Path) -> KilnError:
    from vllm_kiln.engine.client import explain_engine_error

    if isinstance(error, KilnError):
        return error
    if isinstance(error, _engine_errors()) or not isinstance(error, OSError):
        return explain_engine_error(error)
    problem = f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return UnavailableError(
            problem,
            "Check that path and its permissions. "
            "KILN_CACHE_DIR moves the tool's cache, and KILN_STATE_HOME its test results.",
        )
    # Only temporary files have no name, and the large ones are in the cache.
    path = Path(error.filename or cache).absolute()
    disk = next(folder for folder in (path, *path.parents) if os.path.ismount(folder))
    other = "move the tool's cache with KILN_CACHE_DIR" if path.is_relative_to(cache) else "write to another"
    return UnavailableError(problem, f"The disk mounted at {disk} is full. Free space there, or {other}.")
