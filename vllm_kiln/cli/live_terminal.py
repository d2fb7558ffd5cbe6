"""Show the running step on a terminal, as one live line with a bar."""

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, Task, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from vllm_kiln.cli.terminal import Terminal


class _Bar(BarColumn):
    """Only a step that knows how far it is has a bar."""

    def render(self, task: Task):  # type: ignore[no-untyped-def]
        return super().render(task) if task.completed else Text()


class LiveTerminal(Terminal):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._live: Progress | None = None

    def show_line(self, text: str) -> None:
        self._console.print(Text(text))

    def start_step(self, title: str) -> None:
        rest_of_line = Column(ratio=1, no_wrap=True)
        self._live = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            _Bar(20),
            TextColumn("{task.fields[activity]}", "dim", markup=False, table_column=rest_of_line),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=4,
        )
        self._live.add_task(title, total=1, activity="")
        self._live.start()

    def show_activity(self, text: str, fraction: float | None) -> None:
        if self._live:
            self._live.update(self._live.task_ids[0], activity=text, completed=fraction or 0)
        else:
            super().show_activity(text, fraction)

    def end_step(self, title: str, cost: str, *, is_ok: bool) -> None:
        if self._live:
            self._live.stop()
            self._live = None
        mark = ("ok     ", "green") if is_ok else ("failed ", "red")
        self._console.print(Text.assemble(mark, title, (f"  {cost}", "dim")))
