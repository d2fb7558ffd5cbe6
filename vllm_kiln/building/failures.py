"""Turn a failed step's log into its cause and a remedy."""

from collections.abc import Sequence

from vllm_kiln._util.cache import Log
from vllm_kiln.engine.builders import BuildJob, last_step
from vllm_kiln.engine.client import DISK_REMEDY, Engine, Image
from vllm_kiln.engine.network import no_route_remedy
from vllm_kiln.errors import BuildError, KilnError, UnavailableError, last_lines
from vllm_kiln.host.remedies import NO_ROUTE, host_remedy
from vllm_kiln.planning.steps import BuildStep, DockerfileText


def step_failure(
    subject: str, output: str, log: Log, network: str, engine: Engine, parent: Image | None
) -> KilnError:
    """`output` is the part of the log that the step itself printed."""
    whole_log = log.text()
    problem = f"{subject} failed:\n{last_lines(output)}"
    where = f"Log: {log.path}"
    remedy = DISK_REMEDY if "no space left" in whole_log.lower() else host_remedy(whole_log)
    if not remedy and network != "none" and NO_ROUTE.search(whole_log):
        remedy = no_route_remedy(network)
    if remedy:
        return UnavailableError(problem, f"{remedy}\n{where}")
    if parent is None:
        return BuildError(problem, where)
    shell = f"{engine.command} run --rm -it --user 0 --entrypoint sh {parent.reference}"
    return BuildError(problem, f"{where}\nA shell at the last good layer: {shell}")


def builder_failure(steps: Sequence[BuildStep], job: BuildJob, log: Log, engine: Engine) -> KilnError:
    """A builder ran those steps."""
    instruction, output = last_step(log.text())
    subject = "The Dockerfile"
    for step in steps:
        if isinstance(step, DockerfileText):
            line = step.block.line_of(instruction)
            if line or len(steps) == 1:
                subject = f"{step.block.file}, line {line or step.block.line}: the block {step.name}"
    parent = job.parent if len(steps) == 1 else None
    return step_failure(subject, output or log.text(), log, job.network, engine, parent)
