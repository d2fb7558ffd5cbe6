import base64
import json

import pytest

from support.registry import key_pair, run
from support.site import this_site
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.ci.this_job import this_run
from vllm_kiln.publishing.documents import PROVENANCE
from vllm_kiln.publishing.provenance import statement
from vllm_kiln.publishing.published import read_published
from vllm_kiln.publishing.signing import SIGNATURE, Signer
from vllm_kiln.registry.attachments import attach, attached

LABELS = {"org.opencontainers.image.revision": "a" * 40}
MANIFEST = Manifest(format=1, device="card", spec={"serve": {}, "smoke": {"model": ""}})


def add_provenance(image, digest="", labels=LABELS):
    content = statement(digest or image.digest, MANIFEST, labels, "linux/amd64", None, "")
    attach(image.repository, image.manifest, PROVENANCE, content, image.created)
    return content


@pytest.fixture
def image(candidate):
    return candidate(labels=LABELS, has_provenance=True)


def test_cosign_verifies_the_statement_and_signing_again_adds_nothing(kiln, image, tmp_path):
    content = add_provenance(image)
    key, public = key_pair(tmp_path / "keys")
    counts = []
    for _ in range(2):
        read_published(image.repository, image.manifest).sign(Signer(this_site(), str(key)))
        counts.append(len(list(attached(image.repository, image.digest, SIGNATURE))))
    assert counts == [3, 3]  # The signature, the provenance and the SBOM.
    words = (
        "cosign",
        "verify-attestation",
        "--type=slsaprovenance1",
        "--insecure-ignore-tlog",
        image,
        "--key",
    )
    assert json.loads(base64.b64decode(json.loads(run(*words, public))["payload"])) == json.loads(content)
    run(*words, key_pair(tmp_path / "other")[1], expect=1)
    assert "provenance: belongs to the image" in kiln("verify", image, "--key", public).out


@pytest.mark.parametrize(
    "other", [{"digest": f"sha256:{'0' * 64}"}, {"labels": dict.fromkeys(LABELS, "b" * 40)}]
)
def test_the_provenance_of_another_image_or_commit_fails(kiln, image, other):
    add_provenance(image, **other)
    outcome = kiln("verify", image)
    assert outcome.code == 6
    assert "provenance of another image" in outcome.err


def test_a_release_that_has_lost_its_provenance_fails_and_an_older_one_passes(kiln, image, candidate):
    attach(
        image.repository, image.manifest, PROVENANCE, b'{"predicate": "another program\'s"}', image.created
    )
    assert "has no provenance attached" in kiln("verify", image).err
    assert "provenance: none" in kiln("verify", candidate()).out


def test_a_ci_job_is_the_builder_and_its_token_stays_out():
    job = {"CI_PROJECT_URL": "https://ci:token@git.example/team/images", "CI_RUNNER_ID": "7"}
    assert this_run(job, {}).builder == "https://git.example/team/images/-/runners/7"
    job = {"GITHUB_SERVER_URL": "https://git.example", "GITHUB_WORKFLOW_REF": "team/images/build.yml@main"}
    assert this_run(job, {}).builder == "https://git.example/team/images/build.yml@main"
