import os

import pytest

from support.devices import DeviceFolder
from support.engine import FIXTURE_DEVICE, build, removing_own_images
from support.mirror import PASSWORD, Mirror, vllm_release, wheel


@pytest.fixture(scope="session", autouse=True)
def mirror(tmp_path_factory):
    """A private index beside the user's own, which supplies uv and conda's Python."""
    folder = tmp_path_factory.mktemp("site")
    mirror = Mirror(folder)
    mirror.publish(wheel("kiln-fixture-web", "1.0"))
    mirror.publish(vllm_release("0.32.0", ["kiln-fixture-web"]))
    (folder / "kiln.toml").write_text(f'ca_bundle = "ca.pem"\nmirrors.extra_python = ["{mirror.index}"]\n')
    with pytest.MonkeyPatch.context() as patch, removing_own_images():
        patch.setitem(os.environ, "KILN_CONFIG", str(folder / "kiln.toml"))
        patch.setitem(os.environ, "ftp_proxy", f"http://me:{PASSWORD}@127.0.0.1:9")
        yield mirror
    mirror.close()


@pytest.fixture(scope="session")
def fixture_images(tmp_path_factory):
    folder = DeviceFolder(tmp_path_factory.mktemp("fixture") / "images")
    folder.add("fixture", FIXTURE_DEVICE)
    return folder


@pytest.fixture(scope="session")
def first_build(fixture_images):
    return build(fixture_images, "fixture", "--no-smoke", "--engine=classic")


@pytest.fixture
def images(fixture_images, first_build):
    """The folder that holds the built `fixture` device, for tests to add its children to."""
    return fixture_images
