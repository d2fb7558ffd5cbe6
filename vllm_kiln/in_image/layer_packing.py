"""Share a step's files among layers, so that a package that moves changes as few bytes as it can.

A large package gets a layer of its own. A small one goes into one of a fixed number of bins, which a hash of its name
chooses. So a package stays in its bin whatever else comes or goes, with no memory of earlier builds. All that belongs
to no package goes into the last layer.
"""

import csv
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

REST = ""
_LARGE_PACKAGE_BYTES = 40_000_000
# An image has at most 125 layers, and each slows the search for a file.
_MOST_LARGE_PACKAGES = 24
_BYTECODE = re.compile(r"(.*)__pycache__/([^./]+)\.[^/]+\.pyc")


def source_of(path: str) -> str:
    """The Python file that bytecode was made from. Any other path is returned as it is."""
    found = _BYTECODE.fullmatch(path)
    return f"{found[1]}{found[2]}.py" if found else path


def pack(changed: Collection[str], bins: int) -> dict[str, list[str]]:
    """The paths of each layer by its name, in the order of the layers."""
    owners = dict(_owned_files(changed))
    packages = {path: owners.get(source_of(path)) for path in changed}
    weights = Counter[str]()
    for path, package in packages.items():
        if package:
            weights[package] += os.lstat(path).st_size
    largest = weights.most_common(_MOST_LARGE_PACKAGES)
    large = sorted(package for package, weight in largest if weight >= _LARGE_PACKAGE_BYTES)

    layers: dict[str, list[str]] = {name: [] for name in (*large, *map(_bin_name, range(bins)), REST)}
    for path, package in sorted(packages.items()):
        if package in large:
            layers[package].append(path)
        elif package and bins:
            layers[_bin_name(zlib.crc32(package.encode()) % bins)].append(path)
        else:
            layers[REST].append(path)
    return {name: paths for name, paths in layers.items() if paths or name == REST}


def _bin_name(number: int) -> str:
    return f"small packages {number + 1}"


def _owned_files(paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each file with its package. Conda's word comes last and so counts, as its Python packages have a RECORD too."""
    files = sorted(filter(_is_listing, paths))
    for path in files:
        if path.endswith("/RECORD"):
            yield from _files_of_wheel(path)
    for path in files:
        if path.endswith(".json"):
            yield from _files_of_conda_package(path)


def _is_listing(path: str) -> bool:
    return path.endswith(".dist-info/RECORD") or os.path.dirname(path).endswith("/conda-meta")


def _files_of_wheel(record: str) -> Iterator[tuple[str, str]]:
    folder, metadata = os.path.split(os.path.dirname(record))
    package = metadata.partition("-")[0].lower()
    with open(record, newline="", encoding="utf-8", errors="surrogateescape") as rows:
        for row in filter(None, csv.reader(rows)):
            yield os.path.normpath(os.path.join(folder, row[0])), package


def _files_of_conda_package(record: str) -> Iterator[tuple[str, str]]:
    prefix = os.path.dirname(os.path.dirname(record))
    with open(record, "rb") as file:
        document = json.load(file)
    yield record, document["name"]
    for name in document["files"]:
        yield os.path.join(prefix, name), document["name"]
