"""The kernels that `cuda` compiles on first use, built as the image's user with no network and no GPU."""

import pytest

from support.devices import run_kiln, run_python

pytestmark = pytest.mark.large

IMAGE = "vllm-kiln/cuda:latest"
FLASHINFER = """
import os, subprocess
os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"
from flashinfer.jit.page import gen_page_module
from vllm.utils.flashinfer import has_flashinfer

assert os.getuid() != 0
assert has_flashinfer()
module = gen_page_module()
module.build()
subprocess.run(["/usr/local/cuda/bin/cuobjdump", "--list-elf", module.jit_library_path], check=True)
assert module.load().append_paged_kv_cache
"""
# DeepGEMM's JIT asks the driver for the GPU first. So this gives nvcc the source and the flags that the JIT would,
# for the indexer of DeepSeek's sparse attention.
DEEP_GEMM = """
import subprocess, vllm
from vllm.utils.deep_gemm import _deep_gemm_nvcc_path

open("kernel.cu", "w").write('''
#include <deep_gemm/impls/sm90_fp8_mqa_logits.cuh>
using namespace deep_gemm;
static void instantiate() {
    auto kernel = reinterpret_cast<void*>(&sm90_fp8_mqa_logits<64, 128, 2, 256, 3, 3, 132, 128, 512, float>);
}
''')
flags = ["-std=c++20", "-O3", "--gpu-architecture=sm_90a", "--expt-relaxed-constexpr", "--expt-extended-lambda"]
headers = f"-I{vllm.__path__[0]}/third_party/deep_gemm/include"
subprocess.run([_deep_gemm_nvcc_path(), "kernel.cu", "--cubin", headers, *flags], check=True)
subprocess.run(["/usr/local/cuda/bin/cuobjdump", "--dump-resource-usage", "kernel.cubin"], check=True)
"""
TRY_TOOLKIT = """
from vllm_kiln_plugin.audit.image import Image
from vllm_kiln_plugin.audit.toolkit import try_toolkit
print(*try_toolkit(Image()))
"""


@pytest.fixture(scope="module", autouse=True)
def built():
    run_kiln("--device=cuda", "--locked", "--no-smoke")


def test_flashinfers_jit_builds_links_and_loads_a_module_for_hopper():
    assert "sm_90a.cubin" in run_python(IMAGE, FLASHINFER)


def test_a_kernel_of_deep_gemm_compiles_for_hopper():
    assert "sm90_fp8_mqa_logits" in run_python(IMAGE, DEEP_GEMM)


def test_the_audit_compiles_and_links_a_kernel():
    assert run_python(IMAGE, TRY_TOOLKIT).startswith("passed")


@pytest.mark.parametrize(
    ("removed", "problem"),
    [("nvvm", "cannot compile"), ("lib64/libcudart.so", "-lcudart"), ("lib64/stubs/libcuda.so", "-lcuda:")],
)
def test_the_audit_knows_a_broken_toolkit(removed, problem):
    code = f"import os; os.remove('/usr/local/cuda/{removed}')\n{TRY_TOOLKIT}"
    verdict = run_python(IMAGE, code, user="root")
    assert verdict.startswith("failed")
    assert problem in verdict
