"""The two promises, held against what each release wrote. Never edit a release's folder to make these pass."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from interface import facts

from support.registry import Registry
from support.vulnerabilities import made_up_database
from vllm_kiln import Kiln, PublishError
from vllm_kiln._util import paths
from vllm_kiln._util.user_files import read_toml
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.reading import site_policy
from vllm_kiln.evidence.records import read_report, write_report
from vllm_kiln.locking.lock_file import Lock, lock_text
from vllm_kiln.offline.archive import LISTING, unpack_archive
from vllm_kiln.site.settings import load_settings

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/interface.txt"))
every_release = pytest.mark.parametrize("release", RELEASES)
# 7c88a46 had no scans, provenance, checks or archives of inputs.
later_releases = pytest.mark.parametrize("release", [name for name in RELEASES if name != "7c88a46"])


def every_file(pattern):
    return pytest.mark.parametrize(
        ("release", "name"), [(path.parent.name, path.name) for path in sorted(HERE.glob(f"*/{pattern}"))]
    )


def lost(stored, read, path=""):
    """The places where `read` lacks or changes what was stored. More keys are no loss."""
    if isinstance(stored, dict) and isinstance(read, dict):
        return [place for key in stored for place in lost(stored[key], read.get(key), f"{path}.{key}")]
    if isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        return [place for pair in zip(stored, read, strict=True) for place in lost(*pair, f"{path}[]")]
    return [] if stored == read else [f"{path}: {stored!r} became {read!r}"]


def read_json(path):
    return json.loads(path.read_text())


def json_member(archive, name):
    with tarfile.open(archive) as members:
        return json.load(members.extractfile(name))


def archived_evidence(samples):
    """The registry's release has the same evidence. Only the image's name differs."""
    evidence = json_member(samples / "export.tar.gz", "evidence.json")
    del evidence["image"]
    return evidence


@pytest.fixture
def stored_registry(samples, tmp_path):
    """The host of a registry that serves what the release pushed."""
    shutil.unpack_archive(samples / "registry.tar.gz", tmp_path / "data")
    with Registry(tmp_path) as registry:
        yield registry.host


@every_release
def test_every_recorded_fact_of_the_interface_still_holds(samples):
    recorded = set((samples / "interface.txt").read_text().splitlines())
    withdrawn = set((HERE / "withdrawn.txt").read_text().splitlines())
    assert len(recorded) > 400
    assert sorted(recorded - withdrawn - set(facts(samples))) == []


@every_file("*.spec.json")
def test_a_device_file_opens_whole(samples, name):
    (device,) = Kiln(images=samples / "images").devices(name.removesuffix(".spec.json"))
    read = json.loads(device.spec.model_dump_json().replace(str(samples), "SAMPLES"))
    assert lost(read_json(samples / name), read) == []


@every_file("*.device.json")
def test_a_device_file_describes_the_same_image(kiln, samples, name, tmp_path):
    device = name.removesuffix(".device.json")
    outcome = kiln("render", "--images", samples / "images", "--device", device, "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    (document,) = (tmp_path / device).rglob("device.json")
    stored = read_json(samples / name)
    read = read_json(document)
    if not (samples / "images" / device / "linux-amd64.lock").exists():
        # A device with no lock follows its parent, so only its own entries must stay.
        drop_inherited(stored, read_json(paths.BUILT_IN_DEVICES / "first-release.json")["cpu"])
        drop_inherited(read, Catalog().load("cpu").spec.model_dump())
    assert lost(stored, read) == []


def drop_inherited(document, parent):
    for table, key in (("base", "conda"), ("python", "exclude")):
        entries = document["spec"][table]
        entries[key] = [entry for entry in entries[key] if entry not in parent[table][key]]


@later_releases
def test_a_checks_file_opens_whole(samples):
    (device,) = Kiln(images=samples / "images").devices("team")
    stored = read_toml(samples / "images/team/checks.toml")["checks"]
    stored[0]["contains"] = [stored[0]["contains"]]  # One text stands for a list of one.
    assert lost(stored, [check.model_dump() for check in device.spec.smoke.checks]) == []


@later_releases
def test_a_check_keeps_the_digest_that_its_evidence_has(samples):
    """With another digest, passing the same check would not answer its recorded failure."""
    (device,) = Kiln(images=samples / "images").devices("team")
    digests = {f"team:{check.name}": check.digest for check in device.spec.smoke.checks}
    (evidence,) = read_json(samples / "failed-report.json")["images"]
    passed = [check for check in evidence["checks"] if "digest" in check and check["status"] == "passed"]
    assert passed
    assert lost({check["name"]: check["digest"] for check in passed}, digests) == []


@every_release
def test_a_lock_opens_whole(samples):
    text = (samples / "images/team/linux-amd64.lock").read_text()
    assert lost(json.loads(text), json.loads(lock_text(Lock.model_validate_json(text)))) == []


@every_release
def test_a_lock_stays_fresh_and_is_not_rewritten(kiln, samples):
    lock = samples / "images/team/linux-amd64.lock"
    stored = lock.read_bytes()
    outcome = kiln("lock", "--images", samples / "images", "--device=team", "--platform=amd64")
    assert outcome.code == 0, outcome.err
    assert f"{lock} is up to date" in outcome.out
    assert lock.read_bytes() == stored


@every_release
def test_a_locked_device_stays_on_its_vllm_as_long_as_it_keeps_its_lock(kiln, samples, tmp_path, monkeypatch):
    today = Catalog().load("cpu").spec.vllm.version
    built_in = shutil.copytree(paths.BUILT_IN_DEVICES, tmp_path / "built-in")
    parent = built_in / "cpu/device.toml"
    parent.write_text(parent.read_text().replace(f'version = "{today}"', 'version = "0.99.0"'))
    monkeypatch.setattr(paths, "BUILT_IN_DEVICES", built_in)
    lock = samples / "images/team/linux-amd64.lock"
    locked = read_json(lock)["inputs"]["vllm_version"]

    outcome = kiln(
        "--images", samples / "images", "--device=team", "--platform=amd64", "--dry-run", "--locked"
    )
    assert f"team: would build vLLM {locked}" in outcome.out
    lock.unlink()
    assert Catalog([samples / "images"]).load("team").spec.vllm.version == "0.99.0"


def settings_in(samples):
    return load_settings({"KILN_CONFIG": str(samples / "kiln.toml"), "HOME": os.environ["HOME"]}, samples)


@every_release
def test_kiln_toml_opens_whole(samples):
    stored = {
        "proxy": "http://proxy.example:3128",
        "no_proxy": "mirror.example",
        "build_network": "host",
        "insecure_registries": ("registry.lab:5000",),
        "python_index": "https://mirror.example/pypi/simple",
        "extra_python_indexes": ("https://user:password@mirror.example/team/simple",),
        "conda_channel": "https://mirror.example/conda-forge",
        "apt_mirror": "https://mirror.example/debian",
        "dnf_mirror": "https://mirror.example/openeuler",
        "huggingface": "https://mirror.example/hf",
        "registries": read_toml(samples / "kiln.toml")["registries"],
    }
    settings = settings_in(samples)
    assert lost(stored, vars(settings)) == []
    assert str(samples / "company-ca.pem") in settings.ca_bundles


@later_releases
def test_the_later_keys_of_kiln_toml_open_whole(samples):
    settings = settings_in(samples)
    stored = {
        "images": (str(samples / "images"),),
        "index_strategy": "unsafe-best-match",
        "package_indexes": {"acme-*": "https://mirror.example/acme/simple"},
        "system_mirrors": {"ubuntu": "https://mirror.example/ubuntu"},
    }
    assert lost(stored, vars(settings)) == []
    assert lost(read_toml(samples / "kiln.toml")["scan"], site_policy(settings).model_dump()) == []


@every_file("*report.json")
def test_a_report_opens_whole(samples, name, tmp_path):
    write_report(tmp_path / name, read_report(samples / name))
    assert lost(read_json(samples / name), read_json(tmp_path / name)) == []


@every_release
def test_an_export_archive_verifies_with_all_its_evidence(kiln, samples, tmp_path):
    outcome = kiln("verify", samples / "export.tar.gz", "--report", tmp_path / "read.json")
    assert outcome.code == 0, outcome.err
    assert lost([archived_evidence(samples)], read_json(tmp_path / "read.json")["images"]) == []


@later_releases
def test_an_archive_of_inputs_opens_whole_and_its_device_is_still_locked(kiln, samples, tmp_path):
    archive = samples / "inputs.tar.gz"
    listing = unpack_archive(archive, tmp_path / "inputs", Kiln()._workspace.site)
    assert lost(json_member(archive, LISTING), listing.model_dump(mode="json")) == []
    images = tmp_path / "inputs" / listing.device_folders[0]
    outcome = kiln("lock", "--check", "--images", images, "--device", listing.device, "--platform=amd64")
    assert outcome.code == 0, outcome.err


@every_release
def test_a_signed_release_whose_failure_was_lifted_verifies_and_can_be_promoted(
    kiln, samples, stored_registry, tmp_path
):
    repo = f"{stored_registry}/released/vllm"
    key = ("--key", samples / "cosign.pub")
    evidence = archived_evidence(samples)
    outcome = kiln("verify", f"{repo}:cpu-latest", "--require=cpu", *key, "--report", tmp_path / "read.json")
    assert outcome.code == 0, outcome.err
    assert lost([evidence], read_json(tmp_path / "read.json")["images"]) == []
    assert "already released" in kiln("promote", f"{repo}:cpu-{evidence['vllm_version']}-r1", *key).out


@later_releases
def test_provenance_is_found_and_belongs_to_its_image(samples, stored_registry):
    for subject in (samples / "export.tar.gz", f"{stored_registry}/released/vllm:cpu-latest"):
        assert Kiln().verify(subject).provenance == "belongs to the image"


@later_releases
def test_a_release_is_scanned_again_by_its_own_sbom_and_policy(samples, stored_registry, tmp_path):
    environment = {**os.environ, **made_up_database(tmp_path)}
    # Its SBOM was made without Syft. The changelog has that step.
    with pytest.raises(PublishError, match="UNSCANNED-BUNDLES") as refused:
        Kiln(environment=environment).scan(image=f"{stored_registry}/released/vllm:cpu-latest")
    found = refused.value.evidence.scan.model_dump(mode="json")
    found["findings"] = [finding for finding in found["findings"] if finding["id"] != "UNSCANNED-BUNDLES"]
    stored = archived_evidence(samples)["scan"]
    assert stored["findings"]
    for part in ("policy", "findings"):
        assert lost(stored[part], found[part]) == []


def candidate_in(repository, samples):
    """Every repository of the stored registry holds the same image."""
    return f"{repository}@{read_json(samples / 'published-report.json')['images'][0]['digest']}"


@later_releases
def test_a_candidate_can_be_released(kiln, samples, stored_registry):
    outcome = kiln("promote", candidate_in(f"{stored_registry}/candidate/vllm", samples))
    assert outcome.code == 0, outcome.err


@later_releases
def test_a_failure_in_the_registry_still_blocks_the_candidate(kiln, samples, stored_registry):
    outcome = kiln("promote", candidate_in(f"{stored_registry}/failed/vllm", samples))
    assert outcome.code == 6
    assert "team:our greeting" in outcome.err


@later_releases
def test_a_failure_in_the_cache_still_blocks_the_candidate(kiln, samples, stored_registry, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(samples / "cache"))
    outcome = kiln("promote", candidate_in(f"{stored_registry}/candidate/vllm", samples))
    assert outcome.code == 6
    assert "team:our greeting" in outcome.err
