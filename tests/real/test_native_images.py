"""vLLM's own C++ kernels, compiled once for both devices."""

from pathlib import Path

import pytest

from support.cpu_wheel import cpu_wheel, served
from support.devices import docker, run_python
from support.engine import build

pytestmark = pytest.mark.large
CPU = Path("/proc/cpuinfo").read_text()
IS_ZEN = "AuthenticAMD" in CPU and "avx512f" in CPU
ATTENTION_RAN = "_C::cpu_attention_with_kv_cache ran 30 times, compiled from torch_bindings.cpp into"
AS_IF = "import torch\nfor name in {}: setattr(torch.cpu, f'_is_{{name}}_supported', lambda: {})\n"
WHEELED = """
extends = "cpu-native"
vllm.source = {{ url = "{}" }}
python.exclude = ["torchaudio", "torchcodec"]
"""
FLOAT32_LINEAR = """
import torch
from vllm.model_executor.layers import utils
layer, x = torch.nn.Linear(8, 8).requires_grad_(False), torch.ones(3, 8)
utils.dispatch_cpu_unquantized_gemm(layer, False)
for linear in (torch.compile(layer.cpu_linear, fullgraph=True), layer.cpu_linear):
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(linear(x, layer.weight, layer.bias), layer(x))
print("mkldnn::_linear_pointwise" in {event.key for event in profile.key_averages()})
"""
ZEN_PREPACKS = """
import os, torch
os.environ["KILN_PLATFORM"] = "zentorch,vllm.platforms.zen_cpu.ZenCpuPlatform"
from vllm.model_executor.layers import utils
def prepacks():
    layer, x = torch.nn.Linear(64, 64).requires_grad_(False), torch.ones(3, 64)
    with torch.profiler.profile() as profile:
        utils.dispatch_cpu_unquantized_gemm(layer, False)
    torch.testing.assert_close(layer.cpu_linear(x, layer.weight, layer.bias), layer(x))
    return any("zentorch_weight_prepack" in event.key for event in profile.key_averages())
by_default = prepacks()
os.environ["VLLM_ZENTORCH_WEIGHT_PREPACK"] = "0"
print(by_default, prepacks())
"""


def proved(images, device):
    _, image = build(images, device, "--locked", "--timeout=1200")
    return image, {check["name"]: check["detail"] for check in image["checks"] if check["status"] == "passed"}


def printed_by(image, code):
    options = ("--rm", "--network=none", "--entrypoint=sh")
    return docker("run", *options, image["id"], "-c", 'python -c "$0" 2>&1', code, check=False)


def test_cpu_native_serves_through_its_compiled_kernels(images):
    image, passed = proved(images, "cpu-native")
    assert image["evidence"] == "cpu"
    assert f"{ATTENTION_RAN} vllm._C_{'AVX512' if 'avx512f' in CPU else 'AVX2'};" in passed["operators"]

    assert run_python(image["id"], FLOAT32_LINEAR).endswith("True")

    with_amx = AS_IF.format(["amx_tile", "avx512_bf16"], True) + "import vllm._custom_ops\n"
    loaded = "print(torch.cpu._is_amx_tile_supported(), hasattr(torch.ops._C, 'cpu_attention_with_kv_cache'))"
    assert run_python(image["id"], with_amx + loaded).endswith("False True")
    too_old = AS_IF.format(["avx2", "avx512", "avx512_bf16"], False) + "import vllm.platforms.cpu"
    assert "has kernels for avx512, avx2, but this CPU offers none" in printed_by(image, too_old)


def test_zen_sends_its_linear_layers_through_zentorch(images):
    image, passed = proved(images, "zen")
    assert (image["evidence"], image["dtype"]) == (("device", "bfloat16") if IS_ZEN else ("cpu", "float32"))
    assert image["platform_class"] == "vllm.platforms.zen_cpu.ZenCpuPlatform"
    assert "zentorch::zentorch_linear_unary ran" in passed["operators"]
    assert run_python(image["id"], ZEN_PREPACKS).endswith("True False")


def test_zen_fails_the_smoke_test_without_zentorch(images):
    images.add(
        "bare-zen", 'extends = "zen"\npython.remove_packages = ["zentorch"]\nsmoke.args = ["--enforce-eager"]'
    )
    output, image = build(images, "bare-zen", expect=5)
    assert image["evidence"] == "none"
    assert ("ZenCpuPlatform" if IS_ZEN else "KILN_PLATFORM needs zentorch") in output


def test_the_amx_library_serves_or_is_refused_by_a_cpu_that_cannot_load_it(images):
    images.add("amx", 'extends = "cpu-native"\nkernels.instruction_sets = ["amx"]')
    if "avx512_bf16" in CPU:
        assert f"{ATTENTION_RAN} vllm._C;" in proved(images, "amx")[1]["operators"]
    else:
        _, image = build(images, "amx", "--locked", "--no-smoke")
        assert "has kernels for amx, but this CPU offers" in printed_by(image, "import vllm.platforms.cpu")


def test_a_wheel_at_an_address_brings_the_kernels(images, tmp_path):
    """vLLM's own CPU wheel is on no index. This one has its requirements, and the kernels compiled above."""
    _, native = build(images, "cpu-native", "--locked", "--no-smoke")
    with served(cpu_wheel(native["id"], tmp_path)) as address:
        images.add("wheeled", WHEELED.format(address))
        _, image = build(images, "wheeled", "--timeout=1200", "--", "--enforce-eager")
    assert "kernels" not in [layer["name"] for layer in image["layers"]]
    assert (image["evidence"], ATTENTION_RAN in str(image["checks"])) == ("cpu", True)
