import hashlib
import json
import os
import subprocess
import tarfile

import pytest

from support.devices import docker, run_kiln
from support.engine import build
from support.registry import run


@pytest.fixture(scope="module")
def exported(fixture_images, first_build, tmp_path_factory):
    """The archive of a device that restricts redistribution, and the id of its image, which the engine has lost."""
    fixture_images.add("licensed", 'extends = "fixture"\npublish.redistributable = false')
    _, image = build(fixture_images, "licensed", "--no-smoke")
    archive = tmp_path_factory.mktemp("export") / "for the customer.tar.gz"
    words = ("export", "--images", fixture_images, "--device", "licensed", "--out", archive)
    assert "--allow-redistribution" in run_kiln(*words, expect=6)
    assert "--accept-evidence static" in run_kiln(*words, "--allow-redistribution", expect=6)
    assert not archive.exists()
    run_kiln(*words, "--allow-redistribution", "--accept-evidence=static")
    assert "by a flag" in run_kiln("verify", archive)
    docker("rmi", image["image"], "vllm-kiln/licensed:latest")
    return archive, image["id"]


@pytest.fixture
def unpacked(exported, tmp_path):
    (tmp_path / "files").mkdir()
    run("tar", "-xf", exported[0], "-C", tmp_path / "files")
    return tmp_path / "files"


def test_docker_load_takes_the_archive_itself(exported):
    name = docker("load", "--input", exported[0]).split()[-1]
    assert docker("inspect", "--format={{.Id}}", name) == exported[1]
    assert name in run_kiln("verify", exported[0])
    docker("rmi", name)


def test_run_script_loads_the_unpacked_image_and_starts_it(exported, unpacked):
    variables = {**os.environ, "PORT": "0"}
    result = subprocess.run([unpacked / "run.sh", unpacked], capture_output=True, text=True, env=variables)
    name = json.loads((unpacked / "vllm-kiln.json").read_text())["image"]
    assert docker("inspect", "--format={{.Id}}", name) == exported[1]
    assert "no vllm command" in result.stderr  # The entrypoint got as far as the stub's missing server.
    docker("rmi", name)


def test_verify_finds_damage_even_under_new_checksums(exported, unpacked, tmp_path):
    def repacked(*, new_sums):
        names = [line[66:] for line in (unpacked / "SHA256SUMS").read_text().splitlines()]
        if new_sums:
            (unpacked / "SHA256SUMS").write_text(run("sha256sum", *names, cwd=unpacked))
        with tarfile.open(tmp_path / "changed.tar", "w") as archive:
            archive.add(unpacked, ".")
        return tmp_path / "changed.tar"

    run_kiln("verify", repacked(new_sums=False))
    evidence = unpacked / "evidence.json"
    evidence.write_text(evidence.read_text().replace(exported[1][7:], hashlib.sha256().hexdigest()))
    assert "SHA256SUMS: evidence.json" in run_kiln("verify", repacked(new_sums=False), expect=6)
    assert "about another image" in run_kiln("verify", repacked(new_sums=True), expect=6)
    with (unpacked / json.loads((unpacked / "manifest.json").read_text())[0]["Layers"][-1]).open(
        "ab"
    ) as layer:
        layer.write(b"more")
    assert "not those of its image" in run_kiln("verify", repacked(new_sums=True), expect=6)
    (tmp_path / "cut.tar.gz").write_bytes(exported[0].read_bytes()[:1_000_000])
    assert "damaged" in run_kiln("verify", tmp_path / "cut.tar.gz", expect=6)
