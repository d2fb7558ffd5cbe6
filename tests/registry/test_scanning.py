"""The real Grype on our SBOM, with a made-up database. There is no engine here, so nothing can be pulled."""

import io
import json
import os
import tarfile
from datetime import date, timedelta
from pathlib import Path

import pytest

from support.devices import CHECKOUT
from support.registry import releases_of, run
from support.site import this_site
from support.strict_registry import OCI_TYPES
from support.vulnerabilities import (
    IN_LIBC,
    IN_PYTHON,
    IN_TORCH,
    IN_VLLM,
    VLLM_ADVISORY,
    grype_variables,
    made_up_database,
)
from support.workflows import commit_all
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.engine.client import Image
from vllm_kiln.oci.manifests import OciManifest, descriptor_of
from vllm_kiln.publishing.documents import SBOM
from vllm_kiln.publishing.sbom_document import sbom_document
from vllm_kiln.registry.attachments import attach
from vllm_kiln.scanning.documents import openvex
from vllm_kiln.scanning.gate import scan as scan_sbom
from vllm_kiln.site.scan_policy import ScanPolicy

PACKAGES = [
    {"kind": "pypi", "name": "vllm", "version": "0.32.0+cpu"},
    {"kind": "pypi", "name": "torch", "version": "2.5.0"},
    {"kind": "conda", "name": "python", "version": "3.12.1"},
    {"kind": "deb", "name": "libc6", "version": "2.41-12", "arch": "amd64", "upstream": "glibc@2.41-12"},
]
HIGH = 'scan.fail_on = "high"\n'
TOMORROW = date.today() + timedelta(days=2)


def sbom(image_id="sha256:1", fixes=(), packages=PACKAGES, system=("debian", "13"), with_syft=True):
    patch = {
        "kind": "source",
        "id": "backport",
        "target": "vllm",
        "reason": "",
        "upstream": "",
        "text": "diff",
    }
    contents = {
        "os": {"name": system[0], "version": system[1]},
        "packages": [{"licence": "", **package} for package in packages],
        "base": [["pypi", "torch", "2.5.0"]],
        "patches": [patch],
        "lock": {},
    }
    patches = [{"id": "backport", "file": "backport.patch", "sha256": "", "fixes": fixes}]
    manifest = Manifest(format=1, device="card", patches=patches, spec={"serve": {}, "smoke": {"model": ""}})
    document = json.loads(
        sbom_document(contents, Image("card", image_id, 1, "linux/amd64", {}, ()), manifest)
    )
    if with_syft:
        document["metadata"]["tools"]["components"].append(
            {"type": "application", "name": "syft", "version": "1"}
        )
    return json.dumps(document).encode()


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return made_up_database(tmp_path_factory.mktemp("database"))


@pytest.fixture
def image(candidate, database, monkeypatch):
    for name, value in database.items():
        monkeypatch.setenv(name, value)

    def make(policy="", platform="linux/amd64", **contents):
        set_policy(policy)
        made = candidate(has_sbom=False, platform=platform)
        attach(
            made.repository, made.manifest, SBOM, sbom(made.manifest.config_digest, **contents), made.created
        )
        return made

    return make


def set_policy(text):
    Path(os.environ["KILN_CONFIG"]).write_text(text)


def excepting(*ids, expires=TOMORROW):
    entries = (f'{{ id = "{name}", reason = "Not reachable", expires = {expires} }}' for name in ids)
    return f"scan.exceptions = [{', '.join(entries)}]\n"


@pytest.fixture
def use_database(image, tmp_path, monkeypatch):
    def use(*entries, **options):
        for name, value in made_up_database(tmp_path, entries=entries, **options).items():
            monkeypatch.setenv(name, value)

    return use


def findings_in(report):
    return {
        finding["id"]: (finding["origin"], finding["status"])
        for finding in json.loads(report.read_text())["images"][0]["scan"]["findings"]
    }


def test_each_kind_of_package_is_matched_and_the_bases_are_shown_apart(kiln, image, tmp_path):
    outcome = kiln("scan", "--image", image(), "--report", tmp_path / "report.json")
    assert outcome.code == 0
    assert "off, since no [scan] policy" in outcome.out
    assert findings_in(tmp_path / "report.json") == {
        VLLM_ADVISORY: ("ours", "open"),
        IN_TORCH: ("base", "open"),
        IN_LIBC: ("ours", "open"),
        IN_PYTHON: ("ours", "open"),
    }
    assert outcome.out.index(IN_LIBC) < outcome.out.index("its base brought") < outcome.out.index(IN_TORCH)


def test_the_policy_stops_a_release_and_the_findings_go_out_as_sarif(kiln, image, repo, tmp_path):
    outcome = kiln("promote", image('scan.fail_on = "high"'), "--sarif", tmp_path / "found.sarif")
    assert outcome.code == 6
    assert releases_of(repo) == {}
    assert VLLM_ADVISORY in outcome.err
    assert IN_TORCH in outcome.err
    assert IN_LIBC not in outcome.err
    (scan,) = json.loads((tmp_path / "found.sarif").read_text())["runs"]
    levels = {result["ruleId"]: result["level"] for result in scan["results"]}
    assert levels == {VLLM_ADVISORY: "error", IN_TORCH: "error", IN_LIBC: "warning", IN_PYTHON: "warning"}
    assert {rule["id"] for rule in scan["tool"]["driver"]["rules"]} == levels.keys()


