"""Releases on a registry that refuses something. support/strict_registry.py says which service does what."""

import gzip
import json
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import strict_registry as rules
from support.registry import error_answer, key_pair, releases_of, run
from support.site import this_site
from vllm_kiln.oci.manifests import DOCKER_INDEX, DOCKER_MANIFEST, OCI_INDEX, OciManifest, descriptor_of
from vllm_kiln.publishing import attestations
from vllm_kiln.publishing.documents import SBOM
from vllm_kiln.publishing.published import read_published
from vllm_kiln.publishing.signing import Signer
from vllm_kiln.registry import limits, transport
from vllm_kiln.registry.attachments import attached

ARM = {"platform": "linux/arm64"}
RELEASE = ["card-0.32.0-r1", "card-0.32.0", "card-latest"]
POLICIES = (rules.signed_only, rules.scanned_only)
BEHAVIOURS = {
    "listed types only": [rules.listed_types_only],
    "the shared tag is the subject": [rules.shared_tag_is_the_subject],
    "no empty config": [rules.no_empty_config],
    "no OCI index": [rules.no_oci_index],
    **{f"referrers {status}": [rules.referrers_refused(status)] for status in (400, 401, 403, 406, 429)},
    "referrers 429 for hours": [rules.referrers_refused(429, {"Retry-After": "7200"})],
    "OCI-Subject with no route": [rules.subject_header],
    "referrers always empty": [rules.referrers_always_empty],
    "referrers by config type": [rules.referrers_by_config_type],
    "immutable 412": [rules.immutable_like_harbor],
    "immutable 400": [rules.immutable_like_ecr],
    "all but the policies": [rule for rule in rules.EVERYTHING if rule not in POLICIES],
}


@pytest.fixture
def strict(relay, repo, monkeypatch):
    monkeypatch.setattr(transport, "_PAUSES", (0, 0))

    def start(*chosen):
        relay.intercept = rules.Strict(*chosen)
        return relay.intercept, relay.via(repo)

    return start


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return [key_pair(tmp_path_factory.mktemp("keys")) for _ in range(2)]


def signed_candidate(candidate, key, level="device", **fields):
    """As `publish --sign-key` leaves it."""
    image = candidate(None, has_sbom=False, **fields)
    signer = Signer(this_site(), str(key))
    signer.sign(image.repository, [image.add_sbom(), image.prove(level)])
    ((_, _, sbom),) = attached(image.repository, image.digest, SBOM)
    statements = [attestations.of_sbom(image.digest, sbom)]
    assert signer.sign_image(image.repository, image.manifest, statements) == []
    return image


@pytest.mark.parametrize("behaviour", BEHAVIOURS)
def test_a_release_of_two_platforms(kiln, candidate, strict, repo, behaviour):
    registry, name = strict(*BEHAVIOURS[behaviour])
    amd = candidate("cpu", name=name)
    arm = candidate("cpu", name=name, is_oci=True, **ARM)
    with ThreadPoolExecutor(3) as jobs:
        digests = set(jobs.map(lambda number: amd.prove("device", model=f"m{number}"), range(3)))
    assert digests < set(read_published(amd.repository, amd.manifest).trusted)

    outcome = kiln("promote", amd, arm, "--accept-evidence=cpu")
    assert outcome.code == 0
    assert "Left" not in outcome.out
    assert list(registry.tags)[-3:] == RELEASE
    index = run("skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{repo}:card-latest")
    takes_oci = rules.no_oci_index not in BEHAVIOURS[behaviour]
    assert json.loads(index)["mediaType"] == (OCI_INDEX if takes_oci else DOCKER_INDEX)
    outcome = kiln("verify", f"{name}:card-latest")
    assert outcome.out.count("verified") == 2
    assert outcome.out.count("by a flag") == 1

    before = registry.contents()
    amd.add_sbom()
    assert "already released" in kiln("promote", amd, arm, "--accept-evidence=cpu").out
    assert registry.contents() == before
    assert registry.refusals > 0

    arm.prove("device", fails=True)
    assert "wrong answers" in kiln("verify", f"{name}:card-latest").err


@pytest.mark.parametrize(
    "chosen",
    [[rules.referrers], [rules.referrers_refused(403)], [rules.immutable_like_ecr], rules.HARBOR_2_9],
    ids=["referrers", "referrers 403", "immutable", "Harbor 2.9"],
)
def test_a_signed_release_that_cosign_itself_accepts(kiln, candidate, strict, keys, chosen):
    registry, name = strict(*chosen)
    key, public = keys[0]
    image = signed_candidate(candidate, key, name=name)
    before = registry.contents()[0]
    assert kiln("promote", image, "--sign-key", key).code == 0
    assert registry.contents()[0] == before
    run("cosign", "verify", "--key", public, "--insecure-ignore-tlog", f"{name}:card-latest")
    tags_only = ("--new-bundle-format=false", "--key", public, "--insecure-ignore-tlog")
    run("cosign", "verify-attestation", "--type=cyclonedx", *tags_only, f"{name}:card-latest")


def test_everything_at_once_with_two_platforms_and_a_second_key(kiln, candidate, strict, keys):
    registry, name = strict(*rules.EVERYTHING)
    (builder, builder_public), (key, public) = keys
    amd = signed_candidate(candidate, builder, name=name)
    arm = signed_candidate(candidate, builder, "cpu", name=name, is_oci=True, **ARM)
    assert "is not signed by that key" in kiln("verify", amd, "--key", public).err
    outcome = kiln("promote", amd, arm, "--accept-evidence=cpu", "--key", builder_public, "--sign-key", key)
    assert outcome.code == 0
    assert [tag for tag in registry.tags if tag.startswith("card")] == RELEASE
    # The builder's signatures hold the two `.sig` tags, which cannot move.
    assert outcome.out.count("may not find this signer's signature") == 2
    assert kiln("verify", f"{name}:card-latest", "--key", public).out.count("valid on the image") == 2


