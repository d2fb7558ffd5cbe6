"""Have a builder run a block of the user's template, and keep what it changed.

The builder's own layers have the times of this build. So the image that it gives is compared with its parent, and the
difference is written as any other step's is.
"""

import tempfile
import uuid
from dataclasses import replace

from vllm_kiln._util.cache import Log
from vllm_kiln.building.capturing import SCRATCH, capture, capture_call, capturing_launch, failure_of
from vllm_kiln.building.failures import builder_failure, step_failure
from vllm_kiln.engine.builders import BuildJob, choose_builder, run_job
from vllm_kiln.engine.client import OUR_LABEL, Engine, Image
from vllm_kiln.engine.containers import created
from vllm_kiln.engine.network import network_settings
from vllm_kiln.oci.images import Configuration
from vllm_kiln.oci.layers import Layer
from vllm_kiln.oci.store import StepResult
from vllm_kiln.planning.context import write_tar
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.steps import EVERYWHERE, DockerfileText

_BUILDERS_LABELS = (OUR_LABEL, "io.buildah.version")


def run_block(
    engine: Engine, plan: Plan, step: DockerfileText, parent: Image, *, no_cache: bool
) -> StepResult:
    builder = choose_builder(engine, "auto")
    network, proxies = network_settings(engine.site)
    dockerfile = f"FROM {builder.name_of(parent)}\n{step.block.text}"
    tag = f"vllm-kiln/layer:{step.name}-{uuid.uuid4().hex[:12]}"
    with tempfile.TemporaryFile() as context, engine.temporary("tag", tag):
        write_tar({"Dockerfile": dockerfile.encode()}, context)
        job = BuildJob(context, parent, tag, str(plan.platform), network, {}, no_cache, proxies, {})
        built, log = run_job(builder, job, plan.device.name, step.name)
        if built is None:
            raise builder_failure([step], job, log, engine)
        layers = [] if built.layers == parent.layers else _changes(engine, step, parent, built, log)
    configuration = Configuration.model_validate(dict(built.config))
    labels = {name: value for name, value in configuration.labels.items() if name not in _BUILDERS_LABELS}
    return StepResult(layers=layers, configuration=configuration.but(labels=labels))


def _changes(engine: Engine, step: DockerfileText, parent: Image, built: Image, log: Log) -> list[Layer]:
    with engine.site.cache.scratch() as folder:
        snapshot = f"{SCRATCH}/before.json"
        calls = [capture_call(["python"], "before", snapshot, *EVERYWHERE), f"cat {snapshot} >&3"]
        with (
            created(engine, capturing_launch(parent, calls, folder / "capture")) as container,
            log.lines() as write_to_log,
            (folder / "before.json").open("wb") as before,
        ):
            before.writelines(container.stream(write_to_log))
            failure = failure_of(container)
        if failure:
            subject = f"Listing the files below the block {step.name}, with the image's `python`,"
            raise step_failure(subject, f"{log.text()}\n{failure}", log, "none", engine, parent)

        calls = [capture_call(["python"], "after", "/inputs/before.json", "none")]
        launch = capturing_launch(built, calls, folder / "capture")
        launch = replace(launch, mounts={**launch.mounts, "/inputs/before.json": folder / "before.json"})
        captured = capture(engine, launch, step.name, log)
    if captured.failure:
        subject = f"Reading what the block {step.name} changed, with the image's `python`,"
        raise step_failure(subject, log.text(), log, "none", engine, parent)
    return captured.layers
