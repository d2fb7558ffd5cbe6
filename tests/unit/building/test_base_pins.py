import json
from types import SimpleNamespace

import pytest
from docker.errors import ImageNotFound

from support.debian_mirror import package
from support.fake_engine import FakeApi
from support.site import this_site
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building import bases
from vllm_kiln.building.preparing import resolve_for_build
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.variants import with_base_image
from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.lock_file import BaseContents
from vllm_kiln.locking.pins import MissingBaseError
from vllm_kiln.locking.system_packages import PackageManager
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.plan import plan_image

AMD64 = parse_platform("amd64")
TAG = "vendor.invalid:5000/card:1"
OLD, NEW = (f"sha256:{digit * 64}" for digit in "12")


class Api(FakeApi):
    """Holds images by name, and pulls none."""

    def __init__(self):
        self.images = {}

    def holds(self, digest, *, pulled=True, tag=TAG):
        names = [f"{tag.rpartition(':')[0]}@{digest}"] if pulled else []
        image = {
            "Id": digest[:-1] + "f",
            "Size": 1,
            "Os": "linux",
            "Architecture": "amd64",
            "RepoDigests": names,
        }
        self.images.update(dict.fromkeys([tag, *names], image))
        return image["Id"]

    def inspect_image(self, reference):
        if reference not in self.images:
            raise ImageNotFound(reference)
        return self.images[reference]


@pytest.fixture
def engine(images, monkeypatch):
    contents = BaseContents(python="3.12.0", glibc="2.39", packages={})
    monkeypatch.setattr(bases, "probe_base", lambda _, image, __: bases.ProbedBase(image, contents, {}))
    images.add("vendor", f'base.image = "{TAG}"\nvllm = {{ version = "0.32.0", source = "base" }}')
    images.add("child", 'extends = "vendor"')
    return Api().connected(monkeypatch)


@pytest.fixture
def pin_file(images):
    return images.path / "vendor/linux-amd64.base.json"


@pytest.fixture
def run(kiln, images, tmp_path):
    def run(command, device="vendor"):
        words = command.split()
        if words[0] == "render":
            words += ["--out", tmp_path / "out"]
        return kiln(*words, "--images", images, "--device", device, "--platform", "amd64")

    return run


def resolved(engine, device, locked=False, events=None):
    site = this_site(events.append) if events is not None else this_site()
    return resolve_for_build(Engine(engine, site), plan_image(device, AMD64), locked=locked)


def found(engine, device, **options):
    return resolved(engine, device, **options).base.image.id


def test_first_digest_is_used_until_it_is_upgraded(engine, images, pin_file, run):
    old = engine.holds(OLD)
    assert found(engine, images.load("vendor")) == old
    new = engine.holds(NEW)
    assert found(engine, images.load("vendor")) == found(engine, images.load("child")) == old
    assert found(engine, with_base_image(images.load("vendor"), TAG)) == new
    assert run("lock --upgrade-package base").code == 0
    assert json.loads(pin_file.read_text())["digest"] == NEW
    assert found(engine, images.load("child")) == new


@pytest.mark.parametrize("command", ["lock --check", "render --locked"])
def test_a_missing_pin_fails_until_lock_has_run(engine, run, command):
    engine.holds(OLD)
    refused = run(command)
    assert refused.code == 2
    assert f"does not pin the image {TAG}" in refused.err
    assert "lock --device vendor" in refused.err
    assert run("lock").code == 0
    assert run(command).code == 0
    assert run(command, "child").code == 0


def test_a_locked_build_writes_no_pin_and_fails(engine, images, pin_file):
    engine.holds(OLD)
    with pytest.raises(UsageError, match="lock --device vendor"):
        found(engine, images.load("vendor"), locked=True)
    assert not pin_file.exists()


def test_lock_says_so_if_it_cannot_pin(engine, run):
    locked = run("lock")
    assert f"{TAG} was not pinned" in locked.err
    assert f"vendor: not ready for --locked: the lock does not pin the image {TAG}" in locked.out
    assert run("lock --check").code == 2


def test_render_writes_the_digest(engine, run, tmp_path):
    engine.holds(OLD)
    run("lock")
    run("render")
    assert f'ARG BASE_IMAGE="{TAG}@{OLD}"' in (tmp_path / "out/vendor/Dockerfile").read_text()


