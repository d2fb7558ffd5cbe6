"""`publish` and `build --push`, with the real engine and registry. The stub cannot serve, so evidence is `static`."""

import json
import os
import subprocess

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from support.devices import KILN, docker, run_kiln
from support.engine import READ_PATCH, build
from support.fake_hub import SERVABLE
from support.mirror import wheel
from support.records import record
from support.registry import (
    LOGIN,
    PASSWORD,
    Registry,
    error_answer,
    key_pair,
    relay_to,
    releases_of,
    run,
    tags_of,
)
from support.site import this_site
from support.strict_registry import EVERYTHING, Strict
from vllm_kiln.proving.history import History

ACCEPT = "--accept-evidence=static"
RELEASE = ["shipped-0.32.0-r1", "shipped-0.32.0", "shipped-latest"]
RUNTIME_PATCH = """
from vllm_kiln_plugin.runtime import PatchSet

patches = PatchSet(reason="Longer writes", processes=["worker"])


@patches.on_import("vllm.timeouts")
def lengthen(module, changes):
    changes.set(module, "WRITE", 30)
"""


@pytest.fixture(scope="module")
def shipped(fixture_images, first_build):
    name, content = wheel("team-parser", "1.0")
    fixture_images.add(
        "shipped",
        f'extends = "fixture"\nvllm.patches = ["slow.patch", "long-writes.py"]\npython.packages = ["./{name}"]',
        {"slow.patch": READ_PATCH.format(60), "long-writes.py": RUNTIME_PATCH, name: content},
    )
    return build(fixture_images, "shipped", "--no-smoke")[1]


@pytest.fixture
def publish(images, shipped):
    words = ["publish", "--images", str(images), "--device", "shipped"]

    def run_it(repo, *options, **run_options):
        return run_kiln(*words, "--repo", repo, *options, **run_options)

    run_it.words = words
    return run_it


def pulled_document(image, artifact_type, folder):
    found = run(
        "oras", "discover", "--plain-http", "--format=json", f"--artifact-type={artifact_type}", image
    )
    listed = json.loads(found)
    references = [entry["reference"] for entry in listed.get("manifests") or listed["referrers"]]
    run("oras", "pull", "--plain-http", "--output", folder, references[-1])
    return len(references), next(folder.iterdir()).read_text()


def test_lower_evidence_is_a_candidate_until_a_flag_accepts_it(publish, shipped, repo, tmp_path):
    report = tmp_path / "report.json"
    report.write_text(json.dumps({"schema": 1, "images": [{"device": "other"}, shipped]}))
    assert "a release needs `cpu`" in publish(repo, "--report", report)
    other, image = json.loads(report.read_text())["images"]
    assert tags_of(repo) == {f"shipped-0.32.0-candidate.amd64.{shipped['inputs'][:12]}": image["digest"]}
    assert (image["tags"], "digest" in other) == (list(tags_of(repo)), False)

    publish(repo, "--report", report, ACCEPT)
    assert json.loads(report.read_text())["images"][1]["tags"] == RELEASE
    assert releases_of(repo) == dict.fromkeys(RELEASE, image["digest"])
    manifest = json.loads(
        run("skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{repo}:{RELEASE[0]}")
    )
    assert shipped["id"] in (manifest["config"]["digest"], image["digest"])
    assert "already released" in publish(repo)
    count, text = pulled_document(
        f"{repo}:shipped-latest", "application/vnd.vllm-kiln.evidence.v1+json", tmp_path / "e"
    )
    assert (count, json.loads(text)["accepted"], json.loads(text)["checks"]) == (2, True, shipped["checks"])
    assert repo not in docker("images", "--format={{.Repository}}")


def test_sbom_lists_every_kind_of_package_and_each_patch(publish, repo, tmp_path):
    for _ in range(2):
        publish(repo, ACCEPT)
    count, text = pulled_document(f"{repo}:shipped-latest", "application/vnd.cyclonedx+json", tmp_path)
    assert (count, JsonStrictValidator(SchemaVersion.V1_6).validate_str(text)) == (1, None)
    parts = {part.get("purl", "").partition("@")[0]: part for part in json.loads(text)["components"]}
    assert {"pkg:deb/debian/libc6", "pkg:conda/python", "pkg:pypi/team-parser"} < parts.keys()
    assert parts["pkg:conda/python"]["hashes"]
    patches = {patch["resolves"][0]["id"]: patch for patch in parts["pkg:pypi/vllm"]["pedigree"]["patches"]}
    assert {name: patch["type"] for name, patch in patches.items()} == {
        "slow": "unofficial",
        "long-writes": "monkey",
    }
    assert "+READ = 60" in patches["slow"]["diff"]["text"]["content"]


