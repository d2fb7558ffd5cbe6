"""A first run on a machine that reaches no registry."""

import os
from unittest.mock import Mock

import pytest
from docker.errors import DockerException

from support.fake_engine import FakeApi
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln._util.progress import Progress
from vllm_kiln.engine import os_image
from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import UnavailableError
from vllm_kiln.site.site import open_site


@pytest.fixture
def events():
    return []


@pytest.fixture
def get_debian(events, monkeypatch, apart_from_this_machine):
    api = FakeApi()
    api.pull = Mock(side_effect=DockerException("no such host"))
    monkeypatch.delenv("KILN_PULL")
    engine = Engine(api, open_site(os.environ, Progress(events.append)))
    return lambda: os_image.ensure_os_image(engine, "debian:trixie-slim", parse_platform("amd64"))


def test_no_step_fails_when_the_image_can_be_made(get_debian, events, monkeypatch):
    monkeypatch.setattr(os_image, "_make_debian", lambda *_: "made")
    assert get_debian() == "made"
    assert [event.kind for event in events] == ["started", "note", "finished"]


def test_the_error_gives_both_causes_when_it_cannot(get_debian, monkeypatch):
    monkeypatch.setattr(
        os_image, "_make_debian", Mock(side_effect=UnavailableError("No mirror.", "Name one."))
    )
    with pytest.raises(UnavailableError, match="no such host\nNo mirror"):
        get_debian()
