"""The tool itself and what it needs, as wheels for a site with no index."""

import base64
import hashlib
import zipfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm_kiln._util import paths
from vllm_kiln._util.files import is_program, source_files
from vllm_kiln._util.platforms import Platform
from vllm_kiln._util.version import __version__
from vllm_kiln.devices.values import read_requirements_file
from vllm_kiln.downloads.packages import Packages, in_parallel
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.errors import UnavailableError
from vllm_kiln.locking.lock_file import BaseContents
from vllm_kiln.locking.python_files import best_wheel, lock_offer, release_files

# The site's Python is not known. Its glibc is taken to be at least that of RHEL 8.
_HOSTS = [BaseContents(python=f"3.{minor}", glibc="2.28", packages={}) for minor in range(10, 15)]
_DEVICES = "vllm_kiln/data/images/"
_ABOUT = f"vllm_kiln-{__version__}.dist-info"
_RECORD = f"{_ABOUT}/RECORD"


class _File(NamedTuple):
    content: bytes
    is_program: bool


def dependency_wheels(platform: Platform, packages: Packages) -> list[LockedFile]:
    pinned = read_requirements_file(paths.REQUIREMENTS, paths.DATA)

    def wheels_of(line: str) -> set[LockedFile]:
        wanted = Requirement(line)
        hosts = [host for host in _HOSTS if _is_needed_on(host, wanted, platform)]
        if not hosts:
            return set()
        name = canonicalize_name(wanted.name)
        version = next(iter(wanted.specifier)).version
        files = release_files(name, version, packages)
        files = [file for file in files if file.sha256 is None or file.sha256 in pinned.hashes[name]]
        offers = {}
        for host in hosts:
            offer = best_wheel(files, host, str(platform))
            if offer:
                offers[offer.file] = offer
        if not offers:
            raise UnavailableError(
                f"No configured index has a wheel of {name} {version} for {platform}, which the tool needs.",
                "Check your Python indexes (docs/reference/settings.md).",
            )
        return {lock_offer(name, version, offer, packages) for offer in offers.values()}

    wheels: list[LockedFile] = []
    for found in in_parallel(wheels_of, pinned.wanted):
        wheels += found
    return sorted(wheels, key=lambda wheel: wheel.file)


def _is_needed_on(host: BaseContents, wanted: Requirement, platform: Platform) -> bool:
    if not wanted.marker:
        return True
    environment = {
        "sys_platform": "linux",
        "platform_machine": platform.machine,
        "python_version": host.python,
        "python_full_version": f"{host.python}.0",
    }
    return wanted.marker.evaluate(environment)


def write_own_wheel(folder: Path, device_files: Mapping[Path, Path]) -> Path:
    """Of the tool's images/ folder, it has only the `device_files`: each path, and the file with its content."""
    files = {name: file for name, file in _own_files(folder).items() if not name.startswith(_DEVICES)}
    for path, content in sorted(device_files.items()):
        name = _DEVICES + path.relative_to(paths.BUILT_IN_DEVICES).as_posix()
        files[name] = _File(content.read_bytes(), is_program(content))
    wheel = folder / f"vllm_kiln-{__version__}-py3-none-any.whl"
    record = ""
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, file in files.items():
            entry = zipfile.ZipInfo(name)
            mode = 0o100755 if file.is_program else 0o100644
            entry.external_attr = mode << 16
            archive.writestr(entry, file.content, zipfile.ZIP_DEFLATED)
            digest = base64.urlsafe_b64encode(hashlib.sha256(file.content).digest()).decode().rstrip("=")
            record += f"{name},sha256={digest},{len(file.content)}\n"
        archive.writestr(zipfile.ZipInfo(_RECORD), f"{record}{_RECORD},,\n")
    return wheel


def _own_files(folder: Path) -> dict[str, _File]:
    """A checkout is built. An installed copy is read."""
    if paths.INSTALLED:
        files = {
            f"vllm_kiln/{name}": _File(path.read_bytes(), is_program(path))
            for name, path in source_files(paths.PACKAGE).items()
        }
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            text = metadata.distribution("vllm-kiln").read_text(name) or ""
            files[f"{_ABOUT}/{name}"] = _File(text.encode(), is_program=False)
        return files

    from hatchling.builders.wheel import WheelBuilder

    (built,) = WheelBuilder(str(paths.DATA)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(built) as archive:
        return {
            entry.filename: _File(archive.read(entry), bool(entry.external_attr >> 16 & 0o100))
            for entry in archive.infolist()
            if entry.filename != _RECORD
        }
