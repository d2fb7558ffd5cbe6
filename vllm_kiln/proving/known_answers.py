"""The witness from outside the image: answers of the pinned model, which scripts/make_known_answers.py stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

from vllm_kiln._util.tables import Record
from vllm_kiln.downloads.models import Model
from vllm_kiln.evidence.records import Check, failed, passed
from vllm_kiln.proving.correctness import Noise, Tolerance, is_decoded_text, tolerance, wrong_answer
from vllm_kiln.proving.questions import Reply, Step

CHECK = "known-answers"
FILE = Path(__file__).with_suffix(".json")
REMEDY = (
    "The image answers otherwise than the model is known to. Suspect a patch, a kernel, or the version of "
    "transformers or tokenizers."
)
# A server's mean difference is taken from fewer tokens here than in `correctness`, so it varies more.
_MEAN_HEADROOM = 2.0


class KnownAnswer(Record):
    prompt: str
    chat: bool
    prompt_ids: list[int]
    text: str
    tokens: list[int]
    """The greedy answer."""
    logprobs: list[dict[int, float]]
    """For each of its tokens, the likeliest candidates in float32."""


class KnownAnswers(Record):
    model: str
    commit: str
    contents: str
    """The digest of the model's files, by which a copy in a folder is recognised."""
    made_with: dict[str, str]
    noise: dict[str, Noise]
    """By dtype."""
    answers: list[KnownAnswer]

    @property
    def pinned_name(self) -> str:
        return f"{self.model}@{self.commit}"

    def are_of(self, model: Model) -> bool:
        return model.revision in (self.commit, self.contents)

    def answer_to(self, prompt: str, *, chat: bool) -> KnownAnswer | None:
        for known in self.answers:
            if known.prompt == prompt and known.chat == chat:
                return known
        return None


@cache
def known_answers() -> KnownAnswers:
    return KnownAnswers.model_validate_json(FILE.read_bytes())


@dataclass(frozen=True)
class _Comparison:
    reply: Reply
    known: KnownAnswer

    def steps(self) -> Iterator[tuple[Step, dict[int, float]]]:
        """Up to the first token that differs. Rounding may decide a near tie, and what follows is not stored."""
        for step, token, row in zip(self.reply.steps, self.known.tokens, self.known.logprobs, strict=False):
            yield step, row
            if step.token != token:
                return

    def errors(self) -> list[float]:
        return [
            _distance(value, token, row)
            for step, row in self.steps()
            for token, value in step.logprobs.items()
        ]

    def problems(self, limit: Tolerance) -> Iterator[str]:
        reply = self.reply
        known = self.known
        if reply.prompt_tokens != len(known.prompt_ids):
            yield f"the server read {reply.prompt_tokens} prompt tokens, and not {len(known.prompt_ids)}"
        for position, (step, row) in enumerate(self.steps(), 1):
            gap = max(row.values()) - row.get(step.token, min(row.values()))
            if gap > limit.worst or step.token not in row:
                yield f"token {position} is less likely than the known one by {gap:.2f} or more"
        tokens = [step.token for step in reply.steps]
        if tokens == known.tokens and not is_decoded_text(reply, known.text):
            yield "the tokens are right, but the text is not"
        if len(tokens) < len(known.tokens) and tokens == known.tokens[: len(tokens)]:
            yield f"it stops after {len(tokens)} tokens"
        if max(self.errors()) > limit.worst:
            yield f"a log-probability is off by {max(self.errors()):.3f}"


def _distance(value: float, token: int, row: dict[int, float]) -> float:
    """A token that was not stored is less likely than every one that was."""
    if token in row:
        return abs(value - row[token])
    return max(0.0, value - min(row.values()))


def judge_known_answers(replies: Sequence[Reply], dtype: str, *, has_own_template: bool) -> Check:
    """A device's own chat template makes other prompts than the stored ones, so its chats are left out."""
    stored = known_answers()
    comparisons = []
    for reply in replies:
        known = stored.answer_to(reply.question.prompt, chat=reply.question.chat)
        if known and not (known.chat and has_own_template):
            comparisons.append(_Comparison(reply, known))
    if not comparisons:
        return failed(CHECK, "the server gave no answer that could be compared", inconclusive=True)

    limit = tolerance(dtype, stored.noise.get(dtype, Noise()), _MEAN_HEADROOM)
    errors = [error for comparison in comparisons for error in comparison.errors()]
    agreement = (
        f"log-probabilities differ from the known ones by {fmean(errors):.4f} on average "
        f"(limit {limit.mean:.4f} in {dtype}) and {max(errors):.3f} at most (limit {limit.worst:.3f})"
    )
    for comparison in comparisons:
        problem = next(comparison.problems(limit), "")
        if problem:
            wrong = wrong_answer(comparison.reply, comparison.known.text, problem)
            return failed(CHECK, f"{wrong}; {agreement}")
    if fmean(errors) > limit.mean:
        furthest = max(comparisons, key=lambda comparison: fmean(comparison.errors()))
        wrong = wrong_answer(
            furthest.reply, furthest.known.text, "its log-probabilities are the furthest off"
        )
        return failed(CHECK, f"{wrong}; {agreement}")
    tokens = sum(len(list(comparison.steps())) for comparison in comparisons)
    return passed(CHECK, f"{tokens} tokens of {len(comparisons)} answers: {agreement}")
