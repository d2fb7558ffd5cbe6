"""Checks for what a server would miss only once it runs: a compiler, headers, shared libraries."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .contents import package_folders
from .first_use import ignored_kernels, without_compiler
from .image import Image, Verdict, judge, listed, matches, noted
from .loader import Loader, libraries_among
from .optional_libraries import is_optional
from .packages import added_packages
from .toolkit import try_toolkit

_COMPILERS = ("c++", "g++", "clang++")
_CORE = ("vllm", "torch")
_JUDGED_IN_A_FOREIGN_IMAGE = (*_CORE, "vllm-*", "torch-*")
_REMEDY = "add its package under [system], or list a driver's library in hardware.driver_libraries"


@dataclass
class _Gaps:
    """What is missing. Only `problems` fail the check."""

    problems: list[str] = field(default_factory=list)
    stopping_some_servers: list[str] = field(default_factory=list)
    mounted: set[str] = field(default_factory=set)
    optional: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    rehearsed: list[str] = field(default_factory=list)
    inherited: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        drivers = ", ".join(sorted(self.mounted))
        return [
            noted(self.stopping_some_servers, "some servers will not start"),
            f"the host mounts the driver's {drivers}" if drivers else "",
            noted(self.optional, "optional, and cannot be loaded"),
            noted(self.unjudged, "vLLM may do without these"),
            noted(self.rehearsed, "a rehearsal has no vendor SDK"),
            noted(self.inherited),
        ]


def run_time(image: Image) -> Verdict:
    libraries = {name: libraries_among(file.path for file in files) for name, files in image.files.items()}
    essential = _essential_packages(image)
    added = sorted(name for name in added_packages(image) if libraries[name] and name not in essential)
    for name in essential:
        libraries[name] = sorted({*libraries[name], *libraries_among(_files_on_disk(image, name))})
    loader = Loader(image, (path for paths in libraries.values() for path in paths))

    gaps = _Gaps()
    compiles = image.spec.get("hardware", {}).get("compiles_at_run_time")
    if compiles:
        gaps.problems += _compiler_gaps(image)
    for use, gap in without_compiler(image):
        if use.stops:
            gaps.stopping_some_servers.append(gap)
        else:
            gaps.problems.append(gap)
    toolkit = try_toolkit(image)
    is_the_bases = image.on_vendor_base or image.is_foreign
    if toolkit.status == "failed":
        (gaps.inherited if is_the_bases else gaps.problems).append(toolkit.detail)
    (gaps.unjudged if image.is_foreign else gaps.problems).extend(ignored_kernels(image))
    preloads = re.findall(r"[^:\s]+", image.environment.get("LD_PRELOAD", ""))
    for entry in preloads:
        if loader.find(entry):
            continue
        if _is_drivers(image, entry):
            gaps.mounted.add(entry)
        else:
            gaps.problems.append(
                f"LD_PRELOAD names {entry}, which is missing or is no library for this machine"
            )
    examined = [*essential, *added]
    for name in examined:
        _follow_libraries(image, name, libraries[name], loader, gaps, is_added=name in added)

    count = sum(len(libraries[name]) for name in examined)
    if count:
        summary = f"{count} shared libraries of {listed(examined)} were followed"
    else:
        summary = f"there is no shared library in {listed(examined)}"
    if toolkit.status == "passed":
        summary += f"; {toolkit.detail}"
    return judge(gaps.problems, summary, *gaps.notes(), saw_anything=bool(count or preloads or compiles))


def _follow_libraries(
    image: Image, package: str, libraries: Sequence[str], loader: Loader, gaps: _Gaps, *, is_added: bool
) -> None:
    """Add to `gaps` what those libraries of one package cannot find."""
    is_judged = not image.is_foreign or matches(package, _JUDGED_IN_A_FOREIGN_IMAGE)
    optional = []
    if is_added or (image.is_foreign and is_judged and package not in _CORE):
        optional = _optional_libraries(image, package, libraries, loader)
    gaps.optional += [f"{package}'s {os.path.basename(path)}" for path in optional]
    missing = []
    for library, needed_by in loader.missing(path for path in libraries if path not in optional).items():
        if _is_drivers(image, library):
            gaps.mounted.add(library)
        else:
            missing.append(f"{library} (for {os.path.basename(needed_by)})")
    if not missing:
        return
    gap = f"{package} cannot find {', '.join(missing)}"
    if not is_judged:
        gaps.unjudged.append(gap)
    elif package in image.vendors_own:
        gaps.inherited.append(gap)
    elif image.rehearsal and (package in image.from_steps or is_added):
        gaps.rehearsed.append(gap)
    else:
        gaps.problems.append(f"{gap}: {_REMEDY}" if is_added else gap)


def _is_drivers(image: Image, library: str) -> bool:
    """Whether the library comes with the accelerator's driver, which the host mounts."""
    return matches(os.path.basename(library), image.spec.get("hardware", {}).get("driver_libraries", ()))


def _essential_packages(image: Image) -> list[str]:
    patterns = [*_CORE, *image.spec["python"]["protected"]]
    return [name for name in image.installed if matches(name, patterns) or name in image.from_steps]


def _optional_libraries(image: Image, package: str, libraries: Sequence[str], loader: Loader) -> list[str]:
    """Those of an added package that cannot be loaded, and that it works without."""

    def lacks_a_library(paths: Sequence[str]) -> bool:
        return not all(_is_drivers(image, name) for name in loader.missing(paths))

    if not lacks_a_library(libraries):
        return []
    loadable = list(filter(loader.is_loadable, libraries))
    broken = [path for path in loadable if lacks_a_library([path])]
    if broken == loadable:  # The package has nothing else to fall back on.
        return []
    sources = [(file.name, file.path) for file in image.files[package] if file.name.endswith(".py")]
    return [path for path in broken if is_optional(path, sources, image.readings)]


def _files_on_disk(image: Image, name: str) -> Iterator[str]:
    """An editable install records none of its files, and conda's and vendors' records have holes."""
    declared = (image.installed[name].read_text("top_level.txt") or "").split()
    for package in {*declared, name.replace("-", "_")}:
        for top in package_folders(package, image.search_path):
            if (top / "__init__.py").exists():  # A namespace contains other distributions' files too.
                yield from image.files_under(top)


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
