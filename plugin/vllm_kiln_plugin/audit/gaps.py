"""Checks for what a server would miss only once it runs: a compiler, headers, shared libraries."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence

from .contents import package_folders
from .first_use import without_compiler
from .image import Image, Verdict, judge, listed, matches, noted
from .loader import Loader, libraries_among
from .optional_libraries import is_optional
from .packages import added_packages

_COMPILERS = ("c++", "g++", "clang++")
_CORE = ("vllm", "torch")
_JUDGED_IN_A_FOREIGN_IMAGE = (*_CORE, "vllm-*", "torch-*")
_REMEDY = "add its package under [system], or list a driver's library in hardware.driver_libraries"


def run_time(image: Image) -> Verdict:
    hardware = image.spec.get("hardware", {})
    drivers = hardware.get("driver_libraries", ())
    libraries = {name: libraries_among(file.path for file in files) for name, files in image.files.items()}
    essential = _essential_packages(image)
    added = sorted(name for name in added_packages(image) if libraries[name] and name not in essential)
    examined = [*essential, *added]
    for name in essential:
        libraries[name] = sorted({*libraries[name], *libraries_among(_files_on_disk(image, name))})
    loader = Loader(image, (path for paths in libraries.values() for path in paths))
    problems = list(_compiler_gaps(image)) if hardware.get("compiles_at_run_time") else []
    mounted: set[str] = set()
    inherited: list[str] = []
    rehearsed: list[str] = []
    limits: list[str] = []
    for use, gap in without_compiler(image):
        (limits if use.stops else problems).append(gap)
    preloads = re.findall(r"[^:\s]+", image.environment.get("LD_PRELOAD", ""))
    for entry in preloads:
        if loader.find(entry):
            continue
        if matches(os.path.basename(entry), drivers):
            mounted.add(entry)
        else:
            problems.append(f"LD_PRELOAD names {entry}, which is missing or is no library for this machine")
    optional: list[str] = []
    unjudged: list[str] = []
    for name in examined:
        is_judged = not image.is_lent or matches(name, _JUDGED_IN_A_FOREIGN_IMAGE)
        may_be_optional = name in added or (image.is_lent and is_judged and name not in _CORE)
        unused = _optional_libraries(image, name, libraries[name], loader) if may_be_optional else []
        optional += [f"{name}'s {os.path.basename(path)}" for path in unused]
        missing = loader.missing(path for path in libraries[name] if path not in unused)
        mounted |= {library for library in missing if matches(os.path.basename(library), drivers)}
        gaps = [f"{lib} (for {os.path.basename(by)})" for lib, by in missing.items() if lib not in mounted]
        if not gaps:
            continue
        gap = f"{name} cannot find {', '.join(gaps)}"
        if not is_judged:
            unjudged.append(gap)
        elif name in image.vendors_own:
            inherited.append(gap)
        elif image.rehearsal and (name in image.from_steps or name in added):
            rehearsed.append(gap)
        else:
            problems.append(f"{gap}: {_REMEDY}" if name in added else gap)
    count = sum(len(libraries[name]) for name in examined)
    return judge(
        problems,
        f"{count} shared libraries of {listed(examined)} were followed"
        if count
        else f"there is no shared library in {listed(examined)}",
        noted(limits, "some servers will not start"),
        f"the host mounts the driver's {', '.join(sorted(mounted))}" if mounted else "",
        noted(optional, "optional, and cannot be loaded"),
        noted(unjudged, "vLLM may do without these"),
        noted(rehearsed, "a rehearsal has no vendor SDK"),
        noted(inherited),
        saw_anything=bool(count or preloads or hardware.get("compiles_at_run_time")),
    )


def _essential_packages(image: Image) -> list[str]:
    patterns = [*_CORE, *image.spec["python"]["protected"]]
    return [name for name in image.installed if matches(name, patterns) or name in image.from_steps]


def _optional_libraries(image: Image, package: str, libraries: Sequence[str], loader: Loader) -> list[str]:
    """Those of an added package that cannot be loaded, and that it works without."""
    drivers = image.spec.get("hardware", {}).get("driver_libraries", ())
    lacking = loader.missing(libraries)
    if all(matches(os.path.basename(name), drivers) for name in lacking):
        return []
    loadable = list(filter(loader.is_loadable, libraries))
    broken = [
        path
        for path in loadable
        if not all(matches(os.path.basename(name), drivers) for name in loader.missing([path]))
    ]
    if broken == loadable:  # The package has nothing else to fall back on.
        return []
    sources = [(file.name, file.path) for file in image.files[package] if file.name.endswith(".py")]
    return [path for path in broken if is_optional(path, sources, image.readings)]


def _files_on_disk(image: Image, name: str) -> Iterator[str]:
    """An editable install records none of its files, and conda's and vendors' records have holes."""
    declared = (image.installed[name].read_text("top_level.txt") or "").split()
    for package in {*declared, name.replace("-", "_")}:
        for top in package_folders(package, image.search_path):
            # A namespace holds other distributions' files too.
            yield from image.files_under(top) if (top / "__init__.py").exists() else ()


def _compiler_gaps(image: Image) -> Iterator[str]:
    chosen = image.environment.get("CXX", "").split()[:1]
    compilers = chosen or _COMPILERS
    if not any(shutil.which(compiler, path=image.environment.get("PATH", "")) for compiler in compilers):
        yield (
            f"the device compiles at run time, but has no C++ compiler ({', '.join(compilers)}): "
            "add one under [system]"
        )
    if not (image.headers / "Python.h").is_file():
        yield (
            f"the device compiles at run time, but {image.headers}/Python.h is missing: "
            "set base.keep_headers, or add Python's headers under [system]"
        )
