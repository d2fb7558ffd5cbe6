"""Where the records of tests are kept, so that a failure outlives the cache."""

import shutil
from pathlib import Path

import pytest

from support.records import record
from vllm_kiln._util.cache import Cache, find_cache
from vllm_kiln.proving.history import History

IMAGE = "sha256:1"


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", tmp_path / "state")


@pytest.fixture
def old_record(cache):
    """A failure in the cache, where earlier releases kept it."""
    History(Cache(cache.root, cache.root)).remember(record("cpu", fails=True, id=IMAGE))
    (path,) = cache.root.glob("records/*/*.json")
    return path


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"KILN_CACHE_DIR": "/data"}, "/home/me/.local/state/vllm-kiln"),
        ({"XDG_STATE_HOME": "/state"}, "/state/vllm-kiln"),
        ({"XDG_STATE_HOME": "/state", "KILN_STATE_HOME": "/own"}, "/own"),
    ],
)
def test_the_state_folder(variables, folder):
    assert find_cache({"HOME": "/home/me", **variables}).state == Path(folder)


def test_a_failure_outlives_a_purge_of_the_cache(cache):
    History(cache).remember(record("cpu", fails=True, id=IMAGE))
    shutil.rmtree(cache.folder("scratch").parent)
    assert History(cache).verdict(IMAGE).is_blocked


def test_an_old_failure_moves_although_another_image_was_asked_about(cache, old_record):
    History(cache).verdict("sha256:2")
    assert not old_record.exists()
    shutil.rmtree(cache.folder("scratch").parent)
    assert History(cache).verdict(IMAGE).is_blocked


def test_a_damaged_old_record_still_blocks(cache, old_record):
    old_record.write_bytes(b"\xff{")
    assert History(cache).verdict(IMAGE).damaged


def test_a_users_own_files_stay_in_the_cache(cache):
    own = cache.root / "records/2026/sales.json"
    own.parent.mkdir(parents=True)
    own.write_text("{}")
    History(cache).verdict(IMAGE)
    assert own.exists()


def test_one_folder_may_be_both(cache, old_record):
    assert History(Cache(cache.root, cache.root)).verdict(IMAGE).is_blocked
