"""Refuse an extra that the user asks for, if it would add nothing to the image. pip and uv only warn of one."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.values import matches_any
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.errors import UnavailableError, UsageError, suggestion
from vllm_kiln.locking.lock_file import BaseContents, Lock, LockInputs
from vllm_kiln.locking.python_files import best_wheel, lock_offer, release_files, source_release
from vllm_kiln.locking.requirements_of_files import requirements_in
from vllm_kiln.locking.vllm_commit import lock_commit_wheel

_EXTRA_IN_MARKER = re.compile(r'extra == "([^"]+)"')
_LIST_THEM = "Remove the extra, and list the packages that you need from it in python.packages."


@dataclass(frozen=True)
class _AskedExtras:
    """The extras that one line of the user's asks of one package."""

    where: str
    package: str
    extras: Collection[str]


def marker_values(platform: str, python: str) -> dict[str, str]:
    return {
        "platform_machine": parse_platform(platform).machine,
        "platform_system": "Linux",
        "sys_platform": "linux",
        "python_version": ".".join(python.split(".")[:2]),
        "python_full_version": python,
    }


def extras_adding(requirement: Requirement) -> set[str]:
    """The extras that bring this one of a package's requirements."""
    return set(map(canonicalize_name, _EXTRA_IN_MARKER.findall(str(requirement.marker))))


def with_implied(extras: Iterable[str], package: str, requirements: Collection[Requirement]) -> set[str]:
    """An extra such as `all` asks for other extras of the same package."""
    own = [line for line in requirements if canonicalize_name(line.name) == package]
    found: set[str] = set(map(canonicalize_name, extras))
    while True:
        implied: set[str] = set()
        for line in own:
            if extras_adding(line) & found:
                implied.update(map(canonicalize_name, line.extras))
        if implied <= found:
            return found
        found |= implied


def vllm_release(inputs: LockInputs, vllm: LockedFile | None, sources: Packages) -> LockedFile:
    """A base or a tree is taken to have the extras of the release on the index."""
    if vllm is None and inputs.vllm_commit:
        vllm = lock_commit_wheel(inputs.vllm_commit, None, inputs.platform, sources)
    if vllm is None:
        files = release_files("vllm", Version(inputs.vllm_version).public, sources)
        vllm = lock_offer("vllm", inputs.vllm_version, source_release(files) or files[0], sources)
    sources.fetch([vllm])
    return vllm


def check_vllm_extras(inputs: LockInputs, vllm: LockedFile | None, sources: Packages) -> None:
    """This needs no lock."""
    if inputs.vllm_extras:
        release = vllm_release(inputs, vllm, sources)
        asked = _AskedExtras("python.packages", "vllm", inputs.vllm_extras)
        _check(asked, release.version, requirements_in(release, sources))


def check_extras(lock: Lock, sources: Packages, own_projects: Collection[str] = ()) -> None:
    """`own_projects` are the origins of the user's own projects, whose requirements the user can correct too."""
    # With no index, only files in the cache can be read. The step that needs another file says so.
    with suppress(UnavailableError):
        check_vllm_extras(lock.inputs, lock.vllm, sources)
    for step in lock.inputs.steps:
        if step.no_deps and step.requirement and Requirement(step.requirement).extras:
            raise UsageError(
                f"steps: {step.requirement} names an extra, but no_deps installs none of its packages.",
                _LIST_THEM,
            )
    for asked in _all_asked_extras(lock, own_projects):
        with suppress(UnavailableError):
            _check_in_lock(asked, lock, sources)


def _all_asked_extras(lock: Lock, own_projects: Collection[str]) -> Iterator[_AskedExtras]:
    inputs = lock.inputs
    values = marker_values(inputs.platform, lock.base.python)

    def in_lines(where: str, lines: Iterable[str], extras: Iterable[str] = ()) -> Iterator[_AskedExtras]:
        for line in map(Requirement, lines):
            applies = (
                not line.marker or line.marker.evaluate(values | {"extra": name}) for name in ("", *extras)
            )
            if line.extras and any(applies):
                yield _AskedExtras(where, canonicalize_name(line.name), line.extras)

    yield from in_lines("python.packages", inputs.packages)
    yield from in_lines("vllm.build_packages", inputs.build_packages)
    yield from in_lines("steps", (step.requirement for step in inputs.steps if step.requirement))
    for wanted, direct in zip(inputs.direct, lock.direct, strict=True):
        name = direct.file.name
        if wanted.extras:
            yield _AskedExtras("python.packages", name, wanted.extras)
        if wanted.origin in own_projects:
            extras = with_implied(wanted.extras, name, list(map(Requirement, direct.requires)))
            yield from in_lines(f"the requirements of {name}", direct.requires, extras)


def _check_in_lock(asked: _AskedExtras, lock: Lock, sources: Packages) -> None:
    for direct in lock.direct:
        if direct.file.name == asked.package:
            _check(asked, direct.file.version, direct.requires)
            return
    files = (*lock.python, *lock.steps, *lock.vllm_build)
    file = next((file for file in files if file.name == asked.package), None)
    if file is None and asked.package == "vllm":
        not_chosen = set(map(canonicalize_name, asked.extras)) - set(lock.inputs.vllm_extras)
        if not_chosen:
            extra = min(not_chosen)
            raise UsageError(
                f"{asked.where}: vllm[{extra}] adds nothing here, because the device chooses vLLM's extras.",
                f'Add "vllm[{extra}]" to python.packages.',
            )
        return
    if file is None and asked.package in lock.base.packages:
        file = _file_like_the_bases(asked, lock.base, lock.inputs, sources)
    if file:
        sources.fetch([file])
        _check(asked, file.version, requirements_in(file, sources))


def _file_like_the_bases(
    asked: _AskedExtras, base: BaseContents, inputs: LockInputs, sources: Packages
) -> LockedFile:
    """The index's file of a package that the base has. The resolver read the extras from that."""
    version = base.packages[asked.package]
    files = sources.releases(asked.package).get(Version(version), [])
    offer = best_wheel(files, base, inputs.platform) or source_release(files)
    if offer is None or matches_any(asked.package, inputs.protected):
        raise UsageError(
            f"{asked.where}: {asked.package} {version} is the base's own build, so its extras cannot be added.",
            _LIST_THEM,
        )
    return lock_offer(asked.package, version, offer, sources)


def _check(asked: _AskedExtras, version: str, requirements: Iterable[str]) -> None:
    """An extra that a package declares and leaves empty, as vLLM does with `flashinfer`, is not counted."""
    real: set[str] = set()
    for line in requirements:
        if "extra" in line:
            real |= extras_adding(Requirement(line))
    unknown = set(map(canonicalize_name, asked.extras)) - real
    if unknown:
        extra = min(unknown)
        raise UsageError(
            f"{asked.where}: {asked.package} {version} has no extra {extra!r} that adds a package."
            f"{suggestion(extra, real)} Its extras are: {', '.join(sorted(real)) or 'none'}.",
            "Correct the extra. Or remove it, and list the packages that you need in python.packages.",
        )
