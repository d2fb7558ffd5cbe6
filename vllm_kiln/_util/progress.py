"""How a run tells its caller what is going on."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from vllm_kiln._util.masking import redact


@dataclass(frozen=True)
class Event:
    """A step has `started`, `finished` or `failed`; its `activity` has changed; or there is a `note` to read."""

    kind: Literal["started", "activity", "finished", "failed", "note"]
    text: str
    phase: str = ""
    seconds: float = 0.0
    fraction: float | None = None
    """How much of a download, pull, push or export is done, from 0 to 1."""
    size: int = 0
    """The bytes that the step has moved so far."""


@dataclass
class RunningStep:
    failed: bool = False
    """Set by a step that returns its failed checks, and so raises nothing."""


class Progress:
    def __init__(self, listener: Callable[[Event], object] | None = None) -> None:
        self.listener = listener or (lambda event: None)
        self.timings: dict[str, float] = {}
        self._size = 0

    @contextmanager
    def step(self, title: str, phase: str) -> Iterator[RunningStep]:
        """Run a step, and add its time to `phase`. Steps do not nest."""
        started = time.monotonic()
        step = RunningStep()
        title = redact(title)
        self._size = 0
        self.listener(Event("started", title, phase))
        try:
            yield step
        except BaseException:
            step.failed = True
            raise
        finally:
            seconds = time.monotonic() - started
            self.timings[phase] = self.timings.get(phase, 0.0) + seconds
            self.listener(
                Event("failed" if step.failed else "finished", title, phase, seconds, size=self._size)
            )

    def activity(self, text: str) -> None:
        self.listener(Event("activity", redact(text)))

    def moved(self, size: float, fraction: float, detail: str = "") -> None:
        text = f"{size / 1e6:.0f} MB {detail}".strip()
        self.relay(Event("activity", text, fraction=min(fraction, 1.0), size=int(size)))

    def relay(self, event: Event) -> None:
        self._size = max(self._size, event.size)
        self.listener(event)

    def note(self, text: str) -> None:
        self.listener(Event("note", redact(text)))
