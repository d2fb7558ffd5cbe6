"""Show steps on standard error, as plain lines. On a terminal, `live_terminal.py` adds colour and a bar."""

import re
import sys
import time
from collections import defaultdict

from vllm_kiln._util.masking import redact
from vllm_kiln._util.progress import Event

_SECONDS_BETWEEN_ACTIVITIES = 15
_MEGABYTE = 1e6


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else f"{int(seconds // 60)} min {int(seconds % 60)} s"


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", " ", redact(text))


class Terminal:
    def __init__(self) -> None:
        self.timings: dict[str, float] = defaultdict(float)
        self._last_shown = time.monotonic()

    def __call__(self, event: Event) -> None:
        text = printable(event.text)
        if event.kind == "started":
            self.start_step(text)
        elif event.kind == "note":
            self.show_line(text)
        elif event.kind == "activity":
            is_small_transfer = event.fraction is not None and event.size < _MEGABYTE
            if not is_small_transfer:
                self.show_activity(text, event.fraction)
        else:
            self.timings[event.phase] += event.seconds
            size = f"{event.size / _MEGABYTE:.0f} MB, " if event.size >= _MEGABYTE else ""
            self.end_step(text, f"{size}{duration(event.seconds)}", is_ok=event.kind == "finished")

    def show_line(self, text: str) -> None:
        self._last_shown = time.monotonic()
        print(text, file=sys.stderr, flush=True)

    def start_step(self, title: str) -> None:
        self.show_line(f"{title} ...")

    def show_activity(self, text: str, fraction: float | None) -> None:
        if time.monotonic() - self._last_shown > _SECONDS_BETWEEN_ACTIVITIES:
            share = f", {fraction:.0%}" if fraction and fraction >= 0.01 else ""
            self.show_line(f"  {text}{share}")

    def end_step(self, title: str, cost: str, *, is_ok: bool) -> None:
        mark = "ok" if is_ok else "failed"
        self.show_line(f"{mark:<7}{title}  {cost}")


def open_terminal() -> Terminal:
    if not sys.stderr.isatty():
        return Terminal()
    from vllm_kiln.cli.live_terminal import LiveTerminal  # Its library is slow to import.

    return LiveTerminal()
