"""The plan of an image: its layers, with the lock once that is known, and the hash of it all."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.platforms import Platform
from vllm_kiln.devices.catalog import Device
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import Lock, LockInputs
from vllm_kiln.planning.choices import refuse_open_choices
from vllm_kiln.planning.context import identity
from vllm_kiln.planning.dockerfile import render_template
from vllm_kiln.planning.layers import (
    ON_BASE_PYTHON,
    Download,
    Layer,
    Recipe,
    download_layout,
    package_layout,
    with_lock_recorded,
)
from vllm_kiln.planning.stacking import stacked
from vllm_kiln.planning.team_dockerfile import TeamDockerfile
from vllm_kiln.planning.trimming import UNTRIMMED, named_below
from vllm_kiln.site.site import Site


@dataclass(frozen=True)
class Plan:
    """An image's layers, as data. The Dockerfile is printed from them."""

    device: Device
    platform: Platform
    layers: tuple[Layer, ...]
    notices: tuple[str, ...] = ()
    """What the user should know. Nothing that the device asks for is missing from the image."""
    stand_in: "Plan | None" = None
    """What a rehearsal builds as its base."""
    lock: Lock | None = None
    team_dockerfile: TeamDockerfile | None = None

    @property
    def document(self) -> dict[str, Any]:
        """What the image will say about itself."""
        (content,) = (layer.files["device.json"] for layer in self.layers if layer.describes_image)
        return dict(json.loads(cast(bytes, content)))

    @property
    def base_image(self) -> str:
        return self.device.base_image(self.platform)

    @property
    def downloads_packages(self) -> bool:
        return any(layer.downloads_from for layer in self.layers)

    @property
    def dockerfile(self) -> str:
        """In the form that any builder takes."""
        return self.printed(mounts=False)

    def printed(self, *, mounts: bool) -> str:
        """With `mounts` it needs BuildKit. It then gives the same files, and writes each only once."""
        parent = "${BASE_IMAGE}" if self.base_image else "${OS_IMAGE}"
        return print_layers(self.layers, parent, mounts=mounts, plan=self)

    def locker(self, site: Site) -> Locker:
        return Locker(self.device, self.platform, site)

    def with_lock(self, lock: Lock, downloads: Mapping[str, Mapping[str, Download]] | None = None) -> "Plan":
        """Give each layer its packages. The image keeps the lock itself, for its SBOM and for hotfixes."""
        laid_out = lock if self.device.adds_packages else lock.model_copy(update={"stacking": None})
        inherited = self.device.inherited_trims
        restored = package_layout(named_below(laid_out, inherited), laid_out)
        layout = downloads or {**download_layout(laid_out), UNTRIMMED: restored}
        layers = (
            replace(
                layer,
                downloads=layout.get(layer.downloads_from, {}),
                files=with_lock_recorded(layer.files, lock) if layer.describes_image else layer.files,
            )
            for layer in stacked(self.layers, laid_out, inherited)
        )
        return replace(self, layers=tuple(layers), lock=lock)


def plan_image(device: Device, platform: Platform) -> Plan:
    recipe = Recipe(device, platform)
    layers, stand_in = recipe.layers(), plan_image(device.stand_in, platform) if device.stand_in else None
    if stand_in:
        # It stops where a vendor's image does: with vLLM unpatched, or before vLLM if the recipe installs that.
        end = "patches" if device.spec.vllm.source == "base" else "dependencies"
        names = [layer.name for layer in stand_in.layers]
        stand_in = replace(stand_in, layers=stand_in.layers[: names.index(end)])
    dockerfile = TeamDockerfile.of(device.spec.base) if device.spec.base.dockerfile else None
    refuse_open_choices(device, device.base_image(platform), dockerfile)
    return Plan(device, platform, layers, (*device.notices, *recipe.notices), stand_in, None, dockerfile)


def plan_hotfix(plan: Plan, document: Mapping[str, Any], *, adds_packages: bool) -> Plan:
    """The layers that go on top of a release, which will then describe itself by `document`."""
    recipe = Recipe(plan.device, plan.platform)
    return Plan(plan.device, plan.platform, recipe.hotfix_layers(document, adds_packages=adds_packages))


def print_layers(layers: Sequence[Layer], parent: str, *, mounts: bool, plan: Plan | None = None) -> str:
    values = {"layers": layers, "parent": parent, "mounts": mounts, "run_base_python": ON_BASE_PYTHON}
    return render_template("Dockerfile.j2", plan=plan, **values)


def layer_inputs(layers: Sequence[Layer]) -> dict[str, str]:
    """All that these layers are made from, by name. It is the same for either builder."""
    texts = [print_layers(layers, "parent", mounts=mounts) for mounts in (False, True)]
    inputs = {"its instructions": value_sha256(texts)}
    for layer in layers:
        inputs |= {f"{layer.name}/{file.name}": file.sha256 for file in layer.model_files}
        inputs |= {f"{layer.name}/{name}": identity(file) for name, file in layer.files.items()}
        inputs |= {f"downloads/{layer.name}/{name}": it.identity for name, it in layer.downloads.items()}
    return inputs


def input_hash(plan: Plan, wanted: LockInputs, lock: Lock | None, base: str) -> str:
    """One hash of all that a build is given, which is the same on every machine. `plan` has no lock yet."""
    system = [file.sha256 for file in lock.system.files] if lock and lock.system else []
    locked = lock.digest if lock and not wanted.adds_nothing else system
    start = [plan.base_image, plan.device.spec.base.os_image, base]
    return value_sha256([layer_inputs(plan.layers), wanted.model_dump(mode="json"), locked, start])


def current_input_hash(plan: Plan, site: Site) -> str:
    """What a build would record if it started now. This needs no engine or network."""
    locker = plan.locker(site)
    state, pin = locker.state(), locker.base_pin()
    base = current_input_hash(plan.stand_in, site) if plan.stand_in else pin.digest if pin else ""
    base = plan.team_dockerfile.identity if plan.team_dockerfile else base
    return input_hash(plan, state.inputs, state.lock, base)
