"""Which image `smoke --image REPO:TAG` takes, with the real registry and an engine that only holds images."""

import pytest

from support.fake_engine import FakeApi
from support.registry import error_answer
from support.site import this_site
from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.publishing.registry_tags import image_to_test


class Holding(FakeApi):
    def __init__(self):
        self.held = {}

    def add(self, image, name, *, was_pulled=True):
        digests = [f"{name.rpartition(':')[0]}@{image.digest}"] if was_pulled else []
        found = {"Id": image.manifest.config_digest, "Size": 1, "Os": "linux", "Architecture": "amd64"}
        self.held[name] = self.held[found["Id"]] = found | {"RepoDigests": digests}

    def inspect_image(self, reference):
        return self.held.get(reference) or super().inspect_image(reference)


@pytest.fixture
def api():
    return Holding()


@pytest.fixture
def notes():
    return []


@pytest.fixture
def chosen(api, notes):
    def choose(name, may_pull=True):
        site = this_site(lambda event: notes.append(event.text), may_pull=may_pull)
        return image_to_test(Engine(api, site), name, None).id

    return choose


@pytest.fixture
def old(candidate):
    return candidate()


@pytest.fixture
def new(candidate, api, repo):
    """What the tag `prod` names in the registry."""
    image = candidate()
    image.repository.put(image.manifest, "prod")
    api.add(image, f"{repo}:other")
    return image


def test_the_registrys_image_goes_before_an_old_copy(api, chosen, old, new, repo):
    api.add(old, f"{repo}:prod")
    assert chosen(f"{repo}:prod") == new.manifest.config_digest


def test_a_current_copy_is_taken_with_no_word(api, chosen, new, repo, notes):
    api.add(new, f"{repo}:prod")
    assert chosen(f"{repo}:prod") == new.manifest.config_digest
    assert notes == []


def test_a_local_build_under_a_published_tag_is_ambiguous(api, chosen, old, new, repo):
    api.add(old, f"{repo}:prod", was_pulled=False)
    with pytest.raises(UsageError) as raised:
        chosen(f"{repo}:prod")
    assert str(new) in raised.value.remedy


def test_a_tag_that_was_never_pushed_is_the_engines(api, chosen, old, repo, notes):
    api.add(old, f"{repo}:next", was_pulled=False)
    assert chosen(f"{repo}:next") == old.manifest.config_digest
    assert "The registry has no" in notes[0]


def test_a_registry_that_does_not_say_stops_the_test(api, chosen, old, repo, relay):
    name = f"{relay.via(repo)}:prod"
    api.add(old, name)
    relay.intercept = lambda request: error_answer(403, "DENIED", "no")
    with pytest.raises(UnavailableError, match="may be old"):
        chosen(name)


def test_with_no_pulls_the_registry_is_not_asked_and_a_note_says_so(api, chosen, old, repo, relay, notes):
    name = f"{relay.via(repo)}:prod"
    api.add(old, name)
    assert chosen(name, may_pull=False) == old.manifest.config_digest
    assert relay.requests == []
    assert "KILN_PULL=never" in notes[0]
