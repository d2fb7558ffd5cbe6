import pytest

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.variants import as_rehearsal
from vllm_kiln.planning.plan import plan_image
from vllm_kiln.planning.steps import step_inputs


def steps_of(device):
    return {step.name: step for step in plan_image(device, parse_platform("amd64")).steps}


@pytest.mark.parametrize("name", ["cuda", "cpu-native", "ascend910b"])
def test_it_runs_below_the_patches_with_no_network(name):
    steps = steps_of(Catalog().load(name))
    assert list(steps)[-3:] == ["model-info", "patches", "plugin"]
    assert not steps["model-info"].needs_network


def test_the_portable_kernels_do_without_it():
    assert "model-info" not in steps_of(Catalog().load("cpu"))


def test_a_rehearsal_runs_it_too():
    catalog = Catalog()
    assert "model-info" in steps_of(as_rehearsal(catalog.load("spyre"), catalog))


def test_a_teams_patches_packages_and_variables_do_not_run_it_again(images):
    text = 'extends = "cuda"\nvllm.patches = ["fix.patch"]\npython.packages = ["orjson"]\nenv.MINE = "1"'
    images.add("team", text, {"fix.patch": "--- /dev/null\n+++ b/vllm/fix.py\n@@ -0,0 +1 @@\n+FIX = 1\n"})
    parent = steps_of(Catalog().load("cuda"))
    team = steps_of(Catalog([images.path]).load("team"))
    assert list(team).index("model-info") == list(parent).index("model-info")
    assert step_inputs(team["model-info"]) == step_inputs(parent["model-info"])
