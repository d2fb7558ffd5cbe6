import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.records import record
from support.registry import error_answer, releases_of, run
from support.site import this_site
from vllm_kiln.evidence.records import failed, passed
from vllm_kiln.oci.manifests import OCI_INDEX, OciManifest
from vllm_kiln.proving.history import History
from vllm_kiln.publishing.published import read_published

ARM = {"platform": "linux/arm64"}
BOTH = {"release_platforms": ["linux/amd64", "linux/arm64"]}


def test_top_evidence_is_released_without_reading_a_layer(kiln, candidate, repo, relay, tmp_path):
    image = candidate()
    outcome = kiln("promote", relay.via(str(image)), "--report", tmp_path / "report.json")
    tags = ["card-0.32.0-r1", "card-0.32.0", "card-latest"]
    assert outcome.code == 0
    assert releases_of(repo) == dict.fromkeys(tags, image.digest)
    (entry,) = json.loads((tmp_path / "report.json").read_text())["images"]
    assert entry["digest"] == image.digest
    assert entry["tags"] == tags
    assert entry["accepted"] is False
    layer = image.manifest.contents.layers[0].digest
    assert not [path for method, path, _ in relay.requests if method == "GET" and layer in path]
    written = [path.rpartition("/")[2] for method, path, _ in relay.requests if method == "PUT"]
    assert written == [f"{image.digest.replace(':', '-')}.released", *tags]


def test_lower_evidence_needs_the_card_or_a_flag_that_goes_on_record(kiln, candidate, repo):
    image = candidate("static")
    for options in ((), ("--accept-evidence", "cpu")):
        outcome = kiln("promote", image, *options)
        assert outcome.code == 6
        assert releases_of(repo) == {}
        assert f"smoke --image {image} --require device --attach" in outcome.err
    assert kiln("promote", image, "--accept-evidence", "static").code == 0
    assert "by a flag, in place of `device`" in kiln("verify", f"{repo}:card-latest").out
    assert kiln("verify", f"{repo}:card-latest", "--require", "cpu").code == 6


def test_a_failure_on_the_card_stands_until_the_card_passes(kiln, candidate, repo):
    image = candidate("cpu")
    image.prove("device", fails=True)
    image.prove("cpu")
    outcome = kiln("promote", image, "--accept-evidence", "static")
    assert outcome.code == 6
    assert releases_of(repo) == {}
    assert "wrong answers" in outcome.err
    image.prove("device")
    assert kiln("promote", image).code == 0


def test_wrong_answers_need_the_same_test_or_a_waiver_that_goes_on_record(kiln, candidate, repo, tmp_path):
    image = candidate()
    image.prove("device", fails=True, model="odd/model")
    image.prove("device")
    outcome = kiln("promote", image)
    assert outcome.code == 6
    assert "odd/model" in outcome.err
    assert releases_of(repo) == {}
    assert kiln("promote", image, "--waive", "We never serve it").code == 0
    outcome = kiln("verify", f"{repo}:card-latest", "--report", tmp_path / "report.json")
    assert "correctness with odd/model: We never serve it" in outcome.out
    assert (
        json.loads((tmp_path / "report.json").read_text())["images"][0]["waivers"][0]["model"] == "odd/model"
    )
    image.prove("device", fails=True, model="odd/model")
    assert kiln("verify", f"{repo}:card-latest").code == 6


def test_a_failure_that_only_this_machine_knows_stops_promotion(kiln, candidate, repo):
    image = candidate()
    History(this_site().cache).remember(record("device", fails=True, id=image.manifest.config_digest))
    assert kiln("promote", image).code == 6
    assert releases_of(repo) == {}
    image.prove("device")
    assert kiln("promote", image).code == 0


def test_a_declined_model_blocks_no_rollback(kiln, candidate, repo):
    first = candidate()
    kiln("promote", first)
    kiln("promote", candidate())
    checks = [passed("packages", ""), failed("health", "no kernel for AWQ", inconclusive=True)]
    first.prove("cpu", fails=True, checks=checks)
    History(this_site().cache).remember(
        record("cpu", fails=True, checks=checks, id=first.manifest.config_digest)
    )
    assert kiln("promote", f"{repo}:card-0.32.0-r1").code == 0
    assert releases_of(repo)["card-latest"] == first.digest
    assert kiln("verify", f"{repo}:card-latest").code == 0


def test_records_attached_at_once_are_all_kept_and_need_no_shared_list(kiln, candidate, repo):
    image = candidate()
    with ThreadPoolExecutor(5) as jobs:
        digests = set(jobs.map(lambda number: image.prove("cpu", model=f"m{number}"), range(5)))
    assert all(digest in run("oras", "discover", "--plain-http", image) for digest in digests)
    image.prove("device", fails=True)
    image.repository.put(OciManifest.of(OCI_INDEX, manifests=[]), image.digest.replace(":", "-"))
    assert digests < set(read_published(image.repository, image.manifest).trusted)
    assert "wrong answers" in kiln("promote", image).err


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"level": None}, "no evidence"),
        ({"has_sbom": False}, "no SBOM"),
        ({"rehearsal": True}, "rehearsal"),
        ({"labels": {"io.vllm-kiln.rehearsal": "true"}}, "rehearsal"),
        ({"labels": {"io.vllm-kiln.device": "other"}}, "evidence of another image"),
        ({"level": "static", "evidence": "device"}, "do not bear out"),
    ],
)
def test_no_flag_releases_an_unsound_image(kiln, candidate, repo, fields, words):
    outcome = kiln("promote", candidate(**fields), "--accept-evidence", "static")
    assert outcome.code == 6
    assert releases_of(repo) == {}
    assert words in outcome.err


