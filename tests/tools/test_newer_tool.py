"""A user's device stays on its vLLM when a newer vllm-kiln has moved the built-in parent."""

import errno
import os
import shutil

import pytest

from support.devices import CPU_VLLM
from support.site import locker
from vllm_kiln import Kiln
from vllm_kiln._util import paths
from vllm_kiln.locking import device_locks
from vllm_kiln.locking.lock_file import BaseContents, read_lock

NEWER = "99.0.0"
CHILD = 'extends = "cpu"\nenv.TZ = "UTC"\n'
LOCK = "linux-amd64.lock"


@pytest.fixture
def update_the_tool(tmp_path, monkeypatch):
    """Also gives the next commands an empty home and cache, as a fresh CI machine has."""

    def update():
        built_in = shutil.copytree(paths.BUILT_IN_DEVICES, tmp_path / "newer/images")
        for file in (built_in / "cpu/device.toml", built_in / "cpu" / LOCK, built_in / "rocm/device.toml"):
            file.write_text(file.read_text().replace(CPU_VLLM, NEWER))
        monkeypatch.setattr(paths, "BUILT_IN_DEVICES", built_in)
        os.environ.update(
            HOME=str(tmp_path / "fresh"), KILN_CACHE_DIR=str(tmp_path / "fresh/cache"), CI="true"
        )

    return update


@pytest.fixture
def run(kiln, images):
    def succeed(*words, device="team"):
        outcome = kiln(*words, "--images", images, "--device", device, "--platform=amd64")
        assert outcome.code == 0, outcome.err
        return outcome

    return succeed


def lock_of_a_build(images, *, locked, base=None, events=None):
    listener = None if events is None else events.append
    return locker(images.load("team"), listener=listener).current(base, locked=locked)


@pytest.mark.parametrize("first", ["lock", "build"])
def test_a_two_line_child_stays(images, run, update_the_tool, first):
    images.add("team", CHILD)
    if first == "lock":
        run("lock")
    else:
        lock_of_a_build(images, locked=False)
    before = read_lock(images.path / "team" / LOCK)
    update_the_tool()
    assert images.load("cpu").spec.vllm.version == NEWER
    assert f"team stays on vLLM {CPU_VLLM}" in run("--dry-run", "--locked").err
    assert before.vllm.version == CPU_VLLM
    assert lock_of_a_build(images, locked=True) == before
    assert lock_of_a_build(images, locked=False) == before


def test_the_first_build_is_given_the_lock_that_later_ones_read(images):
    images.add("team", CHILD)
    assert lock_of_a_build(images, locked=False).digest == lock_of_a_build(images, locked=True).digest


def test_a_new_device_from_init_stays(images, update_the_tool):
    written = Kiln(images).init("team")
    assert images.path / "team" / LOCK in written
    update_the_tool()
    assert images.load("team").spec.vllm.version == CPU_VLLM


@pytest.mark.parametrize("first", ["lock", "build"])
def test_a_child_of_a_vendors_device_keeps_its_base(images, run, update_the_tool, first):
    images.add("team", 'extends = "rocm"')
    before = images.load("team").spec
    if first == "lock":
        run("lock")
    else:
        lock_of_a_build(images, locked=False, base=BaseContents(python="3.12", glibc="2.35", packages={}))
    update_the_tool()
    run("--dry-run", "--no-locked")  # With no registry, its base cannot be pinned for --locked.
    assert images.load("rocm").spec.base.image != before.base.image
    assert images.load("team").spec.base.image == before.base.image
    assert images.load("team").spec.vllm.version == before.vllm.version


@pytest.mark.parametrize("moved", ["team", "company"])
def test_a_version_in_any_of_the_users_files_moves_it(images, run, update_the_tool, moved):
    texts = {"company": CHILD, "team": 'extends = "company"\n'}
    for name, text in texts.items():
        images.add(name, text)
    run("lock")
    update_the_tool()
    images.add(moved, f'{texts[moved]}vllm.version = "{NEWER}"')
    assert lock_of_a_build(images, locked=True).vllm.version == NEWER


def test_a_lock_that_the_companys_base_gets_later_wins_over_the_copy(images, run):
    company = images.add("company", CHILD)
    team = images.add("team", 'extends = "company"')
    run("lock")
    (company / LOCK).write_text((team / LOCK).read_text().replace('"copied": true', '"copied": false'))
    assert locker(images.load("team")).state().path == company / LOCK


def test_a_device_that_names_its_version_needs_no_copy(images, run):
    folder = images.add("team", f'{CHILD}vllm.version = "{CPU_VLLM}"')
    run("lock")
    assert os.listdir(folder) == ["device.toml"]


def test_in_ci_a_child_with_no_lock_builds_and_is_told_that_it_may_move(images, run):
    folder = images.add("team", CHILD)
    events = []
    assert lock_of_a_build(images, locked=True, events=events).vllm.version == CPU_VLLM
    assert "A newer vllm-kiln may move it" in events[-1].text
    assert "A newer vllm-kiln may move it" in run("lock", "--check").err
    assert os.listdir(folder) == ["device.toml"]


def test_so_does_one_in_a_read_only_folder(images, monkeypatch):
    def refuse(*_):  # No permission stops root, who may run these tests.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(device_locks, "write_atomically", refuse)
    images.add("team", CHILD)
    events = []
    assert lock_of_a_build(images, locked=False, events=events).vllm.version == CPU_VLLM
    assert "cannot be written: Read-only file system" in events[-1].text
