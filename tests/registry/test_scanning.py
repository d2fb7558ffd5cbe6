"""The real Grype on our SBOM, with a made-up database. There is no engine here, so nothing can be pulled."""

import json
import os
from datetime import date, timedelta
from pathlib import Path

import pytest

from support.registry import releases_of, run
from support.vulnerabilities import (
    IN_LIBC,
    IN_PYTHON,
    IN_TORCH,
    IN_VLLM,
    VLLM_ADVISORY,
    grype_variables,
    made_up_database,
)
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.engine.client import Image
from vllm_kiln.publishing.published import SBOM
from vllm_kiln.publishing.sbom import _document
from vllm_kiln.registry.attachments import attach
from vllm_kiln.scanning.documents import openvex

PACKAGES = [
    {"kind": "pypi", "name": "vllm", "version": "0.32.0+cpu"},
    {"kind": "pypi", "name": "torch", "version": "2.5.0"},
    {"kind": "conda", "name": "python", "version": "3.12.1"},
    {"kind": "deb", "name": "libc6", "version": "2.41-12", "arch": "amd64", "upstream": "glibc@2.41-12"},
]
TOMORROW = date.today() + timedelta(days=2)


def sbom(image_id="sha256:1", fixes=()):
    patch = {
        "kind": "source",
        "id": "backport",
        "target": "vllm",
        "reason": "",
        "upstream": "",
        "text": "diff",
    }
    contents = {
        "os": {"name": "debian", "version": "13"},
        "packages": [{"licence": "", **it} for it in PACKAGES],
        "base": [["pypi", "torch", "2.5.0"]],
        "patches": [patch],
        "lock": {},
    }
    patches = [{"id": "backport", "file": "backport.patch", "sha256": "", "fixes": fixes}]
    manifest = Manifest(format=1, device="card", patches=patches, spec={"serve": {}, "smoke": {"model": ""}})
    return _document(contents, Image("card", image_id, 1, "linux/amd64", {}, ()), manifest)


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return made_up_database(tmp_path_factory.mktemp("database"))


@pytest.fixture
def image(candidate, database, monkeypatch):
    for name, value in database.items():
        monkeypatch.setenv(name, value)

    def make(policy="", fixes=()):
        Path(os.environ["KILN_CONFIG"]).write_text(policy)
        made = candidate(has_sbom=False)
        attach(made.repository, made.manifest, SBOM, sbom(made.manifest.config_digest, fixes), made.created)
        return made

    return make


def findings_in(report):
    return {
        it["id"]: (it["origin"], it["status"])
        for it in json.loads(report.read_text())["images"][0]["scan"]["findings"]
    }


def test_each_kind_of_package_is_matched_and_the_bases_are_shown_apart(kiln, image, tmp_path):
    outcome = kiln("scan", "--image", image(), "--report", tmp_path / "report.json")
    assert (outcome.code, "off, since no [scan] policy" in outcome.out) == (0, True)
    assert findings_in(tmp_path / "report.json") == {
        VLLM_ADVISORY: ("ours", "open"),
        IN_TORCH: ("base", "open"),
        IN_LIBC: ("ours", "open"),
        IN_PYTHON: ("ours", "open"),
    }
    assert outcome.out.index(IN_LIBC) < outcome.out.index("its base brought") < outcome.out.index(IN_TORCH)


def test_the_policy_stops_a_release_and_the_findings_go_out_as_sarif(kiln, image, repo, tmp_path):
    outcome = kiln("promote", image('scan.fail_on = "high"'), "--sarif", tmp_path / "found.sarif")
    assert (outcome.code, releases_of(repo)) == (6, {})
    assert [it in outcome.err for it in (VLLM_ADVISORY, IN_TORCH, IN_LIBC)] == [True, True, False]
    (scan,) = json.loads((tmp_path / "found.sarif").read_text())["runs"]
    levels = {it["ruleId"]: it["level"] for it in scan["results"]}
    assert levels == {VLLM_ADVISORY: "error", IN_TORCH: "error", IN_LIBC: "warning", IN_PYTHON: "warning"}
    assert {it["id"] for it in scan["tool"]["driver"]["rules"]} == levels.keys()


def test_a_backport_and_an_exception_clear_it_on_record(kiln, image, repo, tmp_path):
    exception = f'{{ id = "{IN_TORCH}", reason = "No model is loaded from a pickle", expires = {TOMORROW} }}'
    made = image(f'[scan]\nfail_on = "high"\nexceptions = [{exception}]', fixes=[IN_VLLM])
    assert kiln("promote", made).code == 0
    outcome = kiln("verify", f"{repo}:card-latest", "--report", tmp_path / "report.json")
    found = findings_in(tmp_path / "report.json")
    assert (found[VLLM_ADVISORY], found[IN_TORCH]) == (("ours", "patched"), ("base", "excepted"))
    assert "database of 20" in outcome.out


def test_grype_itself_takes_our_openvex(database, tmp_path):
    (tmp_path / "sbom.json").write_bytes(content := sbom(fixes=[VLLM_ADVISORY]))
    (tmp_path / "vex.json").write_bytes(openvex(content))
    words = ("grype", "sbom:sbom.json", "--vex=vex.json", "--output=json")
    report = json.loads(run(*words, cwd=tmp_path, env={**os.environ, **database}))
    assert [it["vulnerability"]["id"] for it in report["ignoredMatches"]] == [VLLM_ADVISORY]
    assert openvex(sbom()) is None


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
    assert (outcome.code, words in outcome.err, releases_of(repo)) == (3, True, {})


def test_without_a_policy_a_release_needs_no_scanner(kiln, image, tmp_path, monkeypatch):
    made = image()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert kiln("promote", made).code == 0
