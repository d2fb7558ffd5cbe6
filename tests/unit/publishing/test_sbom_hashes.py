"""The SBOM gives each locked package the hash of the file that it was installed from."""

import json

import pytest

from vllm_kiln.building.manifest import Manifest
from vllm_kiln.engine.client import Image
from vllm_kiln.publishing.sbom_document import sbom_document

SHA256 = "a" * 64


@pytest.mark.parametrize(
    ("installed", "hashes"),
    [
        ("3.0.7-27.el9", [SHA256]),
        ("1:3.0.7-27.el9", [SHA256]),  # rpm prints an epoch, which a file's name lacks.
        ("1:3.0.7-28.el9", []),
    ],
)
def test_an_rpm_has_the_hash_of_its_locked_version(installed, hashes):
    file = "openssl-3.0.7-27.el9.x86_64.rpm"
    locked = {"name": "openssl", "version": "3.0.7-27.el9", "file": file, "sha256": SHA256}
    contents = {
        "os": {"name": "rocky", "version": "9"},
        "packages": [{"kind": "rpm", "name": "openssl", "version": installed, "licence": ""}],
        "base": [],
        "patches": [],
        "lock": {"system": {"layers": [{"packages": [locked]}]}},
    }
    manifest = Manifest(format=1, device="card", spec={"serve": {}, "smoke": {"model": ""}})
    image = Image("card", "sha256:1", 1, "linux/amd64", {}, ())

    components = json.loads(sbom_document(contents, image, manifest))["components"]
    (openssl,) = [component for component in components if component["name"] == "openssl"]
    assert [entry["content"] for entry in openssl.get("hashes", [])] == hashes
