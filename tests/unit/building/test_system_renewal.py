"""What a build does when nobody serves a locked system package. A fake stands in for apt and the engine."""

from types import SimpleNamespace

import pytest

from support.debian_mirror import package
from support.site import locker, this_site
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.locking import system_root
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import lock_text, read_lock
from vllm_kiln.locking.system import System
from vllm_kiln.locking.system_packages import LeftTheMirrorError, NoMirrorError, PackageManager

TODAYS = [package("libc6", "99")[0]]


@pytest.fixture
def prepare(monkeypatch, apart_from_this_machine):
    """Returns the OS packages that the build follows, and what was said."""
    monkeypatch.setattr(system_root, "ensure_os_image", lambda *_: "plain Debian")
    monkeypatch.setattr(system_root.debian, "make_debian", lambda *_: "locked Debian")
    monkeypatch.setattr(system_root.debian, "find_debian", lambda *_: None)
    monkeypatch.setattr(PackageManager, "resolve", lambda *_: [TODAYS])

    def run(device, failure=LeftTheMirrorError, may_renew=True, **options):
        def fetch(_, files):
            if files != TODAYS:
                raise failure("It cannot be fetched.", "The remedy.")

        monkeypatch.setattr(PackageManager, "fetch", fetch)
        events = []
        engine = SimpleNamespace(site=this_site(events.append), platform="linux/amd64", find=lambda _: None)
        system = System(engine, Locker(device, parse_platform("amd64"), engine.site), [])
        ready = system.prepare(locker(device).state().lock, may_renew=may_renew, **options)
        return ready.followed.system.os_packages, str(events)

    return run


def child_of_cpu(images, os_packages=None, copied=False):
    """With a lock of its own."""
    images.add("mine", 'extends = "cpu"')
    device = images.load("mine")
    lock = locker(device).state().lock
    system = lock.system.model_copy(update={"os_packages": os_packages or lock.system.os_packages})
    lock = lock.model_copy(update={"system": system, "parent": device.parent, "copied": copied})
    locker(device).paths[0].write_text(lock_text(lock))
    return device


@pytest.mark.parametrize("locked", [True, False])
@pytest.mark.parametrize(
    "kind", ["built-in", "no lock", "copy of an older lock", "own lock with the built-in OS"]
)
def test_the_built_in_os_is_renewed_and_no_lock_is_written(prepare, images, monkeypatch, kind, locked):
    if kind == "built-in":
        device = Catalog().load("cpu")
    elif kind == "no lock":
        images.add("mine", 'extends = "cpu"')
        device = images.load("mine")
    elif kind == "copy of an older lock":
        device = child_of_cpu(images, [package("libc6", "1")[0]], copied=True)
    else:
        device = child_of_cpu(images)
    monkeypatch.setattr(Locker, "write", lambda *_: pytest.fail("A lock was written."))
    packages, said = prepare(device, locked=locked)
    assert packages == TODAYS
    assert "-> 99" in said


@pytest.mark.parametrize("name", ["mine", "grandchild"])
def test_the_users_own_pins_stop_a_locked_build(prepare, images, name):
    child_of_cpu(images, [package("libc6", "1")[0]])
    images.add("grandchild", 'extends = "mine"')
    with pytest.raises(LeftTheMirrorError):
        prepare(images.load(name), locked=True)


def test_a_plain_build_locks_the_users_own_pins_again(prepare, images):
    device = child_of_cpu(images, [package("libc6", "1")[0]])
    prepare(device, locked=False)
    assert read_lock(locker(device).paths[0]).system.os_packages == TODAYS


def test_an_archive_of_inputs_never_differs_from_its_lock(prepare):
    with pytest.raises(LeftTheMirrorError):
        prepare(Catalog().load("cpu"), locked=True, may_renew=False)


def test_with_no_mirror_a_locked_build_stops(prepare):
    with pytest.raises(NoMirrorError, match="--no-locked"):
        prepare(Catalog().load("cpu"), NoMirrorError, locked=True)


def test_with_no_mirror_a_plain_build_starts_from_plain_debian(prepare):
    packages, said = prepare(Catalog().load("cpu"), NoMirrorError, locked=False)
    assert packages == []
    assert "starts from debian:trixie-slim" in said
