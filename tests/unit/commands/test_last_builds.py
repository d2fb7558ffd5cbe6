"""What this machine remembers of builds: one for each platform, and which ones still run."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support.site import this_site
from vllm_kiln import Evidence, Kiln, PublishError
from vllm_kiln._util import paths
from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.platforms import PLATFORMS
from vllm_kiln.commands.one_build import make_last_build
from vllm_kiln.commands.publish import last_build_for
from vllm_kiln.proving.history import History, LastBuild

AMD64, ARM64 = PLATFORMS
# It stops inside the build, until it is killed.
ENDLESS_BUILD = """
import sys
from vllm_kiln import Kiln
from vllm_kiln.commands import build

def wait(*_):
    print("building", flush=True)
    sys.stdin.read()

build.connect = build._builder = lambda *_: None
build.build_and_test = wait
Kiln().build("cpu", platform="amd64")
"""


def build_for(platform):
    evidence = Evidence(device="cpu", id=f"sha256:{platform.architecture}", platform=str(platform))
    return LastBuild(evidence=evidence)


@pytest.fixture
def engine():
    tags = {}
    return SimpleNamespace(
        site=this_site(), platform="linux/amd64", tags=tags, tag=lambda id_, name: tags.update({name: id_})
    )


def test_an_arm64_build_leaves_the_amd64_one_its_record_and_its_tag(engine):
    for platform in (AMD64, ARM64):
        plan = Kiln().plan("cpu", platform=str(platform))
        make_last_build(engine, plan, build_for(platform))
    assert engine.tags == {
        "vllm-kiln/cpu:latest": "sha256:amd64",
        "vllm-kiln/cpu:latest-arm64": "sha256:arm64",
    }
    assert last_build_for(engine, plan.device, "amd64").id == "sha256:amd64"
    assert last_build_for(engine, plan.device, None).id == "sha256:arm64"
    assert History(engine.site.cache).last_built_ids() == {
        "sha256:amd64",
        "sha256:arm64",
    }  # `clean` keeps these.


def test_the_one_record_of_an_earlier_release_counts_for_its_own_platform(engine):
    (device,) = Kiln().devices("cpu")
    stored = engine.site.cache.folder("builds") / f"cpu.{value_sha256(str(device.file))[:16]}.json"
    stored.write_text(build_for(AMD64).model_dump_json())
    assert last_build_for(engine, device, "amd64").id == "sha256:amd64"
    with pytest.raises(PublishError, match="has not been built for linux/arm64"):
        last_build_for(engine, device, "arm64")
    History(engine.site.cache).remember_build(device, build_for(ARM64), ARM64)
    assert last_build_for(engine, device, "amd64").id == "sha256:amd64"


def test_a_build_is_listed_as_building_while_it_runs_and_as_failed_once_it_is_killed():
    def state(name):
        ((_, found),) = Kiln().states(name)
        return found.state

    command = [sys.executable, "-c", ENDLESS_BUILD]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=paths.DATA, env=os.environ, text=True, **pipes) as build:
        assert build.stdout.readline() == "building\n"
        assert state("cpu") == "building"
        assert state("cuda") == "not built"
        build.kill()
    assert state("cpu") == "failed"
    assert not list(this_site().cache.root.glob("building/*"))
