"""The two promises, held against what each release wrote. Never edit a release's folder to make these pass."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from interface import facts

from vllm_kiln._util.paths import BUILT_IN_DEVICES
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.site.settings import load_settings


@pytest.fixture(params=[path.parent.name for path in Path(__file__).parent.glob("*/interface.txt")])
def samples(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "samples")


def lost(stored, read, path=""):
    """The places where `read` lacks or changes what was stored. More keys are no loss."""
    if isinstance(stored, dict) and isinstance(read, dict):
        return [place for key in stored for place in lost(stored[key], read.get(key), f"{path}.{key}")]
    if isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        return [place for pair in zip(stored, read, strict=True) for place in lost(*pair, f"{path}[]")]
    return [] if stored == read else [f"{path}: {stored!r} became {read!r}"]


def images_in(report):
    return json.loads(report.read_text())["images"]


def test_every_recorded_fact_of_the_interface_still_holds(samples):
    recorded = set((samples / "interface.txt").read_text().splitlines())
    assert len(recorded) > 400
    withdrawn = set(Path(__file__).with_name("withdrawn.txt").read_text().splitlines())
    assert sorted(recorded - withdrawn - set(facts(samples))) == []


@pytest.mark.parametrize("device", ["team", "every-key"])
def test_a_device_file_means_what_it_meant(kiln, samples, device, tmp_path):
    assert kiln("render", "--images", samples / "images", "--device", device, "--out", tmp_path).code == 0
    (document,) = (tmp_path / device).rglob("device.json")
    stored = json.loads((samples / f"{device}.device.json").read_text())
    read = json.loads(document.read_text())
    if not list(
        (samples / "images" / device).glob("*.lock")
    ):  # It follows its parent, so only its own part stays.
        then = json.loads((BUILT_IN_DEVICES / "first-release.json").read_text())["cpu"]
        for record, parent in ((stored, then), (read, Catalog().load("cpu").spec.model_dump())):
            for table, key in (("base", "conda"), ("python", "exclude")):
                entries = record["spec"][table]
                entries[key] = [it for it in entries[key] if it not in parent[table][key]]
    assert lost(stored, read) == []


def test_a_locked_device_stays_on_its_vllm_as_long_as_it_keeps_its_lock(kiln, samples):
    words = ("--images", samples / "images", "--device=team", "--platform=amd64", "--dry-run")
    assert Catalog().load("cpu").spec.vllm.version != "0.32.0"
    assert "team: would build vLLM 0.32.0" in kiln(*words, "--locked").out
    (samples / "images/team/linux-amd64.lock").unlink()
    assert Catalog([samples / "images"]).load("team").spec.vllm.version != "0.32.0"


def test_a_lock_stays_fresh_and_is_not_rewritten(kiln, samples):
    lock = samples / "images/team/linux-amd64.lock"
    stored = lock.read_bytes()
    outcome = kiln("lock", "--images", samples / "images", "--device=team", "--platform=amd64")
    assert (outcome.code, f"{lock} is up to date" in outcome.out, lock.read_bytes()) == (0, True, stored)


def test_kiln_toml_opens_whole(samples):
    site = load_settings({"KILN_CONFIG": str(samples / "kiln.toml"), "HOME": os.environ["HOME"]}, samples)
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
        "registries": {"docker.io": "mirror.example/hub"},
    }
    assert lost(stored, vars(site)) == []
    assert str(samples / "company-ca.pem") in site.ca_bundles


@pytest.mark.parametrize("name", ["report.json", "failed-report.json"])
def test_a_report_opens_whole(samples, name, tmp_path):
    from vllm_kiln.evidence.records import read_report, write_report

    write_report(tmp_path / name, read_report(samples / name))
    assert lost(json.loads((samples / name).read_text()), json.loads((tmp_path / name).read_text())) == []


def archived_evidence(samples):
    with tarfile.open(samples / "export.tar.gz") as archive:
        evidence = json.load(archive.extractfile("evidence.json"))
    del evidence["image"]
    return evidence


def test_an_export_archive_verifies_with_all_its_evidence(kiln, samples, tmp_path):
    assert kiln("verify", samples / "export.tar.gz", "--report", tmp_path / "read.json").code == 0
    assert lost([archived_evidence(samples)], images_in(tmp_path / "read.json")) == []


def test_a_signed_release_whose_failure_was_lifted_verifies_and_can_be_promoted(
    kiln, samples, registry, tmp_path
):
    shutil.unpack_archive(samples / "registry.tar.gz", registry.folder / "data")
    repo, key = f"{registry.host}/released/vllm", ("--key", samples / "cosign.pub")
    outcome = kiln("verify", f"{repo}:cpu-latest", "--require=cpu", *key, "--report", tmp_path / "read.json")
    assert outcome.code == 0, outcome.err
    assert lost([archived_evidence(samples)], images_in(tmp_path / "read.json")) == []
    assert "already released" in kiln("promote", f"{repo}:cpu-0.32.0-r1", *key).out
