"""Checks of which distributions are installed, read from their metadata."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from .. import manifest
from .image import PLUGIN, Image, Verdict, judge, listed, matches, noted, same_version


def vllm(image: Image) -> Verdict:
    spec = image.spec["vllm"]
    declared = spec["version"]
    if spec["local_version"]:
        declared += f"+{spec['local_version']}"
    found = image.versions.get("vllm")
    accepted = [declared, declared + _own_label(image)]
    if spec.get("source", "sdist") != "sdist" and found:
        # Somebody else built it, so the label after + is theirs to choose.
        _, plus, label = found.partition("+")
        versions = (spec["version"], *spec.get("base_versions", ()))
        accepted += [version + plus + label for version in versions]
    if found is None or not any(same_version(found, version) for version in accepted):
        return Verdict("failed", f"the device declares vLLM {declared}, but {found or 'none'} is installed")
    return Verdict("passed", f"vLLM {found}")


def _own_label(image: Image) -> str:
    """Built with no kernels, vLLM 0.6 adds this to its version, and lists CUDA's requirements as its own."""
    vllm = image.spec["vllm"]
    label = ".empty" if vllm["local_version"] else "+empty"
    is_empty = vllm.get("build_env", {}).get("VLLM_TARGET_DEVICE") == "empty"
    return label if is_empty and image.versions.get("vllm", "").endswith(label) else ""


def locked(image: Image) -> Verdict:
    expected = manifest.locked_packages(image.home)
    problems = [f"{name} {expected[name]} is missing" for name in expected if name not in image.versions]
    inherited: list[str] = []
    for name, copies in image.copies.items():
        version = image.versions[name]
        # A copy in a later folder is merely hidden; two in one folder have mixed their files.
        beside = {copy.version for copy in copies if copy.locate_file("") == copies[0].locate_file("")}
        came_mixed = len(beside) > 1 and name in image.vendors_own
        if name not in expected and name != PLUGIN:
            problems.append(f"{name} {version} is not in the lock")
        elif name in expected and not same_version(version, expected[name]) and not came_mixed:
            problems.append(f"{name} is {version}, but the lock has {expected[name]}")
        if len(beside) > 1:
            found = inherited if came_mixed else problems
            found.append(f"{name} is installed more than once: {listed(sorted(beside))}")
    as_locked = f"{len(expected)} packages are as locked" if expected else "the build recorded no package"
    return judge(problems, as_locked, noted(inherited), saw_anything=bool(expected))


def forbidden(image: Image) -> Verdict:
    patterns = image.spec["python"]["forbidden"]
    problems = []
    inherited = []
    for name, version in image.versions.items():
        if matches(name, patterns) and name in image.vendors_own:
            inherited.append(f"{name} {version}")
        elif matches(name, patterns):
            askers = {owner for owner, wanted, _ in _needs(image, image.installed) if wanted == name}
            problems.append(
                f"{name} {version} is installed, required by {listed(sorted(askers)) or 'nothing'}"
            )
    clean = f"nothing {'added ' if inherited else ''}matches {listed(patterns)}"
    return judge(
        problems,
        clean if patterns else "the device forbids nothing",
        noted(inherited),
        saw_anything=bool(patterns),
    )


def requirements(image: Image) -> Verdict:
    problems = []
    declared = []
    inherited = []
    left_to_conda = []
    unmet_in_base = _unmet_in_base(image)
    needs = dict.fromkeys(_needs(image, image.installed))
    overriding = _overriding_packages(image, [(owner, name) for owner, name, _ in needs])
    for owner, name, requirement in needs:
        found = image.versions.get(name)
        if found is not None and _allows(requirement, found):
            continue
        # Conda's CPU builds lack the label that they have on PyTorch's own index.
        if found is not None and _is_condas(image, name) and _allows(requirement, f"{found}+cpu"):
            continue
        unmet = f"needs {name}{requirement.specifier}, but {found or 'none'} is installed"
        gives_way = bool(found) and name in overriding and owner not in overriding
        if gives_way or _is_declared_conflict(image, owner, name):
            declared.append(f"{owner} {image.versions[owner]} {unmet}")
        elif matches(name, image.spec["python"]["exclude"]) or (
            owner == "vllm" and _is_for_cuda(image, name)
        ):
            continue
        elif (owner, requirement) in unmet_in_base:
            inherited.append(f"{owner} {unmet}")
        elif found is None and _is_condas(image, owner):
            # A conda recipe has its own list of dependencies, but ships the metadata written for PyPI.
            left_to_conda.append(f"{name} (for {owner})")
        else:
            problems.append(f"{owner} {unmet}")
    met = f"{'checked' if declared or inherited else 'met'} for {len(image.installed)} packages"
    return judge(
        problems,
        met if needs else "no package requires another",
        f"declared conflicts: {'; '.join(declared)}" if declared else "",
        f"conda leaves out {listed(left_to_conda)}" if left_to_conda else "",
        noted(inherited),
        saw_anything=bool(needs),
    )


