"""The jobs that each device needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_kiln.devices.catalog import Device
from vllm_kiln.evidence import Level, top_level
from vllm_kiln.locking.device_locks import with_local_source
from vllm_kiln.platforms import Platform, parse_platform
from vllm_kiln.progress import Progress
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.rendering.input_hash import input_hash
from vllm_kiln.rendering.plan import plan_image
from vllm_kiln.site.settings import Site

_HOSTED_RUNNERS = {
    "github": {"amd64": ["ubuntu-24.04"], "arm64": ["ubuntu-24.04-arm"]},
    "gitlab": {"amd64": [], "arm64": ["arm64"]},
}
_OWN_RUNNER = {"github": ["self-hosted"], "gitlab": []}


@dataclass(frozen=True)
class Build:
    platform: str
    runner: list[str]
    card_runner: list[str]
    inputs: str
    candidate: str


@dataclass(frozen=True)
class Entry:
    """One device. Its platforms are released together, so they are built together."""

    device: str
    level: Level
    runner: list[str]
    builds: list[Build]
    candidates: str
    """The tags to promote, with spaces between them."""
    redistributable: bool


def matrix_entry(device: Device, service: str, site: Site, progress: Progress) -> Entry:
    spec = device.spec
    level = top_level(has_accelerator=bool(spec.hardware.name), portable=spec.serve.portable)
    builds = []
    for platform in map(parse_platform, dict.fromkeys(spec.publish.platforms) or ["linux/amd64"]):
        inputs = input_hash(plan_image(with_local_source(device, platform, site, progress), platform))
        own = [*_OWN_RUNNER[service], device.name]
        # A base that no registry has is only on the team's own machines.
        runner = (
            _HOSTED_RUNNERS[service][platform.architecture]
            if spec.base.pull
            else [*own[:-1], f"{device.name}-builder"]
        )
        if len(spec.publish.platforms) > 1:
            own.append("{arch}")
        builds.append(
            Build(
                str(platform),
                _labels(spec.ci.runner or runner, platform),
                _labels(spec.ci.card_runner or own, platform) if level == "device" else [],
                inputs,
                Tags(device.name, spec.vllm.version).candidate(str(platform), inputs),
            )
        )
    candidates = " ".join(build.candidate for build in builds)
    return Entry(device.name, level, builds[0].runner, builds, candidates, spec.publish.redistributable)


def _labels(labels: Sequence[str], platform: Platform) -> list[str]:
    return [label.replace("{arch}", platform.architecture) for label in labels]
