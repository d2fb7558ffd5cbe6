from vllm.utils import make_async

from . import step


def vacc_make_async(*args, **kwargs):
    return make_async(*args, **kwargs)


class VaccSamplerOutput:
    pass


def regist_mock_module():
    step("regist_mock_module")


def patch_torch():
    step("patch_torch")


def patch_vllm(manager):
    step("patch_vllm")
    manager.replacements["vllm.utils", "make_async"] = vacc_make_async


def patch_vllm_v1(manager):
    step("patch_vllm_v1")
    manager.replacements["vllm.v1.outputs", "SamplerOutput"] = VaccSamplerOutput
