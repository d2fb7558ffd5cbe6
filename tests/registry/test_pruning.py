"""`clean --repo` against the real registry."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from support import strict_registry
from support.registry import error_answer, key_pair, relay_to, run, tags_of
from vllm_kiln import Kiln, PublishError
from vllm_kiln.evidence.records import now
from vllm_kiln.oci.manifests import OCI_INDEX, OciManifest
from vllm_kiln.publishing import marks
from vllm_kiln.registry import snapshots

BOTH = {"release_platforms": ["linux/amd64", "linux/arm64"]}


def tags_about(image):
    return [tag for tag in image.repository.tags() if image.digest[7:] in tag]


def test_an_old_candidate_goes_with_all_its_documents_and_a_signed_release_stays(
    kiln, candidate, repo, tmp_path
):
    private_key, public_key = key_pair(tmp_path)
    released = candidate(tagged=True)
    released.sign(private_key)
    assert kiln("promote", released, "--sign-key", private_key).code == 0
    young = candidate(tagged=True, time=now())
    before = sorted(released.repository.tags())
    old = candidate(tagged=True)
    old.sign(private_key)
    with_old = sorted(released.repository.tags())

    assert f"Would delete {old.tag}" in kiln("clean", "--repo", repo, "--dry-run").out
    assert sorted(released.repository.tags()) == with_old
    assert f"Deleted {old.tag}" in kiln("clean", "--repo", repo).out
    assert sorted(released.repository.tags()) == before
    assert not old.repository.has(old.digest)
    assert kiln("verify", f"{repo}:card-latest", "--key", public_key).code == 0
    assert f"Deleted {young.tag}" in kiln("clean", "--repo", repo, "--older-than=0").out


def test_whatever_another_tag_or_an_index_names_stays(kiln, candidate, repo):
    by_hand, in_index = candidate(tagged=True), candidate(tagged=True)
    run("oras", "tag", "--plain-http", by_hand, "production")
    inner = OciManifest.of(OCI_INDEX, manifests=[in_index.manifest.descriptor])
    in_index.repository.put(inner)
    in_index.repository.put(OciManifest.of(OCI_INDEX, manifests=[inner.descriptor]), "their-index")
    before = tags_of(repo)
    assert "Deleted 0 candidates" in kiln("clean", "--repo", repo).out
    assert tags_of(repo) == before


def test_a_release_of_an_earlier_tool_has_no_claim_and_stays_too(kiln, candidate, repo):
    image = candidate(tagged=True)
    image.repository.put(image.manifest, "card-0.32.0-r1")
    kiln("clean", "--repo", repo)
    assert kiln("verify", f"{repo}:card-0.32.0-r1").code == 0


def test_a_candidate_whose_evidence_has_not_arrived_stays(kiln, candidate, repo):
    image = candidate(None, tagged=True)
    assert "may be new" in kiln("clean", "--repo", repo, "--older-than=0").out
    assert image.repository.has(image.digest)


def test_a_failure_outlasts_its_candidate(kiln, candidate, repo):
    image = candidate(tagged=True)
    image.prove("device", fails=True, time=image.created.replace(year=2026, month=2))
    kiln("clean", "--repo", repo)
    assert not image.repository.has(image.digest)
    image.repository.put(image.manifest)
    image.add_sbom()
    image.prove("device")
    outcome = kiln("promote", image)
    assert outcome.code == 6
    assert "wrong answers" in outcome.err


@pytest.mark.parametrize("status", [403, 405])
def test_a_registry_that_forbids_deletion_is_left_as_it_is(kiln, candidate, repo, relay, status):
    candidate(tagged=True)
    relay.intercept = lambda request: (
        request.command == "DELETE" and error_answer(status, "UNSUPPORTED", "No")
    )
    outcome = kiln("clean", "--repo", relay.via(repo))
    assert outcome.code == 6
    assert "does not allow deletion, so nothing was changed" in outcome.err
    assert {method for method, _, _ in relay.requests} <= {"GET", "HEAD", "DELETE"}


def test_a_candidate_that_a_rule_protects_keeps_its_documents(kiln, candidate, repo, relay):
    image = candidate(tagged=True)
    before = sorted(image.repository.tags())
    refusal = error_answer(412, "PRECONDITION", "immutable")
    relay.intercept = lambda request: request.command == "DELETE" and image.digest in request.path and refusal
    outcome = kiln("clean", "--repo", relay.via(repo))
    assert outcome.code == 6
    assert "immutable" in outcome.err
    assert sorted(image.repository.tags()) == before


def test_documents_that_only_the_referrers_api_lists_go_too(kiln, candidate, repo, relay):
    relay.intercept = strict = strict_registry.Strict(strict_registry.referrers)
    image = candidate(tagged=True, name=relay.via(repo))
    assert tags_about(image) == []
    assert "1 candidates and 2 documents" in kiln("clean", "--repo", relay.via(repo)).out
    assert not [digest for digest in strict.manifests if image.repository.has(digest)]


def test_a_later_run_finishes_what_a_killed_one_left(kiln, candidate, repo, relay, monkeypatch):
    image = candidate(tagged=True)

    def die_after_the_image(request):
        is_gone = request.command == "DELETE" and not image.repository.has(image.digest)
        return is_gone and error_answer(401, "UNAUTHORIZED", "The login has expired")

    relay.intercept = die_after_the_image
    assert kiln("clean", "--repo", relay.via(repo)).code == 6
    assert tags_about(image)
    monkeypatch.setattr(marks, "_RESPECTED_SECONDS", -1)
    assert kiln("clean", "--repo", repo).code == 0
    assert image.repository.tags() == []


@pytest.mark.parametrize(
    ("words", "said"), [("--repo=a.b/c --older-than=30", "such as 30d"), ("--older-than=1d", "--repo")]
)
def test_an_unclear_age_is_refused(kiln, words, said):
    outcome = kiln("clean", *words.split())
    assert outcome.code == 2
    assert said in outcome.err


class Turns:
    """Lets two jobs' requests through one at a time, in an order that a seed decides."""

    def __init__(self, chance):
        self._chance = chance
        self._changed = threading.Condition()
        self._running = {"clean", "promote"}
        self._turn = "clean"

    def intercept(self, job):
        def take_turn(request):
            with self._changed:
                self._wait_for_turn(job)
                # The order matters where a job acts on what it has read.
                is_write = request.command in ("PUT", "DELETE") and "/manifests/" in request.path
                if is_write and self._chance.random() < 0.25:
                    self._turn = "clean" if job == "promote" else "promote"
                    self._changed.notify_all()
                    self._wait_for_turn(job)
                return request.forward()

        return take_turn

    def _wait_for_turn(self, job):
        self._changed.wait_for(lambda: self._turn == job or self._running == {job})

    def run(self, job, function):
        try:
            return function()
        finally:
            with self._changed:
                self._running.remove(job)
                self._changed.notify_all()


