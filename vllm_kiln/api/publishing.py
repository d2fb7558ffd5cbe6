"""From an image's evidence to a release, and back: publish, promote, verify and export."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_kiln.api.options import ExportOptions, PromoteOptions, PublishOptions, VerifyOptions
from vllm_kiln.api.planning import AnyPath
from vllm_kiln.api.scanning import Gate, Scanning
from vllm_kiln.devices.catalog import Catalog, Device
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import PublishError, UsageError
from vllm_kiln.evidence.records import Evidence, read_report
from vllm_kiln.proving.history import History
from vllm_kiln.publishing.archive import export, verify_archive
from vllm_kiln.publishing.gate import (
    Proved,
    accepted_for_export,
    admitted,
    check_current,
    check_licence,
    last_built,
    rehearsal_error,
)
from vllm_kiln.publishing.published import Published, fetch_published, read_published, verify
from vllm_kiln.publishing.releases import Release, ReleaseOptions, publish, release
from vllm_kiln.publishing.signing import Trust
from vllm_kiln.publishing.tags import Tags, looks_like_a_release
from vllm_kiln.registry.references import parse_image, parse_repository
from vllm_kiln.scanning.grype import check_grype
from vllm_kiln.scanning.syft import check_syft
from vllm_kiln.site.scan_policy import USUAL_AGE, ScanPolicy
from vllm_kiln.site.site import Site

_PROVENANCE = {True: "belongs to the image", False: "none"}


@dataclass
class Destination:
    """What `publish` and `build --push` share."""

    name: str
    options: PublishOptions
    site: Site
    gate_of: Callable[[str, ScanPolicy], Gate]

    def __post_init__(self) -> None:
        self._releasing = self.options.release_options(self.site)
        self.repository = self.options.repository(parse_repository(self.name), self.site)

    def check(self, device: Device) -> None:
        """Refuse now what would be refused after a long build."""
        if device.rehearsal:
            raise rehearsal_error(device.repository)
        Tags(device.name, device.spec.vllm.version)
        check_licence(device.name, device.spec.publish.redistributable or self.options.allow_redistribution)
        policy = self.gate_of(device.name, device.spec.scan).policy
        if policy.is_on:
            check_grype(self.site, policy.max_database_age or USUAL_AGE)
            check_syft(self.site)

    def push(self, engine: Engine, claim: Evidence) -> Release:
        options = self.options
        proved = admitted(engine, claim, redistributes=options.allow_redistribution, waiver=options.waive)
        self.repository.check_writable()
        proved = _scanned(proved, self.gate_of(claim.device, proved.manifest.spec.scan), options)
        return publish(engine, proved, self.repository, self._releasing, candidate_only=options.candidate)


def _scanned(proved: Proved, gate: Gate, options: ExportOptions) -> Proved:
    """Nothing leaves this machine before its scan has passed."""
    if gate.policy.is_on:
        site = proved.engine.site
        check_syft(site)
        proved.evidence = proved.evidence.but(scan=gate.scan(proved.sbom, site))
    options.pass_gate([proved.evidence.but(run=proved.run)])
    return proved


def archive_path(out: AnyPath) -> Path:
    if (target := Path(out).expanduser()).exists() and not target.is_file():
        raise UsageError(
            f"--out {target} is not a regular file.", "Give a name that ends in .tar or .tar.gz."
        )
    return target


class Publishing(Scanning):
    def publish(self, build: str | Evidence, repo: str, **options: Any) -> Release:
        """Push what `build` returned, or a device's last build, with its evidence."""
        with self._explaining():
            chosen = PublishOptions.of(options)
            destination, engine, path = (
                Destination(repo, chosen, self._site, self._policy),
                connect(self._site),
                chosen.report,
            )
            reported = read_report(path).images if path and path.is_file() and path.stat().st_size else []
            if isinstance(build, str):
                destination.check(device := self._catalog.one(build))
                entry = next((entry for entry in reported if entry.device == device.name), None)
                # A report that an earlier `publish` left there has done its work, and must not hide a newer build.
                is_spent = entry and entry.repository == destination.repository.name
                is_spent = is_spent and History(self._site.cache).last_build(device) is not None
                build = entry if entry and not is_spent else last_built(engine, device)
            self._check_current(engine, build)
            result = destination.push(engine, build)
            place = next((n for n, it in enumerate(reported) if it.device == build.device), len(reported))
            chosen.save_report([*reported[:place], *result.images, *reported[place + 1 :]])
            return result

    def _check_current(self, engine: Engine, claim: Evidence) -> None:
        """An `Evidence` may be of a device whose file this `Kiln` does not have."""
        catalog = self._catalog
        if any(Catalog.is_same_name(claim.device, name) for name in catalog.names()):
            check_current(engine, claim, catalog.one(claim.device))

    def promote(self, *candidates: str, **options: Any) -> Release:
        """Release candidates, one for each platform, by their attached evidence. Or go back to an earlier release."""
        with self._explaining():
            chosen, site, references = (
                PromoteOptions.of(options),
                self._site,
                list(map(parse_image, candidates)),
            )
            if len({reference.repository for reference in references}) != 1:
                raise UsageError(
                    "The candidates are in different repositories.", "Push every platform to one."
                )
            releasing, verifier = chosen.release_options(site), chosen.verifier(site)
            if releasing.signer and not (releasing.signer.verifier or verifier):
                raise UsageError(
                    "--sign-keyless signs only what is signed already, and needs to know by whom.",
                    "Give --identity and --issuer of the job that published the candidate, or its --key.",
                )
            repository, trust = chosen.repository(references[0], site), Trust.of(verifier, releasing.signer)
            with site.progress.step("Read the evidence", "verify"):
                images = {it.name: it for each in references for it in verify(repository, each, trust)[1]}
            for image in (
                it for it in images.values() if not all(r.built_by_kiln for r in it.trusted.values())
            ):
                raise PublishError(
                    f"vllm-kiln did not build {image.name}, so it has no release tags to give it.",
                    "Tag it yourself, or build it through base.dockerfile (docs/how-to/move-a-dockerfile.md).",
                )
            goes_back = all(looks_like_a_release(reference.tag) for reference in references)
            releasing = replace(releasing, is_rollback=goes_back)
            ready = list(images.values())
            # A rollback must not wait for a scanner. Several images together make a new release.
            if not goes_back or len(set(map(str, references))) > 1:
                ready = self._scanned_again(ready, chosen, releasing)
            with site.progress.step("Sign and tag" if releasing.signer else "Tag", "tag"):
                result = release(repository, ready, releasing)
            chosen.save_report(result.images)
            is_rollback = releasing.may_go_back and goes_back
            names = Tags(result.images[0].device, result.images[0].vllm_version)
            if is_rollback and result.left and not {names.series, names.latest} <= set(result.tags):
                raise PublishError(
                    "\n".join(["The aliases were not all moved back.", *result.left]),
                    "Deploy that release by its own tag, or exempt the aliases from the registry's rule.",
                )
            return result

    def _scanned_again(
        self, images: list[Published], options: PromoteOptions, releasing: ReleaseOptions
    ) -> list[Published]:
        """Days may have passed since the candidate was pushed."""
        images, records = [it.cleared(releasing.waiver, releasing.signer) for it in images], []
        for image in images:
            record = image.evidence
            gate = self._policy(record.device, record.scan.policy if record.scan else ScanPolicy())
            if gate.policy.is_on:
                record = record.but(scan=gate.scan(image.sbom(), self._site))
            records.append(record)
        options.pass_gate(records)
        pairs = zip(images, records, strict=True)
        return [it if new == it.evidence else it.with_record(new, releasing.signer) for it, new in pairs]

    def verify(self, subject: AnyPath, **options: Any) -> Release:
        """Read back the evidence of a published image or an exported archive, and check it."""
        with self._explaining():
            chosen, path = VerifyOptions.of(options), Path(subject)
            if path.exists() or (path.name.endswith((".tar", ".gz", ".tgz")) and ":" not in path.name):
                result = self._verified_archive(path, chosen)
            else:
                reference, trust = parse_image(str(subject)), Trust.of(chosen.verifier(self._site), None)
                whole, images = verify(chosen.repository(reference, self._site), reference, trust)
                place = reference.repository, whole.digest
                records = tuple(
                    it.evidence.at(*place, [reference.tag] * bool(reference.tag)) for it in images
                )
                signature = (
                    "valid on the image and its documents"
                    if trust
                    else "not checked: give --key or --identity"
                )
                provenance = _PROVENANCE[all(it.provenance for it in images)]
                result = Release(
                    "verified", "@".join(place), records, signature=signature, provenance=provenance
                )
            for record in result.images:
                if chosen.require and not record.reaches(chosen.require):
                    problem = (
                        f"{subject} has `{record.evidence}` evidence, but `{chosen.require}` is required."
                    )
                    raise PublishError(problem, record.limited_by)
            chosen.save_report(result.images)
            return result

    def export(
        self, device: str | Evidence | None = None, *, out: AnyPath, image: str | None = None, **options: Any
    ) -> Release:
        """Write one archive for a site with no network: of a build, or of a published `image`."""
        with self._explaining():
            chosen, target = ExportOptions.of(options), archive_path(out)
            engine, attached = connect(self._site), []
            if image and not device:
                reference = parse_image(image)
                repository = chosen.repository(reference, self._site)
                manifest, pulled = fetch_published(engine, repository, reference)
                published, here = (
                    read_published(repository, manifest),
                    {"id": pulled.id, "image": pulled.reference},
                )
                claim, attached = (
                    published.evidence.but(**here),
                    [it.but(**here) for it in published.trusted.values()],
                )
            elif image or device is None:
                raise UsageError("Give exactly one of --device and --image.")
            elif isinstance(device, str):
                found = self._catalog.one(device)
                check_licence(found.name, found.spec.publish.redistributable or chosen.allow_redistribution)
                claim = last_built(engine, found)
            else:
                claim = device
            if not image:
                self._check_current(engine, claim)
            proved = admitted(
                engine,
                claim,
                redistributes=chosen.allow_redistribution,
                waiver=chosen.waive,
                attached=attached,
            )
            proved.evidence = accepted_for_export(proved.evidence, chosen.accept_evidence)
            recorded = claim.scan.policy if claim.scan and attached else proved.manifest.spec.scan
            proved = _scanned(proved, self._policy(claim.device, recorded), chosen)
            images = (proved.evidence.but(image=export(engine, proved, target)),)
            chosen.save_report(images)
            return Release("exported", str(target), images)

    def _verified_archive(self, path: Path, options: VerifyOptions) -> Release:
        if not path.is_file():
            raise UsageError(f"{path} is no file.", "Give the archive that `export` wrote, or REPO:TAG.")
        if options.key is not None or options.identity is not None:
            raise UsageError(
                "An archive carries no signature.", "Sign the file itself with `cosign sign-blob`."
            )
        evidence = verify_archive(path, self._progress)
        signature, provenance = "none: an archive has checksums only", _PROVENANCE[evidence.has_provenance]
        return Release("verified", str(path), (evidence,), signature=signature, provenance=provenance)
