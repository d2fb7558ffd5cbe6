"""How the core tells whoever runs it what is going on. The base class stays silent."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_kiln.paths import cache_folder
from vllm_kiln.redaction import redact


class Progress:
    def __init__(self) -> None:
        self.timings: dict[str, float] = {}

    @contextmanager
    def step(self, title: str, phase: str) -> Iterator[None]:
        """Run a step, and add its time to `phase`. Steps do not nest."""
        started, succeeded = time.monotonic(), False
        self.step_started(title)
        try:
            yield
            succeeded = True
        finally:
            seconds = time.monotonic() - started
            self.timings[phase] = self.timings.get(phase, 0.0) + seconds
            self.step_ended(title, seconds, succeeded)

    def step_started(self, title: str) -> None:
        """A step begins."""

    def step_ended(self, title: str, seconds: float, succeeded: bool) -> None:
        """A step is over."""

    def activity(self, text: str) -> None:
        """What the running step is doing right now; the next call replaces it."""

    def note(self, text: str) -> None:
        """Something that the user should read."""


def new_log_path(subject: str, kind: str) -> Path:
    return (
        cache_folder("logs", subject) / f"{time.strftime('%Y%m%d-%H%M%S')}-{kind}-{uuid.uuid4().hex[:4]}.log"
    )


class StepLog:
    """The output of a long step: kept on disk without secrets, and shown as activity."""

    def __init__(self, subject: str, kind: str, progress: Progress) -> None:
        self.path = new_log_path(subject, kind)
        self._progress = progress

    def write(self, output: str) -> None:
        output = redact(output)
        with self.path.open("a", encoding="utf-8") as stream:
            stream.write(output)
        if lines := output.strip().splitlines():
            self._progress.activity(lines[-1])

    def text(self) -> str:
        return self.path.read_text(encoding="utf-8") if self.path.exists() else ""
