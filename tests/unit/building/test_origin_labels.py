"""The commit that an image's labels name, and so its signed provenance."""

import subprocess
from dataclasses import replace

import pytest

from support.fake_builds import BASE, LoadingApi, RecordedSteps
from support.site import this_site
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.builder import build_image
from vllm_kiln.engine.client import Engine
from vllm_kiln.planning.plan import plan_image

pytestmark = pytest.mark.usefixtures("apart_from_this_machine")
REVISION = "org.opencontainers.image.revision"
DEVICE = 'base.image = "card"\nvllm = { version = "0.32.0", source = "base" }'


@pytest.fixture
def revision(images, monkeypatch):
    """Builds on a base that has its vendor's commit as a label, with one engine and cache."""
    RecordedSteps(monkeypatch)
    engine = Engine(LoadingApi(), this_site())
    labels = {REVISION: "vendors"}
    base = replace(BASE, labels=labels, config={"Labels": labels})
    images.add("mine", DEVICE)

    def build():
        plan = plan_image(images.load("mine"), parse_platform("amd64"))
        return build_image(engine, plan, base).image.labels[REVISION]

    return build


def commit(images, *paths):
    git = ["git", "-C", images, "-c", "user.name=test", "-c", "user.email="]
    for words in (["init"], ["add", "--", *paths], ["commit", "--allow-empty", "--message=Change"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_the_vendors_commit_is_never_inherited(revision):
    assert revision() == ""


def test_a_build_after_a_commit_names_that_commit(revision, images):
    first = commit(images, ".")
    images.add("mine", f'{DEVICE}\nenv.EDITED = "1"')
    assert revision() == f"{first}-dirty"
    second = commit(images, ".")
    assert revision() == second


def test_a_device_that_git_does_not_track_is_an_uncommitted_change(revision, images):
    (images.path / ".gitignore").write_text("mine\n")
    first = commit(images, ".gitignore")
    assert revision() == f"{first}-dirty"


def test_a_file_of_the_device_that_git_does_not_track_is_an_uncommitted_change(revision, images):
    first = commit(images, ".")
    images.add("mine", DEVICE, {"new.patch": ""})
    assert revision() == f"{first}-dirty"
