"""A device that stays on an earlier vLLM, whose lock names a built-in patch that has since been deleted."""

import json

import pytest

from vllm_kiln import Kiln, UsageError

PARENT = {"base": {"conda": ["python"]}, "vllm": {"version": "0.30.0", "patches": ["deleted-since"]}}
LOCK = {"inputs": {"vllm_version": "0.30.0"}, "parent": {"device": "cpu", "keys": PARENT}}


def add(images, text):
    images.add("team", f'extends = "cpu"\n{text}', {"linux-amd64.lock": json.dumps(LOCK)})


def test_it_is_not_built_without_that_patch(images):
    add(images, "")
    with pytest.raises(UsageError, match=r'remove_patches = \["deleted-since"]'):
        images.load("team").refuse_lost_patches()


def test_it_can_still_be_planned_for_an_upgrade(images):
    add(images, "")
    assert Kiln(images).plan("team").device.spec.vllm.version == "0.30.0"


def test_the_line_that_the_error_names_settles_it(images):
    add(images, 'vllm.remove_patches = ["deleted-since"]')
    device = images.load("team")
    device.refuse_lost_patches()
    assert device.spec.vllm.patches == []


def test_a_child_may_still_remove_a_patch_that_its_parent_has_lost(images):
    images.add("team", 'extends = "cuda"\nvllm.remove_patches = ["attention-without-nvcc"]')
    assert images.load("team").spec.vllm.patches == images.load("cuda").spec.vllm.patches


def test_a_child_of_another_device_may_not(images):
    images.add("team", 'extends = "cpu"\nvllm.remove_patches = ["attention-without-nvcc"]')
    with pytest.raises(UsageError, match="is not inherited"):
        images.load("team")


def test_a_child_of_cuda_that_the_first_release_locked_keeps_its_switches_and_gets_no_toolkit(images):
    lock = json.dumps({"inputs": {"vllm_version": "0.32.0"}})
    images.add("team", 'extends = "cuda"', {"linux-amd64.lock": lock})
    device = images.load("team")
    assert device.spec.env["VLLM_USE_DEEP_GEMM"] == "0"
    assert device.spec.python.setup_scripts == []
    with pytest.raises(UsageError, match=r'remove_patches = \["attention-without-nvcc"]'):
        device.refuse_lost_patches()
