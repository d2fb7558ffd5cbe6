"""Checks of which distributions are installed, read from their metadata."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from .. import manifest
from .image import PLUGIN, Image, Verdict, judge, listed, matches, same_version


def vllm(image: Image) -> Verdict:
    declared = "+".join(filter(None, (image.spec["vllm"]["version"], image.spec["vllm"]["local_version"])))
    found = image.versions.get("vllm")
    accepted = [declared]
    if image.spec["vllm"].get("source", "sdist") != "sdist" and found:
        # Somebody else built it, so the label after + is theirs to choose.
        versions = (image.spec["vllm"]["version"], *image.spec["vllm"].get("base_versions", ()))
        accepted += [version + "".join(found.partition("+")[1:]) for version in versions]
    if found is None or not any(same_version(found, version) for version in accepted):
        return Verdict("failed", f"the device declares vLLM {declared}, but {found or 'none'} is installed")
    return Verdict("passed", f"vLLM {found}")


def locked(image: Image) -> Verdict:
    expected = manifest.locked_packages(image.home)
    problems = [f"{name} {expected[name]} is missing" for name in expected if name not in image.versions]
    for name, copies in image.copies.items():
        version = image.versions[name]
        if name not in expected and name != PLUGIN:
            problems.append(f"{name} {version} is not in the lock")
        elif name in expected and not same_version(version, expected[name]):
            problems.append(f"{name} is {version}, but the lock has {expected[name]}")
        # A copy in a later folder is merely hidden; two in one folder have mixed their files.
        beside = {copy.version for copy in copies if copy.locate_file("") == copies[0].locate_file("")}
        if len(beside) > 1:
            problems.append(f"{name} is installed more than once: {listed(sorted(beside))}")
    return judge(problems, f"{len(expected)} packages are as locked")


def forbidden(image: Image) -> Verdict:
    patterns = image.spec["python"]["forbidden"]
    problems = []
    for name, version in image.versions.items():
        if matches(name, patterns):
            askers = {owner for owner, wanted, _ in _needs(image) if wanted == name}
            problems.append(
                f"{name} {version} is installed, required by {listed(sorted(askers)) or 'nothing'}"
            )
    return judge(
        problems, f"nothing matches {listed(patterns)}" if patterns else "the device forbids nothing"
    )


def requirements(image: Image) -> Verdict:
    problems, left_to_conda = [], []
    for owner, name, requirement in _needs(image):
        if matches(name, image.spec["python"]["exclude"]):
            continue
        found = image.versions.get(name)
        if found is None and (image.installed[owner].read_text("INSTALLER") or "").strip() == "conda":
            # A conda recipe has its own list of dependencies, but ships the metadata written for PyPI.
            left_to_conda.append(f"{name} (for {owner})")
        elif found is None or not _allows(requirement, found):
            problems.append(
                f"{owner} needs {name}{requirement.specifier}, but {found or 'none'} is installed"
            )
    note = f"; conda leaves out {listed(left_to_conda)}" if left_to_conda else ""
    return judge(list(dict.fromkeys(problems)), f"met for {len(image.installed)} packages{note}")


def _allows(requirement: Requirement, version: str) -> bool:
    try:
        return requirement.specifier.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return not requirement.specifier


def _needs(image: Image) -> Iterator[tuple[str, str, Requirement]]:
    """Who requires which package and how, through every extra that some package asks for."""
    pending = [(name, "") for name in image.installed]
    seen = set(pending)
    while pending:
        owner, extra = pending.pop(0)
        for requirement in _declared(image, owner):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            name: str = canonicalize_name(requirement.name)
            yield owner, name, requirement
            if name in image.installed:
                asked = {(name, wanted) for wanted in requirement.extras} - seen
                seen |= asked
                pending += sorted(asked)


def _declared(image: Image, name: str) -> Iterator[Requirement]:
    for line in image.installed[name].requires or ():
        # Old packages hold lines that today's grammar refuses; they state nothing that can be checked.
        with suppress(InvalidRequirement):
            yield Requirement(line)
