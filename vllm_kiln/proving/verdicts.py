"""Judge everything that needs no reference."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from vllm_kiln._util.tables import Record
from vllm_kiln.evidence.records import Check, failed, passed, skipped
from vllm_kiln.proving.questions import Reply

ROLES = ("front-end", "engine-core", "worker")
CPU_PLATFORM = "vllm.platforms.cpu.CpuPlatform"
STOP_SECONDS = 10  # What `docker stop` allows before it kills.
_ENDED_BY_SIGTERM = 143


class EngineConfig(Record):
    dtype: str | None = None
    block_size: int | None = None
    max_model_len: int | None = None
    tensor_parallel_size: int | None = None
    device_type: str | None = None


class PatchState(Record):
    state: str
    detail: str = ""


class OperatorUse(Record):
    calls: int
    source: str
    """The file that registered its kernel."""
    library: str = ""


class ServedModel(Record):
    architectures: list[str]
    served_by: str
    """The class that vLLM chose."""
    modules: list[str]
    """Those that define the classes of its layers."""


class ProcessReport(Record):
    pid: int
    roles: list[str]
    platform: str | None = None
    config: EngineConfig | None = None
    patches: dict[str, PatchState] = {}
    patch_processes: dict[str, list[str]] = {}  # The roles that need each patch.
    operators: dict[str, OperatorUse] = {}
    open_nodes: list[str] = []
    imported: list[str] | None = None  # Those of the watched modules that the process has imported.
    model: ServedModel | None = None


def engine_config(processes: Sequence[ProcessReport]) -> EngineConfig:
    """Merge what the processes say. A worker has the last word, because it settles the block size."""
    settings = {}
    for process in sorted(processes, key=lambda process: "worker" in process.roles):
        if process.config:
            settings.update(process.config.model_dump(exclude_none=True))
    if "dtype" in settings:
        settings["dtype"] = settings["dtype"].removeprefix("torch.")
    return EngineConfig(**settings)


def judge_platform(
    processes: Sequence[ProcessReport], expected: str, *, on_card: bool = False, nodes: Sequence[str] = ()
) -> Check:
    """`expected` is a glob. `nodes` are the card's, for a platform that is the same in its CPU mode."""
    reported = {role for process in processes for role in process.roles}
    silent = [role for role in ROLES if role not in reported]
    if silent:
        return failed("platform", f"no report from: {', '.join(silent)}. The plugin did not run there")
    serving = [process for process in processes if process.roles]
    expected = expected or serving[0].platform or "a named platform"
    for process in serving:
        if not fnmatchcase(process.platform or "", expected):
            where = " and ".join(process.roles)
            return failed("platform", f"the {where} runs on {process.platform}, not {expected}")
    found = serving[0].platform
    if on_card and (found == CPU_PLATFORM or (engine_config(serving).device_type == "cpu" and not nodes)):
        return failed("platform", f"the server was given an accelerator, but computes on the CPU ({found})")
    for worker in _workers(serving):
        if nodes and not _has_opened(worker, nodes):
            return failed(
                "platform", f"{found} may be in its CPU mode: a worker has not opened {' or '.join(nodes)}"
            )
    return passed("platform", f"{found} in the front end, engine core and worker")


def _workers(processes: Sequence[ProcessReport]) -> list[ProcessReport]:
    return [process for process in processes if "worker" in process.roles]


def _has_opened(process: ProcessReport, nodes: Sequence[str]) -> bool:
    opened = map(PurePosixPath, process.open_nodes)
    return any(path.is_relative_to(node) for path in opened for node in nodes)


def judge_operators(processes: Sequence[ProcessReport], wanted: Sequence[str]) -> Check:
    uses = [(name, worker.operators.get(name)) for worker in _workers(processes) for name in wanted]
    found = []
    for name, use in uses:
        if use is None or not use.calls:
            return failed("operators", f"{name} did not run in the worker's first step")
        if not use.source.endswith((".cpp", ".cc", ".cu")):
            return failed(
                "operators", f"{name} is no compiled kernel: it comes from {use.source or 'nowhere'}"
            )
        into = f" into {use.library}" if use.library else ""
        found.append(f"{name} ran {use.calls} times, compiled from {use.source}{into}")
    if not found:
        return failed("operators", "no worker reported")
    return passed("operators", f"in the worker's first step, {'; '.join(dict.fromkeys(found))}")


