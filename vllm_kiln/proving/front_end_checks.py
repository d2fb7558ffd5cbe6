"""Judge a front end: whether the image knows a model, and reads its prompts and answers rightly."""

import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm_kiln.evidence.records import Check, failed, passed, skipped
from vllm_kiln.proving import prompts, written_answers
from vllm_kiln.proving.front_end import (
    NoRouteError,
    Reading,
    Started,
    parse_reasoning,
    parse_tool_call,
    render,
    tokenize,
)
from vllm_kiln.proving.questions import CHAT, BadReplyError, CheckError
from vllm_kiln.proving.server import Server
from vllm_kiln.proving.setup import SmokeSetup

ARCHITECTURE = "architecture"
QUANTISATION = "quantisation"
FLAGS = "flags"
_MOST_QUOTED = 200
_NOT_READ = "vLLM did not get as far as that"


def judge_front_end(started: Started, setup: SmokeSetup) -> list[Check]:
    reading = started.reading
    if reading is None:
        is_inconclusive = bool(started.loss and started.loss.inconclusive)
        detail = f"the image did not start with this model and these flags: {started.loss}"
        return [failed(FLAGS, detail, inconclusive=is_inconclusive)]
    checks = judge_reading(reading, setup)
    if not reading.is_loaded:
        return checks

    steps: dict[str, Callable[[], Check]] = {prompts.CHECK: partial(_prompts, started.server, reading, setup)}
    if reading.tool_parser and setup.continues_text:
        steps["tool-calls"] = partial(check_tool_parser, started.server, reading)
    if reading.reasoning_parser and setup.continues_text:
        steps["reasoning"] = partial(check_reasoning_parser, started.server, reading)
    if started.why_no_server:
        return checks + [skipped(name, started.why_no_server) for name in steps]
    if started.loss:
        detail = (
            f"the tokenizer, the template or a parser does not load: {reading.server_error or started.loss}"
        )
        first, *others = steps
        checks.append(failed(first, detail, inconclusive=started.loss.inconclusive))
        return checks + [skipped(name, "the render server did not start") for name in others]
    for name, step in steps.items():
        try:
            if name in setup.manifest.spec.smoke.skip:
                checks.append(skipped(name, "the device lists it in smoke.skip"))
            else:
                checks.append(step())
        except NoRouteError as error:
            checks.append(skipped(name, str(error)))
        except CheckError as error:
            checks.append(failed(name, str(error), inconclusive=error.inconclusive))
    return checks


def judge_reading(reading: Reading, setup: SmokeSetup) -> list[Check]:
    architecture = _architecture(reading, setup)
    checks = [architecture]
    is_unknown = _has_unknown_architecture(reading)
    if reading.quantisation:
        checks.append(_quantisation(reading, setup))
        is_unknown |= not reading.is_loaded and reading.quantisation not in reading.quantisations
    checks.append(skipped(FLAGS, _NOT_READ) if is_unknown else _flags(reading, setup))
    if reading.declined:
        if setup.substitutes_kernels:
            meaning = "only the accelerator can show that the model runs"
        else:
            meaning = "this image cannot serve the real model"
        checks.append(skipped("kernels", f"{meaning}. {reading.declined}"))
    return checks


def _has_unknown_architecture(reading: Reading) -> bool:
    """vLLM may run an architecture that it does not list through transformers, so only a refusal shows this."""
    is_listed = bool(set(reading.model_architectures) & set(reading.architectures))
    return "model" in reading.errors and bool(reading.model_architectures) and not is_listed


def _architecture(reading: Reading, setup: SmokeSetup) -> Check:
    name = ", ".join(reading.model_architectures) or "the model's architecture"
    if _has_unknown_architecture(reading):
        return _unknown(ARCHITECTURE, f"the architecture {name}", reading, setup)
    if not reading.is_loaded:
        return skipped(ARCHITECTURE, _NOT_READ)
    if ARCHITECTURE in reading.errors:
        return _broken(ARCHITECTURE, f"vLLM's code for {name} does not import", reading, setup)
    return passed(ARCHITECTURE, f"vLLM knows {name}, and its class {reading.model_class} imports")