def test_a_backport_and_an_exception_clear_it_on_record(kiln, image, repo, tmp_path):
    exception = f'{{ id = "{IN_TORCH}", reason = "No model is loaded from a pickle", expires = {TOMORROW} }}'
    made = image(f'[scan]\nfail_on = "high"\nexceptions = [{exception}]', fixes=[IN_VLLM])
    assert kiln("promote", made).code == 0
    outcome = kiln("verify", f"{repo}:card-latest", "--report", tmp_path / "report.json")
    found = findings_in(tmp_path / "report.json")
    assert found[VLLM_ADVISORY] == ("ours", "patched")
    assert found[IN_TORCH] == ("base", "excepted")
    assert "database of 20" in outcome.out


def ignored_by_vex(subject, vex, folder):
    (folder / "vex.json").write_bytes(vex)
    variables = {**os.environ, "GRYPE_REGISTRY_INSECURE_USE_HTTP": "true"}
    report = json.loads(run("grype", subject, "--vex=vex.json", "--output=json", cwd=folder, env=variables))
    ignored = [match["vulnerability"]["id"] for match in report.get("ignoredMatches", ())]
    assert VLLM_ADVISORY in ignored + [match["vulnerability"]["id"] for match in report["matches"]]
    return ignored


def push_image_with_vllm(repository, comment):
    metadata = b"Metadata-Version: 2.1\nName: vllm\nVersion: 0.32.0+cpu\n"
    entry = tarfile.TarInfo("site-packages/vllm-0.32.0+cpu.dist-info/METADATA")
    entry.size = len(metadata)
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(entry, io.BytesIO(metadata))
    layer = descriptor_of("application/vnd.oci.image.layer.v1.tar", stream.getvalue())
    rootfs = {"type": "layers", "diff_ids": [layer["digest"]]}
    config = json.dumps(
        {"os": "linux", "architecture": "amd64", "rootfs": rootfs, "author": comment}
    ).encode()
    repository.put_blob(config)
    repository.put_blob(stream.getvalue())
    manifest = OciManifest.of(OCI_TYPES[0], config=descriptor_of(OCI_TYPES[1], config), layers=[layer])
    repository.put(manifest)
    return f"{repository.name}@{manifest.digest}"


def test_grype_takes_our_openvex_for_our_image_and_for_no_other(image, tmp_path):
    repository = image().repository
    ours = push_image_with_vllm(repository, "patched")
    other = push_image_with_vllm(repository, "not patched")
    content = sbom(fixes=[IN_VLLM])
    vex = openvex(content, ours, scan_sbom(content, ScanPolicy(), this_site()))
    assert ignored_by_vex(f"registry:{ours}", vex, tmp_path) == [VLLM_ADVISORY]
    assert ignored_by_vex(f"registry:{other}", vex, tmp_path) == []
    (tmp_path / "ours.json").write_bytes(content)
    assert ignored_by_vex("sbom:ours.json", vex, tmp_path) == [VLLM_ADVISORY]
    (tmp_path / "other.json").write_bytes(sbom("sha256:2"))
    assert ignored_by_vex("sbom:other.json", vex, tmp_path) == []


def test_an_image_with_no_fix_has_no_openvex():
    assert openvex(sbom(), "card:1", None) is None


def test_sarif_fits_its_schema_names_the_device_file_and_has_no_cleared_finding(
    kiln, image, images, tmp_path
):
    images.add("card", 'extends = "cpu"')
    commit_all(images.path.parent)
    made = image(HIGH + excepting(IN_TORCH), fixes=[IN_VLLM])
    file = tmp_path / "found.sarif"
    assert kiln("scan", "--image", made, "--images", images, "--sarif", file).code == 0
    schema = CHECKOUT / ".venv-test/programs/sarif-schema.json"
    run(CHECKOUT / ".venv-test/bin/check-jsonschema", "--regex-variant=python", "--schemafile", schema, file)
    results = json.loads(file.read_text())["runs"][0]["results"]
    assert [result["ruleId"] for result in results] == [IN_LIBC, IN_PYTHON]
    place = results[0]["locations"][0]["physicalLocation"]["artifactLocation"]
    assert place["uri"] == f"{images.path.name}/card/device.toml"
    assert results[0]["partialFingerprints"] != results[1]["partialFingerprints"]