def test_tls_password_and_signature(publish, secure_registry, tmp_path):
    repo, (key, public) = secure_registry.new_repository(), key_pair(tmp_path / "keys")
    assert "UNAUTHORIZED" in publish(repo, *LOGIN, input="not-the-password", expect=6)
    report, summary = tmp_path / "report.json", tmp_path / "summary.md"
    options = (ACCEPT, "--sign-key", key, "--report", report, *LOGIN)
    output = publish(repo, *options, input=PASSWORD, env={"GITHUB_STEP_SUMMARY": str(summary)})
    assert PASSWORD not in output + report.read_text() + summary.read_text()
    assert "static (accepted in place of cpu)" in summary.read_text()

    login = {
        "DOCKER_CONFIG": str(tmp_path / "docker"),
        "SSL_CERT_FILE": str(secure_registry.folder / "ca.pem"),
    }
    run("docker", "login", *LOGIN, secure_registry.host, input=PASSWORD, env={**os.environ, **login})
    run(
        "cosign",
        "verify",
        "--key",
        public,
        "--insecure-ignore-tlog",
        f"{repo}:{RELEASE[0]}",
        env={**os.environ, **login},
    )
    assert "valid on the image" in run_kiln("verify", f"{repo}:shipped-latest", "--key", public, env=login)
    publish(secure_registry.new_repository(), env=login)


@pytest.mark.large
def test_a_registry_that_refuses_everything_at_once(publish, shipped, first_build, repo, relay, tmp_path):
    relay.intercept = registry = Strict(*EVERYTHING)
    name, (key, public) = relay.via(repo), key_pair(tmp_path / "keys")
    candidate = f"shipped-0.32.0-candidate.amd64.{shipped['inputs'][:12]}"
    docker("tag", first_build[1]["id"], f"{name}:{candidate}")  # As if built earlier from the same inputs.
    try:
        docker("push", f"{name}:{candidate}")
    finally:
        docker("rmi", f"{name}:{candidate}")

    assert f"this candidate is {candidate}.2" in publish(name, ACCEPT, "--sign-key", key)
    assert {registry.tags[tag] for tag in RELEASE} == {registry.tags[f"{candidate}.2"]}
    before = registry.contents()
    assert "already released" in publish(name, ACCEPT, "--sign-key", key)
    assert registry.contents() == before

    image = f"{name}:{RELEASE[0]}"
    run("cosign", "verify", "--key", public, "--insecure-ignore-tlog", image)
    run_kiln("export", "--image", image, "--out", tmp_path / "shipped.tar")
    assert "static" in run_kiln("verify", tmp_path / "shipped.tar")
    apart = {
        "KILN_STATE_HOME": str(tmp_path / "state")
    }  # The stub fails, which must not hold it for other tests.
    (model := tmp_path / "model").mkdir()
    for file, content in SERVABLE.items():
        (model / file).write_bytes(content)
    run_kiln("smoke", "--image", image, "--model", model, "--attach", "--sign-key", key, env=apart, expect=5)
    assert "failed these checks" in run_kiln("verify", image, "--key", public, expect=6)


def test_signing_again_does_not_adopt_what_somebody_else_attached(publish, shipped, repo, tmp_path):
    key, public = key_pair(tmp_path / "keys")
    publish(repo, "--sign-key", key, "--report", tmp_path / "report.json")
    (image,) = json.loads((tmp_path / "report.json").read_text())["images"]
    forged = record(
        "cpu", id=shipped["id"], device="shipped", platform=shipped["platform"], top_evidence="cpu"
    )
    (tmp_path / "evidence.json").write_text(forged.model_dump_json())
    kind, candidate = "application/vnd.vllm-kiln.evidence.v1+json", f"{repo}@{image['digest']}"
    run("oras", "attach", "--plain-http", f"--artifact-type={kind}", candidate, "evidence.json", cwd=tmp_path)
    assert "a release needs `cpu`" in publish(repo, "--sign-key", key)
    run_kiln("verify", candidate, "--require=cpu")
    run_kiln("verify", candidate, "--require=cpu", "--key", public, expect=6)
    assert releases_of(repo) == {}


