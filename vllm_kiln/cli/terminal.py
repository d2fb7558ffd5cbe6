"""Show steps on standard error: a live line with a bar on a terminal, plain lines anywhere else."""

import re
import sys
import time
from collections import defaultdict

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, Task, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from vllm_kiln._util.masking import redact
from vllm_kiln.api import Event

_PLAIN_ACTIVITY_SECONDS = 15


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else f"{int(seconds // 60)} min {int(seconds % 60)} s"


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", " ", redact(text))


class _Bar(BarColumn):
    """Only a step that knows how far it is has one."""

    def render(self, task: Task):  # type: ignore[no-untyped-def]
        return super().render(task) if task.completed else Text()


class Terminal:
    def __init__(self) -> None:
        self.timings: dict[str, float] = defaultdict(float)
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._live: Progress | None = None
        self._last_shown = 0.0

    def __call__(self, event: Event) -> None:
        text = printable(event.text)
        if event.kind == "started":
            self._start(text)
        elif event.kind == "note":
            self._console.print(Text(text))
        elif event.kind != "activity":
            self._end(text, event)
        elif self._live:
            self._live.update(self._live.task_ids[0], activity=text, completed=event.fraction or 0)
        elif time.monotonic() - self._last_shown > _PLAIN_ACTIVITY_SECONDS:
            self._last_shown = time.monotonic()
            self._console.print(Text(f"  {text}" + (f", {event.fraction:.0%}" if event.fraction else "")))

    def _start(self, title: str) -> None:
        self._last_shown = time.monotonic()
        if not sys.stderr.isatty():
            self._console.print(Text(f"{title} ..."))
            return
        rest = Column(ratio=1, no_wrap=True)
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            _Bar(20),
        )
        activity = TextColumn("{task.fields[activity]}", "dim", markup=False, table_column=rest)
        self._live = Progress(
            *columns, activity, console=self._console, transient=True, expand=True, refresh_per_second=4
        )
        self._live.add_task(title, total=1, activity="")
        self._live.start()

    def _end(self, title: str, event: Event) -> None:
        if self._live:
            self._live.stop()
            self._live = None
        self.timings[event.phase] += event.seconds
        mark = ("ok     ", "green") if event.kind == "finished" else ("failed ", "red")
        size = f"{event.size / 1e6:.0f} MB, " if event.size >= 1e6 else ""
        self._console.print(Text.assemble(mark, title, (f"  {size}{duration(event.seconds)}", "dim")))
