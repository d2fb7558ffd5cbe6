"""`promote` and `verify` against the real registry. They need no engine, and here they have none."""

import json
import uuid
from dataclasses import dataclass

import pytest

from support.records import record
from support.site import this_site
from support.strict_registry import DOCKER_TYPES, OCI_TYPES
from vllm_kiln.oci.manifests import OciManifest, descriptor_of
from vllm_kiln.publishing.documents import SBOM, SBOM_IMAGE_ID
from vllm_kiln.publishing.published import attach_evidence, read_published
from vllm_kiln.publishing.signing import Signer
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.access import Login
from vllm_kiln.registry.attachments import attach
from vllm_kiln.registry.references import parse_repository
from vllm_kiln.registry.repository import Repository


@pytest.fixture(autouse=True)
def _no_engine(apart_from_this_machine):
    pass


@dataclass
class Candidate:
    repository: Repository
    manifest: OciManifest
    fields: dict
    created = record("static").time

    def __str__(self):
        return f"{self.repository.name}@{self.digest}"

    @property
    def digest(self):
        return self.manifest.digest

    @property
    def tag(self):
        evidence = record("static", **self.fields)
        return Tags(evidence.device, evidence.labelled_vllm).candidate(evidence.platform, self.digest)

    def sign(self, key):
        read_published(self.repository, self.manifest).sign(Signer(self.repository.site, str(key)))

    def prove(self, level, **fields):
        evidence = record(level, id=self.manifest.config_digest, **{**self.fields, **fields})
        return attach_evidence(self.repository, self.manifest, evidence)

    def add_sbom(self, image_id=""):
        properties = [{"name": SBOM_IMAGE_ID, "value": image_id or self.manifest.config_digest}]
        content = json.dumps({"metadata": {"component": {"properties": properties}}}).encode()
        return attach(self.repository, self.manifest, SBOM, content, self.created)


@pytest.fixture
def candidate(repo):
    def make(
        level="device",
        *,
        name=repo,
        login=(),
        labels=None,
        has_sbom=True,
        is_oci=False,
        tagged=False,
        **fields,
    ):
        reference = parse_repository(name)
        repository = Repository(reference, this_site(), Login(*login))
        labels = {"io.vllm-kiln.device": fields.get("device", "card"), **(labels or {})}
        architecture = fields.get("platform", "linux/amd64").split("/")[1]
        layer = uuid.uuid4().bytes
        config = {
            "os": "linux",
            "architecture": architecture,
            "config": {"Labels": labels},
            "comment": layer.hex(),
        }
        config = json.dumps(config).encode()
        for blob in (config, layer):
            repository.put_blob(blob)
        own_type, config_type, layer_type = OCI_TYPES if is_oci else DOCKER_TYPES
        manifest = OciManifest.of(
            own_type, config=descriptor_of(config_type, config), layers=[descriptor_of(layer_type, layer)]
        )
        repository.put(manifest)
        made = Candidate(repository, manifest, fields)
        if tagged:
            repository.put(manifest, made.tag)
        if has_sbom:
            made.add_sbom()
        if level:
            made.prove(level)
        return made

    return make
