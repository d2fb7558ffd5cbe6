"""Push a tested image with its evidence, for `publish` and for `build --push`."""

from pathlib import Path

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.commands.comparison_gate import ComparisonGate, gate_error, is_tested_again_later
from vllm_kiln.commands.credentials import open_repository, signer_of
from vllm_kiln.commands.options import PublishOptions, ReleasingOptions
from vllm_kiln.commands.outputs import save_report
from vllm_kiln.commands.scan_gate import gate_of, scan_before_leaving
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.devices.device import Device
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import PublishError, UsageError
from vllm_kiln.evidence.records import Evidence, read_report
from vllm_kiln.proving.history import History
from vllm_kiln.publishing import releases
from vllm_kiln.publishing.gate import admit_image, check_licence, last_built
from vllm_kiln.publishing.refusals import rehearsal_error
from vllm_kiln.publishing.releases import Release, ReleaseOptions
from vllm_kiln.publishing.staleness import check_current
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.references import parse_repository
from vllm_kiln.scanning.grype import check_grype
from vllm_kiln.scanning.syft import check_syft
from vllm_kiln.site.scan_policy import USUAL_AGE
from vllm_kiln.site.site import Site


class Destination:
    """A repository, and how images are to be released there."""

    def __init__(self, workspace: Workspace, name: str, options: PublishOptions) -> None:
        self._workspace = workspace
        self._options = options
        self._releasing = release_options(options, workspace.site)
        self.repository = open_repository(parse_repository(name), options, workspace.site)
        self.comparisons = ComparisonGate(workspace, options, self.repository)

    def check(self, device: Device) -> None:
        """Refuse now what would be refused after a long build."""
        if device.rehearsal:
            raise rehearsal_error(device.repository)
        Tags(device.name, device.labelled_vllm)  # A name that no tag can have is refused here.
        check_licence(device.name, device.spec.publish.redistributable or self._options.allow_redistribution)
        self.comparisons.check(device)
        policy = gate_of(self._workspace, device.name, device.spec.scan).policy
        if policy.is_on:
            check_grype(self._workspace.site, policy.max_database_age or USUAL_AGE)
            check_syft(self._workspace.site)

    def push(self, engine: Engine, claim: Evidence) -> Release:
        options = self._options
        proved = admit_image(engine, claim, redistributes=options.allow_redistribution, waiver=options.waive)
        self.repository.check_writable()
        proved.evidence = self.comparisons.add_comparisons(
            engine, proved.evidence, only_typed=is_tested_again_later(proved.evidence, options)
        )
        gate = gate_of(self._workspace, claim.device, proved.manifest.spec.scan)
        scan_before_leaving(proved, gate, options)
        return releases.publish(
            engine, proved, self.repository, self._releasing, candidate_only=options.candidate
        )


def release_options(options: ReleasingOptions, site: Site) -> ReleaseOptions:
    signer = signer_of(options, site)
    may_go_back = not options.forward_only
    return ReleaseOptions(options.accept_evidence, options.revision, signer, may_go_back, options.waive)


def publish(workspace: Workspace, build: str | Evidence, repo: str, options: PublishOptions) -> Release:
    destination = Destination(workspace, repo, options)
    engine = connect(workspace.site)
    reported = _entries_in(options.report)
    if isinstance(build, str):
        device = workspace.catalog.one(build)
        destination.check(device)
        entry = _entry_to_publish(workspace, reported, device, destination)
        build = entry or last_build_for(engine, device, options.platform)
    check_claim(workspace, engine, build, options.platform)
    result = destination.push(engine, build)

    devices = [entry.device for entry in reported]
    place = devices.index(build.device) if build.device in devices else len(reported)
    save_report(options.report, [*reported[:place], *result.images, *reported[place + 1 :]])
    if result.held_back and (error := gate_error(result.images[0])):
        raise error
    return result


def _entries_in(report: Path | None) -> list[Evidence]:
    if report and report.is_file() and report.stat().st_size:
        return list(read_report(report).images)
    return []


def _entry_to_publish(
    workspace: Workspace, reported: list[Evidence], device: Device, destination: Destination
) -> Evidence | None:
    """An entry that an earlier `publish` wrote has done its work, and must not hide a newer build."""
    entry = next((entry for entry in reported if entry.device == device.name), None)
    is_published = entry is not None and entry.repository == destination.repository.name
    if is_published and History(workspace.cache).last_build(device):
        return None
    return entry


def last_build_for(engine: Engine, device: Device, platform: str | None) -> Evidence:
    """With no platform, it is the newest build of the device for any."""
    if not platform:
        return last_built(engine, device)
    wanted = parse_platform(platform)
    build = History(engine.site.cache).last_build(device, platform=wanted)
    if build is None:
        raise PublishError(
            f"{device.name} has not been built for {wanted} on this machine from {device.file}.",
            f"Run `build --device {device.name} --platform {wanted}` first.",
        )
    return build.evidence


def check_claim(workspace: Workspace, engine: Engine, claim: Evidence, platform: str | None) -> None:
    """Refuse an image of another platform than was asked for, or one whose device has changed since."""
    if platform and claim.id and claim.platform != str(parse_platform(platform)):
        raise UsageError(f"{claim.image} is for {claim.platform}, not for {platform}.", "Drop --platform.")
    device = workspace.find_device(claim.device)
    if device:
        check_current(engine, claim, device)
