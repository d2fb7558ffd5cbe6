"""Scan a device's last build, an image on the engine or a published one for vulnerabilities."""

from contextlib import suppress
from dataclasses import dataclass

from vllm_kiln.commands.credentials import open_repository, verifier_of
from vllm_kiln.commands.options import ScanOptions
from vllm_kiln.commands.outputs import save_report
from vllm_kiln.commands.scan_gate import gate_of, pass_gate, recorded_policy
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.devices.device import Device
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import PublishError, UnavailableError, UsageError
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.proving.history import History
from vllm_kiln.proving.injecting import manifest_and_injection
from vllm_kiln.publishing.gate import last_built
from vllm_kiln.publishing.published import verify
from vllm_kiln.publishing.sbom import full_sbom_of
from vllm_kiln.publishing.signing import Trust
from vllm_kiln.publishing.staleness import has_changed_since
from vllm_kiln.registry.references import names_a_registry, parse_image
from vllm_kiln.scanning.syft import check_syft
from vllm_kiln.site.scan_policy import ScanPolicy
from vllm_kiln.site.site import Site


@dataclass(frozen=True)
class _Subject:
    evidence: Evidence
    sbom: bytes
    recorded_policy: ScanPolicy


def scan(workspace: Workspace, name: str | None, image: str | None, options: ScanOptions) -> list[Evidence]:
    site = workspace.site
    if not name and not image:
        raise UsageError("Give --device, --image or both.")
    device = workspace.catalog.one(name) if name else None
    if image and names_a_registry(image) and not _is_only_local(image, options, site):
        subjects = _published_subjects(image, options, site)
    else:
        subjects = [_local_subject(connect(site), image or "", device)]
    images = []
    for subject in subjects:
        gate = gate_of(workspace, subject.evidence.device, subject.recorded_policy, device)
        images.append(subject.evidence.but(scan=gate.scan(subject.sbom, site)))
    pass_gate(images, options)
    save_report(options.report, images)
    return images


def _is_only_local(image: str, options: ScanOptions, site: Site) -> bool:
    """The engine's copy of a published tag may be stale, so the registry goes first."""
    with suppress(UnavailableError):
        local = connect(site).find(image)
        return local is not None and not local.repo_digests and not verifier_of(options, site)
    return False


def _published_subjects(name: str, options: ScanOptions, site: Site) -> list[_Subject]:
    reference = parse_image(name)
    trust = Trust.of(verifier_of(options, site), None)
    _, images = verify(open_repository(reference, options, site), reference, trust)
    subjects = []
    for image in images:
        evidence = image.verdict.best or image.failures[0]
        evidence = evidence.at(reference.repository, image.manifest.digest)
        subjects.append(_Subject(evidence, image.sbom(), recorded_policy(evidence)))
    return subjects


def _local_subject(engine: Engine, name: str, device: Device | None) -> _Subject:
    if device and not name:
        image, shown_name = _last_image(engine, device)
    else:
        image = engine.local(name)
        shown_name = name
    if image is None:
        problem = f"{name or 'The last build of that device'} is not on this engine."
        raise UnavailableError(problem, "Build or load it, or name a published image as HOST/PATH:TAG.")
    manifest, _ = manifest_and_injection(engine, image, device)
    best = History(engine.site.cache).verdict(image.id).best
    evidence = best or Evidence(device=manifest.device, id=image.id)
    evidence = evidence.but(image=shown_name, platform=image.platform)
    check_syft(engine.site)
    return _Subject(evidence, full_sbom_of(engine, image, device), manifest.spec.scan)


def _last_image(engine: Engine, device: Device) -> tuple[Image | None, str]:
    """The image of the device's last build, if the engine still has it, and its name."""
    claim = last_built(engine, device)
    if has_changed_since(engine, claim, device):
        raise PublishError(
            f"The inputs of {device.name} have changed since {claim.image} was built.",
            f"Run `build --device {device.name}` again, or scan that image with --image {claim.image}.",
        )
    image = engine.find(claim.id) if claim.id else None
    return image, claim.image
