"""Old engines and dead networks, with a client that only replays a build's output."""

from dataclasses import replace

import pytest
from docker.errors import ImageNotFound

from vllm_kiln.building import ImageBuild
from vllm_kiln.engine.builders import ClassicBuilder, choose_builder
from vllm_kiln.engine.client import Image
from vllm_kiln.engine.vendor_base import ProbedBase
from vllm_kiln.errors import BuildError, UnavailableError
from vllm_kiln.locking.device_locks import current_lock
from vllm_kiln.locking.lock_file import BaseContents
from vllm_kiln.platforms import parse_platform
from vllm_kiln.progress import Progress
from vllm_kiln.rendering.plan import plan_image
from vllm_kiln.site.settings import Site

NO_ROUTE = "Temporary failure resolving 'mirror.example'"


class OldEngine:
    def __init__(self, output=""):
        self.api, self.output, self.networks = self, output, []

    def version(self):
        return {"Version": "18.09.0"}

    def inspect_image(self, reference):
        raise ImageNotFound(reference)

    def images(self, **_):
        return []

    def build(self, network_mode, **_):
        self.networks.append(network_mode)
        return [{"stream": f"{self.output}\n"}, {"error": "The command returned a non-zero code: 1"}]


def build_layer(images, name, engine, **settings):
    images.add(
        "mine", 'base.image = "card"\nvllm = { version = "0.32.0", source = "base" }\nsystem.apt = ["g++"]'
    )
    plan, site = plan_image(images.load("mine"), parse_platform("amd64")), Site(**settings)
    plan = replace(plan, layers=tuple(layer for layer in plan.layers if layer.name == name))
    contents = BaseContents(python="3.12.0", glibc="2.35", packages={})
    base = ProbedBase(Image("card", "sha256:1", 1, "linux/amd64", {}, ()), contents, {"A": "1"})
    lock = current_lock(plan.device, plan.platform, site, Progress(), locked=True, vendor_base=contents)
    ImageBuild(plan, lock, engine, site, Progress(), vendor_base=base).run()


def test_old_engine_gets_the_classic_builder():
    assert isinstance(choose_builder(OldEngine(), "auto"), ClassicBuilder)
    with pytest.raises(UnavailableError, match="--engine classic"):
        choose_builder(OldEngine(), "buildkit")


def test_refused_thread_is_explained(images):
    with pytest.raises(UnavailableError, match=r"seccomp profile .* refuses the clone3 call"):
        build_layer(images, "base", OldEngine("RuntimeError: can't start new thread"))


@pytest.mark.parametrize(("setting", "tried"), [("default", ["default", "host"]), ("ours", ["ours"])])
def test_dead_network_falls_back_only_from_the_default(images, setting, tried):
    engine = OldEngine(NO_ROUTE)
    with pytest.raises(UnavailableError, match='build_network = "host"'):
        build_layer(images, "system", engine, build_network=setting)
    assert engine.networks == tried


def test_offline_layer_is_given_no_network(images):
    engine = OldEngine(NO_ROUTE)
    with pytest.raises(BuildError):
        build_layer(images, "base", engine)
    assert engine.networks == ["none"]
