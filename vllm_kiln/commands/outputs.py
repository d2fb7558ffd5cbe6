"""The files that `--report`, `--html` and `--out` name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_kiln.commands.workspace import AnyPath, Workspace
from vllm_kiln.errors import KilnError, UsageError
from vllm_kiln.evidence.comparisons import Comparison
from vllm_kiln.evidence.records import Evidence, Report, write_output, write_report

if TYPE_CHECKING:
    from vllm_kiln.publishing.releases import Release


def save_report(path: Path | None, images: Sequence[Evidence]) -> None:
    if path:
        write_report(path, Report(images=list(images)))


def save_page(
    path: Path | None,
    *,
    workspace: Workspace,
    images: Sequence[Evidence] = (),
    comparison: Comparison | None = None,
    errors: Sequence[KilnError] = (),
    releases: Sequence[Release] = (),
) -> None:
    if path is None:
        return
    from vllm_kiln.pages.plots import plots_of
    from vllm_kiln.pages.rendering import render
    from vllm_kiln.pages.verdicts import Results

    results = Results(images, comparison, errors, releases)
    page = render(results, lambda compared: plots_of(compared, workspace.site))
    write_output(path.expanduser(), page, "--html")


@contextmanager
def page_on_failure(path: Path | None, workspace: Workspace, report: Path | None = None) -> Iterator[None]:
    """Put this around a command's work, and call `save_page` after it. If the work raises, the page says why."""
    if path is None:
        yield
        return
    path = path.expanduser()
    if path.is_dir():
        raise UsageError(f"--html {path} is a folder.", "Give the name of a file.")
    if report and report.resolve() == path.resolve():
        raise UsageError(f"--html and --report both name {path}.", "Give each its own file.")
    if path.is_file() or not path.exists():  # A pipe takes only one page.
        # This finds a bad path before the work. It also leaves no earlier pass behind if the run is killed.
        save_page(path, workspace=workspace)
    try:
        with workspace.explaining_errors():
            yield
    except KilnError as error:
        images = [error.evidence] if error.evidence else []
        save_page(path, workspace=workspace, images=images, errors=[error])
        raise


def archive_path(out: AnyPath) -> Path:
    target = Path(out).expanduser()
    if target.exists() and not target.is_file():
        raise UsageError(
            f"--out {target} is not a regular file.", "Give a name that ends in .tar or .tar.gz."
        )
    return target
