"""One small image on the locked Debian: its lock, its bytes, its release, and its rebuild with no network."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from support.devices import CHECKOUT, DeviceFolder, docker, run_kiln, run_python
from support.engine import FIXTURE_DEVICE, FIXTURE_OS, READ_PATCH, build
from support.fake_hub import SERVABLE
from support.mirror import PASSWORD
from support.registry import key_pair, run, tags_of
from support.vulnerabilities import IN_LIBC, IN_VLLM, VLLM_ADVISORY, made_up_database
from vllm_kiln import Kiln
from vllm_kiln.devices.schema import DEFAULT_OS
from vllm_kiln.locking.lock_file import read_lock
from vllm_kiln.planning.context import write_folder

DEVICE = FIXTURE_DEVICE.replace(FIXTURE_OS, DEFAULT_OS)
DEVICE += 'system.apt = ["hello"]\n'
REVIEWED = 'extends = "plain"\nvllm.patches = ["backport.patch"]\nscan.fail_on = "{}"\n'
DATED = {"SOURCE_DATE_EPOCH": "1700000000"}
NO_NETWORK = dict.fromkeys(("http_proxy", "https_proxy"), "http://127.0.0.1:9") | {"no_proxy": ""}


def inspected(image):
    return json.loads(docker("inspect", image["id"]))[0]


@pytest.fixture(scope="module")
def reviewed(tmp_path_factory):
    images = DeviceFolder(tmp_path_factory.mktemp("review") / "images")
    images.add("plain", DEVICE)
    images.add(
        "reviewed", REVIEWED.format("high"), {"backport.patch": f"Fixes: {IN_VLLM}\n\n{READ_PATCH.format(9)}"}
    )
    yield images, build(images, "reviewed", "--no-smoke", env=DATED)[1]
    docker(
        "rmi",
        *docker("images", "--format={{.Repository}}:{{.Tag}}", "vllm-kiln/reviewed").split(),
        check=False,
    )


@pytest.fixture
def copied(reviewed, tmp_path):
    images = DeviceFolder(tmp_path / "elsewhere")
    shutil.copytree(reviewed[0].path, images.path, dirs_exist_ok=True)
    return images


def test_the_os_and_the_system_packages_are_installed_as_locked(reviewed):
    images, image = reviewed
    locked = {it.name: it.version for it in read_lock(images.path / "reviewed/linux-amd64.lock").system.files}
    listed = docker(
        "run", "--rm", "--network=none", "--entrypoint=dpkg-query", image["id"], "-Wf${Package} ${Version}\n"
    )
    assert dict(map(str.split, listed.splitlines())) == locked
    assert {"libc6", "hello"} < locked.keys()
    assert "://" not in (images.path / "reviewed/linux-amd64.lock").read_text()
    assert inspected(image)["Created"] == "2023-11-14T22:13:20Z"


def test_a_package_that_left_the_mirror_is_named_and_an_upgrade_shows_what_moved(copied):
    path = copied.path / "reviewed/linux-amd64.lock"
    fresh = read_lock(path)
    (hello,) = fresh.system.layers[0].packages
    path.write_text(path.read_text().replace(hello.version, "0.1-1").replace(hello.sha256, "0" * 64))
    output, _ = build(copied, "reviewed", "--no-smoke", "--locked", expect=3)
    assert "hello 0.1-1 is locked, but has left the mirror" in output
    assert "--upgrade-package os" in output
    output = run_kiln("lock", "--images", copied, "--device=reviewed", "--upgrade")
    assert f"hello (system) 0.1-1 -> {hello.version}" in output
    assert read_lock(path).system == fresh.system


def test_a_release_is_scanned_and_carries_its_provenance_and_vex(reviewed, copied, mirror, repo, tmp_path):
    (images, image), (key, public) = reviewed, key_pair(tmp_path / "keys")
    database, report = made_up_database(tmp_path), tmp_path / "report.json"
    report.write_text(json.dumps({"schema": 1, "images": [image]}))
    words = ("publish", "--device=reviewed", "--repo", repo, "--accept-evidence=static", "--report", report)
    (copied.path / "reviewed/device.toml").write_text(REVIEWED.format("medium"))
    output = run_kiln(*words, "--images", copied, env=database, expect=6)
    assert (IN_LIBC in output, VLLM_ADVISORY in output, tags_of(repo)) == (True, False, {})

    run_kiln(*words, "--images", images, "--sign-key", key, env=database)
    release = f"{repo}:reviewed-latest"
    assert "1 patched" in run_kiln("verify", release, "--key", public)
    run(
        "cosign",
        "verify-attestation",
        "--type=slsaprovenance1",
        "--insecure-ignore-tlog",
        "--key",
        public,
        release,
    )
    found = json.loads(run("oras", "discover", "--plain-http", "--format=json", release))
    for entry in found.get("manifests") or found["referrers"]:
        run("oras", "pull", "--plain-http", "--output", tmp_path / "read", entry["reference"])
    assert (
        json.loads((tmp_path / "read/openvex.json").read_text())["statements"][0]["vulnerability"]["name"]
        == IN_VLLM
    )
    text = (tmp_path / "read/provenance.json").read_text()
    listed = {
        it["name"]: it["digest"]
        for it in json.loads(text)["predicate"]["buildDefinition"]["resolvedDependencies"]
    }
    files = {
        "device:reviewed/device.toml": "device.toml",
        "lock": "linux-amd64.lock",
        "patch:backport.patch": "backport.patch",
    }
    for name, file in files.items():
        assert listed[name] == {
            "sha256": hashlib.sha256((images.path / "reviewed" / file).read_bytes()).hexdigest()
        }
    assert any(name.startswith("base:vllm-kiln/os:") for name in listed)
    assert [it for it in (PASSWORD, mirror.host, repo, str(images)) if it in text] == []


def test_another_site_builds_the_same_bytes_with_no_network_and_can_add_a_patch(
    reviewed, mirror, tmp_path, monkeypatch
):
    (images, image), archive = reviewed, tmp_path / "inputs.tar"
    write_folder(SERVABLE, tmp_path / "model")
    words = ("--images", images, "--device=reviewed", "--model", tmp_path / "model")
    run_kiln("export", "--inputs", *words, "--out", archive)
    assert PASSWORD.encode() not in archive.read_bytes()
    run("tar", "-xf", archive, "-C", tmp_path, "tool", "source")
    site = {
        **NO_NETWORK,
        **DATED,
        "KILN_CACHE_DIR": str(tmp_path / "cache"),
        "HF_HOME": str(tmp_path / "hub"),
    }
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    install = ("install", "--quiet", "--no-index", "--find-links", tmp_path / "tool", "vllm-kiln")
    run(tmp_path / "venv/bin/pip", *install, env={**os.environ, **site})
    there = {"command": [tmp_path / "venv/bin/vllm-kiln"], "env": site, "cwd": tmp_path, "umask": 0o077}

    # The stub cannot serve. That its server was started shows that the model came along.
    run_kiln("--offline", archive, "--no-cache", "--report=report.json", expect=5, **there)
    (again,) = json.loads((tmp_path / "report.json").read_text())["images"]
    assert (again["id"], again["model"]) == (image["id"], "model")

    (folder := tmp_path / "source/images/reviewed").joinpath("more.patch").write_text(
        "--- /dev/null\n+++ b/vllm/more.py\n@@ -0,0 +1 @@\n+MORE = 1\n"
    )
    (folder / "device.toml").write_text(REVIEWED.format("high").replace('.patch"', '.patch", "more.patch"'))
    run_kiln("--offline", archive, "--images=source/images", "--no-smoke", **there)
    assert run_python("vllm-kiln/reviewed:latest", "from vllm.more import MORE; print(MORE)") == "1"
    monkeypatch.setenv("KILN_CACHE_DIR", site["KILN_CACHE_DIR"])  # That store has both images' layers.
    files = Kiln().diff(image["id"], "vllm-kiln/reviewed:latest").files
    assert "/opt/conda/lib/python3.12/site-packages/vllm/more.py" in [it.name for it in files]
    assert len(files) < 20


@pytest.mark.large
def test_a_fresh_checkout_sets_itself_up_from_the_archive_and_what_a_script_made_comes_along(
    images, tmp_path
):
    images.add(
        "noisy",
        'extends = "fixture"\nsteps = [{ script = "a.sh" }]',
        {"a.sh": "date +%N >/opt/now"},
    )
    ids = [build(images, "noisy", "--no-smoke", *options)[1]["id"] for options in ([], ["--no-cache"])]
    assert [it.split()[1] for it in run_kiln("diff", *ids).splitlines() if it.startswith("  ~")] == [
        "/opt/now"
    ]

    run_kiln(
        "export", "--inputs", "--images", images, "--device=noisy", "--out", archive := tmp_path / "in.tar.gz"
    )
    with tarfile.open(archive) as members:
        tags = json.load(members.extractfile(members.next()))["images"]
    docker("rmi", *tags[1:], check=False)
    subprocess.run(
        f"git ls-files -z | xargs -0 cp --parents -t {tmp_path}", shell=True, cwd=CHECKOUT, check=True
    )
    site = {**NO_NETWORK, "KILN_CACHE_DIR": str(tmp_path / "cache")}
    output = run_kiln(
        "--offline", archive, "--no-smoke", command=[sys.executable, tmp_path / "build.py"], env=site
    )
    assert "Unchanged layers of noisy: base, dependencies, vllm, step-1" in output
