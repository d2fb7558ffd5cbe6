import pytest

from support.devices import DeviceFolder
from support.engine import FIXTURE_DEVICE, build, removing_own_images, stub_site


@pytest.fixture(scope="session", autouse=True)
def mirror(tmp_path_factory):
    with (
        stub_site(tmp_path_factory.mktemp("site")) as (mirror, variables),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in variables.items():
            patch.setenv(name, value)
        with removing_own_images():
            yield mirror


@pytest.fixture(scope="session")
def fixture_images(tmp_path_factory):
    folder = DeviceFolder(tmp_path_factory.mktemp("fixture") / "images")
    folder.add("fixture", FIXTURE_DEVICE)
    return folder


@pytest.fixture(scope="session")
def first_build(fixture_images):
    return build(fixture_images, "fixture", "--no-smoke")


@pytest.fixture
def images(fixture_images, first_build):
    """The folder that holds the built `fixture` device, for tests to add its children to."""
    return fixture_images
