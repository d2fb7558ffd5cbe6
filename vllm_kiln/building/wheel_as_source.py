"""Make a source archive of a vLLM wheel's Python code, for a release that was published without one."""

import io
import re
import tarfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

_COMPILED = re.compile(r"\.so(\.[\d.]+)?$")
# This setup.py takes its version as vLLM's own setup.py does.
_SETUP = """\
import os
from setuptools import find_namespace_packages, setup

setup(
    name="vllm",
    version=os.environ["VLLM_VERSION_OVERRIDE"],
    packages=find_namespace_packages(include=["vllm", "vllm.*"]),
    package_data={{"": ["*"]}},
    install_requires={requirements!r},
    entry_points={entry_points!r},
)
"""


def write_as_source(wheel: Path, requirements: Sequence[str], target: Path) -> None:
    with zipfile.ZipFile(wheel) as built, tarfile.open(target, "w:gz", compresslevel=1) as source:

        def add(name: str, content: bytes) -> None:
            entry = tarfile.TarInfo(f"vllm/{name}")
            entry.size = len(content)
            entry.mtime = 1_000_000_000
            source.addfile(entry, io.BytesIO(content))

        entry_points = ""
        for name in built.namelist():
            if name.endswith("/"):
                continue
            if name.startswith("vllm/") and not _COMPILED.search(name):
                add(name, built.read(name))
            elif name.endswith(".dist-info/entry_points.txt"):
                entry_points = built.read(name).decode()
            elif re.search(r"\.dist-info/(licenses/)?LICENSE$", name):
                add("LICENSE", built.read(name))
        add("setup.py", _SETUP.format(requirements=list(requirements), entry_points=entry_points).encode())
