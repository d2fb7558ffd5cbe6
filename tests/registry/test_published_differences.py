"""`diff` of two releases in the real registry. There is no engine, so nothing can be pulled."""

import gzip
import json
import random

import pytest

from support.records import record
from support.site import this_site
from vllm_kiln import Kiln
from vllm_kiln.cli import reports
from vllm_kiln.commands import layer_files
from vllm_kiln.oci.images import Configuration, OciImage
from vllm_kiln.oci.layers import Layer
from vllm_kiln.oci.manifests import OCI_CONFIG, OCI_LAYER, OCI_MANIFEST, OciManifest, descriptor_of, digest_of
from vllm_kiln.oci.tars import file_entries, tar_stream
from vllm_kiln.publishing.documents import SBOM, SBOM_IMAGE_ID
from vllm_kiln.publishing.published import attach_evidence
from vllm_kiln.registry import limits
from vllm_kiln.registry.attachments import attach
from vllm_kiln.registry.references import parse_repository
from vllm_kiln.registry.repository import Repository

LABELS = {"io.vllm-kiln.device": "card", "org.opencontainers.image.base.name": "debian"}


def layer_of(files):
    return gzip.compress(b"".join(tar_stream(file_entries(files))), mtime=0)


@pytest.fixture
def release(repo):
    """Its lowest layer is no archive, so a `diff` that opened it would say that it could not be compared."""

    def publish(*, template=b"plain", length="4096", user="10001", revision="a1", weights=b"1"):
        device = {
            "spec": {"serve": {"args": ["--max-model-len", length]}},
            "model": {"name": "team/model", "revision": revision},
            "files_digest": digest_of(template)[7:],
            "input_digests": {},
        }
        blobs = {
            "base": b"shared",
            "model-1": layer_of({"opt/model/weights": weights}),
            "files": layer_of({"opt/team/chat.jinja": template}),
            "plugin": layer_of({"opt/kiln/device.json": json.dumps(device).encode()}),
        }
        layers = tuple(Layer(diff_id=digest_of(blob), title=title) for title, blob in blobs.items())
        config = OciImage("amd64", Configuration().but(user=user, labels=LABELS), layers).document
        repository = Repository(parse_repository(repo), this_site())
        for blob in (config, *blobs.values()):
            repository.put_blob(blob)
        descriptors = [descriptor_of(f"{OCI_LAYER}+gzip", blob) for blob in blobs.values()]
        manifest = OciManifest.of(OCI_MANIFEST, config=descriptor_of(OCI_CONFIG, config), layers=descriptors)
        repository.put(manifest)
        evidence = record("cpu", id=manifest.config_digest)
        attach_evidence(repository, manifest, evidence)
        component = {"properties": [{"name": SBOM_IMAGE_ID, "value": evidence.id}]}
        attach(
            repository,
            manifest,
            SBOM,
            json.dumps({"metadata": {"component": component}}).encode(),
            evidence.time,
        )
        return f"{repo}@{manifest.digest}"

    return publish


def diff(a, b):
    return Kiln().diff(a, b, platform="linux/amd64")


def test_another_template_flag_model_and_user_are_all_named(release):
    found = diff(release(), release(template=b"other", length="8192", user="0", revision="b2"))
    assert "/opt/team/chat.jinja" in [file.name for file in found.files]
    assert '~ serve.args ["--max-model-len", "4096"] -> ["--max-model-len", "8192"]' in reports.difference(
        found
    )
    assert [(change.name, change.b) for change in found.model] == [("revision", "b2")]
    assert [(change.name, change.b) for change in found.configuration] == [("User", "0")]
    assert not any("layers" in text for text in found.not_compared)


def test_a_layer_that_is_too_large_is_named_and_not_taken_for_removed_files(release, monkeypatch):
    names = [release(), release(weights=random.Random(0).randbytes(50_000))]
    monkeypatch.setattr(limits, "BLOB_BYTES", 20_000)
    found = diff(*names)
    assert found.files == []
    assert found.not_compared[-1].endswith(": model-1")
    assert "The parts that were compared do not differ." in reports.difference(found)


def test_a_layer_that_unpacks_to_too_much_is_not_read_to_its_end(release, monkeypatch):
    monkeypatch.setattr(layer_files, "QUICK_BYTES", 20_000)
    assert diff(release(), release(weights=bytes(50_000))).not_compared[-1].endswith(": model-1")
