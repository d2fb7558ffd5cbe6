"""What admission controllers and scanners read, checked with cosign.

Kyverno's default rule and policy-controller call the code that `--new-bundle-format=false` selects: it reads only
the `.sig` and `.att` tags of the digest that the image's tag names.
"""

import base64
import json
import shutil

import pytest

from support import strict_registry as rules
from support.registry import key_pair, run
from support.site import this_site
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.publishing import attestations, provenance
from vllm_kiln.publishing.documents import PROVENANCE, SBOM, SBOM_IMAGE_ID, VEX
from vllm_kiln.publishing.published import read_published
from vllm_kiln.publishing.signing import Signer, Verifier
from vllm_kiln.registry import cosign_tags
from vllm_kiln.registry.attachments import attach
from vllm_kiln.scanning.documents import openvex

TAGS_ONLY = "--new-bundle-format=false"
MANIFEST = Manifest(format=1, device="card", spec={"serve": {}, "smoke": {"model": ""}})
PLATFORMS = ["linux/amd64", "linux/arm64"]
FIXED = "CVE-2099-0001"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return [key_pair(tmp_path_factory.mktemp("keys")) for _ in range(2)]


def sbom_with(image_id, *fixed):
    patch = {
        "type": "backport",
        "resolves": [{"type": "security", "id": name, "name": "fix"} for name in fixed],
    }
    document = {
        "serialNumber": f"urn:example:{image_id}",
        "metadata": {
            "timestamp": "2026-01-01T00:00:00Z",
            "component": {"name": "card", "properties": [{"name": SBOM_IMAGE_ID, "value": image_id}]},
        },
        "components": [{"name": "vllm", "purl": "pkg:pypi/vllm@0.32.0", "pedigree": {"patches": [patch]}}],
    }
    return json.dumps(document).encode()


@pytest.fixture
def complete(candidate):
    """A candidate with every document that `publish` attaches, not yet signed."""

    def make(platform=PLATFORMS[0], **fields):
        image = candidate(has_sbom=False, has_provenance=True, platform=platform, **fields)
        sbom = sbom_with(image.manifest.config_digest, FIXED)
        documents = {
            SBOM: sbom,
            VEX: openvex(sbom, str(image)),
            PROVENANCE: provenance.statement(image.digest, MANIFEST, {}, platform, None, ""),
        }
        for kind, content in documents.items():
            attach(image.repository, image.manifest, kind, content, image.created)
        return image

    return make


def sign(image, key=""):
    return read_published(image.repository, image.manifest).sign(Signer(this_site(), str(key)))


def verify(image, public, *options, expect=0):
    run("cosign", "verify", "--key", public, "--insecure-ignore-tlog", *options, image, expect=expect)


def predicates(image, public, kind, *options):
    words = ("cosign", "verify-attestation", "--key", public, "--insecure-ignore-tlog", f"--type={kind}")
    envelopes = map(json.loads, run(*words, *options, image).splitlines())
    return [json.loads(base64.b64decode(envelope["payload"]))["predicate"] for envelope in envelopes]


def assert_admitted(image, public, platforms, *options):
    verify(image, public, *options)
    builds = predicates(image, public, "slsaprovenance1", *options)
    assert sorted(build["buildDefinition"]["externalParameters"]["platform"] for build in builds) == platforms
    assert len(predicates(image, public, "cyclonedx", *options)) == len(platforms)
    (vex,) = predicates(image, public, "openvex", *options)
    assert [fix["vulnerability"]["name"] for fix in vex["statements"]] == [FIXED]
    digest = run("oras", "resolve", "--plain-http", image).strip()
    assert vex["statements"][0]["products"][0]["hashes"] == {"sha-256": digest.removeprefix("sha256:")}