def test_an_image_of_no_registry_is_pinned_by_its_configuration(engine, images, pin_file):
    old = engine.holds(OLD, pulled=False)
    assert found(engine, images.load("vendor")) == old
    assert found(engine, images.load("vendor"), locked=True) == old
    new = engine.holds(NEW, pulled=False)
    with pytest.raises(UsageError, match=f"is pinned at {old}, but here it is {new}"):
        found(engine, images.load("vendor"), locked=True)
    assert found(engine, images.load("vendor")) == new
    assert json.loads(pin_file.read_text())["id"] == new


@pytest.mark.parametrize("locked", [True, False])
def test_a_built_in_device_builds_with_no_pin_and_says_what_it_took(engine, locked):
    device = Catalog().load("rocm")
    engine.holds(OLD, tag=device.spec.base.image)
    events = []
    resolved(engine, device, locked, events)
    assert f"is not pinned, so this takes what it is here: {OLD}" in str(events)
    assert not device.file.with_name("linux-amd64.base.json").exists()


def test_a_base_on_the_command_line_needs_no_pin(engine, images):
    image = engine.holds(OLD)
    assert found(engine, with_base_image(images.load("vendor"), TAG), locked=True) == image


def test_each_image_of_a_dockerfile_is_pinned_and_reaches_its_build(
    engine, images, run, tmp_path, monkeypatch
):
    tools = "vendor.invalid:5000/tools:1"
    text = f"FROM {tools} AS tools\nFROM {TAG}\nCOPY --from=tools /a /a\nCOPY --from=vllm-kiln/cpu:latest /b /b\n"
    device = 'base.dockerfile = "Dockerfile"\nvllm = { version = "0.32.0", source = "base" }'
    images.add("team", device, {"Dockerfile": text})
    old = engine.holds(OLD)
    tools_id = engine.holds(NEW, tag=tools)
    assert run("lock --check", "team").code == 2
    assert run("lock", "team").code == 0
    assert run("render --locked", "team").code == 0
    assert f"{TAG}=docker-image://{TAG}@{OLD}" in (tmp_path / "out/team/Dockerfile").read_text()

    given = {}

    def build(*_, pinned, **__):
        given.update({name: image.id for name, image in pinned.items()})
        return pinned[TAG]

    monkeypatch.setattr(bases, "build_team_base", build)
    monkeypatch.setattr(bases, "choose_builder", lambda *_: SimpleNamespace())
    engine.holds(NEW)
    before = resolved(engine, images.load("team"), locked=True)
    assert given == {TAG: old, tools: tools_id}
    assert before.input_hash == current_input_hash(before.draft.inputs, this_site())
    assert run("lock --upgrade-package base", "team").code == 0
    assert before.input_hash != current_input_hash(before.draft.inputs, this_site())


def test_system_packages_must_be_locked_for_the_pinned_base(engine, images, run, monkeypatch):
    monkeypatch.setattr(PackageManager, "resolve", lambda *_: [[package("curl", "1")[0]]])
    images.add("mine", 'extends = "vendor"\nsystem.apt = ["curl"]')
    engine.holds(OLD)
    run("lock")
    assert "does not pin the system packages" in run("lock --check", "mine").err
    assert run("lock", "mine").code == 0
    assert run("lock --check", "mine").code == 0
    engine.holds(NEW)
    run("lock --upgrade-package base")
    assert "does not pin the system packages" in run("lock --check", "mine").err
    assert run("lock", "mine").code == 0
    assert run("lock --check", "mine").code == 0


def test_system_packages_on_the_default_os_must_be_locked(images, run):
    images.add("mine", 'extends = "cpu"\nsystem.apt = ["curl"]')
    refused = run("lock --check", "mine")
    assert refused.code == 2
    assert "does not pin the system packages" in refused.err


def test_system_packages_that_nothing_can_lock_are_named_and_pass(images, run):
    block = "{% block after_base %}\nRUN true\n{% endblock %}"
    images.add("mine", 'extends = "cpu"\nsystem.apt = ["curl"]\ntemplate = "x.j2"', {"x.j2": block})
    outcome = run("lock --check", "mine")
    assert outcome.code == 0
    assert "cannot be locked, because the template block after_base" in outcome.err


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