def _quantisation(reading: Reading, setup: SmokeSetup) -> Check:
    name = reading.quantisation
    if name not in reading.quantisations:
        return _unknown(QUANTISATION, f"the quantisation {name}", reading, setup)
    if not reading.is_loaded:
        return skipped(QUANTISATION, _NOT_READ)
    if QUANTISATION in reading.errors:
        return _broken(QUANTISATION, f"vLLM does not take the model's settings for {name}", reading, setup)
    return passed(QUANTISATION, f"vLLM knows {name} and takes its settings; no quantised kernel ran")


def _unknown(check: str, what: str, reading: Reading, setup: SmokeSetup) -> Check:
    if setup.substitutes_kernels and reading.unloaded_plugins:
        plugins = ", ".join(reading.unloaded_plugins)
        return skipped(check, f"vLLM lacks {what}. A plugin that needs the accelerator may add it: {plugins}")
    versions = f"vLLM {setup.manifest.spec.vllm.version}, with transformers {reading.transformers},"
    said = textwrap.shorten(reading.errors.get("model", "nothing"), _MOST_QUOTED)
    return failed(check, f"{versions} does not know {what}. It says: {said}")


def _broken(check: str, problem: str, reading: Reading, setup: SmokeSetup) -> Check:
    if setup.placement.falls_back:
        return skipped(check, f"{problem} without the accelerator: {reading.errors[check]}")
    return failed(check, f"{problem}: {reading.errors[check]}")


def _flags(reading: Reading, setup: SmokeSetup) -> Check:
    if FLAGS in reading.errors:
        return failed(FLAGS, f"vLLM refuses the flags: {reading.errors[FLAGS]}")
    error = reading.errors.get("model") or reading.errors.get("engine")
    if error and reading.declined:
        return skipped(FLAGS, "the portable kernels declined the model before vLLM had checked all the flags")
    if error:
        # With no accelerator, vLLM judges the flags as it would for a CPU.
        detail = f"vLLM refuses this model with these flags: {error}"
        return failed(FLAGS, detail, inconclusive=setup.placement.falls_back)
    return passed(FLAGS, "vLLM accepts the flags with this model's configuration")


def _prompts(server: Server, reading: Reading, setup: SmokeSetup) -> Check:
    tokenize(server, CHAT.prompt)  # A release that lacks this route is skipped here, and not failed below.
    file = setup.model.folder / "tokenizer.json"
    is_used = file.is_file() and not reading.has_other_tokenizer
    tokenizer = prompts.read_tokenizer(file.read_bytes() if is_used else None)
    has_template = reading.has_other_template or setup.traits["has_chat_template"]
    rendered = None
    if setup.continues_text:
        try:
            rendered = render(server, {"messages": [{"role": "user", "content": CHAT.prompt}]})
        except BadReplyError:
            if has_template:  # Otherwise it is a base model, unless vLLM has a format of its own for it.
                raise
    return prompts.check_prompts(server, tokenizer, chats=bool(rendered), known=None, chat_ids=rendered)


def check_tool_parser(server: Server, reading: Reading) -> Check:
    parser = reading.tool_parser
    if not reading.chooses_tools:
        return skipped("tool-calls", f"the parser {parser} reads no answer without --enable-auto-tool-choice")
    from_template = written_answers.call_from_template(server)
    text = from_template or written_answers.call_from_table(parser)
    if text is None:
        return skipped(
            "tool-calls", f"the template writes no tool call, and the format of {parser} is not known"
        )
    source = "as the model's template writes it"
    if not from_template:
        source = "in the parser's usual format (the model's template writes none)"
    message = parse_tool_call(server, text, reading)
    if message["tool_calls"] != [[written_answers.TOOL_NAME, written_answers.ARGUMENTS]]:
        return failed(
            "tool-calls", f"the parser {parser} read the call {text!r}, {source}, as {_filled(message)}"
        )
    return passed("tool-calls", f"the parser {parser} reads a call {source}")


def check_reasoning_parser(server: Server, reading: Reading) -> Check:
    parser = reading.reasoning_parser
    text = written_answers.reasoning_text(parser)
    if text is None:
        return skipped("reasoning", f"the format of the parser {parser} is not known")
    message = parse_reasoning(server, text)
    # Some parsers leave the opening marker in the reasoning, where the template would have written it.
    if (
        written_answers.THOUGHT not in message["reasoning"]
        or message["content"].strip() != written_answers.ANSWER
    ):
        return failed("reasoning", f"the parser {parser} read {text!r} as {_filled(message)}")
    return passed("reasoning", f"the parser {parser} separates written reasoning from its answer")


def _filled(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if value}
