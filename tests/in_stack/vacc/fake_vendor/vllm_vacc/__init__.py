"""A stand-in for Vastai's package. FAKE_VACC_CALLS_FROM says where it bootstraps, as the real place is unknown."""

import os
import sys

CALLS_FROM = os.environ.get("FAKE_VACC_CALLS_FROM", "register_model")
calls = []


def exec_patching():
    from . import vllm_patch
    from .manager import VllmPatchManager

    calls.append("the vendor's bootstrap")
    vllm_patch.patch_vllm(VllmPatchManager)
    VllmPatchManager.apply_patches()
    sys.modules.pop("vllm.executor.executor_base", None)


def register():
    if CALLS_FROM == "register":
        exec_patching()
    return "vllm_vacc.platform.VaccPlatform"


def register_model():
    if CALLS_FROM == "register_model":
        exec_patching()


def step(name):
    calls.append(name)
    if os.environ.get("FAKE_VACC_FAILS") == name:
        raise OSError("no driver")


if CALLS_FROM == "__init__":
    exec_patching()
