"""vLLM's own C++ kernels, compiled once for both devices."""

from pathlib import Path

import pytest

from support.devices import docker, run_python
from support.engine import build

pytestmark = pytest.mark.large
CPU = Path("/proc/cpuinfo").read_text()
IS_ZEN = "AuthenticAMD" in CPU and "avx512f" in CPU
AS_IF = "import torch\nfor name in {}: setattr(torch.cpu, f'_is_{{name}}_supported', lambda: {})\n"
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


def proved(images, device):
    _, image = build(images, device, "--locked", "--timeout=1200")
    return image, {check["name"]: check["detail"] for check in image["checks"] if check["status"] == "passed"}


def test_cpu_native_serves_through_its_compiled_kernels(images):
    image, passed = proved(images, "cpu-native")
    assert image["evidence"] == "cpu"
    assert (
        "_C::cpu_attention_with_kv_cache ran 30 times, compiled from torch_bindings.cpp"
        in passed["operators"]
    )

    assert run_python(image["id"], FLOAT32_LINEAR).endswith("True")

    with_amx = AS_IF.format(["amx_tile", "avx512_bf16"], True) + "import vllm._custom_ops\n"
    loaded = "print(torch.cpu._is_amx_tile_supported(), hasattr(torch.ops._C, 'cpu_attention_with_kv_cache'))"
    assert run_python(image["id"], with_amx + loaded).endswith("False True")
    too_old = AS_IF.format(["avx2", "avx512", "avx512_bf16"], False) + "import vllm.platforms.cpu"
    command = (
        "run",
        "--rm",
        "--network=none",
        "--entrypoint=sh",
        image["id"],
        "-c",
        'python -c "$0" 2>&1',
        too_old,
    )
    assert "has kernels for avx512, avx2, but this CPU offers none" in docker(*command, check=False)


def test_zen_sends_its_linear_layers_through_zentorch(images):
    image, passed = proved(images, "zen")
    assert (image["evidence"], image["dtype"]) == (("device", "bfloat16") if IS_ZEN else ("cpu", "float32"))
    assert image["platform_class"] == "vllm.platforms.zen_cpu.ZenCpuPlatform"
    assert "zentorch::zentorch_linear_unary ran" in passed["operators"]
