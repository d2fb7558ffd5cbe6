"""Keep the logs that a vendor's runtime writes into the container."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from vllm_kiln.engine.containers import Container
from vllm_kiln.progress import StepLog
from vllm_kiln.redaction import redact


def collect_logs(container: Container, paths: Sequence[str], log: StepLog) -> None:
    """Copy files and folders into a folder named after the log. A path that is absent is no fault."""
    for path in paths:
        for name, content in container.read_tree(path):
            parts = [part for part in PurePosixPath(name).parts if part.strip("/") not in ("", "..")]
            copy = Path(log.path.with_suffix(""), *parts)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(redact(content.decode(errors="replace")), encoding="utf-8")
