"""Problems that show only once a device is laid over its parents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.values import conda_name, package_name


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def inconsistencies(spec: Spec) -> Iterator[str]:
    if not spec.vllm.version:
        yield 'vllm.version: is missing. Set it, or start from another device: extends = "cpu".'
    if spec.vllm.source == "base" and not spec.base.image:
        yield 'vllm.source: "base" needs base.image.'
    if not spec.base.image and "python" not in map(conda_name, spec.base.conda):
        yield 'base.conda: names no Python. Add "python 3.12.*", or start from another device: extends = "cpu".'
    if spec.compiles_kernels and not (spec.base.image or spec.base.keep_headers):
        yield 'kernels.instruction_sets: compiling needs base.keep_headers and a compiler: extends = "cpu-native".'
    for name in map(package_name, spec.python.packages):
        if name == "vllm":
            yield "python.packages: vLLM itself is chosen under [vllm]."
        elif matches_any(name, [*spec.python.forbidden, *spec.python.exclude]):
            yield f"python.packages: {name} is kept out of this image by python.forbidden or python.exclude."
