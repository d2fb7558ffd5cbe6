"""Print, as a JSON list, what shows that an image was made for an accelerator. It imports none of the image."""

import glob
import importlib.util
import json
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

# torch/version.py has a line such as `cuda: Optional[str] = '12.8'`, with None in a build for the CPU.
TOOLKIT_OF_TORCH = re.compile(r"""^(cuda|hip|xpu)\b[^=\n]*= *['"]([^'"]+)""", re.MULTILINE)
ACCELERATOR_LABEL = re.compile(r"\+.*(cu\d|cuda|rocm|xpu|\bnv\d)")
RUNTIME_PACKAGE = re.compile(
    r"nvidia[-_](cuda[-_]runtime|cublas|cudnn).*|rocm[-_]sdk.*|(torch|vllm)[-_](npu|mlu|musa|vacc)"
)
PLUGIN_GROUPS = ("vllm.platform_plugins", "torch.backends")
LIBRARIES = (
    "/usr/local/cuda*/lib*/libcudart.so*",
    "/usr/lib/*/libcudart.so*",
    "/opt/rocm*/lib/libamdhip64.so*",
    "/usr/lib/*/libamdhip64.so*",
)
VARIABLES = (
    *("CUDA_VERSION", "CUDA_HOME", "NVIDIA_REQUIRE_CUDA", "NVIDIA_VISIBLE_DEVICES"),
    *("ROCM_PATH", "ROCM_HOME", "ROCM_VERSION", "PYTORCH_ROCM_ARCH"),
    *("ASCEND_TOOLKIT_HOME", "ASCEND_HOME_PATH", "NEUWARE_HOME", "MUSA_HOME", "MACA_PATH", "HABANA_LOGS"),
)
SWITCHED_OFF = ("", "none", "void")


def signs_in_torch() -> Iterator[str]:
    spec = importlib.util.find_spec("torch")
    if spec and spec.origin:
        file = Path(spec.origin).with_name("version.py")
        text = file.read_text(errors="replace") if file.is_file() else ""
        for toolkit, version in TOOLKIT_OF_TORCH.findall(text):
            yield f"its torch was built with {toolkit} {version}"


def signs_in_packages() -> Iterator[str]:
    for package in metadata.distributions():
        name = (package.metadata["Name"] or "").lower()
        is_accelerated_build = name in ("torch", "vllm") and ACCELERATOR_LABEL.search(package.version)
        if is_accelerated_build or RUNTIME_PACKAGE.fullmatch(name):
            yield f"it has {name} {package.version}"
        for entry in package.entry_points:
            if entry.group in PLUGIN_GROUPS and not entry.value.startswith("vllm_kiln_plugin."):
                yield f"{name} adds the platform {entry.name}"


def signs_in_system() -> Iterator[str]:
    for pattern in LIBRARIES:
        paths = glob.glob(pattern)
        if paths:
            yield f"it has {min(paths)}"
    for name in VARIABLES:
        if os.environ.get(name, "") not in SWITCHED_OFF:
            yield f"it sets {name}"


if __name__ == "__main__":
    print("\n" + json.dumps([*signs_in_torch(), *signs_in_packages(), *signs_in_system()]))
