"""The smoke test: start the image as a user would, question it, stop it, and have witnesses judge what it said."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from vllm_kiln._util.cache import Log
from vllm_kiln._util.masking import redact
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.containers import Container, created
from vllm_kiln.evidence.records import Check, Witness, failed, failures, skipped
from vllm_kiln.host.wiring import lock_cards
from vllm_kiln.proving import known_answers, patched_files, prompts, questions
from vllm_kiln.proving.reference import compare_with_reference
from vllm_kiln.proving.server_checks import ServerChecks
from vllm_kiln.proving.setup import SmokeSetup
from vllm_kiln.proving.team_checks import name_of

CHECKS = (
    "health",
    *questions.QUESTIONS,
    "platform",
    "patches",
    "long-prompt",
    known_answers.CHECK,
    prompts.CHECK,
    "structured-output",
    "metrics",
    patched_files.CHECK,
    "healthcheck",
    "shutdown",
    "correctness",
)
# What a server is asked when it runs only to show its numbers.
_FOR_THE_NUMBERS = ("health", "platform", "top-k-top-p", "concurrency", "long-prompt", known_answers.CHECK)
_WRONG_NUMBERS = (
    "The server computes something else than the model does. Suspect a kernel, a patch, or a flag that "
    "changes the numbers (quantisation, the KV cache's dtype); `-- --dtype float32` rules out rounding."
)
_HIDDEN_BY_ROUNDING = (
    "The server computes something else than the model does, by less than bfloat16's rounding. Suspect a kernel or "
    "a patch. `-- --dtype {dtype}` repeats that part of the test."
)


@dataclass
class SmokeResult:
    server: ServerChecks
    """The first one, which had the model and the flags that were asked for."""
    checks: list[Check]
    remedies: list[str]
    has_lost_a_server: bool
    witnesses: list[Witness] = field(default_factory=list)


def run_smoke(engine: Engine, setup: SmokeSetup, log: Log) -> SmokeResult:
    result = _test_model(engine, setup, log)
    if setup.companion and not failures(result.checks):
        _add_companion(engine, setup.companion, result, log)
    problems = failures(result.checks)
    reason = f"the {problems[0].name} check failed" if problems else "there was no answer to score"
    done = {check.name for check in result.checks}
    expected = (*CHECKS, *map(name_of, setup.team_checks))
    result.checks += [skipped(name, reason) for name in expected if name not in done]
    return result


def _test_model(engine: Engine, setup: SmokeSetup, log: Log, only: Sequence[str] = ()) -> SmokeResult:
    first = serve_and_check(engine, setup, log, only)
    result = SmokeResult(first, list(first.checks), list(first.remedies), has_lost_a_server=bool(first.loss))
    if setup.why_uncompared:
        why = f"the answers of {setup.model.name} were not compared with transformers: {setup.why_uncompared}"
        result.checks.append(skipped("model-correctness", why))
        result.witnesses = _witnesses([first], is_scored=False)
        return result
    if first.loss or not first.replies:
        return result

    servers = [first]
    if first.config.dtype == "bfloat16" and setup.finer_dtype and not failures(first.checks):
        servers += _serve_in_finer_dtype(engine, setup, result, log)
    engine.site.progress.activity("scoring the answers with plain transformers")
    correctness, *finer = compare_with_reference(engine, servers, log)
    result.checks.append(correctness)
    result.checks += [check.model_copy(update={"name": setup.finer_dtype}) for check in finer]
    if _is_wrong(correctness):
        result.remedies.append(_WRONG_NUMBERS)
    elif any(_is_wrong(check) for check in result.checks if check.name == setup.finer_dtype):
        result.remedies.append(_HIDDEN_BY_ROUNDING.format(dtype=setup.finer_dtype))
    result.witnesses = _witnesses(servers, is_scored=True)
    return result


def serve_and_check(engine: Engine, setup: SmokeSetup, log: Log, only: Sequence[str] = ()) -> ServerChecks:
    progress = engine.site.progress
    with (
        lock_cards(setup.placement.hardware, setup.placement.wiring.cards, progress),
        created(engine, setup.server_launch(), keep=setup.options.keep) as container,
    ):
        try:
            server = ServerChecks(setup, container, progress)
            server.run(only)
        finally:
            log.write(container.logs())
            _collect_logs(container, setup.manifest.spec.smoke.logs, log)
            if setup.options.keep:
                progress.note(f"Kept the container {container.name}; `{engine.command} rm -f` removes it.")
    return server


def _serve_in_finer_dtype(
    engine: Engine, setup: SmokeSetup, result: SmokeResult, log: Log
) -> list[ServerChecks]:
    """bfloat16's rounding is as large as a 2% error in attention, and most of the code is the same in any dtype.

    Return the server if the reference should score it. Otherwise its verdict is added to `result`.
    """
    dtype = setup.finer_dtype
    engine.site.progress.activity(f"serving again in {dtype}")
    log.write(f"--- the server in {dtype} ---\n")
    server = serve_and_check(engine, setup.in_dtype(dtype), log, _FOR_THE_NUMBERS)
    problems = failures(server.checks)
    if not problems:
        return [server]
    if server.loss and server.loss.died and not server.replies:
        # An image need not offer that dtype. Only what it answers in it can count against it.
        result.checks.append(skipped(dtype, f"the image does not serve in {dtype}: {problems[0].detail}"))
    else:
        detail = f"{problems[0].name}: {problems[0].detail}"
        result.checks.append(failed(dtype, detail, inconclusive=problems[0].inconclusive))
        if server.loss:
            result.has_lost_a_server = True
            result.remedies += server.remedies
    return []


def _add_companion(engine: Engine, companion: SmokeSetup, result: SmokeResult, log: Log) -> None:
    """Serve a smaller model too, so that the image's model code meets the witnesses that the first model lacks."""
    name = companion.model.name
    engine.site.progress.activity(f"serving {name} too")
    log.write(f"--- the server with {name} ---\n")
    done = {check.name: check.status for check in result.checks}
    finer_dtype = companion.finer_dtype
    if done.get(finer_dtype) == "passed":
        companion = companion.in_dtype(finer_dtype)  # The reference has judged the usual dtype already.
    other = _test_model(engine, companion, log, ("health", *questions.QUESTIONS, *_FOR_THE_NUMBERS[1:]))
    if companion.companion and not failures(other.checks):
        _add_companion(engine, companion.companion, other, log)

    result.remedies += other.remedies
    result.witnesses += other.witnesses
    result.has_lost_a_server |= other.has_lost_a_server
    wanted = {known_answers.CHECK, "correctness", finer_dtype} - done.keys()
    checks = [check for check in other.checks if check.name in wanted]
    problems = failures(other.checks)
    if problems and not failures(checks):
        detail = f"{problems[0].name}: {problems[0].detail}"
        checks = [failed(known_answers.CHECK, detail, inconclusive=problems[0].inconclusive)]
    result.checks += [check.model_copy(update={"detail": f"with {name}: {check.detail}"}) for check in checks]


def _witnesses(servers: Sequence[ServerChecks], *, is_scored: bool) -> list[Witness]:
    """Those that judged the model. They count only if every check has passed."""
    first = servers[0]
    model = first.setup.model.name
    dtypes = [server.config.dtype or "" for server in servers]
    witnesses = []
    if first.setup.has_known_answers:
        witnesses.append(Witness(model=model, witness="known-answers", dtypes=dtypes))
    if first.has_compared_tokenizer:
        witnesses.append(Witness(model=model, witness="tokenizer"))
    if is_scored:
        witnesses.append(Witness(model=model, witness="transformers", dtypes=dtypes))
    return witnesses


def _is_wrong(check: Check) -> bool:
    return check.status == "failed" and not check.inconclusive


def _collect_logs(container: Container, paths: Sequence[str], log: Log) -> None:
    """Copy files and folders into a folder named after the log. A path that is absent is no fault."""
    for path in paths:
        for name, content in container.read_tree(path):
            parts = [part for part in PurePosixPath(name).parts if part.strip("/") not in ("", "..")]
            copy = Path(log.path.with_suffix(""), *parts)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(redact(content.decode(errors="replace")), encoding="utf-8")
