"""Collect from a device all that decides its lock."""

from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from vllm_kiln._util.files import file_sha256
from vllm_kiln._util.platforms import Platform
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.requirements import Direct, Requirements
from vllm_kiln.devices.schema import Step
from vllm_kiln.devices.values import (
    is_local_wheel,
    package_name,
    read_requirements_file,
)
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.locking.direct_packages import direct_input
from vllm_kiln.locking.lock_file import (
    DirectInput,
    LockInputs,
    StepInput,
)
from vllm_kiln.locking.locked_model import model_input
from vllm_kiln.locking.tree_on_wheel import build_digest
from vllm_kiln.locking.vllm_source import vllm_requirements
from vllm_kiln.site.site import Site


def local_files(device: Device) -> list[Path]:
    return _wheels([*device.spec.python.packages, *(step.package for step in device.spec.steps)])


def _wheels(entries: Sequence[str]) -> list[Path]:
    return [Path(entry) for entry in entries if is_local_wheel(entry)]


def direct_packages(device: Device) -> list[tuple[DirectInput, Direct]]:
    """Those that are named by their place. A local wheel needs less, and is kept apart."""
    found = []
    for entry in device.spec.python.packages:
        direct = None if is_local_wheel(entry) else Direct.of(entry)
        if direct:
            found.append((direct_input(direct, device.files), direct))
    return sorted(found, key=lambda pair: pair[0].origin)


def requirements_files(device: Device) -> list[Requirements]:
    return [read_requirements_file(file, Path("/")) for file in map(Path, device.spec.python.requirements)]


def _step_input(number: int, step: Step) -> StepInput:
    if step.package.endswith(".whl"):
        return StepInput(number=number, wheel=_local_wheel(Path(step.package)), no_deps=step.no_deps)
    return StepInput(number=number, requirement=step.package, no_deps=step.no_deps)


def lock_inputs(device: Device, platform: Platform, site: Site) -> LockInputs:
    spec = device.spec
    source = spec.vllm.source
    tree = Path(source.path) if not isinstance(source, str) and source.path else None
    builds_vllm = source == "sdist" or (spec.vllm.has_source_tree and not device.has_tree_on_wheel)
    steps = [_step_input(number, step) for number, step in enumerate(spec.steps, 1) if not step.script]
    may_build = builds_vllm or any(not step.wheel for step in steps)
    needs = vllm_requirements(tree, str(tree)) if tree else Requirements()
    from_index = [entry for entry in spec.python.packages if not Direct.of(entry)]
    own_lines = [Requirement(entry) for entry in from_index if package_name(entry) == "vllm"]
    return LockInputs(
        platform=str(platform),
        conda=[] if spec.base.image else sorted(spec.base.conda),
        vllm_version=spec.vllm.version,
        vllm_source=source if isinstance(source, str) else "tree",
        vllm_commit=spec.vllm.commit,
        vllm_pin=device.source_pin,
        vllm_native_code=_native_code(device, tree),
        vllm_requirements=needs.wanted,
        vllm_constraints=needs.constraints,
        build_packages=sorted(spec.vllm.build_packages) if may_build else [],
        packages=sorted(entry for entry in from_index if package_name(entry) != "vllm"),
        direct=[wanted for wanted, _ in direct_packages(device)],
        vllm_extras=sorted({canonicalize_name(extra) for line in own_lines for extra in line.extras}),
        constraints=sorted(spec.python.constraints),
        hashes=_allowed_hashes(device, from_index),
        model=model_input(spec.serve.model, site),
        local_wheels=sorted(map(_local_wheel, _wheels(spec.python.packages)), key=lambda wheel: wheel.name),
        steps=steps,
        conflicts=sorted(spec.python.conflicts),
        exclude=sorted(spec.python.exclude),
        forbidden=sorted(spec.python.forbidden),
        protected=sorted(spec.python.protected),
        released_before=spec.python.released_before,
    )


def _native_code(device: Device, tree: Path | None) -> str:
    if not (tree and device.has_tree_on_wheel):
        return ""
    if device.source_pin:
        return device.source_pin.partition("@")[2]
    return build_digest(tree) if tree.is_dir() else file_sha256(tree)


def _allowed_hashes(device: Device, from_index: Sequence[str]) -> dict[str, list[str]]:
    hashes = {}
    for file in requirements_files(device):
        names = {package_name(entry) for entry in file.wanted if entry in from_index}
        for name in names & file.hashes.keys():
            hashes[name] = sorted(file.hashes[name])
    return hashes


def _local_wheel(path: Path) -> LockedFile:
    name, version, _, _ = parse_wheel_filename(path.name)
    return LockedFile(name=name, version=str(version), file=path.name, sha256=file_sha256(path))
