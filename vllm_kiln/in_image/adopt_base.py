"""Take over somebody else's base: note what it contains, and make `python` the one that has vLLM.

Usage: adopt_base.py PROTECTED_PATTERN...
"""

import importlib.util
import json
import os
import shlex
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from list_contents import BASE_PACKAGES, packages
from probe_base import installed_packages
from record_protected import file_sha256, record_protected

from vllm_kiln_plugin.audit.contents import BASE_CACHES, file_sizes, package_caches

HOME = Path("/opt/kiln")
# vllm-kiln bakes the scripts' variables into the image. After a plain `docker build`, this supplies them.
_LAUNCHER = """#!/bin/bash
[ -n "$KILN_BASE_ENVIRONMENT" ] || . /opt/kiln/base-environment.sh
exec {python} "$@"
"""


def record_editable_sources(record: Path) -> None:
    """An editable install lists only the hook that finds its sources."""
    document = json.loads(record.read_text())
    for name, package in document["packages"].items():
        spec = importlib.util.find_spec(name.replace("-", "_"))
        if not (spec and spec.origin) or os.path.realpath(spec.origin) in package["files"]:
            continue
        for folder in spec.submodule_search_locations or ():
            for path in Path(folder).rglob("*"):
                if path.is_file() and path.suffix != ".pyc":
                    package["files"][str(path.resolve())] = file_sha256(str(path))
    record.write_text(json.dumps(document, sort_keys=True))


def record_caches(record: Path) -> None:
    """The audit fails a cache that the build left, but not one that the base brought. File times cannot tell which."""
    files = {}
    for entries in package_caches(Path("/"), Path(sys.prefix)).values():
        files.update(file_sizes(entries))
    record.write_text(json.dumps({"format": 1, "files": files}, sort_keys=True))


def register_vllm(version: str) -> None:
    """Without a distribution of that name, pip would install PyPI's CUDA build over the vendor's."""
    if not any(metadata.distributions(name="vllm")):
        folder = Path(sysconfig.get_path("purelib"), f"vllm-{version}.dist-info")
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
        (folder / "RECORD").write_text(f"{folder.name}/METADATA,,\n{folder.name}/RECORD,,\n")


if __name__ == "__main__":
    packages_of_base = installed_packages()
    if "vllm" in packages_of_base:
        register_vllm(packages_of_base["vllm"])
    shutil.rmtree(HOME, ignore_errors=True)
    (HOME / "installed").mkdir(parents=True)
    for layer, versions in {"base": packages_of_base, "dependencies": {}, "vllm": {}}.items():
        (HOME / "installed" / f"{layer}.json").write_text(json.dumps({"format": 1, "packages": versions}))
    listed = [[package["kind"], package["name"], package["version"]] for package in packages()]
    BASE_PACKAGES.write_text(json.dumps(sorted(listed)))
    record_caches(HOME / BASE_CACHES)
    record_protected(sys.argv[1:], HOME / "protected.json")
    record_editable_sources(HOME / "protected.json")
    shutil.copyfile(Path(__file__).with_name("base-environment.sh"), HOME / "base-environment.sh")
    (HOME / "bin").mkdir()
    (HOME / "bin/python").write_text(_LAUNCHER.format(python=shlex.quote(sys.executable)))
    (HOME / "bin/python").chmod(0o755)
