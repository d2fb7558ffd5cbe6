"""Judge whether two servers give the same tokens the same log-probabilities, apart from rounding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

from vllm_kiln.comparing.replies import Replies, Reply
from vllm_kiln.evidence.comparisons import Finding, Outcome
from vllm_kiln.proving.questions import Step

NAME = "log-probabilities"
# All are mean differences in nats. docs/reference/checks.md has the reasons for them.
_IDENTICAL = 0.0005
_FLOAT32_LIMIT = 0.002
_HALF_PRECISION_FLOOR = 0.004
_BEYOND_ANY_ROUNDING = 0.15
# Two servers round independently, so they are further from each other than either is from the exact value.
_NOISE_HEADROOM = 2.0
# float16 has three more bits than bfloat16.
_FLOAT16_SHARE_OF_NOISE = 1 / 8
# A constraint may report the tokens that it rules out as -9999.
_LOWEST_SCORE = -50.0


@dataclass(frozen=True)
class FinerRun:
    """The replies of both images in a dtype that rounds less."""

    dtype: str
    old: Replies
    new: Replies


@dataclass(frozen=True)
class Numbers:
    finding: Finding | None
    limit: float
    """In the dtype that the images serve in."""


def shared_steps(one: Reply, other: Reply) -> Iterator[tuple[Step, Step]]:
    """The steps that follow the same tokens in both answers. The last may choose different ones."""
    if not one.read_the_same_prompt_as(other):
        return
    for step, other_step in zip(one.steps, other.steps, strict=False):
        yield step, other_step
        if step.token != other_step.token:
            return


def mean_distance(one: Mapping[str, Reply], other: Mapping[str, Reply]) -> float | None:
    """Over the likeliest tokens of each shared step. None if there is no such step."""
    distances = []
    for name in one.keys() & other.keys():
        for step, other_step in shared_steps(one[name], other[name]):
            # Where the likeliest tokens have nothing in common, the chosen one is at least this far off.
            scores = {step.token: min(other_step.logprobs.values()), **other_step.logprobs}
            for token in step.logprobs.keys() & scores.keys():
                if not min(step.logprobs[token], scores[token]) < _LOWEST_SCORE:
                    distances.append(abs(step.logprobs[token] - scores[token]))
    return fmean(distances) if distances else None


def may_hide_an_error(old: Replies, new: Replies, dtype: str) -> bool:
    """Whether the numbers differ by an amount that may be rounding, or an error as small as rounding."""
    distance = mean_distance(old, new)
    return dtype == "bfloat16" and distance is not None and distance > _IDENTICAL


def judge_numbers(
    old: Replies, old_again: Replies, new: Replies, dtype: str, finer: FinerRun | None
) -> Numbers:
    distance = mean_distance(old, new)
    noise = mean_distance(old, old_again) or 0.0
    exact_noise = mean_distance(old, finer.old) if finer else None
    floor = _FLOAT32_LIMIT if dtype == "float32" else _HALF_PRECISION_FLOOR
    limit = floor + _NOISE_HEADROOM * max(noise, exact_noise or 0.0)
    if distance is None or distance <= _IDENTICAL:
        return Numbers(None, limit)

    detail = f"They differ by {distance:.4f} on average in {dtype}, where rounding explains {limit:.4f}."
    outcome: Outcome = "changed" if distance <= limit else "worse"
    finer_distance = mean_distance(finer.old, finer.new) if finer else None
    if finer and finer_distance is not None and exact_noise is not None:
        finer_limit = _FLOAT32_LIMIT
        if finer.dtype == "float16":
            finer_limit = floor + _NOISE_HEADROOM * exact_noise * _FLOAT16_SHARE_OF_NOISE
        detail += (
            f" In {finer.dtype} they differ by {finer_distance:.4f}, and the limit is {finer_limit:.4f}."
        )
        if not finer_distance <= finer_limit:
            outcome = "worse"
    elif outcome == "worse" and dtype != "float32" and distance <= _BEYOND_ANY_ROUNDING:
        # Some kernels round alike in every batch, so the old image may have shown less noise than there is.
        outcome = "noisy"
        detail += " Other kernels can round this differently, and no finer dtype could tell."
    shown = distance if math.isfinite(distance) else "not a number"
    finding = Finding(kind="answers", name=NAME, old=noise, new=shown, outcome=outcome, detail=detail)
    return Numbers(finding, limit)
