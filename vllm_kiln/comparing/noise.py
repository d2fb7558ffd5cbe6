"""Tell a change in a figure from the noise.

A round has three servers: the old image, the new one, and the old one again. They run each trial one after the
other, so a machine that slows down slows all three. The two old servers differ only by noise, which sets the limit.
All arithmetic is on logarithms, in which "a quarter more" is the same distance at any speed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from vllm_kiln.evidence.comparisons import Finding, Kind, Measurement, Outcome

# A figure counts as unchanged only if the noise could not hide a change of this size.
_MUST_BE_SEEN = math.log(1.25)
_STANDARD_ERRORS = 2.5
# For normal noise: from the median absolute deviation to the standard deviation, and from a mean's error to a median's.
_MAD_TO_DEVIATION = 1.4826
_MEAN_TO_MEDIAN = 1.2533
ROUNDS_TO_BLOCK = 2


@dataclass(frozen=True)
class Figure:
    kind: Kind
    name: str
    unit: Literal["s", "tokens/s", "MB", "tokens"]
    floor: float
    """A smaller change never blocks, however quiet the machine is."""
    more_is_better: bool = False

    @property
    def sign(self) -> int:
        """That of a change for the worse."""
        return -1 if self.more_is_better else 1


FIRST_TOKEN = Figure("speed", "time-to-first-token", "s", 0.10)
BETWEEN_TOKENS = Figure("speed", "time-between-tokens", "s", 0.10)
THROUGHPUT = Figure("speed", "throughput", "tokens/s", 0.10, more_is_better=True)
START = Figure("start", "start-time", "s", 0.20)
PEAK_MEMORY = Figure("memory", "peak-memory", "MB", 0.10)
CACHE_CAPACITY = Figure("memory", "kv-cache-capacity", "tokens", 0.05, more_is_better=True)
SPEEDS = (FIRST_TOKEN, BETWEEN_TOKENS, THROUGHPUT)
FIGURES = (*SPEEDS, START, PEAK_MEMORY, CACHE_CAPACITY)


@dataclass(frozen=True)
class Trial:
    old: float
    new: float
    old_again: float


Rounds = Sequence[Sequence[Trial]]


def measure(figure: Figure, rounds: Rounds) -> Measurement:
    trials = [trial for round_ in rounds for trial in round_]
    changes = _changes(figure, trials)
    change = median(changes)
    noise = _noise(trials, changes)
    floor = math.log1p(figure.floor)
    limit = max(floor, noise)
    # Two processes of one image can differ for their whole life, so only a second start can confirm a change.
    confirming = [round_ for round_ in rounds if median(_changes(figure, round_)) > floor]
    outcome: Outcome = "noisy"
    if change > limit and len(confirming) >= ROUNDS_TO_BLOCK:
        outcome = "worse"
    elif change < -max(limit, _MUST_BE_SEEN):  # No second round confirms a gain, so it must be a clear one.
        outcome = "better"
    elif change <= floor and change + noise < _MUST_BE_SEEN:
        outcome = "same"
    return Measurement(
        kind=figure.kind,
        name=figure.name,
        unit=figure.unit,
        old=[_rounded(trial.old) for trial in trials],
        old_again=[_rounded(trial.old_again) for trial in trials],
        new=[_rounded(trial.new) for trial in trials],
        change=round(math.expm1(figure.sign * change), 4),
        limit=round(math.expm1(figure.sign * limit), 4),
        outcome=outcome,
    )


def is_suspected(figure: Figure, rounds: Rounds) -> bool:
    """Whether the figure looks worse, and another round may confirm that."""
    change = median(_changes(figure, [trial for round_ in rounds for trial in round_]))
    return measure(figure, rounds).outcome == "noisy" and change > math.log1p(figure.floor)


def as_finding(measurement: Measurement) -> Finding:
    detail = f"It changes by {measurement.change:+.0%}, and the limit is {measurement.limit:+.0%}."
    if measurement.outcome == "noisy":
        detail += " The samples vary too much to judge it. Compare on a quieter machine."
    return Finding(
        kind=measurement.kind,
        name=measurement.name,
        old=_rounded(median(measurement.old + measurement.old_again)),
        new=_rounded(median(measurement.new)),
        outcome=measurement.outcome,
        detail=detail,
    )


def _changes(figure: Figure, trials: Sequence[Trial]) -> list[float]:
    """Positive where the new image did worse than the middle of the two old servers."""
    return [figure.sign * math.log(trial.new / math.sqrt(trial.old * trial.old_again)) for trial in trials]


def _noise(trials: Sequence[Trial], changes: Sequence[float]) -> float:
    """The lasting distance between the two old servers, plus how far chance can move a median of these trials."""
    against_itself = [math.log(trial.old_again / trial.old) for trial in trials]
    deviation = (_deviation(against_itself) + _deviation(changes)) / 2
    standard_error = _MEAN_TO_MEDIAN * deviation / math.sqrt(len(trials))
    return abs(median(against_itself)) / 2 + _STANDARD_ERRORS * standard_error


def _deviation(values: Sequence[float]) -> float:
    """Unlike the usual formula, this ignores the rare trial that another program disturbed."""
    middle = median(values)
    return _MAD_TO_DEVIATION * median(abs(value - middle) for value in values)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}") if value < 1e4 else float(round(value))
