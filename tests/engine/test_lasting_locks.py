"""Real apt against a Debian mirror and a snapshot service on loopback, and the weekly renewal of the OS."""

import os

import pytest

from support.debian_mirror import DebianMirror, package
from support.devices import DeviceFolder, docker, run_kiln
from support.engine import FIXTURE_DEVICE, FIXTURE_OS
from support.mirror import PASSWORD
from support.site import this_site
from support.upgrades import Weekly
from support.vendor_bases import make_image
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.schema import DEFAULT_OS
from vllm_kiln.downloads.store import Store
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.os_image import ensure_os_image
from vllm_kiln.errors import UnavailableError
from vllm_kiln.locking.lock_file import read_lock
from vllm_kiln.locking.system_packages import LeftTheMirrorError, NoMirrorError, PackageManager

SOURCES = """deb [trusted=yes] http://127.0.0.1:9/debian trixie main
deb [trusted=yes] http://127.0.0.1:9/debian-security trixie-security main
"""
OLD, OLD_CONTENT = package("greeting", "1")
FIXED, FIXED_CONTENT = package("greeting", "1+deb13u1")
DATE = "20260101T000000Z"
MAIN = f"archive/debian/{DATE}"
SECURITY = f"archive/debian-security/{DATE}"


@pytest.fixture(scope="module")
def debian(tmp_path_factory):
    """It trusts indexes that are not signed, and has no source outside loopback."""
    engine = connect(this_site())
    plain = ensure_os_image(engine, DEFAULT_OS, parse_platform(None))
    dockerfile = f"FROM {plain.reference}\nRUN rm -f /etc/apt/sources.list.d/*\nCOPY root /\n"
    tag = f"vllm-kiln/test:unsigned-{os.getpid()}"
    make_image(tag, dockerfile, {"/etc/apt/sources.list": SOURCES}, tmp_path_factory.mktemp("debian"))
    yield engine.find(tag)
    docker("rmi", tag)


@pytest.fixture
def server(tmp_path):
    server = DebianMirror(tmp_path)
    server.publish_suite(MAIN, "trixie", [OLD])
    yield server
    server.close()


@pytest.fixture
def manager(debian, server, tmp_path, monkeypatch):
    (tmp_path / "kiln.toml").write_text(
        f'ca_bundle = "{server.ca}"\nbuild_network = "host"\nno_proxy = "localhost"\n'
        f'mirrors.system.debian = "{server.address}/{MAIN}"\nmirrors.debian_snapshot = "{server.address}"\n'
    )
    monkeypatch.setenv("KILN_CONFIG", str(tmp_path / "kiln.toml"))
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    return PackageManager(connect(this_site()), debian, "mine")


def test_a_security_update_is_locked(manager, server):
    server.publish_suite(SECURITY, "trixie-security", [FIXED])
    assert manager.resolve([["apt=greeting"]]) == [[FIXED]]


def test_a_security_index_with_no_packages_is_valid(manager, server):
    server.publish_suite(SECURITY, "trixie-security", [])
    assert manager.resolve([["apt=greeting"]]) == [[OLD]]


@pytest.mark.parametrize("fault", ["expired", "not yet valid", "missing", "without its list"])
def test_a_bad_security_index_stops_the_lock(manager, server, fault):
    if fault != "missing":
        age = {"expired": 30, "not yet valid": -30}.get(fault, 0)
        server.publish_suite(SECURITY, "trixie-security", [FIXED], age_in_days=age)
    if fault == "without its list":
        del server.files[f"/{SECURITY}/dists/trixie-security/main/binary-all/Packages"]
    with pytest.raises(UnavailableError, match="trixie-security, is missing or not valid now") as caught:
        manager.resolve([["apt=greeting"]])
    assert PASSWORD not in str(caught.value)


def test_only_what_has_left_the_mirror_comes_from_the_snapshot(manager, server):
    other, other_content = package("other", "2")
    server.keep_in_snapshot(OLD, OLD_CONTENT)
    server.keep_in_snapshot(other, other_content)
    server.files[f"/{SECURITY}/{FIXED.file}"] = FIXED_CONTENT
    manager.fetch([OLD, FIXED, other])
    store = Store(manager.engine.site)
    assert all(store.contains(file.sha256) for file in (OLD, FIXED, other))


def test_a_package_that_nobody_has_is_named_with_the_ways_out(manager):
    with pytest.raises(LeftTheMirrorError, match="greeting 1 is locked, but has left the mirror") as caught:
        manager.fetch([OLD])
    assert "--upgrade-package os" in caught.value.remedy
    assert "mirrors.debian_snapshot" in caught.value.remedy


@pytest.mark.parametrize("is_plain_debian", [True, False])
def test_only_plain_debians_apt_is_tried_again_on_the_hosts_network(manager, server, is_plain_debian):
    server.files[f"/{MAIN}/{OLD.file}"] = OLD_CONTENT
    engine = connect(this_site(build_network="default"))
    manager = PackageManager(engine, manager.image, "mine", is_plain_debian)
    if is_plain_debian:
        manager.fetch([OLD])
        assert Store(engine.site).contains(OLD.sha256)
    else:
        with pytest.raises(NoMirrorError, match="build_network"):
            manager.fetch([OLD])
        assert server.asked == []


def test_the_weekly_job_renews_the_os_although_vllm_has_not_moved(tmp_path):
    images = DeviceFolder(tmp_path / "images")
    path = images.add("weekly", FIXTURE_DEVICE.replace(FIXTURE_OS, DEFAULT_OS)) / "linux-amd64.lock"
    run_kiln("lock", "--images", images, "--device=weekly")
    newest = path.read_text()
    libc = next(file for file in read_lock(path).system.files if file.name == "libc6")
    path.write_text(newest.replace(libc.version, "0.1-1"))
    weekly = Weekly(tmp_path, images, KILN_UPGRADE_OPTIONS="--vllm 0.32.0", KILN_DEVICES="weekly")
    assert "already on vLLM 0.32.0" in weekly.gitlab("upgrade")
    weekly.gitlab("propose-upgrades", KILN_UPGRADE_TOKEN="token")
    (branch,) = weekly.git("branch", "--list", "kiln-upgrade/weekly-os-*").split()
    assert weekly.git("show", f"{branch}:my-images/weekly/linux-amd64.lock") == newest
    message = weekly.git("log", "-1", "--format=%B", branch)
    assert message.startswith("Renew the OS of weekly\n")
    assert f"libc6 (system) 0.1-1 -> {libc.version}" in message
