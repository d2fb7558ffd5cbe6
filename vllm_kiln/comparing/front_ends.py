"""Compare two images with a model that this host cannot serve: by its template, tokenizer and parsers alone."""

import json
from collections.abc import Iterator
from typing import Any

from vllm_kiln._util.cache import Log
from vllm_kiln.comparing.answers import Difference, as_findings, token_difference
from vllm_kiln.comparing.prompts import PromptSet, tool_prompts
from vllm_kiln.engine.client import Engine
from vllm_kiln.evidence.comparisons import NOT_COMPARED, Finding
from vllm_kiln.proving.front_end import FrontEnd, observe_front_end
from vllm_kiln.proving.setup import SmokeSetup


def compare_front_ends(
    engine: Engine, old: SmokeSetup, new: SmokeSetup, prompt_set: PromptSet, log: Log
) -> list[Finding]:
    chats = {prompt.name: prompt.body for prompt in (*tool_prompts(), *prompt_set.prompts) if prompt.is_chat}
    engine.site.progress.activity("asking the old image's front end")
    before = observe_front_end(engine, old, chats, log)
    if reason := before.skipped or before.failure:
        return [Finding(kind="start", name=NOT_COMPARED, detail=f"The old image's front end: {reason}")]
    engine.site.progress.activity("asking the new image's front end")
    after = observe_front_end(engine, new, chats, log)
    if after.skipped:
        return [
            Finding(kind="start", name=NOT_COMPARED, detail=f"The new image's front end: {after.skipped}")
        ]
    if after.failure:
        return [Finding(kind="start", name="server", old="starts", detail=after.failure)]
    if all(isinstance(ids, str) for ids in before.prompt_tokens.values()):
        refusal = next(iter(before.prompt_tokens.values()))
        return [
            Finding(kind="start", name=NOT_COMPARED, detail=f"The old image refuses every prompt: {refusal}")
        ]
    return as_findings(list(_differences(before, after)))


def _differences(old: FrontEnd, new: FrontEnd) -> Iterator[tuple[str, Difference]]:
    """What the old image refuses cannot show a regression."""
    for name, before in old.prompt_tokens.items():
        after = new.prompt_tokens[name]
        if isinstance(before, str) or before == after:
            continue
        if isinstance(after, str):
            explanation = "Only the old image takes the request."
            yield name, Difference("answers", "refused", explanation, f"{len(before)} tokens", after)
        else:
            yield name, token_difference(before, after)
    for name, message in old.parsed.items():
        other = new.parsed.get(name, "The image has no such parser.")
        if not isinstance(message, str) and message != other:
            explanation = "A client gets another message from the same tokens."
            yield (
                f"written {name}",
                Difference("parsing", name, explanation, _as_text(message), _as_text(other)),
            )


def _as_text(message: dict[str, Any] | str) -> str:
    return message if isinstance(message, str) else json.dumps(message, ensure_ascii=False)
