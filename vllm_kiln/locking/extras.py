"""Warn of an extra that its package does not have. Installers add nothing for it, and still succeed."""

from __future__ import annotations

import email
import re
import tarfile
import zipfile
from contextlib import suppress

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm_kiln.devices.consistency import matches_any
from vllm_kiln.errors import KilnError, suggestion
from vllm_kiln.locking.lock_file import Lock, LockedFile
from vllm_kiln.locking.vllm_requirements import text_in_archive, wheel_metadata
from vllm_kiln.platforms import parse_platform
from vllm_kiln.progress import Progress
from vllm_kiln.site.settings import Site


def warn_of_unknown_extras(lock: Lock, site: Site, progress: Progress) -> None:
    inputs = lock.inputs
    lines = (*inputs.packages, *inputs.build_packages, *(step.requirement for step in inputs.steps))
    for requirement in (Requirement(line) for line in lines if "[" in line):
        # A file that cannot be had is reported by the step that needs it.
        with suppress(KilnError, zipfile.BadZipFile, tarfile.TarError, StopIteration):
            file = _fetched(canonicalize_name(requirement.name), lock, site, progress)
            real = _extras_of(file) if file else None
            if file is None or real is None:
                continue
            for extra in sorted(set(map(canonicalize_name, requirement.extras)) - real):
                progress.note(
                    f"warning: {file.name} {file.version} has no extra {extra!r}, so it adds nothing."
                    f"{suggestion(extra, real)} Its extras are: {', '.join(sorted(real)) or 'none'}."
                )


def _fetched(name: str, lock: Lock, site: Site, progress: Progress) -> LockedFile | None:
    from vllm_kiln.downloads.package_sources import PackageSources
    from vllm_kiln.locking import python_files

    sources, version = PackageSources(site), lock.base.packages.get(name)
    file = next((file for file in (*lock.python, *lock.steps, *lock.vllm_build) if file.name == name), None)
    # The base has it, so its wheel stands in. A protected one, such as torch, is too large to fetch for this.
    if file is None and version and not matches_any(name, lock.inputs.protected):
        offers = python_files.release_files(name, version, sources)
        wheel = python_files.best_wheel(offers, lock.base, parse_platform(lock.inputs.platform))
        file = python_files.lock_offer(name, version, wheel, sources)
    if file:
        sources.fetch([file], progress)
    return file


def _extras_of(file: LockedFile) -> set[str] | None:
    """None for a source release that does not say, since its `setup.py` may still have some."""
    from vllm_kiln.downloads import store

    path, is_wheel = store.stored_path(file.sha256), file.file.endswith(".whl")
    if is_wheel:
        metadata = wheel_metadata(path)
    else:
        with tarfile.open(path) as release:
            metadata = email.message_from_string(text_in_archive(release, file.file, "PKG-INFO") or "")
    needs = " ".join(metadata.get_all("Requires-Dist", []))
    names = [*metadata.get_all("Provides-Extra", []), *re.findall(r"""extra == ["']([\w.-]+)""", needs)]
    return set(map(canonicalize_name, names)) if names or is_wheel else None