@pytest.mark.parametrize("rule", [rules.immutable_like_harbor, rules.immutable_like_ecr])
def test_aliases_that_cannot_move_are_left_and_named(
    kiln, candidate, strict, repo, rule, tmp_path, monkeypatch
):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    _, name = strict(rule)
    first = candidate(name=name)
    second = candidate(name=name)
    assert kiln("promote", first).code == 0
    for _ in range(2):
        outcome = kiln("promote", second, "--report", tmp_path / "report.json")
        assert outcome.code == 0
        assert "Left      card-latest still names another image, so use card-0.32.0-r2" in outcome.out
    (entry,) = json.loads((tmp_path / "report.json").read_text())["images"]
    assert entry["tags"] == ["card-0.32.0-r2"]
    assert [note.split()[0] for note in entry["left"]] == RELEASE[1:]
    assert "left undone: card-latest" in (tmp_path / "summary.md").read_text()
    assert releases_of(repo) == {**dict.fromkeys(RELEASE, first.digest), "card-0.32.0-r2": second.digest}
    assert kiln("verify", f"{name}:card-0.32.0-r2").code == 0

    rollback = kiln("promote", f"{name}:card-0.32.0-r2")
    assert rollback.code == 6
    assert "were not all moved back" in rollback.err


def test_a_scan_is_waited_for_and_a_vulnerable_release_can_be_replaced(kiln, candidate, strict, repo):
    registry, name = strict(rules.scanned_only, rules.referrers)
    old = candidate(name=name)
    amd = candidate(name=name)
    arm = candidate(name=name, **ARM)
    assert kiln("promote", old).code == 0
    registry.vulnerable.add(old.digest)
    outcome = kiln("verify", f"{name}:card-latest")
    assert outcome.code == 6
    assert "once the scan has passed" in outcome.err
    assert kiln("promote", amd, arm).code == 0
    assert releases_of(repo)["card-latest"] == releases_of(repo)["card-0.32.0-r2"] != old.digest


def test_what_a_policy_withholds_is_never_passed_over(kiln, candidate, strict, repo, keys, monkeypatch):
    monkeypatch.setattr(limits, "SCAN_SECONDS", 0.25)
    _, name = strict(rules.signed_only, rules.referrers)
    image = signed_candidate(candidate, keys[0][0], "cpu", name=name)
    for words in (["promote", image, "--accept-evidence=cpu"], ["verify", image]):
        outcome = kiln(*words)  # The first attaches its acceptance with no signature.
        assert outcome.code == 6
        assert "give --sign-key" in outcome.err
        assert releases_of(repo) == {}


def test_a_failure_is_found_while_the_referrers_api_refuses(kiln, candidate, strict):
    registry, name = strict(rules.referrers)
    image = candidate(name=name)
    image.prove("device", fails=True, model="odd/model")
    registry.rules = [rules.referrers_refused(429)]
    image.add_sbom()
    image.prove("device")
    outcome = kiln("promote", image)
    assert outcome.code == 6
    assert "wrong answers" in outcome.err
    assert "warning" in outcome.err


def test_both_forms_are_read_together_and_other_programs_open_the_plain_one(
    kiln, candidate, strict, tmp_path
):
    registry, name = strict()
    image = candidate("cpu", name=name)
    registry.rules = [rules.no_empty_config]
    plain = image.prove("device")
    assert len(read_published(image.repository, image.manifest).trusted) == 2
    run(
        "skopeo",
        "copy",
        "--insecure-policy",
        "--src-tls-verify=false",
        f"docker://{name}@{plain}",
        f"dir:{tmp_path}",
    )
    layer = json.loads((tmp_path / "manifest.json").read_text())["layers"][0]["digest"]
    with tarfile.open(tmp_path / layer.removeprefix("sha256:")) as archive:
        assert json.load(archive.extractfile("evidence.json"))["evidence"] == "device"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("not packed", "cannot be unpacked"),
        ("endless", "document of more than"),
        ("moved", "no document about it"),
    ],
)
def test_a_plain_document_that_was_changed_fails(kiln, candidate, strict, monkeypatch, damage, words):
    monkeypatch.setattr(limits, "BLOB_BYTES", 100_000)
    _, name = strict(rules.no_empty_config)
    image = candidate(name=name)
    repository = image.repository
    fields = json.loads(
        repository.manifest((candidate(name=name) if damage == "moved" else image).add_sbom()).content
    )
    if layer := {"not packed": b"text", "endless": gzip.compress(bytes(200_000))}.get(damage):
        repository.put_blob(layer)
        fields["layers"] = [descriptor_of(rules.DOCKER_TYPES[2], layer)]
    repository.put(OciManifest.of(DOCKER_MANIFEST, **fields), f"{image.digest.replace(':', '-')}.kiln-0")
    outcome = kiln("verify", image)
    assert outcome.code == 6
    assert words in outcome.err


def test_a_refusal_of_both_forms_shows_its_detail(kiln, candidate, relay):
    image = relay.via(str(candidate("cpu")))
    refusal = error_answer(400, "MANIFEST_INVALID", "manifest invalid", detail="unknown media type: x")
    relay.intercept = lambda request: request.command == "PUT" and "/manifests/" in request.path and refusal
    outcome = kiln("promote", image, "--accept-evidence=cpu")
    assert outcome.code == 6
    assert "manifest invalid: unknown media type: x" in outcome.err
