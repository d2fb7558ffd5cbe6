"""Old engines and dead networks, with a client that only replays a build's output."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.fake_builds import BASE, LoadingApi, RecordedSteps
from support.fake_engine import FakeApi
from support.site import this_site
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.builder import build_image
from vllm_kiln.building.labels import source_date
from vllm_kiln.building.team_base import build_team_base
from vllm_kiln.engine.archives import load
from vllm_kiln.engine.builders import ClassicBuilder, choose_builder
from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import BuildError, UnavailableError, UsageError
from vllm_kiln.planning.plan import plan_image

pytestmark = pytest.mark.usefixtures("apart_from_this_machine")
NO_ROUTE = "Temporary failure resolving 'mirror.example'"


class OldEngine(LoadingApi):
    def __init__(self, output=""):
        super().__init__()
        self.output = output
        self.build_output = [{"stream": f"{output}\n"}, {"error": "The command returned a non-zero code: 1"}]


def build_layer(images, name, engine, template="", **settings):
    text = 'base.image = "card"\nvllm = { version = "0.32.0", source = "base" }\nsystem.apt = ["g++"]'
    images.add("mine", f'{text}\ntemplate = "team.j2"', {"team.j2": template})
    plan = plan_image(images.load("mine"), parse_platform("amd64"))
    plan = replace(plan, steps=[step for step in plan.steps if step.name == name])
    with pytest.MonkeyPatch.context() as patch:
        steps = RecordedSteps(patch)
        steps.failure = engine.output
        steps.networks = engine.networks
        build_image(Engine(engine, this_site(**settings)), plan, BASE)


def test_old_engine_gets_the_classic_builder():
    assert isinstance(choose_builder(Engine(OldEngine(), this_site()), "auto"), ClassicBuilder)
    with pytest.raises(UnavailableError, match="--engine classic"):
        choose_builder(Engine(OldEngine(), this_site()), "buildkit")


def test_refused_thread_is_explained(images):
    with pytest.raises(UnavailableError, match=r"seccomp profile .* refuses the clone3 call"):
        build_layer(images, "base", OldEngine("RuntimeError: can't start new thread"))


@pytest.mark.parametrize("setting", ["default", "ours", "host"])
@pytest.mark.parametrize("layer", ["system", "after_vllm"])
def test_a_step_that_finds_no_route_runs_only_on_the_network_that_was_set(images, layer, setting):
    engine = OldEngine(NO_ROUTE)
    with pytest.raises(UnavailableError, match="build_network"):
        build_layer(images, layer, engine, TEMPLATE, build_network=setting)
    assert engine.networks == [setting]


def test_a_dockerfile_that_finds_no_route_is_not_given_the_hosts_network(images):
    text = 'base.dockerfile = "Dockerfile"\nvllm = { version = "0.32.0", source = "base" }'
    images.add("mine", text, {"Dockerfile": "FROM scratch\nRUN fetch\n"})
    plan = plan_image(images.load("mine"), parse_platform("amd64"))
    engine = OldEngine("curl: (6) Could not resolve host: files.example")
    builder = ClassicBuilder(Engine(engine, this_site()))
    with pytest.raises(UnavailableError, match='build_network = "host"'):
        build_team_base(builder, plan, plan.inputs.team_dockerfile, no_cache=True)
    assert engine.networks == ["default"]


def test_offline_layer_is_given_no_network(images):
    engine = OldEngine(NO_ROUTE)
    with pytest.raises(BuildError):
        build_layer(images, "base", engine)
    assert engine.networks == ["none"]


def test_a_layer_that_the_containerd_store_could_not_unpack_is_a_failure():
    api = FakeApi()
    api.load_image = lambda _: [
        {"stream": "Loaded image: a:1\n"},
        {"stream": "Error unpacking image a:1: no space"},
    ]
    with pytest.raises(UnavailableError, match="Error unpacking image a:1: no space"):
        load(Engine(api, this_site()), [])


@pytest.mark.parametrize("text", ["yesterday", "-1", "1.5", "²", "9" * 13])
def test_a_bad_source_date_is_refused(text):
    with pytest.raises(UsageError, match="whole seconds"):
        source_date({"SOURCE_DATE_EPOCH": text})


TEMPLATE = """{# Ours. #}
{% block after_vllm %}
RUN echo fine
RUN test -f /etc/team.conf \\
    && echo {{ device }}
RUN test -d /etc
{% endblock %}
"""


@pytest.mark.parametrize(
    "log",
    [
        "Step 2/4 : RUN echo fine\nfine\n ---> 0123456789ab\n"
        "Step 3/4 : RUN test -f /etc/team.conf     && echo mine\n ---> Running in 0123456789ab\nown words",
        "#5 [2/4] RUN echo fine\n#5 sha256:0123456789ab\n#5 0.1 fine\n#5 DONE 0.2s\n\n"
        "#6 [3/4] RUN test -f /etc/team.conf     && echo mine\n#6 sha256:0123456789ab\n#6 0.3 own words\n"
        "#6 ERROR: executor failed\n------\n > [3/4] RUN test -f /etc/team.conf:\n------",
        "STEP 2/4: RUN echo fine\nfine\nSTEP 3/4: RUN test -f /etc/team.conf     && echo mine\nown words",
    ],
    ids=["classic", "buildkit", "podman"],
)
def test_a_failing_block_names_its_template_and_line_and_shows_only_its_own_output(images, log):
    with pytest.raises(BuildError) as raised:
        build_layer(images, "after_vllm", OldEngine(log), TEMPLATE)
    heading, first, *_ = raised.value.problem.splitlines()
    assert heading == f"{images.path}/mine/team.j2, line 4: the block after_vllm failed:"
    assert first == "  | own words"
    assert "0123456789ab" not in raised.value.problem


def test_a_failed_listing_below_a_block_is_named_as_that(images, monkeypatch):
    class AddsALayer(LoadingApi):
        def build(self, context, query):
            output = super().build(context, query)
            self.images_by_name[query["t"]]["rootfs"] = {"diff_ids": ["sha256:" + "c" * 64]}
            return output

    container = SimpleNamespace(
        stream=lambda write_to_log: write_to_log(b"python: not found\n") or [],
        wait=lambda _: 127,
        ran_out_of_memory=lambda: False,
    )
    monkeypatch.setattr("vllm_kiln.building.blocks.created", lambda *_: nullcontext(container))
    engine = AddsALayer()
    engine.output = ""
    with pytest.raises(
        BuildError, match=r"(?s)Listing the files below the block after_vllm.*python: not found"
    ):
        build_layer(images, "after_vllm", engine, TEMPLATE)