@pytest.mark.parametrize("today", ["", excepting(IN_VLLM, IN_TORCH, expires="2020-01-01")])
@pytest.mark.parametrize("file", ["kiln.toml", "device.toml"])
def test_an_exception_that_is_deleted_or_has_expired_clears_nothing(kiln, image, images, file, today):
    def set_exceptions(text):
        set_policy(HIGH + (text if file == "kiln.toml" else ""))
        images.add("card", 'extends = "cpu"\n' + (text if file == "device.toml" else ""))

    made = image()
    set_exceptions(excepting(IN_VLLM, IN_TORCH))
    assert kiln("promote", made, "--images", images).code == 0
    set_exceptions(today)
    assert kiln("scan", "--image", made, "--images", images).code == 6


def test_a_candidate_that_joins_a_release_is_scanned_but_a_rollback_is_not(kiln, image, repo):
    assert kiln("promote", image(packages=[])).code == 0
    outcome = kiln("promote", f"{repo}:card-latest", image(HIGH, platform="linux/arm64"))
    assert outcome.code == 6
    assert VLLM_ADVISORY in outcome.err
    assert kiln("promote", f"{repo}:card-latest").code == 0


@pytest.mark.parametrize("system", [("openEuler", "22.03"), ("debian", "12"), ("debian", "")])
def test_a_distribution_with_no_data_is_no_pass(kiln, image, system):
    made = image(HIGH, packages=PACKAGES[3:], system=system)
    outcome = kiln("scan", "--image", made)
    assert outcome.code == 6
    assert '{ id = "UNSCANNED-OS"' in outcome.err
    set_policy(HIGH + excepting("UNSCANNED-OS"))
    assert kiln("scan", "--image", made).code == 0


def test_an_sbom_made_without_syft_is_no_pass(kiln, image, repo):
    made = image(packages=[], with_syft=False)
    without_policy = kiln("scan", "--image", made)
    assert without_policy.code == 0
    assert "made without Syft" in without_policy.out

    set_policy(HIGH)
    refused = kiln("promote", made)
    assert refused.code == 6
    assert '{ id = "UNSCANNED-BUNDLES"' in refused.err
    assert releases_of(repo) == {}

    set_policy(HIGH + excepting("UNSCANNED-BUNDLES"))
    assert kiln("promote", made).code == 0


@pytest.mark.parametrize(
    ("severity", "line"), [("", 'scan.unrated_as = "low"'), ("high", "scan.only_fixed = true")]
)
def test_an_unrated_or_unfixed_finding_blocks_until_the_named_line_is_set(
    kiln, image, use_database, severity, line
):
    use_database((IN_LIBC, [], severity, "deb", "glibc", "deb"), unfixed=[IN_LIBC])
    made = image(HIGH)
    outcome = kiln("scan", "--image", made)
    assert outcome.code == 6
    assert line in outcome.err
    set_policy(HIGH + line)
    assert kiln("scan", "--image", made).code == 0


def test_the_kernels_findings_are_counted_and_do_not_block(kiln, image, use_database):
    use_database(("CVE-2099-0009", [], "critical", "deb", "linux", "deb"))
    headers = {"kind": "deb", "name": "linux-libc-dev", "version": "6.12-1", "upstream": "linux@6.12-1"}
    outcome = kiln("scan", "--image", image(HIGH, packages=[headers]))
    assert outcome.code == 0
    assert "1 of the kernel's findings" in " ".join(outcome.out.split())


def test_an_old_grype_is_refused(kiln, image, tmp_path, monkeypatch):
    report = json.dumps({"descriptor": {"version": "0.91.0"}})
    (tmp_path / "grype").write_text(f"#!/bin/sh\necho '{report}' > \"${{3#--output=json=}}\"\n")
    (tmp_path / "grype").chmod(0o755)
    made = image(HIGH)
    monkeypatch.setenv("PATH", str(tmp_path))
    outcome = kiln("promote", made)
    assert outcome.code == 3
    assert "Grype 0.91.0 is too old" in outcome.err


def test_grypes_own_ignore_rules_hide_nothing(kiln, image, tmp_path, monkeypatch):
    (tmp_path / ".grype.yaml").write_text(
        f"ignore:\n  - vulnerability: {VLLM_ADVISORY}\nfail-on-severity: low\n"
    )
    monkeypatch.chdir(tmp_path)
    assert VLLM_ADVISORY in kiln("scan", "--image", image('scan.fail_on = "critical"')).err


@pytest.mark.parametrize(
    ("fault", "words"), [("stale", "more than 5 days"), ("absent", "db update"), ("no", "PATH")]
)
def test_a_scan_that_could_not_run_is_no_pass(kiln, image, repo, tmp_path, monkeypatch, fault, words):
    made = image('scan.fail_on = "never"')
    variables = {"no": {"PATH": str(tmp_path)}, "absent": grype_variables(tmp_path)}.get(fault)
    with monkeypatch.context() as patch:
        for name, value in (variables or made_up_database(tmp_path, days_old=6)).items():
            patch.setenv(name, value)
        outcome = kiln("promote", made)
    assert outcome.code == 3
    assert words in outcome.err
    assert releases_of(repo) == {}


def test_without_a_policy_a_release_needs_no_scanner(kiln, image, tmp_path, monkeypatch):
    made = image()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert kiln("promote", made).code == 0
