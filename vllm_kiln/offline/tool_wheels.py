"""The tool itself and what it needs, as wheels for a site with no index."""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm_kiln import __version__
from vllm_kiln._util import paths
from vllm_kiln._util.files import source_files
from vllm_kiln._util.platforms import Platform
from vllm_kiln.devices.values import read_requirements_file
from vllm_kiln.downloads.packages import Packages, in_parallel
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.errors import UnavailableError
from vllm_kiln.locking.lock_file import BaseContents
from vllm_kiln.locking.python_files import best_wheel, lock_offer, release_files

# The site's Python is not known. Its glibc is taken to be at least that of RHEL 8.
_HOSTS = [BaseContents(python=f"3.{minor}", glibc="2.28", packages={}) for minor in range(10, 15)]


def dependency_wheels(platform: Platform, packages: Packages) -> list[LockedFile]:
    pinned = read_requirements_file(paths.REQUIREMENTS, paths.DATA)

    def wheels_of(line: str) -> set[LockedFile]:
        wanted, system = Requirement(line), {"sys_platform": "linux", "platform_machine": platform.machine}
        name, version = canonicalize_name(wanted.name), next(iter(wanted.specifier)).version
        hosts = [
            it
            for it in _HOSTS
            if not wanted.marker
            or wanted.marker.evaluate(
                {**system, "python_version": it.python, "python_full_version": f"{it.python}.0"}
            )
        ]
        files = release_files(name, version, packages) if hosts else []
        files = [it for it in files if it.sha256 in (None, *pinned.hashes[name])]
        offers = {it.file: it for it in (best_wheel(files, host, str(platform)) for host in hosts) if it}
        if hosts and not offers:
            problem = (
                f"No configured index has a wheel of {name} {version} for {platform}, which the tool needs."
            )
            raise UnavailableError(problem, "Check the site's indexes (docs/site-settings.md).")
        return {lock_offer(name, version, offer, packages) for offer in offers.values()}

    return sorted(
        (it for wheels in in_parallel(wheels_of, pinned.wanted) for it in wheels), key=lambda it: it.file
    )


def own_wheel(folder: Path) -> Path:
    """A checkout is built. An installed copy is packed again."""
    if not paths.INSTALLED:
        from hatchling.builders.wheel import WheelBuilder

        return Path(
            next(iter(WheelBuilder(str(paths.DATA)).build(directory=str(folder), versions=["standard"])))
        )
    about, wheel = f"vllm_kiln-{__version__}.dist-info", folder / f"vllm_kiln-{__version__}-py3-none-any.whl"
    files, record = (
        {f"vllm_kiln/{name}": it.read_bytes() for name, it in source_files(paths.PACKAGE).items()},
        "",
    )
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        files[f"{about}/{name}"] = (metadata.distribution("vllm-kiln").read_text(name) or "").encode()
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
            record += f"{name},sha256={digest},{len(content)}\n"
        archive.writestr(f"{about}/RECORD", f"{record}{about}/RECORD,,\n")
    return wheel
