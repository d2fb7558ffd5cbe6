import json

import pytest

from support.records import record
from support.registry import key_pair, releases_of, run
from support.site import this_site
from vllm_kiln.publishing.documents import EVIDENCE, evidence_document
from vllm_kiln.publishing.published import read_published
from vllm_kiln.publishing.signing import SIGNATURE, Signer, Verifier
from vllm_kiln.registry.attachments import attach, attached


def other_evidence(image, registry):
    evidence = record("device", id=f"sha256:{'0' * 64}")
    attach(image.repository, image.manifest, EVIDENCE, evidence_document(evidence), evidence.time)


def edited_evidence(image, registry):
    stored = registry.blob_file(image.repository.manifest(image.prove("cpu")).contents.layers[0].digest)
    stored.write_bytes(stored.read_bytes().replace(b'"cpu"', b'"gpu"'))


def newer_format(image, registry):
    attach(image.repository, image.manifest, EVIDENCE, b'{"format": 2}', record("static").time)


def lost_layer(image, registry):
    registry.blob_file(image.manifest.contents.layers[0].digest).unlink()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (other_evidence, "evidence of another image"),
        (lambda image, _: image.add_sbom(f"sha256:{'0' * 64}"), "SBOM of another image"),
        (edited_evidence, "whose digest is"),
        (newer_format, "upgrade"),
        (lost_layer, "lost its layer"),
    ],
)
def test_a_mismatch_fails(kiln, candidate, registry, damage, words):
    image = candidate()
    assert kiln("verify", image).code == 0
    damage(image, registry)
    outcome = kiln("verify", image)
    assert outcome.code == 6
    assert words in outcome.err


@pytest.mark.parametrize(
    ("level", "tag", "words"),
    [
        ("cpu", "card-0.32.0-r1", "set by hand"),
        ("device", "card-0.33.0-r1", "contains card with vLLM 0.32.0"),
    ],
)
def test_a_release_tag_set_by_hand_fails(kiln, candidate, repo, level, tag, words):
    run("oras", "tag", "--plain-http", candidate(level), tag)
    outcome = kiln("verify", f"{repo}:{tag}")
    assert outcome.code == 6
    assert words in outcome.err


def test_evidence_travels_with_oras_copy(kiln, candidate, registry):
    elsewhere = registry.new_repository()
    run(
        "oras",
        "copy",
        "--recursive",
        "--from-plain-http",
        "--to-plain-http",
        candidate(),
        f"{elsewhere}:copy",
    )
    assert "Fake card" in kiln("verify", f"{elsewhere}:copy").out


def test_signatures_cover_the_evidence_too(kiln, candidate, repo, tmp_path):
    key, public = key_pair(tmp_path / "ours")
    _, other = key_pair(tmp_path / "theirs")
    image = candidate("cpu")
    assert "is not signed" in kiln("promote", image, "--accept-evidence=cpu", "--key", public).err
    assert "Publish it again with --sign-key" in kiln("promote", image, "--sign-key", key).err
    read_published(image.repository, image.manifest).sign(Signer(this_site(), str(key)))
    assert kiln("promote", image, "--accept-evidence=cpu", "--sign-key", key).code == 0
    run(
        "cosign",
        "verify",
        "--key",
        public,
        "--insecure-ignore-tlog",
        "--allow-http-registry",
        f"{repo}:card-latest",
    )
    assert kiln("verify", image, "--key", other).code == 6

    image.prove("device")  # By somebody who can push, but has no key.
    assert kiln("verify", image, "--require=device").code == 0
    assert kiln("verify", image, "--key", public, "--report", tmp_path / "report.json").code == 0
    assert json.loads((tmp_path / "report.json").read_text())["images"][0]["evidence"] == "cpu"


def test_a_signing_job_relies_on_nothing_that_somebody_without_a_key_attached(
    kiln, candidate, repo, tmp_path
):
    builder, builder_public = key_pair(tmp_path / "builder")
    key, public = key_pair(tmp_path / "release")
    image = candidate("cpu")
    read_published(image.repository, image.manifest).sign(Signer(this_site(), str(builder)))
    image.prove("device")
    image.prove("cpu", accepted=True)
    for keys in (("--sign-key", builder), ("--sign-key", key, "--key", builder_public)):
        outcome = kiln("promote", image, *keys)
        assert outcome.code == 6
        assert "a release needs `device`" in outcome.err
        assert releases_of(repo) == {}
    assert kiln("promote", image, "--sign-keyless").code == 2
    assert kiln("promote", image, *keys, "--accept-evidence=cpu").code == 0
    assert (
        "has `cpu` evidence" in kiln("verify", f"{repo}:card-latest", "--key", public, "--require=device").err
    )


def test_a_signature_counts_for_its_own_digest_and_key_only_in_each_form(candidate, tmp_path):
    key, public = key_pair(tmp_path / "ours")
    other_key, _ = key_pair(tmp_path / "theirs")
    signed = candidate()
    image = candidate()
    site = this_site()
    repository = image.repository
    verifier = Verifier(site, str(public))
    Signer(site, str(key)).sign(repository, [signed.digest])
    ((_, _, bundle),) = attached(repository, signed.digest, SIGNATURE)
    attach(repository, image.manifest, SIGNATURE, bundle, image.created)

    # A file in cosign's older format, which names its own key.
    (tmp_path / "manifest").write_bytes(image.manifest.content)
    (tmp_path / "predicate").write_text("{}")
    run(
        *("cosign", "attest-blob", "--yes", "--key", other_key, "--predicate=predicate", "--bundle=older"),
        *("--type=https://sigstore.dev/cosign/sign/v1", "--new-bundle-format=false"),
        *("--use-signing-config=false", "--tlog-upload=false", "manifest"),
        cwd=tmp_path,
    )
    attach(repository, image.manifest, SIGNATURE, (tmp_path / "older").read_bytes(), image.created)
    assert "is not signed" in verifier.objection(repository, image.digest)

    Signer(site, str(key)).sign_under_tag(repository, image.digest)
    assert verifier.objection(repository, image.digest) == ""


@pytest.mark.parametrize(("version", "code"), [("v2.6.2", 3), ("v3.0.3", 3), ("v3.0.10", 2), ("devel", 2)])
def test_an_old_cosign_is_named_before_the_key_is_looked_for(
    kiln, repo, tmp_path, monkeypatch, version, code
):
    (tmp_path / "cosign").write_text(f"#!/bin/sh\necho '{json.dumps({'gitVersion': version})}'\n")
    (tmp_path / "cosign").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    outcome = kiln("verify", f"{repo}:any", "--key", tmp_path / "absent.pub")
    assert outcome.code == code
    assert ("cosign 3.0.4 or later" in outcome.err) == (code == 3)


def test_a_key_that_cannot_sign_is_refused_before_anything_is_written(
    kiln, candidate, repo, tmp_path, monkeypatch
):
    key, public = key_pair(tmp_path / "keys")
    monkeypatch.setenv("COSIGN_PASSWORD", "not the password")
    for wrong in (key, public, tmp_path / "absent.key", ""):
        assert kiln("promote", candidate(), "--sign-key", wrong).code == 2
    assert releases_of(repo) == {}
