"""The vulnerability policy that applies to a device today, and the gate that stops an image which breaks it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.commands.options import GateOptions
from vllm_kiln.commands.outputs import save_report
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import site_policy
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence.records import Evidence, write_output
from vllm_kiln.evidence.scans import Scan
from vllm_kiln.publishing.gate import Proved
from vllm_kiln.scanning.documents import sarif
from vllm_kiln.scanning.gate import refusal, scan
from vllm_kiln.scanning.syft import check_syft
from vllm_kiln.site.scan_policy import ScanPolicy
from vllm_kiln.site.site import Site


@dataclass(frozen=True)
class Gate:
    policy: ScanPolicy
    device_file: str

    def scan(self, sbom: bytes, site: Site) -> Scan:
        return scan(sbom, self.policy, site, self.device_file)


def gate_of(workspace: Workspace, name: str, recorded: ScanPolicy, device: Device | None = None) -> Gate:
    """Today's files go before what the image recorded, so an exception is added or withdrawn with no new build."""
    device = device or workspace.find_device(name)
    device_file = _path_in_repository(device.file) if device else ""
    own = device.spec.scan if device else ScanPolicy()
    shared = site_policy(workspace.site.settings)
    if own == shared == ScanPolicy():
        return Gate(recorded, device_file)
    if not own.is_on:
        own = own.joined(recorded.limits())
    return Gate(own.joined(shared), device_file)


def recorded_policy(evidence: Evidence) -> ScanPolicy:
    return evidence.scan.policy if evidence.scan else ScanPolicy()


def _path_in_repository(file: Path) -> str:
    file = file.resolve()
    for folder in file.parents:
        if (folder / ".git").exists():
            return file.relative_to(folder).as_posix()
    return ""


def scan_before_leaving(proved: Proved, gate: Gate, options: GateOptions) -> None:
    """Add the scan to the image's evidence. Nothing leaves this machine before its scan has passed."""
    if gate.policy.is_on:
        site = proved.engine.site
        check_syft(site)
        proved.evidence = proved.evidence.but(scan=gate.scan(proved.sbom, site))
    pass_gate([proved.evidence.but(run=proved.run)], options)


def pass_gate(images: Sequence[Evidence], options: GateOptions) -> None:
    """Write the scans out, and raise if one of them stops a release."""
    if options.sarif:
        if not any(image.scan for image in images):
            raise UsageError(
                "--sarif needs a scan, and no policy is set.",
                "Set scan.fail_on (docs/reference/security.md).",
            )
        write_output(options.sarif, sarif(images), "--sarif")
    for image in images:
        if image.scan and image.scan.blocking:
            save_report(options.report, images)
            error = refusal(f"{image.device} for {image.platform}", image.scan.blocking)
            error.evidence = image
            raise error
