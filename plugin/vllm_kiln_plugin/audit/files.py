"""Checks that files are as the build left them."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from .. import manifest
from ..runtime.check import check_installed
from ..source_patches import record
from .image import PLUGIN, Image, Verdict, judge, listed, matches, noted, same_version

_ENTRY_POINT = ("vllm.platform_plugins", "kiln_portable", "vllm_kiln_plugin.portable:platform")
_STARTUP_LINE = "import vllm_kiln_plugin.startup"


def protected(image: Image) -> Verdict:
    recorded = manifest.protected_packages(image.home)
    patterns = image.spec["python"]["protected"]
    # A device that brings its own vLLM means to replace the base's.
    replaced = "" if image.spec["vllm"].get("source") == "base" else "vllm"
    recorded.pop(replaced, None)
    problems = []
    unlisted = []
    for name in image.versions:
        if name == replaced or not matches(name, patterns) or recorded.get(name, {}).get("files"):
            continue
        if name in recorded and name in image.vendors_own:
            unlisted.append(f"{name} lists no files to compare")
        # A vendor's base may lack a package of its family, and leave it for the build to install.
        elif not image.on_vendor_base or name in image.layers["base"]:
            problems.append(f"{name} is protected, but the base had no files of it")
    patched = set()
    if _has_source_patches(image):
        patched = {os.path.realpath(path) for path in record.patched_files(image.home)}
    for name, package in recorded.items():
        found = image.versions.get(name)
        if found is None or not same_version(found, package["version"]):
            fate = f"replaced by {found}" if found else "removed"
            problems.append(f"{name} {package['version']} was {fate}")
            continue
        changed = _changed_files(image, package["files"], patched)
        if changed:
            problems.append(f"{name} has changed, missing or unreadable files: {listed(changed)}")
    count = sum(len(package["files"]) for package in recorded.values())
    unchanged = f"{count} files of {listed(list(recorded))} are unchanged"
    nothing = "the base has no file of a protected package" if patterns else "the device protects nothing"
    return judge(problems, unchanged if count else nothing, noted(unlisted), saw_anything=count > 0)


def _changed_files(image: Image, hashes: dict[str, str], patched: set[str]) -> list[str]:
    """Those that differ from their recorded hashes, and that no patch accounts for."""
    differing = [path for path in hashes if image.readings.of(path, _sha256, "hash") != hashes[path]]
    unpatched = [path for path in differing if os.path.realpath(path) not in patched]
    if unpatched == differing:
        return differing
    # A patch also writes its files' new hashes into the package's RECORD.
    return [path for path in unpatched if not path.endswith(".dist-info/RECORD")]


def source_patches(image: Image) -> Verdict:
    if not _has_source_patches(image):
        return Verdict("skipped", "the device declares none, and none is recorded")
    results = record.verify(image.home)
    recorded = {result.id for result in results}
    problems = [
        f"{name} is not recorded" for name in image.declared_patches["source"] if name not in recorded
    ]
    problems += [f"{result.id}: {result.detail}" for result in results if result.status == "failed"]
    states = listed([f"{result.id}: {result.status}" for result in results]) or "the device declares none"
    return judge(problems, states, saw_anything=any(result.status != "out-of-range" for result in results))


def runtime_patches(image: Image) -> Verdict:
    declared = image.declared_patches["runtime"]
    if not declared:
        return Verdict("skipped", "the device declares none")
    findings = {finding["id"]: finding for finding in check_installed(image.home)}
    problems = [f"{name} is not installed" for name in declared if name not in findings]
    states = []
    for name, finding in findings.items():
        if finding["fails_build"]:
            status = finding["status"] if finding["in_range"] else "out of range"
            problems.append(f"{name}: {status}: {finding['detail']}")
        state = finding["status"] if finding["in_range"] else "out-of-range"
        states.append(f"{name}: {state}")
    return judge(problems, listed(states), saw_anything=any(found["in_range"] for found in findings.values()))


def plugin(image: Image) -> Verdict:
    distribution = image.installed.get(PLUGIN)
    if distribution is None:
        return Verdict("failed", f"{PLUGIN} is not installed")
    problems = []
    if _ENTRY_POINT not in [(point.group, point.name, point.value) for point in distribution.entry_points]:
        problems.append(f"{PLUGIN} lacks its {_ENTRY_POINT[1]} entry point in {_ENTRY_POINT[0]}")
    hook = Path(str(distribution.locate_file("vllm_kiln_plugin.pth")))
    if not hook.is_file() or _STARTUP_LINE not in hook.read_text().splitlines():
        problems.append(f"{hook} is missing, or lacks the line `{_STARTUP_LINE}`")
    return judge(problems, f"{PLUGIN} {distribution.version}, with its entry point and start-up hook")


def _has_source_patches(image: Image) -> bool:
    """Whether any are declared or recorded. A build with no patches need not write the record."""
    return bool(image.declared_patches["source"]) or (image.home / "source-patches.json").exists()


def _sha256(path: str) -> str | None:
    digest = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:
            while block := file.read(2**20):
                digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()
