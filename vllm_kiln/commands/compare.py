"""Find the two images of a `compare`, and serve them side by side."""

from dataclasses import dataclass, replace

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln._util.user_files import user_path
from vllm_kiln.building.manifest import NotOursError, read_manifest
from vllm_kiln.commands.credentials import login_of
from vllm_kiln.commands.options import CompareOptions
from vllm_kiln.commands.outputs import page_on_failure, save_page
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.comparing.compare import Match
from vllm_kiln.comparing.contenders import contender
from vllm_kiln.comparing.models import choose_setups
from vllm_kiln.comparing.prompts import BUILT_IN, PromptSet, read_prompts
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.variants import with_keys
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence.comparisons import Comparison
from vllm_kiln.proving.history import History
from vllm_kiln.proving.placement import SmokeOptions
from vllm_kiln.publishing.registry_tags import image_to_test
from vllm_kiln.registry.access import Login


@dataclass(frozen=True)
class Terms:
    """What both images are given."""

    options: SmokeOptions
    prompt_set: PromptSet
    no_weights: bool = False
    device: Device | None = None
    """For an image that we did not build."""


def compare(workspace: Workspace, old: str, new: str, options: CompareOptions) -> Comparison:
    with page_on_failure(options.html, workspace):
        comparison = _compare(workspace, old, new, options)
    save_page(options.html, workspace=workspace, comparison=comparison)
    return comparison


def _compare(workspace: Workspace, old: str, new: str, options: CompareOptions) -> Comparison:
    redact_arguments(list(options.vllm_arguments))
    given = options.model_dump(include={"model", "timeout", "cards", "vllm_arguments"})
    device = workspace.catalog.one(options.device) if options.device else None
    terms = Terms(SmokeOptions(**given), prompts_in(options.prompts), options.no_weights, device)
    login = login_of(options)
    engine = connect(workspace.site)
    workspace.progress.timings.clear()
    old_image, new_image = (find_image(workspace, engine, name, login) for name in (old, new))
    return (
        prepare_match(workspace, engine, old_image, new_image, terms).run().accepting(options.accept_change)
    )


def prompts_in(file: str) -> PromptSet:
    return read_prompts(user_path(file)) if file else BUILT_IN


def find_image(workspace: Workspace, engine: Engine, name: str, login: Login | None) -> Image:
    """A device's name means its last build."""
    device = workspace.find_device(name)
    if device is None:
        return image_to_test(engine, name, login)
    build = History(workspace.cache).last_build(device)
    image = engine.find(build.evidence.id) if build and build.evidence.id else None
    if build is None or image is None:
        raise UsageError(
            f"The device {device.name} has no finished build on this engine.",
            f"Run `build --device {device.name}` first, or name an image.",
        )
    return replace(image, reference=build.evidence.image)


def prepare_match(workspace: Workspace, engine: Engine, old: Image, new: Image, terms: Terms) -> Match:
    device = terms.device or _device_for_a_foreign_image(workspace, engine, old, new)
    old_side = contender(engine, "old", old, terms.options, device)
    new_side = contender(engine, "new", new, terms.options, device)
    setups = choose_setups(engine, old_side, new_side, terms.options.model, no_weights=terms.no_weights)
    return Match(engine, old_side, new_side, setups, terms.prompt_set)


def _device_for_a_foreign_image(workspace: Workspace, engine: Engine, *images: Image) -> Device | None:
    """It runs on the same hardware as the image of ours that it is compared with, but keeps its own flags."""
    names = []
    for image in images:
        try:
            names.append(read_manifest(engine, image).device)
        except NotOursError:
            continue
    device = workspace.find_device(names[0]) if len(names) == 1 else None
    return with_keys(device, "serve", args=[]) if device else None
