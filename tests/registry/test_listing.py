"""`releases`, and the other commands that name a revision."""

import json

import yaml

from vllm_kiln import Kiln

BOTH = {"release_platforms": ["linux/amd64", "linux/arm64"]}
COMMIT = "c0ffee" + "0" * 34


def test_each_release_and_candidate_is_listed_with_no_layer_read(kiln, candidate, repo, relay):
    first = candidate(tagged=True, commit=COMMIT)
    second = candidate(tagged=True)
    waiting = candidate("static", tagged=True)
    other = candidate(device="other-2", vllm_version="0.33.0", vllm_label="g1a2b3c4d5")
    for image in (first, second, other, f"{repo}:card-0.32.0-r1"):
        assert kiln("promote", image).code == 0

    entries = json.loads(kiln("releases", relay.via(repo), "--json").out)["releases"]
    assert [(entry["device"], entry["vllm"], entry["revision"], entry["digest"]) for entry in entries] == [
        ("card", "0.32.0", None, waiting.digest),
        ("card", "0.32.0", 2, second.digest),
        ("card", "0.32.0", 1, first.digest),
        ("other-2", "0.33.0+g1a2b3c4d5", 1, other.digest),
    ]
    assert [entry["level"] for entry in entries] == ["static", "device", "device", "device"]
    assert sorted(entries[2]["aliases"]) == ["card-0.32.0", "card-latest"]
    assert entries[2]["commit"] == COMMIT
    assert entries[2]["date"].startswith("2026-01-01")
    assert not [path for _, path, _ in relay.requests if first.manifest.contents.layers[0].digest in path]
    assert len([path for _, path, _ in relay.requests if "tags/list" in path]) == 1

    (_, line) = kiln("releases", repo, "--device=other-*").out.splitlines()
    assert line.split()[:4] == ["other-2", "0.33.0+g1a2b3c4d5", "r1", other.digest[:19]]


def test_the_platforms_of_a_release_are_no_candidates(candidate, repo):
    images = [candidate(tagged=True, **BOTH), candidate(tagged=True, platform="linux/arm64", **BOTH)]
    Kiln().promote(*map(str, images))
    (entry,) = Kiln().releases(repo)
    assert entry.platforms == BOTH["release_platforms"]
    assert Kiln().verify(str(images[1])).revision == 1


def test_a_candidate_that_failed_is_shown_as_blocked(kiln, candidate, repo):
    candidate(tagged=True).prove("device", fails=True)
    assert "blocked" in kiln("releases", repo).out


def test_an_empty_repository_says_so(kiln, repo):
    assert "has no releases" in kiln("releases", repo).out


def test_the_documents_of_other_releases_cost_no_requests(kiln, candidate, repo, relay):
    image = candidate()
    kiln("promote", image)
    tags = [*image.repository.tags(), *(f"sha256-{number:064x}.sig" for number in range(5000))]
    listing = (200, {"Content-Type": "application/json"}, json.dumps({"tags": tags}).encode())
    relay.intercept = lambda request: "tags/list" in request.path and listing
    assert "r1" in kiln("releases", relay.via(repo)).out
    assert len(relay.requests) < 15


def test_verify_and_a_rollback_name_revisions(kiln, candidate, repo):
    first = candidate(commit=COMMIT)
    second = candidate()
    for image in (first, second):
        kiln("promote", image)
    assert "Revision  r2" in kiln("verify", f"{repo}:card-latest").out
    verified = kiln("verify", first).out
    for row in ("Revision  r1", "vLLM      0.32.0", f"Commit    {COMMIT}"):
        assert row in verified
    assert "Revision" not in kiln("verify", candidate()).out

    rolled_back = kiln("promote", f"{repo}:card-0.32.0-r1").out
    assert "card-latest moved from r2 to r1" in rolled_back
    assert "already released" not in rolled_back
    assert "already released" in kiln("promote", f"{repo}:card-0.32.0-r1").out


def test_a_rollback_to_another_vllm_names_it(kiln, candidate, repo):
    for version in ("0.32.0", "0.33.0"):
        kiln("promote", candidate(vllm_version=version))
    assert "card-latest moved from card-0.33.0-r1 to r1" in kiln("promote", f"{repo}:card-0.32.0-r1").out


def container_for(kiln, image):
    outcome = kiln("serve", "--device=cpu", "--model=a/b", "--print=k8s", "--image", image)
    assert outcome.code == 0, outcome.err
    return next(yaml.safe_load_all(outcome.out))["spec"]["template"]["spec"]["containers"][0]


def test_a_manifest_names_the_digest_so_a_rollback_changes_it(kiln, candidate, repo):
    images = [candidate(), candidate()]
    for image in images:
        kiln("promote", image)
    assert container_for(kiln, f"{repo}:card-latest")["image"] == str(images[1])
    kiln("promote", f"{repo}:card-0.32.0-r1")
    assert container_for(kiln, f"{repo}:card-latest")["image"] == str(images[0])


def test_a_tag_that_the_registry_lacks_gives_no_manifest(kiln, repo):
    outcome = kiln("serve", "--device=cpu", "--model=a/b", "--print=k8s", "--image", f"{repo}:absent")
    assert outcome.code == 3
    assert outcome.out == ""


def test_a_tag_that_may_not_be_looked_up_is_pulled_at_each_start(kiln):
    assert container_for(kiln, "registry.example/team/vllm:cpu-latest")["imagePullPolicy"] == "Always"
