"""Packages that compile their kernels on first use, and what keeps vLLM from needing their compiler."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from .contents import package_folders
from .image import Image, matches, same_version
from .toolkit import find_nvcc, runs_on_gpus


class FirstUse(NamedTuple):
    what: str
    package: str
    """As it is imported."""
    stops: str = ""
    """Which servers need it. Empty means all of them, which fails the audit."""
    prebuilt: str = ""
    """The distribution that contains its kernels."""
    switch: str = ""
    """The variable of vLLM's that turns it off when it is 0."""


FIRST_USES = (
    FirstUse(
        "FlashInfer's sampler",
        "flashinfer",
        prebuilt="flashinfer-jit-cache",
        switch="VLLM_USE_FLASHINFER_SAMPLER",
    ),
    FirstUse(
        "FlashInfer's attention",
        "flashinfer",
        stops="the default on Blackwell data-centre cards",
        prebuilt="flashinfer-jit-cache",
    ),
    FirstUse(
        "DeepGEMM",
        "vllm.third_party.deep_gemm",
        stops="the default for FP8 models from Hopper on",
        switch="VLLM_USE_DEEP_GEMM",
    ),
)


def without_compiler(image: Image) -> Iterator[tuple[FirstUse, str]]:
    """Each use that vLLM would reach and the image cannot compile, with its remedies."""
    if not runs_on_gpus(image) or find_nvcc(image):
        return
    for use in FIRST_USES:
        if _is_reached(image, use) and use.prebuilt not in image.installed:
            remedies = ["install nvcc"]
            if use.prebuilt:
                remedies.append(f"add {use.prebuilt}")
            if use.switch:
                remedies.append(f'set {use.switch} = "0" under [env]')
            what = f"{use.what} ({use.stops})" if use.stops else use.what
            yield use, f"{what} compiles on first use, and has no compiler: {', or '.join(remedies)}"


def ignored_kernels(image: Image) -> Iterator[str]:
    """FlashInfer ignores prebuilt kernels of another version, as after an upgrade, and compiles its own."""
    wanted = image.versions.get("flashinfer-python", "").partition("+")[0]
    for name, version in image.versions.items():
        is_prebuilt = matches(name, ("flashinfer-cubin", "flashinfer-jit-cache*"))
        if wanted and is_prebuilt and not same_version(version.partition("+")[0], wanted):
            yield f"FlashInfer {wanted} ignores {name} {version}: give that version in python.packages"


def _is_reached(image: Image, use: FirstUse) -> bool:
    top, *inner = use.package.split(".")
    if not any(folder.joinpath(*inner).is_dir() for folder in package_folders(top, image.search_path)):
        return False
    if not use.switch:
        return True
    if use.switch in image.environment:
        return image.environment[use.switch].strip() != "0"
    # In some releases of vLLM, it is off unless the variable asks for it.
    settings = (folder / "envs.py" for folder in package_folders("vllm", image.search_path))
    off = re.compile(rf"^ +{use.switch}: .* = (False|None)$", re.MULTILINE)
    return not any(file.is_file() and off.search(file.read_text(encoding="utf-8")) for file in settings)
