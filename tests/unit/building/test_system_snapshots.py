"""Fetch a locked Debian package from a snapshot service on loopback."""

import os
from pathlib import Path

import pytest

from support.debian_mirror import DebianMirror, package
from support.mirror import PASSWORD
from support.site import this_site
from vllm_kiln.downloads.store import Store
from vllm_kiln.errors import UnavailableError
from vllm_kiln.locking import system_snapshots
from vllm_kiln.locking.system_snapshots import fetch_from_snapshot

FILE, CONTENT = package("libstdc++6", "1:2.0~rc1-1+deb13u1", "amd64")


@pytest.fixture
def service(tmp_path, apart_from_this_machine):
    service = DebianMirror(tmp_path)
    settings = f'ca_bundle = "{service.ca}"\nmirrors.debian_snapshot = "{service.address}/"\n'
    Path(os.environ["KILN_CONFIG"]).write_text(settings)
    yield service
    service.close()


def test_the_file_with_the_locked_hash_is_chosen_among_the_builds_of_its_version(service):
    service.keep_in_snapshot(FILE, b"for another processor", "arm64")
    service.keep_in_snapshot(FILE, b"from another archive", "amd64")
    service.keep_in_snapshot(FILE, CONTENT, "amd64")
    events = []
    fetch_from_snapshot([FILE], this_site(events.append))
    assert Store(this_site()).contains(FILE.sha256)
    assert len(service.asked) == 3
    assert f"It came from https://{service.host}" in str(events)
    assert PASSWORD not in str(events)


def test_other_bytes_are_refused(service):
    service.keep_in_snapshot(FILE, b"changed", "amd64")
    with pytest.raises(UnavailableError, match="other bytes than the locked ones"):
        fetch_from_snapshot([FILE], this_site())
    assert list(this_site().cache.folder("downloads").iterdir()) == []


def test_a_package_that_the_service_lacks_is_named(service):
    with pytest.raises(UnavailableError, match=r"does not have libstdc\+\+6"):
        fetch_from_snapshot([FILE], this_site())


@pytest.mark.parametrize(
    "page", [b"<html>Log in", b'{"result": [{"architecture": "amd64", "hash": "../x"}]}']
)
def test_another_kind_of_answer_is_refused(service, page):
    service.files[f"/mr/binary/{FILE.name}/{FILE.version}/binfiles"] = page
    with pytest.raises(UnavailableError, match="does not answer as Debian's snapshot service does"):
        fetch_from_snapshot([FILE], this_site())


def test_the_public_service_is_the_default_unless_it_is_turned_off(service, monkeypatch):
    monkeypatch.setattr(system_snapshots, "PUBLIC_SERVICE", service.address)
    service.keep_in_snapshot(FILE, CONTENT, "amd64")
    with pytest.raises(UnavailableError, match="KILN_PUBLIC_SNAPSHOT"):
        fetch_from_snapshot([FILE], this_site(debian_snapshot=""))
    assert service.asked == []
    monkeypatch.delenv("KILN_PUBLIC_SNAPSHOT")
    fetch_from_snapshot([FILE], this_site(debian_snapshot=""))
    assert Store(this_site()).contains(FILE.sha256)
