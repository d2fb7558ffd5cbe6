"""`scripts/test --engines`: each test runs on real engines that start and end with it."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest

from support import other_engines
from support.devices import DeviceFolder, docker
from support.engine import FIXTURE_DEVICE, FIXTURE_OS, build, stub_site
from support.site import this_site
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.loading import config_digest

MACHINES_VARIABLES = dict(os.environ)
SMALL_DEVICE = FIXTURE_DEVICE.replace(f'base.os_image = "{FIXTURE_OS}"', "")
ENGINES = {
    "containerd": lambda: other_engines.docker(containerd_store=True),
    "podman": lambda: other_engines.podman(rootless=False),
    "rootless": lambda: other_engines.podman(rootless=True),
    "ssh": lambda: other_engines.far_docker("ssh"),
    "tcp": lambda: other_engines.far_docker("tcp"),
}


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        metafunc.parametrize("engine", ENGINES, indirect=True, scope="session")


def pytest_collection_modifyitems(items):
    def applies(item):
        only = item.get_closest_marker("engines")
        return not only or item.callspec.params["engine"] in only.args

    items[:] = filter(applies, items)


@contextmanager
def using(engine):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in engine.variables.items():
            patch.setitem(os.environ, name, value)
        yield


@pytest.fixture(scope="session")
def engine(request):
    other_engines.install_docker() if request.param == "containerd" else other_engines.install()
    with ENGINES[request.param]() as started, using(started):
        yield started


@pytest.fixture(scope="session")
def stub_settings(tmp_path_factory):
    with stub_site(tmp_path_factory.mktemp("site")) as (_, variables):
        yield variables


@pytest.fixture(scope="session")
def small_build(engine, stub_settings, tmp_path_factory):
    """A folder with the device `small`, which has a stub in vLLM's place, and its report."""
    folder = DeviceFolder(tmp_path_factory.mktemp("small") / "images")
    folder.add("small", SMALL_DEVICE)
    return folder, build(folder, "small", "--no-smoke", env=stub_settings)[1]


@pytest.fixture(scope="session")
def machines_digest(stub_settings, tmp_path_factory):
    """The configuration digest of `small`, as the machine's own engine builds it."""
    folder = DeviceFolder(tmp_path_factory.mktemp("machine") / "images")
    folder.add("small", SMALL_DEVICE)
    with mock.patch.dict(os.environ, {**MACHINES_VARIABLES, **stub_settings}, clear=True):
        _, image = build(folder, "small", "--no-smoke", "--no-cache")
        connected = connect(this_site())
        digest = config_digest(connected, connected.find(image["id"]))
        docker("rmi", "--force", image["id"])
    return digest


@pytest.fixture
def small(small_build, stub_settings, monkeypatch):
    for name, value in stub_settings.items():
        monkeypatch.setenv(name, value)
    return small_build[0]