def test_both_forms_go_to_a_registry_with_referrers_and_immutable_tags_once(complete, relay, repo, keys):
    relay.intercept = registry = rules.Strict(rules.referrers, rules.immutable_like_harbor)
    key, public = keys[0]
    image = complete(name=relay.via(repo))
    assert sign(image, key) == []
    assert_admitted(image, public, PLATFORMS[:1], TAGS_ONLY)
    assert_admitted(image, public, PLATFORMS[:1])

    before = registry.contents()
    assert sign(image, key) == []
    assert registry.contents() == before


def test_the_index_of_two_platforms_is_admitted_and_so_is_a_rollback(kiln, complete, repo, keys):
    key, public = keys[0]
    images = [complete(platform) for platform in PLATFORMS]
    assert kiln("promote", *images).code == 0
    assert kiln("promote", *(complete(platform) for platform in PLATFORMS)).code == 0
    # The first release gets what earlier versions wrote: bundles, but neither tag.
    signer = Signer(this_site(), str(key))
    repository = images[0].repository
    signer.sign(repository, [repository.manifest("card-0.32.0-r1").digest])
    for image in images:
        found = read_published(repository, image.manifest)
        documents = [found.sbom_digest, *found.trusted, *found.provenance, *found.vex_digests]
        signer.sign(repository, [image.digest, *documents])
    verify(f"{repo}:card-0.32.0-r1", public, TAGS_ONLY, expect=10)

    outcome = kiln("promote", f"{repo}:card-0.32.0-r1", "--sign-key", key)
    assert outcome.code == 0, outcome.err
    assert_admitted(f"{repo}:card-latest", public, PLATFORMS, TAGS_ONLY)
    assert len(predicates(f"{repo}:card-latest", public, "slsaprovenance1")) == 2
    verify(images[1], public, TAGS_ONLY)


def test_a_second_key_keeps_the_layers_of_the_first(candidate, keys):
    image = candidate()
    for key, _ in keys:
        assert sign(image, key) == []
    for _, public in keys:
        verify(image, public, TAGS_ONLY)
        assert len(predicates(image, public, "cyclonedx", TAGS_ONLY)) == 1


def test_a_signature_that_cosign_put_under_the_tag_counts_for_its_own_digest(candidate, keys):
    key, public = keys[0]
    image = candidate()
    other = candidate()
    repository = image.repository
    by_key = ("--key", key, "--use-signing-config=false", "--tlog-upload=false")
    run("cosign", "sign", "--yes", *by_key, TAGS_ONLY, image)
    signatures = repository.manifest(cosign_tags.tag_of(image.digest, "sig"))
    repository.put(signatures, cosign_tags.tag_of(other.digest, "sig"))
    assert Verifier(this_site(), str(public)).objection(repository, image.digest) == ""
    assert "is not signed" in Verifier(this_site(), str(public)).objection(repository, other.digest)
    assert "is not signed" in Verifier(this_site(), str(keys[1][1])).objection(repository, image.digest)


def test_keyless_signing_has_cosign_write_both_tags(complete, keys, tmp_path, monkeypatch):
    """No test may reach Sigstore, so a wrapper gives the real cosign a key in place of a certificate."""
    key, public = keys[0]
    by_key = f"--key={key} --use-signing-config=false --tlog-upload=false"
    wrapper = tmp_path / "cosign"
    wrapper.write_text(
        f'#!/bin/sh\ncase "$1" in sign*|attest*) set -- "$@" {by_key} ;; esac\n'
        f'exec {shutil.which("cosign")} "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    image = complete()
    assert sign(image) == []
    assert_admitted(image, public, PLATFORMS[:1], TAGS_ONLY)


def test_the_vex_of_an_index_has_only_what_every_platform_fixes():
    def for_index(*fixed_on_each):
        documents = [openvex(sbom_with("id", *fixed)) for fixed in fixed_on_each]
        return attestations.of_fixes(f"sha256:{'1' * 64}", documents)

    both = for_index([FIXED, "CVE-2099-0002"], [FIXED])
    assert [fix["vulnerability"]["name"] for fix in both["predicate"]["statements"]] == [FIXED]
    assert for_index([FIXED], ["CVE-2099-0002"]) is None
    assert for_index([FIXED], []) is None
