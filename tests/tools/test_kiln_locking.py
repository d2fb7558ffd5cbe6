"""`Kiln`, as a program uses it to lock with the real uv."""

import os
import threading

import pytest

from support.mirror import PASSWORD
from vllm_kiln import Kiln, KilnError

VENDOR = """
    base = { image = "card", python = "3.12", glibc = "2.35" }
    vllm = { version = "0.32.0", source = "base" }
    python.packages = ["web"]
"""


def test_two_kilns_keep_their_own_settings_and_leave_the_process_alone(images, sites):
    before, found = dict(os.environ), {}

    def lock(version, environment):
        state = Kiln(images, environment=environment).lock(f"v{version}", platform="amd64")
        found[version] = [file.version for file in state.lock.python]

    for version in "12":
        images.add(f"v{version}", VENDOR)
    threads = [threading.Thread(target=lock, args=(version, sites(version))) for version in "12"]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert (found, dict(os.environ)) == ({"1": ["1"], "2": ["2"]}, before)


def test_no_error_or_event_holds_a_password(images):
    images.add("mine", VENDOR)
    events, environment = [], {**os.environ, "PIP_INDEX_URL": f"http://me:{PASSWORD}@127.0.0.1:9/simple"}
    with pytest.raises(KilnError, match="cannot be reached") as raised:
        Kiln(images, progress=events.append, environment=environment).lock("mine", platform="amd64")
    assert [event.kind for event in events][-2:] == ["started", "failed"]
    assert PASSWORD not in f"{raised.value} {raised.value!r} {events}"
