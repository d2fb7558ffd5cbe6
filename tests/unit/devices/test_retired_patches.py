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