def added_packages(image: Image) -> set[str]:
    """Those that the device names, and all else that the build installed and vLLM does not require."""
    installed = image.recorded_outside("base")
    entries = image.spec["python"].get("packages", ())
    named = {canonicalize_name(re.split(r"[^\w.-]", entry)[0]) for entry in entries}
    return ((installed - _required_by_vllm(image)) | named) & image.installed.keys()


def _required_by_vllm(image: Image) -> set[str]:
    family = {"vllm"} & image.installed.keys()
    while True:
        required = {name for _, name, _ in _needs(image, family)} & image.installed.keys()
        if required <= family:
            return family
        family |= required


def _is_for_cuda(image: Image, name: str) -> bool:
    return bool(_own_label(image)) and not any(name in packages for packages in image.layers.values())


def _is_condas(image: Image, name: str) -> bool:
    return (image.installed[name].read_text("INSTALLER") or "").strip() == "conda"


def _is_declared_conflict(image: Image, owner: str, name: str) -> bool:
    for conflict in image.spec["python"].get("conflicts", ()):
        asker, wanted = conflict.split(" needs ")
        if canonicalize_name(asker) == owner and matches(name, [canonicalize_name(wanted)]):
            return True
    return False


def _overriding_packages(image: Image, needs: list[tuple[str, str]]) -> set[str]:
    """What the device pins and declares as a conflict, and all that this needs. Other packages give way to those."""
    python = image.spec["python"]
    pinned: set[str] = set()
    for entry in python.get("packages", ()):
        pin = re.match(r"[\w.-]+(?=(\[.*])?[=<>!~])", entry)
        if pin:
            pinned.add(canonicalize_name(pin[0]))
    declared = {
        canonicalize_name(conflict.partition(" needs ")[2]) for conflict in python.get("conflicts", ())
    }
    family = pinned & declared
    while True:
        needed = {name for owner, name in needs if owner in family}
        if needed <= family:
            return family
        family |= needed


def _unmet_in_base(image: Image) -> set[tuple[str, Requirement]]:
    unmet = set()
    for owner, name, requirement in _needs(image, image.vendors_own):
        in_base = image.layers["base"].get(name)
        if in_base is None or not _allows(requirement, in_base):
            unmet.add((owner, requirement))
    return unmet


def _allows(requirement: Requirement, version: str) -> bool:
    try:
        return requirement.specifier.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return not requirement.specifier


def _needs(image: Image, among: Iterable[str]) -> Iterator[tuple[str, str, Requirement]]:
    """Which of these packages requires what, through every extra that one of them asks for."""
    owners = set(among)
    pending = [(name, "") for name in sorted(owners)]
    seen = set(pending)
    while pending:
        owner, extra = pending.pop(0)
        for line in image.installed[owner].requires or ():
            requirement = _requirement(line, extra)
            if requirement is None:
                continue
            name: str = canonicalize_name(requirement.name)
            yield owner, name, requirement
            if name in owners:
                asked = {(name, wanted) for wanted in requirement.extras} - seen
                seen |= asked
                pending += sorted(asked)


@cache
def _requirement(line: str, extra: str) -> Requirement | None:
    """None if the line does not apply to this machine and that extra. Parsing is slow, and each line is met often."""
    try:
        requirement = Requirement(line)
    except (
        InvalidRequirement
    ):  # Old packages have lines that today's grammar refuses. Those cannot be checked.
        return None
    if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
        return None
    return requirement
