"""Scan an image for vulnerabilities, and find the policy that applies to it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kiln.api.options import ScanOptions
from vllm_kiln.api.planning import Planning
from vllm_kiln.devices.catalog import Catalog, Device
from vllm_kiln.devices.reading import site_policy
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import PublishError, UnavailableError, UsageError
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.evidence.scans import Scan
from vllm_kiln.proving.history import History
from vllm_kiln.proving.lending import manifest_and_loan
from vllm_kiln.publishing.gate import full_sbom_of, has_changed_since, last_built
from vllm_kiln.publishing.published import verify
from vllm_kiln.publishing.signing import Trust
from vllm_kiln.registry.references import names_a_registry, parse_image
from vllm_kiln.scanning.gate import scan
from vllm_kiln.scanning.syft import check_syft
from vllm_kiln.site.scan_policy import ScanPolicy
from vllm_kiln.site.site import Site


@dataclass(frozen=True)
class Gate:
    """The policy that applies to one device today."""

    policy: ScanPolicy
    device_file: str

    def scan(self, sbom: bytes, site: Site) -> Scan:
        return scan(sbom, self.policy, site, self.device_file)


class Scanning(Planning):
    def scan(self, device: str | None = None, *, image: str | None = None, **options: Any) -> list[Evidence]:
        """Scan a device's last build or an `image`, with one entry for each platform. A published one is not pulled."""
        with self._explaining():
            chosen, site = ScanOptions.of(options), self._site
            if not (device or image):
                raise UsageError("Give --device, --image or both.")
            found = self._catalog.one(device) if device else None
            if image and names_a_registry(image) and not self._is_only_local(image, chosen):
                reference, trust = parse_image(image), Trust.of(chosen.verifier(site), None)
                subjects = []
                for it in verify(chosen.repository(reference, site), reference, trust)[1]:
                    record = (it.verdict.best or it.failures[0]).at(reference.repository, it.manifest.digest)
                    subjects.append((record, it.sbom(), record.scan.policy if record.scan else ScanPolicy()))
            else:
                subjects = [self._local_subject(image or "", found)]
            images = [
                record.but(scan=self._policy(record.device, recorded, found).scan(sbom, site))
                for record, sbom, recorded in subjects
            ]
            chosen.pass_gate(images)
            chosen.save_report(images)
            return images

    def _is_only_local(self, image: str, options: ScanOptions) -> bool:
        """The engine's copy of a published tag may be stale, so the registry goes first."""
        with suppress(UnavailableError):
            local = connect(self._site).find(image)
            return bool(local and not local.repo_digests and not options.verifier(self._site))
        return False

    def _local_subject(self, name: str, device: Device | None) -> tuple[Evidence, bytes, ScanPolicy]:
        engine = connect(self._site)
        claim = last_built(engine, device) if device and not name else None
        if claim and device and has_changed_since(engine, claim, device):
            raise PublishError(
                f"The inputs of {device.name} have changed since {claim.image} was built.",
                f"Run `build --device {device.name}` again, or scan that image with --image {claim.image}.",
            )
        if (
            image := engine.local(name) if name else engine.find(claim.id) if claim and claim.id else None
        ) is None:
            problem = f"{name or 'The last build of that device'} is not on this engine."
            raise UnavailableError(problem, "Build or load it, or name a published image as HOST/PATH:TAG.")
        manifest, _ = manifest_and_loan(engine, image, device)
        record = History(self._cache).verdict(image.id).best or Evidence(device=manifest.device, id=image.id)
        record = record.but(image=claim.image if claim else name, platform=image.platform)
        check_syft(self._site)
        return record, full_sbom_of(engine, image, device), manifest.spec.scan

    def _policy(self, name: str, recorded: ScanPolicy, device: Device | None = None) -> Gate:
        """Today's files go before what the image recorded, so an exception is added or withdrawn with no new build."""
        if not device and any(Catalog.is_same_name(name, known) for known in self._catalog.names()):
            device = self._catalog.one(name)
        device_file = _path_in_repository(device.file) if device else ""
        own = device.spec.scan if device else ScanPolicy()
        shared = site_policy(self._site.settings)
        if own == shared == ScanPolicy():
            return Gate(recorded, device_file)
        if not own.is_on:
            own = own.joined(recorded.limits())
        return Gate(own.joined(shared), device_file)


def _path_in_repository(file: Path) -> str:
    file = file.resolve()
    for folder in file.parents:
        if (folder / ".git").exists():
            return file.relative_to(folder).as_posix()
    return ""
