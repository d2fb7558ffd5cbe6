"""One round of a comparison: serve the old image, the new one and the old one again, and observe each."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace

from vllm_kiln._util.cache import Log
from vllm_kiln._util.progress import Progress
from vllm_kiln.comparing import names, speed
from vllm_kiln.comparing.contenders import Role
from vllm_kiln.comparing.noise import CACHE_CAPACITY, PEAK_MEMORY, SPEEDS, START, Figure, Trial
from vllm_kiln.comparing.servers import Running, serving
from vllm_kiln.engine.client import Engine
from vllm_kiln.host.machine import Machine
from vllm_kiln.proving.setup import SmokeSetup

ROLES: tuple[Role, ...] = ("old", "new", "old")
_TRIALS = 7
# Two more servers must fit, and the new image may need more than the old one.
_MEMORY_FOR_THE_OTHERS = 2.5
_FLOAT32_BYTES = 4
_BYTES_BESIDE_THE_MODEL = 1_600_000_000


@dataclass
class Seat:
    """One of the three servers, with its samples of each figure by the trial's number."""

    running: Running
    place: int
    samples: dict[Figure, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))


@dataclass(frozen=True)
class Round:
    engine: Engine
    old: SmokeSetup
    new: SmokeSetup
    machine: Machine
    log: Log
    memory_limit: int | None = None
    """Of each server's container."""

    def serving(self, role: Role, dtype: str = "") -> AbstractContextManager[Running]:
        setup = self.old if role == "old" else self.new
        return serving(
            self.engine, role, setup.in_dtype(dtype) if dtype else setup, self.memory_limit, self.log
        )

    def in_less_memory(self) -> "Round | None":
        """A server on a CPU takes a share of its container's memory for the KV cache, so three need a limit to fit."""
        limit = 2 * (self.old.traits["parameters"] * _FLOAT32_BYTES + _BYTES_BESIDE_THE_MODEL)
        has_room = limit * 2 < (self.machine.free_memory() or 0)
        return replace(self, memory_limit=limit) if has_room and not self._uses_cards else None

    def run(
        self, figures: Collection[Figure], question: Callable[[Seat], None] | None = None
    ) -> dict[Figure, list[Trial]]:
        """Measure `figures`. `question` is called with each server in turn, after it has been measured."""
        seats: list[Seat] = []
        with ExitStack() as containers:
            waiting = []
            for place, role in enumerate(ROLES):
                seat = Seat(containers.enter_context(self.serving(role)), place)
                seats.append(seat)
                waiting.append(seat)
                if len(seats) == len(ROLES) or not self._has_room_beside(waiting):
                    self._observe(waiting, figures, question)
                    containers.close()
                    waiting = []
        return {figure: trials for figure in figures if (trials := _trials(figure, seats))}

    @property
    def _progress(self) -> Progress:
        return self.engine.site.progress

    @property
    def _uses_cards(self) -> bool:
        return bool(self.old.placement.wiring.cards or self.new.placement.wiring.cards)

    def _has_room_beside(self, waiting: Sequence[Seat]) -> bool:
        """The first server decides for all three. vLLM takes most of an accelerator's memory for itself."""
        if waiting[0].place > 0 or self._uses_cards:
            return False
        if len(waiting) > 1:
            return True
        with waiting[0].running.asked() as server:
            needed = server.peak_memory() * _MEMORY_FOR_THE_OTHERS
        return (self.machine.free_memory() or 0) > needed

    def _observe(
        self, seats: Sequence[Seat], figures: Collection[Figure], question: Callable[[Seat], None] | None
    ) -> None:
        if self.old.continues_text:
            # The first trial also warms the server up, and takes it to its usual memory.
            self._time(seats, _TRIALS if set(SPEEDS) & set(figures) else 0)
        for seat in seats:
            seat.samples[START][0] = seat.running.start_seconds
            with seat.running.asked() as server:
                seat.samples[PEAK_MEMORY][0] = server.peak_memory() / 1e6
                seat.samples[CACHE_CAPACITY][0] = names.cache_capacity(names.metrics_page(server)) or 0
            if question:
                question(seat)

    def _time(self, seats: Sequence[Seat], trials: int) -> None:
        load = speed.ON_AN_ACCELERATOR if self._uses_cards else speed.ON_A_CPU
        for number in range(trials + 1):
            self._progress.activity(f"timing, trial {number} of {trials}" if number else "warming up")
            first = number % len(seats)  # No server is always the first, or always follows the same one.
            for seat in (*seats[first:], *seats[:first]):
                with seat.running.asked() as server:
                    figures = speed.run_trial(server, load, number)
                for figure, value in figures.items() if number else ():
                    seat.samples[figure][number] = value


def _trials(figure: Figure, seats: Sequence[Seat]) -> list[Trial]:
    """Those in which all three servers gave the figure."""
    old, new, old_again = (seat.samples[figure] for seat in seats)
    whole = [number for number in old if old[number] and new.get(number) and old_again.get(number)]
    return [Trial(old[number], new[number], old_again[number]) for number in whole]
