import json

import pytest
from docker.errors import ImageNotFound

from support.fake_engine import FakeApi
from support.site import locker, this_site
from vllm_kiln.devices.variants import with_base_image
from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.pins import MissingBaseError, pinned_base

TAG = "vendor.invalid:5000/card:1"
OLD, NEW = (f"sha256:{digit * 64}" for digit in "12")


class Api(FakeApi):
    """Holds images by name, and pulls none."""

    def __init__(self):
        self.images = {}

    def holds(self, digest, *, pulled=True):
        names = [f"vendor.invalid:5000/card@{digest}"] if pulled else []
        image = {
            "Id": digest[:-1] + "f",
            "Size": 1,
            "Os": "linux",
            "Architecture": "amd64",
            "RepoDigests": names,
        }
        self.images.update(dict.fromkeys([TAG, *names], image))
        return image["Id"]

    def inspect_image(self, reference):
        if reference not in self.images:
            raise ImageNotFound(reference)
        return self.images[reference]


@pytest.fixture
def engine(images):
    images.add("vendor", f'base.image = "{TAG}"\nvllm = {{ version = "0.32.0", source = "base" }}')
    images.add("child", 'extends = "vendor"')
    return Api()


@pytest.fixture
def pin_file(images):
    return images.path / "vendor/linux-amd64.base.json"


def found(engine, device, **options):
    return pinned_base(Engine(engine, this_site()), locker(device), **options)[0].id


def test_first_digest_is_used_until_it_is_upgraded(engine, images, pin_file, kiln, monkeypatch):
    old = engine.holds(OLD)
    assert found(engine, images.load("vendor")) == old
    new = engine.holds(NEW)
    assert found(engine, images.load("vendor")) == found(engine, images.load("child")) == old
    assert found(engine, with_base_image(images.load("vendor"), TAG)) == new
    engine.connected(monkeypatch)
    options = ("--images", images, "--device", "vendor", "--platform", "amd64", "--upgrade-package", "base")
    assert kiln("lock", *options).code == 0
    assert json.loads(pin_file.read_text())["digest"] == NEW
    assert found(engine, images.load("child")) == new


def test_nothing_is_pinned_without_a_digest_or_when_locked(engine, images, pin_file):
    engine.holds(OLD, pulled=False)
    found(engine, images.load("vendor"))
    engine.holds(OLD)
    found(engine, images.load("vendor"), locked=True)
    assert not pin_file.exists()


def test_loaded_copy_of_the_pinned_image_serves_and_another_does_not(engine, images):
    engine.holds(OLD)
    pinned = found(engine, images.load("vendor"))
    engine.images.clear()
    engine.holds(OLD, pulled=False)
    assert found(engine, images.load("vendor")) == pinned
    engine.holds(NEW)
    with pytest.raises(MissingBaseError, match="--upgrade-package base"):
        found(engine, images.load("vendor"))


def test_damaged_pin_is_refused_and_kept(engine, images, pin_file):
    pin_file.write_text('{"format": 2}')
    with pytest.raises(UsageError, match="newer vllm-kiln"):
        found(engine, images.load("vendor"))
    assert pin_file.read_text() == '{"format": 2}'