def test_releases_never_move_and_the_same_content_is_no_new_revision(kiln, candidate, repo, relay):
    first = candidate()
    second = candidate()
    assert kiln("promote", first).code == 0
    refused = kiln("promote", second, "--revision", "1")
    assert refused.code == 6
    assert "never moves" in refused.err
    assert kiln("promote", second).code == 0
    again = kiln("promote", relay.via(str(second)))
    assert "already released" in again.out
    assert {method for method, _, _ in relay.requests} == {"GET", "HEAD"}
    newest = dict.fromkeys(("card-0.32.0-r2", "card-0.32.0", "card-latest"), second.digest)
    assert releases_of(repo) == {"card-0.32.0-r1": first.digest, **newest}


def test_aliases_go_back_only_when_an_earlier_release_is_promoted(kiln, candidate, repo):
    first = candidate()
    second = candidate()
    old = candidate(vllm_version="0.9.0+cpu")
    for words in ([first], [second], [old], [first, "--forward-only"]):
        assert kiln("promote", *words).code == 0
    before = releases_of(repo)
    assert before["card-latest"] == second.digest
    assert before["card-0.9.0_cpu-r1"] == old.digest
    assert kiln("promote", f"{repo}:card-0.32.0-r1").code == 0
    assert releases_of(repo) == {**before, "card-latest": first.digest, "card-0.32.0": first.digest}


def test_a_revision_taken_meanwhile_is_not_overwritten(kiln, candidate, repo, relay):
    ours = candidate()
    theirs = candidate()

    def release_theirs_after_the_listing(request):
        if request.path.endswith("card-latest"):
            answer = request.forward()
            theirs.repository.put(theirs.manifest, "card-0.32.0-r1")
            return answer
        return None

    relay.intercept = release_theirs_after_the_listing
    assert kiln("promote", relay.via(str(ours))).code == 6
    assert releases_of(repo) == {"card-0.32.0-r1": theirs.digest}


def test_platforms_are_joined_all_or_nothing(kiln, candidate, repo):
    amd = candidate(**BOTH)
    arm = candidate("cpu", **BOTH, **ARM)
    assert "no image for linux/arm64" in kiln("promote", amd).err
    assert kiln("promote", amd, arm).code == 6
    assert kiln("promote", amd, f"{repo}:never-pushed").code == 6
    assert releases_of(repo) == {}
    arm.prove("device")
    assert kiln("promote", arm, amd).code == 0
    index = json.loads(
        run("skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{repo}:card-0.32.0-r1")
    )
    assert {m["platform"]["architecture"]: m["digest"] for m in index["manifests"]} == {
        "amd64": amd.digest,
        "arm64": arm.digest,
    }
    assert kiln("verify", f"{repo}:card-latest").out.count("verified") == 2
    assert "already released" in kiln("promote", f"{repo}:card-latest").out


def test_latest_does_not_silently_lose_a_platform(kiln, candidate):
    assert kiln("promote", candidate()).code == 0
    outcome = kiln("promote", candidate(**ARM))
    assert outcome.code == 6
    assert "card-latest now serves" in outcome.err


def test_unlike_candidates_are_not_one_release(kiln, candidate):
    for other in (candidate(), candidate(device="other", **ARM)):
        assert "not one release" in kiln("promote", candidate(), other).err


@pytest.mark.parametrize("failing", ["sha256:", "card-0.32.0-r1", "card-0.32.0", "card-latest"])
def test_a_refused_write_leaves_sound_tags_and_a_rerun_completes(kiln, candidate, repo, relay, failing):
    images = [relay.via(str(image)) for image in (candidate(), candidate(**ARM))]
    relay.intercept = lambda request: (
        request.command == "PUT"
        and f"/manifests/{failing}" in request.path
        and (failing == "sha256:" or request.path.endswith(failing))
        and error_answer(400, "DENIED", "quota is used up")
    )
    outcome = kiln("promote", *images)
    assert outcome.code == 6
    assert "DENIED: quota is used up" in outcome.err
    assert "card-latest" not in releases_of(repo)
    assert all(kiln("verify", f"{repo}:{tag}").code == 0 for tag in releases_of(repo))
    relay.intercept = lambda request: None
    assert kiln("promote", *images).code == 0
    assert sorted(releases_of(repo)) == ["card-0.32.0", "card-0.32.0-r1", "card-latest"]
