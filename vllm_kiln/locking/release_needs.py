"""What a vLLM release says of the stack beneath it: its Python, its PyTorch, and the tools that build it."""

import email
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_kiln._util.platforms import Platform
from vllm_kiln._util.user_files import tomllib
from vllm_kiln.devices.requirements import read_requirements
from vllm_kiln.devices.values import package_name
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.extras import marker_values, vllm_release
from vllm_kiln.locking.lock_file import BaseContents, LockInputs
from vllm_kiln.locking.python_files import lock_offer, source_release
from vllm_kiln.locking.requirements_of_files import requirements_in
from vllm_kiln.locking.vllm_source import (
    common_requirements,
    reading_source,
    vllm_requirements,
    wheel_metadata,
)

# Only compiling kernels needs these. A device that compiles them lists its own tools.
_FOR_COMPILING = ("cmake", "ninja", "torch")
# It makes the stubs of an optional gRPC server, and crashes in a process that has loaded conda's PyTorch.
_LEFT_OUT = (*_FOR_COMPILING, "grpcio-tools")


@dataclass(frozen=True)
class ReleaseNeeds:
    python: str = ""
    on_cpu: list[str] = field(default_factory=list)
    """What it asks for on a CPU, with markers."""
    to_build: list[str] = field(default_factory=list)
    everywhere: list[str] = field(default_factory=list)
    """What it asks for on any device."""

    def torch(self, platform: Platform) -> str:
        """The one version that it asks for, or nothing."""
        host = {"platform_machine": platform.machine, "platform_system": "Linux", "sys_platform": "linux"}
        for line in map(Requirement, self.on_cpu):
            if canonicalize_name(line.name) != "torch":
                continue
            if line.marker and not line.marker.evaluate(host):
                continue
            for bound in line.specifier:
                if bound.operator == "==" and "*" not in bound.version:
                    return Version(bound.version).public
        return ""

    def pins_for(self, requirements: Iterable[str]) -> list[str]:
        """The release's own lines for those of the requirements that name no version."""
        left_open = {package_name(line) for line in requirements if not Requirement(line).specifier}
        pins = [line for line in map(Requirement, self.on_cpu) if line.specifier]
        for pin in pins:
            pin.extras = set()
        return [str(pin) for pin in pins if canonicalize_name(pin.name) in left_open]


def release_needs(source: Path, name: str) -> ReleaseNeeds:
    """Read them from a wheel, a source archive or a tree."""
    if name.endswith(".whl"):
        wanted = vllm_requirements(source, name).wanted
        return ReleaseNeeds(wheel_metadata(source).get("Requires-Python", ""), wanted, [], wanted)
    with reading_source(source, name) as text_of:
        try:
            project = tomllib.loads(text_of("pyproject.toml") or "")
            tools = project.get("build-system", {}).get("requires", [])
            to_build = [line for line in tools if package_name(line) not in _LEFT_OUT]
        except ValueError as error:
            raise UsageError(f"{name}/pyproject.toml cannot be read: {error}", "Correct it.") from None
        python = project.get("project", {}).get("requires-python")
        python = python or email.message_from_string(text_of("PKG-INFO") or "").get("Requires-Python", "")
        return ReleaseNeeds(
            python, _needs_on("cpu", text_of, name), to_build, common_requirements(text_of, name).wanted
        )


def requirements_of_extras(
    inputs: LockInputs, vllm: LockedFile | None, base: BaseContents, sources: Packages
) -> list[str]:
    """What `vllm[EXTRA]` adds."""
    wanted = []
    host = marker_values(inputs.platform, base.python)
    for line in map(Requirement, requirements_in(vllm_release(inputs, vllm, sources), sources)):
        marker = line.marker
        if not marker or "extra" not in str(marker):
            continue
        if any(marker.evaluate(host | {"extra": extra}) for extra in inputs.vllm_extras):
            line.marker = None
            wanted.append(str(line))
    return wanted


def requirements_without_cuda(wheel: Path, version: str, sources: Packages) -> list[str]:
    """A wheel mixes CUDA's requirements with the rest. The nearest source release tells them apart."""
    archives = {}
    for release, files in sources.releases("vllm").items():
        offer = source_release(files)
        if offer:
            archives[release] = offer
    if not archives:
        raise UsageError(
            "No configured index has a source archive of vLLM.",
            'Name one that has in kiln.toml, or install the wheel as it is: vllm.source = "wheel".',
        )
    older = [release for release in archives if release <= Version(version)]
    nearest = max(older, default=min(archives))
    archive = lock_offer("vllm", str(nearest), archives[nearest], sources)
    sources.fetch([archive])
    common = set(map(package_name, vllm_requirements(sources.path(archive.sha256), archive.file).wanted))
    with reading_source(sources.path(archive.sha256), archive.file) as text_of:
        cuda_only = set(map(package_name, _needs_on("cuda", text_of, archive.file))) - common
    wanted = wheel_metadata(wheel).get_all("Requires-Dist", [])
    return [line for line in wanted if package_name(line) not in cuda_only and "extra ==" not in line]


def _needs_on(target: str, text_of: Callable[[str], str | None], name: str) -> list[str]:
    for file in (f"requirements/{target}.txt", f"requirements-{target}.txt"):  # The second, before 0.8.
        if text_of(file) is not None:
            return read_requirements(file, text_of, name).wanted
    return []