def judge_replies(name: str, replies: Sequence[Reply]) -> Check:
    tokens = sum(len(reply.steps) for reply in replies)
    if len(replies) == 1:
        return passed(name, f"{tokens} tokens: {replies[0].text!r}")
    if replies[0].question.filtered or not replies[0].question.sampled:
        return passed(name, f"{len(replies)} requests at once, {tokens} tokens")
    # Requests with a seed and without take different paths through the sampler.
    for seeded, kind in ((True, "different seeds"), (False, "no seed")):
        texts = [reply.text for reply in replies if (reply.question.seed is not None) == seeded]
        if len(texts) > 1 and len(set(texts)) == 1:
            return failed(name, f"samples with {kind} are all {texts[0]!r}")
    return passed(name, f"{len({reply.text for reply in replies})} different texts in {len(replies)} samples")


def judge_long_prompts(replies: Sequence[Reply], block_size: int) -> Check:
    shortest = min(reply.prompt_tokens for reply in replies)
    verdict = passed if shortest > block_size else failed
    return verdict("long-prompt", f"prompts of {shortest} tokens or more, in cache blocks of {block_size}")


def judge_stop(exit_code: int | None, seconds: float) -> Check:
    if exit_code is None:
        return failed(
            "shutdown", f"still running {STOP_SECONDS} s after SIGTERM, so `docker stop` would kill it"
        )
    verdict = passed if exit_code in (0, _ENDED_BY_SIGTERM) else failed
    return verdict("shutdown", f"exit code {exit_code}, {seconds:.1f} s after SIGTERM")


def judge_patches(processes: Sequence[ProcessReport], declared: Sequence[str]) -> Check:
    serving = [process for process in processes if process.roles]
    names = dict.fromkeys([*declared, *(name for process in serving for name in process.patches)])
    problems = [problem for name in names for problem in _patch_problems(name, serving)]
    if problems:
        return failed("patches", "; ".join(dict.fromkeys(problems)))
    if not names:
        return skipped("patches", "the image has no runtime patches")
    return passed("patches", "; ".join(_patch_outcome(name, serving) for name in names))


def applied_patches(processes: Sequence[ProcessReport]) -> list[str]:
    applied: set[str] = set()
    for process in processes:
        applied.update(name for name, patch in process.patches.items() if patch.state == "applied")
    return sorted(applied)


def _patch_problems(name: str, processes: Sequence[ProcessReport]) -> list[str]:
    needed = {role for process in processes for role in process.patch_processes.get(name, ())}
    silent = needed.difference(*(process.roles for process in processes))
    problems = [f"{name}: no report from the {role}" for role in sorted(silent)]
    for process in processes:
        where = " and ".join(process.roles)
        patch = process.patches.get(name)
        acceptable = ["applied", "not-needed"]
        if needed.isdisjoint(process.roles):
            acceptable.append("armed")
        if patch is None or name not in process.patch_processes:
            problems.append(f"{name} is missing from the report of the {where}")
        elif patch.state not in acceptable:
            problems.append(f"{name} is {patch.state} in the {where} ({patch.detail})")
    return problems if processes else [f"{name}: no process reported"]


def _patch_outcome(name: str, processes: Sequence[ProcessReport]) -> str:
    states = [(process.patches[name], process.roles) for process in processes]
    ran = {role for patch, roles in states if patch.state == "applied" for role in roles}
    if ran:
        return f"{name} applied in {', '.join(role for role in ROLES if role in ran)}"
    patch = max((patch for patch, _ in states), key=lambda patch: patch.state == "not-needed")
    return f"{name} ran nowhere ({patch.state}: {patch.detail})"
