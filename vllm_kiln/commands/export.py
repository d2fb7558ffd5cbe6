"""Write a tested image and its evidence into one archive, for a site with no network."""

from vllm_kiln.commands.credentials import open_repository
from vllm_kiln.commands.options import ExportOptions
from vllm_kiln.commands.outputs import archive_path, save_report
from vllm_kiln.commands.publish import check_claim, last_build_for
from vllm_kiln.commands.scan_gate import gate_of, scan_before_leaving
from vllm_kiln.commands.workspace import AnyPath, Workspace
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.publishing import archive
from vllm_kiln.publishing.gate import accepted_for_export, admit_image, check_licence
from vllm_kiln.publishing.published import fetch_published, read_published
from vllm_kiln.publishing.releases import Release
from vllm_kiln.registry.references import parse_image


def export(
    workspace: Workspace,
    build: str | Evidence | None,
    image: str | None,
    out: AnyPath,
    options: ExportOptions,
) -> Release:
    target = archive_path(out)
    if image and options.platform:
        raise UsageError("--platform does not go with --image.", "Name that platform's image by its digest.")
    engine = connect(workspace.site)
    if image and not build:
        claim, attached = _pull(engine, image, options)
    elif build is not None and not image:
        claim = _local_claim(workspace, engine, build, options)
        attached = []
    else:
        raise UsageError("Give exactly one of --device and --image.")

    proved = admit_image(
        engine, claim, redistributes=options.allow_redistribution, waiver=options.waive, attached=attached
    )
    proved.evidence = accepted_for_export(proved.evidence, options.accept_evidence)
    recorded = claim.scan.policy if claim.scan and attached else proved.manifest.spec.scan
    scan_before_leaving(proved, gate_of(workspace, claim.device, recorded), options)
    evidence = proved.evidence.but(image=archive.export(engine, proved, target))
    save_report(options.report, [evidence])
    return Release("exported", str(target), (evidence,))


def _pull(engine: Engine, name: str, options: ExportOptions) -> tuple[Evidence, list[Evidence]]:
    """Return the image's evidence and all its attached records, as records of the engine's copy."""
    reference = parse_image(name)
    repository = open_repository(reference, options, engine.site)
    manifest, pulled = fetch_published(engine, repository, reference)
    published = read_published(repository, manifest)
    claim = published.evidence.but(id=pulled.id, image=pulled.reference)
    attached = [record.but(id=pulled.id, image=pulled.reference) for record in published.trusted.values()]
    return claim, attached


def _local_claim(
    workspace: Workspace, engine: Engine, build: str | Evidence, options: ExportOptions
) -> Evidence:
    if isinstance(build, str):
        device = workspace.catalog.one(build)
        check_licence(device.name, device.spec.publish.redistributable or options.allow_redistribution)
        build = last_build_for(engine, device, options.platform)
    check_claim(workspace, engine, build, options.platform)
    return build
