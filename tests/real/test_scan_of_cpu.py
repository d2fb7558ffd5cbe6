"""Our scan of the real `cpu` image, beside Grype's scan of Syft's SBOM. Every package has a made-up advisory."""

import json
import os

import pytest

from support.devices import docker, run_kiln
from support.registry import run
from support.vulnerabilities import made_up_database

# conda's name, and NVD's vendor and product. Syft does not know these.
NVD_NAMES = {
    "libexpat": "libexpat_project:libexpat",
    "libfreetype6": "freetype:freetype",
    "liblzma": "tukaani:xz",
    "libsqlite": "sqlite:sqlite",
    "libwebp-base": "webmproject:libwebp",
    "libzlib": "zlib:zlib",
    "openjpeg": "uclouvain:openjpeg",
}


def subjects_of(package):
    """The ecosystem and name under which an advisory would list it."""
    if package["type"] == "python":
        return [("python", package["name"])]
    if package["type"] == "deb":
        return [("deb", package["metadata"]["source"] or package["name"])]
    if package["type"] == "conda":
        return [("", f"{package['name']}:{package['name']}")]
    return [("", ":".join(entry["cpe"].split(":")[3:5])) for entry in package["cpes"]]


@pytest.fixture(scope="module")
def scans(cpu_image, tmp_path_factory):
    """What Grype finds with Syft's SBOM, and what we find."""
    folder = tmp_path_factory.mktemp("scan")
    docker("save", "--output", folder / "image.tar", cpu_image)
    syft = ("syft", "scan", "docker-archive:image.tar", "--select-catalogers=+conda-meta-cataloger")
    run(
        *syft, "--output=json=syft.json", cwd=folder, env={**os.environ, "SYFT_CHECK_FOR_APP_UPDATE": "false"}
    )
    (folder / "image.tar").unlink()
    subjects = {("", name) for name in NVD_NAMES.values()}
    for package in json.loads((folder / "syft.json").read_text())["artifacts"]:
        subjects.update(subjects_of(package))
    entries = [
        (f"CVE-2099-{number}", [], "high", ecosystem, name, ecosystem)
        for number, (ecosystem, name) in enumerate(sorted(subjects), 1000)
    ]
    database = made_up_database(folder, entries=entries)
    grype = ("grype", "sbom:syft.json", "--add-cpes-if-none", "--output=json")
    theirs = json.loads(run(*grype, cwd=folder, env={**os.environ, **database}))["matches"]
    run_kiln("scan", "--image", cpu_image, "--report", folder / "report.json", env=database)
    ours = json.loads((folder / "report.json").read_text())["images"][0]["scan"]
    return theirs, ours, {entry[4]: entry[0] for entry in entries}


def test_the_scan_finds_all_that_grype_finds_with_syfts_sbom(scans):
    theirs, ours, _ = scans
    assert {match["artifact"]["type"] for match in theirs} >= {"deb", "python", "conda", "binary"}
    expected = {(match["vulnerability"]["id"], match["artifact"]["version"]) for match in theirs}
    assert expected - {(finding["id"], finding["version"]) for finding in ours["findings"]} == set()


def test_it_finds_vendored_packages_and_ffmpeg_inside_a_wheel(scans):
    paths = {finding["package"]: finding["path"] for finding in scans[1]["findings"] if finding["path"]}
    assert "/setuptools/_vendor/" in paths["zipp"]
    assert "/opencv_python_headless.libs/" in paths["ffmpeg"]


def test_it_finds_condas_libraries_under_nvds_names(scans):
    _, ours, advisories = scans
    found = {(finding["package"], finding["id"]) for finding in ours["findings"]}
    assert {(name, advisories[product]) for name, product in NVD_NAMES.items()} - found == set()


def test_it_leaves_nothing_out(scans):
    assert scans[1]["left_out"] == []
