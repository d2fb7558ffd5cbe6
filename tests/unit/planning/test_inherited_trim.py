import json

import pytest

from vllm_kiln._util import paths
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.locking.lock_file import Stacking, read_lock
from vllm_kiln.planning.plan import plan_image
from vllm_kiln.planning.steps import step_inputs

AMD64 = parse_platform("linux/amd64")


@pytest.fixture(scope="module")
def lock():
    return read_lock(paths.BUILT_IN_DEVICES / "cpu/linux-amd64.lock")


def layers_of(device, lock):
    return {layer.name: layer for layer in plan_image(device, AMD64, lock).layers}


def stacked(lock, *above):
    return lock.model_copy(update={"stacking": Stacking(listed_below=["numba"], above=list(above))})


def spared(layer):
    return [parent["packages"] for parent in json.loads(layer.files["trim.json"])["spared"]]


def test_a_layer_of_added_packages_is_spared_whole(images, lock):
    images.add("team", 'extends = "cpu"\npython.packages = ["rich"]')
    layers = layers_of(images.load("team"), stacked(lock, ["rich", "pygments"]))
    assert spared(layers["packages"]) == [["pygments", "rich"]]
    assert "untrimmed" not in layers


def test_added_packages_are_spared_where_they_share_a_layer_with_the_parents(images, lock):
    images.add("team", 'extends = "cpu"\npython.packages = ["rich"]')
    assert spared(layers_of(images.load("team"), lock)["dependencies"]) == [["rich"]]


def test_a_parents_package_that_a_child_names_is_restored_above_the_shared_layer(images, lock):
    images.add("team", 'extends = "cpu"\npython.packages = ["transformers"]')
    layers = layers_of(images.load("team"), stacked(lock))
    parents = layers_of(Catalog().load("cpu"), lock)
    assert step_inputs(layers["dependencies"]) == step_inputs(parents["dependencies"])
    assert spared(layers["untrimmed"]) == [["transformers"]]
    assert any(name.startswith("packages/transformers-") for name in layers["untrimmed"].downloads)


def test_a_companys_pattern_still_trims_the_companys_packages(images, lock):
    images.add("company", 'extends = "cpu"\npython.packages = ["rich"]\ntrim.drop = ["*.md"]')
    images.add("team", 'extends = "company"\npython.packages = ["typer"]')
    layers = layers_of(images.load("team"), stacked(lock, ["rich"], ["typer"]))
    companys = layers_of(images.load("company"), stacked(lock, ["rich"], ["typer"]))
    assert step_inputs(layers["packages"]) == step_inputs(companys["packages"])
    assert spared(layers["packages-2"]) == [["typer"], ["typer"]]
