"""Packages that compile their kernels on first use, and what keeps vLLM from needing their compiler."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from ..source_patches import record
from .contents import package_folders
from .image import Image


class Compiler(NamedTuple):
    program: str
    home_variables: tuple[str, ...]
    default_home: str


class FirstUse(NamedTuple):
    what: str
    package: str
    """As it is imported."""
    compiler: Compiler
    stops: str = ""
    """Which servers need it. Empty means all of them, which fails the audit."""
    prebuilt: str = ""
    """The distribution that contains its kernels."""
    switch: str = ""
    """The variable of vLLM's that turns it off when it is 0."""
    patch: str = ""
    """The source patch that makes vLLM choose something else."""


_NVCC = Compiler("nvcc", ("CUDA_HOME", "CUDA_PATH"), "usr/local/cuda")
FIRST_USES = (
    FirstUse(
        "FlashInfer's sampler",
        "flashinfer",
        _NVCC,
        prebuilt="flashinfer-jit-cache",
        switch="VLLM_USE_FLASHINFER_SAMPLER",
    ),
    FirstUse(
        "FlashInfer's attention",
        "flashinfer",
        _NVCC,
        stops="the default on Blackwell data-centre cards",
        prebuilt="flashinfer-jit-cache",
        patch="attention-without-nvcc",
    ),
    FirstUse(
        "DeepGEMM",
        "vllm.third_party.deep_gemm",
        _NVCC,
        stops="the default for FP8 models from Hopper on",
        switch="VLLM_USE_DEEP_GEMM",
    ),
)


def without_compiler(image: Image) -> Iterator[tuple[FirstUse, str]]:
    """Each use that vLLM would reach and the image cannot compile, with its remedies."""
    if image.spec["serve"].get("portable") or not image.spec.get("hardware", {}).get("gpus"):
        return
    for use in FIRST_USES:
        if _is_reached(image, use) and use.prebuilt not in image.installed and not _has(image, use.compiler):
            remedies = [f"install {use.compiler.program}"]
            if use.prebuilt:
                remedies.append(f"add {use.prebuilt}")
            if use.switch:
                remedies.append(f'set {use.switch} = "0" under [env]')
            what = f"{use.what} ({use.stops})" if use.stops else use.what
            yield use, f"{what} compiles on first use, and has no compiler: {', or '.join(remedies)}"


def _is_reached(image: Image, use: FirstUse) -> bool:
    top, *inner = use.package.split(".")
    if not any(folder.joinpath(*inner).is_dir() for folder in package_folders(top, image.search_path)):
        return False
    if use.patch:
        entries = record.read_record(image.home)
        in_effect = {entry.id for entry in entries if entry.status in ("applied", "upstream")}
        return use.patch not in in_effect
    if use.switch in image.environment:
        return image.environment[use.switch].strip() != "0"
    # In some releases of vLLM, it is off unless the variable asks for it.
    settings = (folder / "envs.py" for folder in package_folders("vllm", image.search_path))
    off = re.compile(rf"^ +{use.switch}: .* = (False|None)$", re.MULTILINE)
    return not any(file.is_file() and off.search(file.read_text(encoding="utf-8")) for file in settings)


def _has(image: Image, compiler: Compiler) -> bool:
    """These packages look no further. The copy in NVIDIA's wheel is in none of the places."""
    homes = (image.environment.get(name) for name in compiler.home_variables)
    home = next(filter(None, homes), "")
    if home:
        folders = [os.path.join(home, "bin")]
    else:
        folders = [image.environment.get("PATH", ""), str(image.root / compiler.default_home / "bin")]
    return shutil.which(compiler.program, path=os.pathsep.join(filter(None, folders))) is not None
