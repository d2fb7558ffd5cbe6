"""The tool's own folder inside KILN_CACHE_DIR, and what it takes over from the first release."""

import hashlib
import os
import re
from pathlib import Path

import pytest

from support.site import this_site
from vllm_kiln._util import paths
from vllm_kiln._util.cache import find_cache
from vllm_kiln._util.cache_folders import FOLDERS
from vllm_kiln.downloads.store import Store

WHEEL = hashlib.sha256(b"wheel").hexdigest()


def stored_earlier(name, content):
    path = Path(os.environ["KILN_CACHE_DIR"], name)
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    return path


def test_an_earlier_download_is_not_fetched_again():
    stored_earlier(f"downloads/{WHEEL}", b"wheel")
    assert Store(this_site()).contains(WHEEL)


def test_replacing_a_damaged_download_leaves_the_earlier_file_alone(tmp_path):
    earlier = stored_earlier(f"downloads/{WHEEL}", b"something else")
    (tmp_path / "a.whl").write_bytes(b"wheel")
    store = Store(this_site())
    store.download(str(tmp_path / "a.whl"), WHEEL)
    assert store.contains(WHEEL)
    assert earlier.read_bytes() == b"something else"


@pytest.mark.parametrize("name", [f"locks/{'a' * 12}/linux-amd64.lock", f"builds/cpu.{'a' * 16}.json"])
def test_earlier_locks_and_builds_are_kept(name):
    stored_earlier(name, b"{}")
    assert (find_cache(os.environ).root / name).read_bytes() == b"{}"


def test_a_users_file_is_not_taken_over():
    stored_earlier("builds/nightly.json", b"{}")
    assert not (find_cache(os.environ).root / "builds").exists()


def test_a_command_that_stores_nothing_needs_no_cache(kiln, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", os.devnull)
    assert kiln("list").code == 0


def test_only_its_owner_names_a_folder_of_the_cache():
    uses = {
        (name, file.relative_to(paths.PACKAGE).parts[0])
        for file in paths.PACKAGE.rglob("*.py")
        for name in re.findall(r'cache\.(?:folder|path)\("([\w-]+)"', file.read_text())
    }
    assert len(uses) > 20
    assert {(name, package) for name, package in uses if FOLDERS[name].owner not in ("", package)} == set()
