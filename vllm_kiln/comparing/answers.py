"""Judge the paired answers: their prompts' tokens, their greedy text, and what the parsers made of it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_kiln.comparing.numbers import shared_steps
from vllm_kiln.comparing.prompts import Prompt
from vllm_kiln.comparing.replies import Message, Replies, Reply
from vllm_kiln.errors import first_few
from vllm_kiln.evidence.comparisons import AnswerPair, Finding, Kind, Outcome

_LONGEST_TEXT = 600
# One token's score is often several times as far off as the average one, and a choice depends on two of them.
_WORST_OVER_MEAN = 8


@dataclass(frozen=True)
class Difference:
    """How the answers to one prompt differ."""

    kind: Kind
    name: str
    explanation: str
    old: str
    new: str
    outcome: Outcome = "worse"


def judge_answers(
    prompts: Sequence[Prompt], old: Replies, old_again: Replies, new: Replies, logprob_limit: float
) -> list[Finding]:
    found = []
    for prompt in prompts:
        replies = (old[prompt.name], old_again[prompt.name], new[prompt.name])
        found += [(prompt.name, difference) for difference in _differences(prompt, *replies, logprob_limit)]
    return as_findings(found)


def as_findings(found: Sequence[tuple[str, Difference]]) -> list[Finding]:
    """One finding for all the prompts that differ in the same way, so that one name accepts them."""
    groups: dict[tuple[Kind, str, Outcome], list[tuple[str, Difference]]] = defaultdict(list)
    for name, difference in found:
        groups[difference.kind, difference.name, difference.outcome].append((name, difference))
    findings = []
    for group in groups.values():
        first = group[0][1]
        detail = f"{first.explanation} Prompts: {first_few([name for name, _ in group], 5)}."
        texts = {"old": _shortened(first.old), "new": _shortened(first.new)}
        findings.append(
            Finding(kind=first.kind, name=first.name, outcome=first.outcome, detail=detail, **texts)
        )
    return findings


def pairs_to_show(prompts: Sequence[Prompt], old: Replies, new: Replies) -> list[AnswerPair]:
    pairs = []
    for prompt in prompts:
        before = old[prompt.name]
        after = new[prompt.name]
        same_steps = [(one, other) for one, other in shared_steps(before, after) if one.token == other.token]
        pair = AnswerPair(
            name=prompt.name,
            prompt=_shortened(prompt.text),
            old=_shortened(str(before.message)),
            new=_shortened(str(after.message)),
            is_same=before.message == after.message,
            differences=[
                round(other.logprobs[one.token] - one.logprobs[one.token], 5) for one, other in same_steps
            ],
        )
        pairs.append(pair)
    return pairs


def token_difference(old: Sequence[int], new: Sequence[int], outcome: Outcome = "worse") -> Difference:
    start = next((place for place, (one, other) in enumerate(zip(old, new, strict=False)) if one != other), 0)
    shown = [
        f"{len(ids)} tokens; from token {start + 1}: {list(ids[start : start + 8])}" for ids in (old, new)
    ]
    explanation = (
        "The model gets other tokens for the same request. Check the chat template and the tokenizer."
    )
    return Difference("answers", "prompt-tokens", explanation, shown[0], shown[1], outcome)


def _differences(
    prompt: Prompt, old: Reply, old_again: Reply, new: Reply, limit: float
) -> Iterator[Difference]:
    if old.message.refusal or new.message.refusal:
        yield from _refusal(prompt, old.message, old_again.message, new.message, is_streamed=False)
        return
    has_same_prompt = old.read_the_same_prompt_as(new)
    if not has_same_prompt:
        yield _prompt_difference(old, old_again, new)
    wrote_the_same = bool(prompt.forced_text) or (bool(old.tokens) and old.tokens == new.tokens)
    if has_same_prompt and not wrote_the_same and old.message != new.message:
        yield _text_difference(prompt, old, old_again, new, limit)

    is_comparable = has_same_prompt or wrote_the_same
    if is_comparable:
        yield from _parsing(prompt, old.message, old_again.message, new.message, is_exact=wrote_the_same)
    if not (old.streamed and old_again.streamed and new.streamed):
        return
    if old.streamed.refusal or new.streamed.refusal:
        yield from _refusal(prompt, old.streamed, old_again.streamed, new.streamed, is_streamed=True)
    elif is_comparable:
        # A stream has no scores, so its tokens are known only if they were forced.
        is_exact = bool(prompt.forced_text)
        yield from _parsing(
            prompt, old.streamed, old_again.streamed, new.streamed, is_exact, is_streamed=True
        )


def _parsing_name(prompt: Prompt, message: Message, is_streamed: bool) -> str:
    topic = "reasoning" if prompt.topic == "text" and message.reasoning else prompt.topic
    return f"{topic}-streamed" if is_streamed else topic


def _refusal(
    prompt: Prompt, old: Message, old_again: Message, new: Message, *, is_streamed: bool
) -> Iterator[Difference]:
    if old.refusal and new.refusal:
        return
    outcome: Outcome = "better" if old.refusal else "worse"
    if bool(old.refusal) != bool(old_again.refusal):
        outcome = "noisy"
    explanation = f"Only the {'new' if old.refusal else 'old'} image answers the request."
    if prompt.topic == "text" and not is_streamed:
        yield Difference("answers", "refused", explanation, str(old), str(new), outcome)
    else:
        name = _parsing_name(prompt, old, is_streamed)
        yield Difference("parsing", name, explanation, str(old), str(new), outcome)


def _prompt_difference(old: Reply, old_again: Reply, new: Reply) -> Difference:
    # A template may write the date or the time into the prompt.
    outcome: Outcome = "worse" if old.read_the_same_prompt_as(old_again) else "noisy"
    if old.prompt_ids and new.prompt_ids and old.prompt_ids != new.prompt_ids:
        return token_difference(old.prompt_ids, new.prompt_ids, outcome)
    explanation = "The model gets another number of tokens for the same request."
    lengths = [f"{reply.prompt_length} tokens" for reply in (old, new)]
    return Difference("answers", "prompt-tokens", explanation, lengths[0], lengths[1], outcome)


def _text_difference(prompt: Prompt, old: Reply, old_again: Reply, new: Reply, limit: float) -> Difference:
    explanation = "The answer changes where two tokens were almost equally likely, which rounding explains."
    outcome: Outcome = "changed"
    if _is_unexplained(prompt, old, new, limit):
        explanation = "The answer changes, and rounding does not explain it."
        outcome = "noisy" if _is_unexplained(prompt, old, old_again, limit) else "worse"
    return Difference("answers", "greedy-text", explanation, str(old.message), str(new.message), outcome)


def _is_unexplained(prompt: Prompt, old: Reply, new: Reply, limit: float) -> bool:
    """Whether the answers part at a place where rounding could not have made them."""
    if old.tokens == new.tokens:
        return old.message != new.message
    if all(one == other for one, other in zip(old.tokens, new.tokens, strict=False)):
        return True  # One stops, and the other goes on.
    steps = list(shared_steps(old, new))
    if not steps or steps[-1][0].token == steps[-1][1].token:
        return False  # They part after the tokens that have scores.
    before, after = steps[-1]
    if before.logprobs == after.logprobs:
        # The scores are the same, so the way of choosing has changed, unless the two tokens are tied.
        return before.logprobs[before.token] != before.logprobs[after.token]
    gap = before.logprobs[before.token] - before.logprobs.get(after.token, min(before.logprobs.values()))
    return prompt.takes_likeliest_token and gap > _WORST_OVER_MEAN * limit


def _parsing(
    prompt: Prompt, old: Message, old_again: Message, new: Message, is_exact: bool, is_streamed: bool = False
) -> Iterator[Difference]:
    """With `is_exact`, both models wrote the same tokens. Otherwise only the parts of the message must agree."""
    if is_exact and _without_gained_keys(new, old) == old:
        return
    if not is_exact and _shape(prompt, _without_gained_keys(new, old)) == _shape(prompt, old):
        return
    outcome: Outcome = "worse"
    is_cut_elsewhere = not is_exact and "length" in (old.finish_reason, new.finish_reason)
    if _shape(prompt, old) != _shape(prompt, old_again) or (is_cut_elsewhere and str(new)):
        outcome = "noisy"
    elif prompt.topic == "tool-call" and new.calls and not old.calls:
        outcome = "better"
    texts = [f"{message} [finish_reason: {message.finish_reason}]" for message in (old, new)]
    explanation = (
        "A client gets another message from the same tokens." if is_exact else "The message has other parts."
    )
    yield Difference(
        "parsing", _parsing_name(prompt, old, is_streamed), explanation, texts[0], texts[1], outcome
    )


def _without_gained_keys(new: Message, old: Message) -> Message:
    """A second field for the reasoning harms no client."""
    keys = tuple(key for key in new.reasoning_keys if key in old.reasoning_keys)
    return Message(new.content, new.reasoning, keys, new.calls, new.finish_reason)


def _shape(prompt: Prompt, message: Message) -> object:
    is_json = _is_json(message.content) if prompt.topic == "structured-output" else None
    calls = {(name, _is_json(arguments)) for name, arguments in message.calls}
    has_content = bool(message.content) and not calls
    return has_content, is_json, message.reasoning_keys, calls


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
