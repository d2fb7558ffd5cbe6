"""The files that `--report` and `--out` name."""

from collections.abc import Sequence
from pathlib import Path

from vllm_kiln.commands.workspace import AnyPath
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence.records import Evidence, Report, write_report


def save_report(path: Path | None, images: Sequence[Evidence]) -> None:
    if path:
        write_report(path, Report(images=list(images)))


def archive_path(out: AnyPath) -> Path:
    target = Path(out).expanduser()
    if target.exists() and not target.is_file():
        raise UsageError(
            f"--out {target} is not a regular file.", "Give a name that ends in .tar or .tar.gz."
        )
    return target
