"""Show steps on standard error: a live line on a terminal, plain lines anywhere else."""

from __future__ import annotations

import re
import sys
import time

from rich.console import Console
from rich.progress import Progress as LiveLine
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from vllm_kiln.progress import Progress
from vllm_kiln.redaction import redact

_PLAIN_ACTIVITY_SECONDS = 15


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else f"{int(seconds // 60)} min {int(seconds % 60)} s"


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", " ", redact(text))


class Terminal(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._live: LiveLine | None = None
        self._last_shown = 0.0

    def step_started(self, title: str) -> None:
        self._last_shown = time.monotonic()
        if not sys.stderr.isatty():
            self.note(f"{title} ...")
            return
        activity = TextColumn(
            "{task.fields[activity]}", "dim", markup=False, table_column=Column(ratio=1, no_wrap=True)
        )
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            activity,
        )
        self._live = LiveLine(
            *columns, console=self._console, transient=True, expand=True, refresh_per_second=4
        )
        self._live.add_task(printable(title), activity="")
        self._live.start()

    def step_ended(self, title: str, seconds: float, succeeded: bool) -> None:
        if self._live:
            self._live.stop()
            self._live = None
        mark = ("ok     ", "green") if succeeded else ("failed ", "red")
        self._console.print(Text.assemble(mark, printable(title), (f"  {duration(seconds)}", "dim")))

    def activity(self, text: str) -> None:
        if self._live:
            self._live.update(self._live.task_ids[0], activity=printable(text))
        elif time.monotonic() - self._last_shown > _PLAIN_ACTIVITY_SECONDS:
            self._last_shown = time.monotonic()
            self.note(f"  {text[:140]}")

    def note(self, text: str) -> None:
        self._console.print(Text(printable(text)))
