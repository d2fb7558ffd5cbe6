"""Choose the smaller models that are served beside the one that was asked for.

The chain ends at the pinned model, so the image's model code always meets the known answers.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.plugin import serve_flags
from vllm_kiln.building.manifest import DEVICE_FILE
from vllm_kiln.downloads.models import Model, fetch_model
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.errors import UnavailableError
from vllm_kiln.host.machine import Machine
from vllm_kiln.proving.injecting import INJECTED_HOME
from vllm_kiln.proving.known_answers import known_answers
from vllm_kiln.proving.placement import on_the_cpu
from vllm_kiln.proving.setup import SmokeSetup
from vllm_kiln.site.site import Site

# These choose how the hardware is used, whatever the model. Any other flag may suit only the device's own model.
_HARDWARE_FLAGS = {
    "additional-config",
    "async-scheduling",
    "attention-backend",
    "attention-config",
    "block-size",
    "compilation-config",
    "device",
    "dtype",
    "enable-chunked-prefill",
    "enable-prefix-caching",
    "enforce-eager",
    "gpu-memory-utilization",
    "kv-cache-memory-bytes",
    "max-num-seqs",
    "model-impl",
    "num-gpu-blocks-override",
    "optimization-level",
    "swap-space",
    "worker-cls",
}
_SHORT_CONTEXT = ("--max-model-len", "512")


def with_companions(engine: Engine, setup: SmokeSetup, machine: Machine) -> SmokeSetup:
    setup = replace(setup, why_uncompared=setup.obstacle_to_reference(machine.free_memory()))
    if setup.has_known_answers:
        return replace(setup, why_uncompared="")
    smoke_model = fetch_model(setup.placement.own_model(setup.manifest), engine.site)
    if smoke_model.revision != setup.model.revision:
        smoke_arguments = setup.manifest.spec.smoke.args  # They were written for that model.
        companion = with_other_model(engine, setup, smoke_model, smoke_arguments)
        return replace(setup, companion=with_companions(engine, companion, machine))
    if setup.placement.wiring.cards and setup.manifest.spec.smoke.card_model:
        # A device names another model for its card because the card cannot run the usual one.
        placement = on_the_cpu(setup.manifest, machine)
        companion = replace(setup, placement=placement)
    else:
        companion = setup
    smoke_arguments = _for_any_model(setup.manifest.spec.smoke.args)
    return replace(
        setup, companion=with_other_model(engine, companion, _pinned_model(engine.site), smoke_arguments)
    )


def _pinned_model(site: Site) -> Model:
    stored = known_answers()
    try:
        return fetch_model(stored.pinned_name, site)
    except UnavailableError as error:
        raise UnavailableError(
            f"Every test also serves {stored.model}, whose answers are known. {error.problem}",
            f"{error.remedy}\nOr set smoke.model to a folder that contains a copy of {stored.pinned_name}.".strip(),
        ) from None


def with_other_model(
    engine: Engine, setup: SmokeSetup, model: Model, smoke_arguments: Sequence[str]
) -> SmokeSetup:
    """The same test with another model, and without what only the first one can take."""
    serve_arguments = _for_any_model(setup.manifest.spec.serve.args)
    typed = _for_any_model(setup.options.vllm_arguments)
    return replace(
        setup,
        model=model,
        manifest=setup.manifest.with_arguments(serve=serve_arguments, smoke=smoke_arguments),
        options=setup.options.model_copy(update={"vllm_arguments": typed, "keep": False}),
        placement=replace(setup.placement, arguments=_for_any_model(setup.placement.arguments)),
        replaced_files=_device_file_with(engine, setup, serve_arguments),
        team_checks=(),
        traits_in_image=None,
        patched_files=(),
        why_uncompared="",
    )


def hardware_flags(arguments: Sequence[str]) -> tuple[str, ...]:
    kept: list[str] = []
    for option in serve_flags.split(arguments).options:
        if option.name in _HARDWARE_FLAGS:
            kept += option.words
    return tuple(kept)


def _for_any_model(arguments: Sequence[str]) -> tuple[str, ...]:
    # Where a context is limited, the model's own limit may not fit in the cache.
    is_limited = serve_flags.split(arguments).has("max-model-len")
    return hardware_flags(arguments) + (_SHORT_CONTEXT if is_limited else ())


def _device_file_with(engine: Engine, setup: SmokeSetup, serve_arguments: Sequence[str]) -> dict[str, Path]:
    """The entrypoint adds the flags of the image's device file, and no argument can take one away."""
    if tuple(serve_arguments) == setup.manifest.spec.serve.args:
        return dict(setup.replaced_files)
    if setup.manifest.lent:
        path = f"{INJECTED_HOME}/device.json"
        content = (setup.injection.files[INJECTED_HOME] / "device.json").read_bytes()
    else:
        path = DEVICE_FILE
        content = read_image_file(engine, setup.image_id, path) or b""
    document = json.loads(content)
    document["spec"]["serve"]["args"] = list(serve_arguments)
    copy = engine.site.cache.folder("injections") / f"{value_sha256(document)[:16]}.json"
    write_atomically(copy, json.dumps(document))
    return {path: copy}
