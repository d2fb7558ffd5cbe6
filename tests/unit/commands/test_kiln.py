"""`Kiln`, as a program uses it."""

import inspect
import os
import re

import pytest

from support.mirror import vllm_tree
from vllm_kiln import BuildError, Kiln, KilnError, Plan, UsageError
from vllm_kiln.commands import options

PATCH = (
    "--- a/vllm/timeouts.py\n+++ b/vllm/timeouts.py\n"
    "@@ -1,3 +1,3 @@\n CONNECT = 1\n-READ = {}\n+READ = 9\n WRITE = 3\n"
)


def test_it_lists_plans_and_renders_with_no_engine_and_prints_nothing(images, tmp_path, capfd):
    images.add("team", 'extends = "cpu"\npython.packages = ["orjson"]')
    events = []
    kiln = Kiln(images=str(images), progress=events.append)
    assert {"cpu", "team"} < {device.name for device in kiln.devices()}
    plan = kiln.plan("team", platform="amd64")
    assert isinstance(plan, Plan)
    assert [layer.name for layer in plan.layers] == [
        "base",
        "dependencies",
        "vllm",
        "patches",
        "packages",
        "plugin",
    ]
    assert kiln.render(plan, tmp_path).read_text() == plan.dockerfile
    assert [(event.kind, "lock --device team" in event.text) for event in events] == [("note", True)]
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.mark.parametrize(
    ("call", "exit_code", "said"),
    [
        (lambda kiln: kiln.plan("cpuu"), 2, "Did you mean 'cpu'?"),
        (lambda kiln: kiln.plan("ascend*"), 2, "names several devices"),
        (lambda kiln: kiln.build("cpu", no_smok=True), 2, "Did you mean 'no_smoke'?"),
        (lambda kiln: kiln.build("cpu", require="gpu"), 2, "require: Input should be"),
        (lambda kiln: kiln.smoke("it", vllm_arguments="--port 1"), 2, "vllm_arguments"),
        (lambda kiln: kiln.serve_config("cpu", "org/name", "helm"), 2, "docker, podman, compose, k8s"),
        (lambda kiln: kiln.matrix(format="jenkins"), 2, "github, gitlab"),
        (lambda kiln: kiln.build("cpu"), 3, "Start Docker"),
        (lambda kiln: kiln.render("cpu", os.devnull), 3, "cannot be used"),
    ],
)
def test_a_failure_is_a_kiln_error_with_the_commands_exit_code(call, exit_code, said):
    with pytest.raises(KilnError) as raised:
        call(Kiln())
    assert raised.value.exit_code == exit_code
    assert said in str(raised.value)
    assert raised.value.remedy


def test_a_patch_that_does_not_fit_stops_a_dry_run(images, sites):
    kiln = Kiln(images, progress=(events := []).append, environment=sites("1"))
    text = 'extends = "cpu"\n[vllm]\nversion = "0.32.1"\npatches = ["read.patch"]\n'
    text += 'remove_patches = ["cpu-slot-mapping", "kv-transfer-abort"]'
    folder = images.add("mine", text, {"read.patch": PATCH.format(2)})
    ((plan, lock),) = kiln.dry_run("mine", platform="amd64")
    assert plan.device.name == "mine"
    assert not lock.is_fresh
    (folder / "read.patch").write_text(PATCH.format(5))
    with pytest.raises(BuildError, match=r"(?s)mine/device.toml: .* vLLM 0.32.1:\n  read: .*timeouts.py"):
        kiln.dry_run("mine", platform="amd64")
    images.add("mine", f'steps = [{{ script = "edit.sh" }}]\n{text}', {"edit.sh": "true"})
    kiln.dry_run("mine", platform="amd64")
    assert "The build will fail, unless a step" in events[-1].text


@pytest.mark.parametrize("name", [name for name in vars(Kiln) if not name.startswith("_")])
def test_each_method_has_a_keyword_for_each_of_its_options(name):
    method = getattr(Kiln, name)
    parameters = inspect.signature(method).parameters
    assert inspect.Parameter.VAR_KEYWORD not in [parameter.kind for parameter in parameters.values()]
    for checker in re.findall(r"options\.(\w+)\.among", inspect.getsource(method)):
        fields = set(getattr(options, checker).model_fields)
        keywords = {key for key, parameter in parameters.items() if parameter.kind == parameter.KEYWORD_ONLY}
        assert fields <= keywords
        assert keywords - fields <= {"out", "image", "since", "format"}


def test_none_stands_for_the_default():
    kiln = Kiln()
    plan = kiln.plan("cpu", platform=None, rehearse=None, base_image=None, vllm_source=None)
    assert plan.dockerfile == kiln.plan("cpu").dockerfile


@pytest.mark.parametrize("method", ["build", "lock"])
@pytest.mark.parametrize(
    "keywords", [{"platform": "arm64"}, {"rehearse": True}, {"base_image": "team/base:1"}]
)
def test_a_keyword_that_contradicts_a_plan_is_refused(method, keywords):
    kiln = Kiln()
    plan = kiln.plan("cpu", platform="amd64")
    (keyword,) = keywords
    with pytest.raises(UsageError, match=f"made with another `{keyword}`"):
        getattr(kiln, method)(plan, **keywords)


def test_a_plan_takes_its_own_source_and_no_other(tmp_path):
    for name in ("own", "other"):
        for path, text in vllm_tree([]).items():
            file = tmp_path / name / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    kiln = Kiln()
    plan = kiln.plan("cpu", platform="amd64", vllm_source=tmp_path / "own")
    with pytest.raises(UsageError, match="made with another `vllm_source`"):
        kiln.build(plan, vllm_source=tmp_path / "other")
    with pytest.raises(KilnError, match="No Docker engine"):
        kiln.build(plan, platform="linux/amd64", vllm_source=tmp_path / "own")


def test_a_locked_dry_run_refuses_a_stale_lock(images):
    images.add("team", 'extends = "cpu"\npython.packages = ["orjson"]')
    with pytest.raises(UsageError, match="lock --device team"):
        Kiln(images).dry_run("team", locked=True)
