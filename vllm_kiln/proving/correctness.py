"""Judge a server's replies against the reference's scores."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from vllm_kiln._util.tables import Record
from vllm_kiln.evidence.records import Check, failed, passed, skipped
from vllm_kiln.proving.questions import Reply

# In nats. docs/reference/checks.md has the measurements behind them.
_FLOORS = {"float32": (0.002, 0.02)}
_HALF_PRECISION_FLOOR = (0.004, 0.05)
_MEAN_HEADROOM = 1.5
_WORST_HEADROOM = 3.0
# However badly a model takes rounding, a token this much less likely than the best is a wrong answer.
_WORST_CEILING = 2.0
_SAMPLING_DEVIATIONS = 6


class Score(Record):
    """The reference's view of one reply. The lists have an entry for each generated token."""

    prompt_tokens: int
    text: str
    ended: bool
    logprobs: list[dict[int, float]]
    rounded_logprobs: tuple[dict[int, float], ...] = ()
    best: list[float]
    best_text: list[str]
    best_answer: str
    """The reference's greedy answer, up to the first token in which the reply differs from it."""
    entropy: float
    entropy_variance: float


@dataclass(frozen=True)
class Tolerance:
    mean: float
    worst: float


class Noise(Record):
    """How far rounding to a dtype moves the log-probabilities of plain transformers."""

    mean: float = 0.0
    worst: float = 0.0


def rounding_noise(scores: Sequence[Score]) -> Noise:
    errors: list[float] = []
    for score in scores:
        if score.rounded_logprobs:
            errors += filter(math.isfinite, _errors(score.rounded_logprobs, score))
    return Noise(mean=fmean(errors), worst=max(errors)) if errors else Noise()


def tolerance(dtype: str, noise: Noise, mean_headroom: float = _MEAN_HEADROOM) -> Tolerance:
    """Allow a multiple of what rounding to the server's dtype does to the reference itself.

    No one figure would do: bfloat16 moves GPT-2's log-probabilities several times as far as SmolLM2's.
    """
    mean, worst = _FLOORS.get(dtype, _HALF_PRECISION_FLOOR)
    worst = min(worst + _WORST_HEADROOM * noise.worst, _WORST_CEILING)
    return Tolerance(mean + mean_headroom * noise.mean, worst)


def wrong_answer(reply: Reply, expected: str, problem: str) -> str:
    """The prompt and both answers. A sample has no one answer to expect."""
    given = f"{_shorten(reply.question.prompt)} was answered {_shorten(reply.text or reply.reasoning)}"
    if reply.question.sampled:
        return f"{given}: {problem}"
    if is_decoded_text(reply, expected):
        return f"{given}, as expected, but {problem}"
    return f"{given}, where {_shorten(expected)} is expected: {problem}"


def judge_correctness(replies: Sequence[Reply], scores: Sequence[Score], dtype: str) -> Check:
    limit = tolerance(dtype, rounding_noise(scores))
    problems = []
    errors = []
    samples = []
    for reply, score in zip(replies, scores, strict=True):
        problem = next(_reply_problems(reply, score, limit), "")
        if problem:
            problems.append(wrong_answer(reply, score.best_answer, problem))
        if reply.question.filtered:
            continue
        errors += _errors([step.logprobs for step in reply.steps], score)
        if reply.question.sampled:
            samples.append((reply, score))
    if not errors:
        return skipped("correctness", "there was no answer to score")
    agreement = (
        f"log-probabilities differ from float32 transformers by {fmean(errors):.4f} on average "
        f"(limit {limit.mean:.4f} in {dtype}) and {max(errors):.3f} at most (limit {limit.worst:.3f})"
    )
    problems = [*problems[:2], *_sampling_problems(samples)]
    # Here and below, `not x <= limit` also fails a value that is NaN.
    if problems or not fmean(errors) <= limit.mean:
        return failed("correctness", "; ".join([*problems, agreement]))
    tokens = sum(len(reply.steps) for reply in replies)
    return passed("correctness", f"{tokens} tokens of {len(replies)} answers: {agreement}")


def _errors(logprobs: Sequence[dict[int, float]], score: Score) -> list[float]:
    rows = zip(logprobs, score.logprobs, strict=True)
    return [abs(value - reference[token]) for row, reference in rows for token, value in row.items()]


def _reply_problems(reply: Reply, score: Score, limit: Tolerance) -> Iterator[str]:
    if reply.prompt_tokens != score.prompt_tokens:
        yield f"the server read {reply.prompt_tokens} prompt tokens, the reference {score.prompt_tokens}"
    if not is_decoded_text(reply, score.text):
        yield f"its tokens decode to {_shorten(score.text)}"
    if len(reply.steps) < reply.question.max_tokens and not score.ended:
        yield f"it stops after {len(reply.steps)} tokens, and the last does not end a text"
    if reply.question.filtered:
        # Some releases report log-probabilities after the filter and some before, so only the tokens are judged.
        yield from _filter_problems(reply, score, limit)
        return
    greedy_steps = () if reply.question.sampled else reply.steps
    for position, step in enumerate(greedy_steps):
        gap = score.best[position] - score.logprobs[position][step.token]
        if not gap <= limit.worst:
            yield f"token {position + 1} should be {score.best_text[position]!r}, likelier by {gap:.2f}"
        # The slack above is for rounding. By its own scores, a greedy server has none.
        if step.logprobs[step.token] < max(step.logprobs.values()) - 1e-4:
            yield f"token {position + 1} is not the one that the server itself scored highest"
    errors = _errors([step.logprobs for step in reply.steps], score)
    if not all(error <= limit.worst for error in errors):
        yield f"a log-probability is off by {max(errors):.3f}"


def _filter_problems(reply: Reply, score: Score, limit: Tolerance) -> Iterator[str]:
    question = reply.question
    for position, (step, row) in enumerate(zip(reply.steps, score.logprobs, strict=True), 1):
        likelier = [value for value in row.values() if value > row[step.token] + 2 * limit.worst]
        if 0 < question.top_k <= len(likelier):
            yield f"token {position} is outside top_k {question.top_k}"
        if sum(math.exp(value - limit.worst) for value in likelier) > question.top_p:
            yield f"token {position} is outside top_p {question.top_p}"


def is_decoded_text(reply: Reply, decoded: str) -> bool:
    if reply.reasoning:  # A reasoning parser has split the text, and dropped the markers.
        return all(_plain(part) in _plain(decoded) for part in (reply.reasoning, reply.text))
    return _plain(reply.text) == _plain(decoded)


def _plain(text: str) -> str:
    """Leave out what decoders differ on: the amount of white space, and half-finished characters."""
    return " ".join(text.replace("\ufffd", "").split())


def _sampling_problems(pairs: Sequence[tuple[Reply, Score]]) -> Iterator[str]:
    """Fair samples are on average exactly as surprising as the entropy says."""
    surprise = 0.0
    for reply, score in pairs:
        for step, row in zip(reply.steps, score.logprobs, strict=True):
            surprise -= row[step.token]
    expected = sum(score.entropy for _, score in pairs)
    deviation = math.sqrt(sum(score.entropy_variance for _, score in pairs))
    # The constant covers one rare token from a model that is otherwise sure of itself.
    if surprise > expected + _SAMPLING_DEVIATIONS * deviation + 15:
        yield f"the sampled tokens are too unlikely: {surprise:.0f} nats, where {expected:.0f} are expected"


def _shorten(text: str) -> str:
    return repr(text if len(text) <= 70 else f"{text[:30]}...{text[-37:]}")