def random_history(chance, candidate, repo):
    """Return the old candidates that nothing names, each as the images of one release, and the young ones."""
    waiting = [[candidate(tagged=True)]]
    young = []
    for event in chance.choices(["candidate", "two platforms", "release", "young", "rollback"], k=4):
        if event == "candidate":
            waiting.append([candidate(tagged=True)])
        elif event == "two platforms":
            pair = [
                candidate(tagged=True, device="both", platform=name, **BOTH)
                for name in BOTH["release_platforms"]
            ]
            waiting.append(pair)
        elif event == "release":
            waiting.append([candidate(tagged=True)])
            Kiln().promote(*map(str, waiting.pop(chance.randrange(len(waiting)))))
        elif event == "young":
            young.append(candidate(tagged=True, time=now()))
        elif released := [entry.tag for entry in Kiln().releases(repo) if entry.revision]:
            Kiln().promote(f"{repo}:{chance.choice(released)}")
    return waiting, young


@pytest.mark.parametrize("seed", range(12))
def test_no_release_is_lost_while_another_job_publishes(candidate, registry, repo, monkeypatch, seed):
    monkeypatch.setattr(snapshots, "AT_ONCE", 1)
    chance = random.Random(seed)
    waiting, young = random_history(chance, candidate, repo)
    released = {entry.tag: entry.digest for entry in Kiln().releases(repo) if entry.revision}
    contested = waiting.pop(chance.randrange(len(waiting)))
    turns = Turns(chance)

    with ExitStack() as stack:
        relays = {job: stack.enter_context(relay_to(registry)) for job in ("clean", "promote")}
        for job, relay in relays.items():
            relay.intercept = turns.intercept(job)
        pool = stack.enter_context(ThreadPoolExecutor(2))
        names = [relays["promote"].via(str(image)) for image in contested]
        promoting = pool.submit(turns.run, "promote", lambda: Kiln().promote(*names))
        cleaning = pool.submit(turns.run, "clean", lambda: Kiln().clean(repo=relays["clean"].via(repo)))
        cleaning.result()
        with suppress(PublishError):  # It may lose, but then it releases nothing.
            result = promoting.result()
            released[result.tags[0]] = result.location.partition("@")[2]

    listed = Kiln().releases(repo)
    assert {entry.tag: entry.digest for entry in listed if entry.revision} == released
    for tag in [*released, *(alias for entry in listed for alias in entry.aliases)]:
        Kiln().verify(f"{repo}:{tag}", require="device")
    for image in young:
        Kiln().verify(str(image))
    for image in (image for images in waiting for image in images):
        assert not image.repository.has(image.digest)
        assert tags_about(image) == []


@pytest.mark.parametrize("moment", ["before the marks", "before the deletion", "after the deletion"])
def test_a_release_at_the_worst_moment_is_whole_or_refused(kiln, candidate, repo, relay, moment):
    image = candidate(tagged=True)
    outcomes = []

    def promote_meanwhile(request):
        is_marking = request.command == "PUT" and ".deleting" in request.path
        is_deleting = request.command == "DELETE" and image.digest in request.path
        if not (is_marking if moment == "before the marks" else is_deleting):
            return None
        answer = request.forward() if moment == "after the deletion" else None
        try:
            outcomes.append(Kiln().promote(str(image)).status)
        except PublishError:
            outcomes.append("refused")
        return answer

    relay.intercept = promote_meanwhile
    assert kiln("clean", "--repo", relay.via(repo)).code == 0
    is_released = moment == "before the marks"
    assert outcomes == ["released" if is_released else "refused"]
    assert kiln("verify", f"{repo}:card-latest").code == (0 if is_released else 6)
    assert len(json.loads(kiln("releases", repo, "--json").out)["releases"]) == is_released


def test_a_whole_clean_between_reading_a_candidate_and_releasing_it_releases_nothing(
    kiln, candidate, repo, relay
):
    image = candidate(tagged=True)

    def clean_meanwhile(request):
        if request.command == "PUT" and request.path.endswith(".released"):
            Kiln().clean(repo=repo)

    relay.intercept = clean_meanwhile
    outcome = kiln("promote", relay.via(str(image)))
    assert "has just deleted" in outcome.err
    assert tags_of(repo) == {}