def test_the_tested_image_is_pushed_whatever_its_name_points_at_now(
    publish, shipped, first_build, repo, tmp_path
):
    docker("tag", shipped["id"], "vllm-kiln/test:shipped")
    docker("tag", first_build[1]["id"], shipped["image"])
    try:
        publish(repo, ACCEPT)
    finally:
        docker("tag", shipped["id"], shipped["image"])
    run_kiln("verify", f"{repo}:shipped-latest", "--report", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["images"][0]["id"] == shipped["id"]


def test_failed_images_and_edited_reports_never_pass_the_gate(publish, shipped, repo, tmp_path, monkeypatch):
    report, forged = (
        tmp_path / "report.json",
        record("cpu").model_dump(mode="json", include={"evidence", "checks"}),
    )
    report.write_text(json.dumps({"schema": 1, "images": [shipped | forged]}))
    assert "a release needs `cpu`" in publish(repo, "--report", report)

    monkeypatch.setenv("KILN_STATE_HOME", str(tmp_path / "state"))
    untouched = f"{repo}-untouched"
    assert "has not been built" in publish(
        untouched, env={"KILN_CACHE_DIR": str(tmp_path / "cache")}, expect=6
    )
    for edit, words in (({"evidence": "cpu"}, "do not bear out"), ({"rehearsal": True}, "rehearsal")):
        report.write_text(json.dumps({"schema": 1, "images": [shipped | edit]}))
        assert words in publish(untouched, "--report", report, ACCEPT, expect=6)
    report.write_text(json.dumps({"schema": 1, "images": [shipped]}))
    History(this_site().cache).remember(record("cpu", fails=True, id=shipped["id"], device="shipped"))
    assert "wrong answers" in publish(untouched, "--report", report, ACCEPT, expect=6)
    assert tags_of(untouched) == {}


@pytest.mark.large
def test_the_classic_builder_and_a_push_need_no_other_registrys_login(images, repo, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"credHelpers": {"other.invalid": "absent"}}))
    images.add("classic", 'extends = "fixture"')
    options = ("--push", repo, ACCEPT, "--engine=classic")
    _, image = build(images, "classic", "--no-smoke", *options, env={"DOCKER_CONFIG": str(tmp_path)})
    assert releases_of(repo)["classic-0.32.0-r1"] == image["digest"]


def test_build_pushes_only_what_passed_and_a_failure_hides_no_older_image(images, repo, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"credHelpers": {"other.invalid": "absent"}}))
    images.add("flaky", 'extends = "fixture"')
    options = ("--push", repo, ACCEPT)
    _, image = build(images, "flaky", "--no-smoke", *options, env={"DOCKER_CONFIG": str(tmp_path)})
    assert releases_of(repo)["flaky-0.32.0-r1"] == image["digest"]

    elsewhere = f"{repo}-elsewhere"
    _, image = build(images, "flaky", "--push", elsewhere, ACCEPT, expect=5)
    assert "digest" not in image
    build(images, "flaky", "--no-smoke", "--push", elsewhere, ACCEPT, expect=5)
    assert docker("images", "--quiet", "vllm-kiln/flaky:latest") == ""
    run_kiln("smoke", "--image", "vllm-kiln/flaky", expect=5)  # Its old name still finds it for a test.
    run_kiln(
        "export", "--images", images, "--device=flaky", ACCEPT, "--out", tmp_path / "flaky.tar", expect=6
    )
    assert tags_of(elsewhere) == {}


def test_a_push_that_the_registry_refuses_midway_says_why_and_a_rerun_completes(publish, repo, relay):
    relay.intercept = lambda request: request.command == "PATCH" and error_answer(403, "DENIED", "over quota")
    assert "over quota" in publish(relay.via(repo), ACCEPT, expect=6)
    assert tags_of(repo) == {}
    relay.intercept = lambda request: None
    publish(relay.via(repo), ACCEPT)
    assert sorted(releases_of(repo)) == sorted(RELEASE)


@pytest.mark.large  # The engine retries for a minute.
def test_the_registry_dies_midway(publish, tmp_path):
    registry = Registry(tmp_path)
    repo = registry.new_repository()
    with relay_to(registry) as relay:
        with registry:
            relay.intercept = lambda request: request.command == "PATCH" and registry.__exit__()
            assert "Run the same command again" in publish(relay.via(repo), ACCEPT, expect=6)
        relay.intercept = lambda request: None
        with registry:
            publish(relay.via(repo), ACCEPT)
            run_kiln("verify", f"{repo}:{RELEASE[0]}")


@pytest.mark.large
def test_killed_after_each_write_no_release_lacks_evidence_and_a_rerun_completes(publish, repo, relay, kiln):
    """Each run is killed after the first of its writes that no earlier run made."""
    written, kills = set(), 0

    def kill_after_a_new_write(request):
        write = (
            (request.path.partition("?")[0], request.body) if "/manifests/" in request.path else request.body
        )
        if request.command != "PUT" or not request.body or write in written or process.poll() is not None:
            return None
        written.add(write)
        answer = request.forward()
        process.kill()
        return answer

    relay.intercept = kill_after_a_new_write
    while True:
        process = subprocess.Popen(
            [*KILN, *publish.words, "--repo", relay.via(repo), ACCEPT], stderr=subprocess.DEVNULL
        )
        if process.wait() >= 0:
            break
        kills += 1
        assert [tag for tag in releases_of(repo) if kiln("verify", f"{repo}:{tag}").code] == []
    assert (process.returncode, sorted(releases_of(repo))) == (0, sorted(RELEASE))
    assert kills >= 13  # The image, four blobs, three artifacts and their listings, and three tags.
