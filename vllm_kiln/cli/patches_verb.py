from __future__ import annotations

import argparse
import json
import os
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from vllm_kiln.cli.main import print_error
from vllm_kiln.cli.terminal import Terminal, printable
from vllm_kiln.devices.catalog import Catalog, Device
from vllm_kiln.devices.values import built_in_patches, patch_id
from vllm_kiln.errors import BuildError, KilnError, UsageError, suggestion
from vllm_kiln.patching.checking import LATEST, PatchCheck
from vllm_kiln.patching.descriptions import describe
from vllm_kiln.patching.exporting import Export, prepare_export
from vllm_kiln.patching.releases import Releases
from vllm_kiln.platforms import parse_platform
from vllm_kiln.rendering.layer_files import patch_files
from vllm_kiln.site.settings import activate_site
from vllm_kiln.user_files import user_path

_MOST_LISTED = 10


def run(arguments: argparse.Namespace) -> int:
    devices = Catalog([*arguments.images, *arguments.more_images]).select(arguments.device or ["all"])
    if arguments.action == "list":
        return _list(arguments, devices)
    if len(devices) > 1:
        names = ", ".join(device.name for device in devices)
        raise UsageError(f"patches {arguments.action} takes one device.", f"Run it for each of {names}.")
    return {"check": _check, "export": _export}[arguments.action](arguments, devices[0])


def _list(arguments: argparse.Namespace, devices: list[Device]) -> int:
    users: dict[Path, list[str]] = {}
    if not arguments.device:
        users = {file: [] for files in built_in_patches().values() for file in files}
    for device in devices:
        for file in (file for entry in device.spec.vllm.patches for file in patch_files(entry)):
            users.setdefault(file, []).append(device.name)
    described = {patch.file: patch for patch in describe(users)}
    in_doubt = {name for file, patch in described.items() if patch.is_guess for name in users[Path(file)]}
    for device in (device for device in devices if device.name in in_doubt):
        check = PatchCheck(device, parse_platform(None), activate_site(), terminal := Terminal())
        try:
            described |= {patch.file: patch for patch in check.described()}
        except KilnError as error:
            terminal.note(f"{device.name}: a patch's target is not certain. {error.problem}")
    patches = [{**asdict(patch), "devices": users[Path(file)]} for file, patch in described.items()]
    for patch in patches:
        del patch["is_guess"]
    if arguments.json:
        print(json.dumps({"format": 1, "patches": patches}, indent=2))
    else:
        print("\n\n".join(map(_described, patches)) or "There are no patches.")
    return 0


def _described(patch: dict[str, Any]) -> str:
    facts = {
        "target": "\n".join(patch["targets"]),
        "range": ", ".join(f"{name} {text}" for name, text in patch["versions"].items()) or "any version",
        "reason": textwrap.fill(patch["reason"], 90),
        "remove when": textwrap.fill(patch["remove_when"], 90),
        "upstream": patch["upstream"],
        "devices": ", ".join(patch["devices"]),
    }
    lines = [f"  {label:<13}" + (text or "-").replace("\n", "\n" + " " * 15) for label, text in facts.items()]
    return printable("\n".join([f"{patch['id']} ({patch['kind']} patch)", *lines]))


def _check(arguments: argparse.Namespace, device: Device) -> int:
    ids = [patch_id(entry) for entry in device.spec.vllm.patches]
    for unknown in (name for name in arguments.patch if name not in ids):
        raise UsageError(
            f"{device.name} has no patch {unknown!r}.{suggestion(unknown, ids)}",
            f"Its patches are: {', '.join(ids) or 'none'}.",
        )
    chosen = _chosen_versions(arguments)
    check = PatchCheck(device, parse_platform(arguments.platform), activate_site(), Terminal())
    report = (
        check.against_image(arguments.base_image) if arguments.base_image else check.against_releases(chosen)
    )
    report["patches"] = [found for found in report["patches"] if found["id"] in (arguments.patch or ids)]
    print(json.dumps(report, indent=2) if arguments.json else printable(_findings(report)))
    if failing := [found["id"] for found in report["patches"] if found["fails_build"]]:
        raise BuildError(
            f"A build would fail on {', '.join(failing)}.",
            "Make each fit this release, or take it out of the device (docs/patches.md).",
        )
    return max(map(print_error, check.outages), default=0)


def _chosen_versions(arguments: argparse.Namespace) -> dict[str, str]:
    if arguments.base_image == "" or (arguments.base_image and arguments.package):
        raise UsageError(
            "--base-image takes an image's name, and no --package: the image decides the versions."
        )
    chosen = {} if arguments.vllm is None else {"vllm": arguments.vllm}
    for text in arguments.package:
        name, equals, version = text.partition("==")
        name = canonicalize_name(name.strip()).replace("-", "_")
        if not equals or name in chosen:
            raise UsageError(f"--package {text}: give each package once, as in vllm-ascend==0.23.0.")
        chosen[name] = version
    for name, version in chosen.items():
        try:
            chosen[name] = version if version == LATEST else Version(version).public
        except InvalidVersion:
            raise UsageError(
                f"{version!r} is not a version of {name}.", "Give one such as 0.33.0, or `latest`."
            ) from None
    return chosen


def _findings(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    lines = [f"{report['device']} on {versions or 'an image with none of the packages'}:"]
    for found in report["patches"]:
        remarks = ["out of range"] * (not found["in_range"]) + ["fails the build"] * found["fails_build"]
        status = found["status"] if found["read"] else "not read"
        lines.append(f"  {status:<9} {found['id']}" + (f"  ({'; '.join(remarks)})" if remarks else ""))
        lines += [" " * 14 + line for line in found["detail"].splitlines()]
    return "\n".join(lines if report["patches"] else [*lines, "  It has no patches."])


def _export(arguments: argparse.Namespace, device: Device) -> int:
    tree = _tracked_tree(arguments, device)
    if device.built_in and not arguments.out:
        raise UsageError(f"{device.name} is built in, so nothing is written beside it.", "Give --out DIR.")
    folder: Path = arguments.out or device.file.parent / "patches"
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.", "Give --out a folder.")
    terminal = Terminal()
    release = Releases(activate_site(), terminal).published("vllm", device.spec.vllm.version)
    export = prepare_export(tree, release, folder)
    if others := export.not_exportable:
        more = f" and {len(others) - _MOST_LISTED} more" if len(others) > _MOST_LISTED else ""
        terminal.note(f"Not exportable, being outside vllm/: {', '.join(others[:_MOST_LISTED])}{more}")
    if arguments.check and not export.is_current:
        raise BuildError(
            f"{export.file} does not document {tree}.", "Run this without --check, and commit it."
        )
    export.write()
    print(printable(_exported(export, device, release.version)))
    return 0


def _tracked_tree(arguments: argparse.Namespace, device: Device) -> Path:
    source = device.spec.vllm.tree
    if not arguments.vllm_source and not (source and source.path):
        raise UsageError(
            f"{device.name} is not built from a tracked tree.",
            'Give --vllm-source PATH, or set source = { path = "..." } under [vllm].',
        )
    tree = user_path(arguments.vllm_source or (source.path if source else ""))
    if not os.path.isfile(tree / "vllm" / "__init__.py"):
        raise UsageError(f"{tree} is not a vLLM tree.", "Give the folder that holds setup.py and vllm/.")
    return tree


def _exported(export: Export, device: Device, version: str) -> str:
    if not export.changed:
        kept = f" {export.file} keeps only its header: take it out of any device." if export.content else ""
        return f"The tree's vllm/ is that of vLLM {version}, so there is no diff.{kept}"
    entry = Path(os.path.relpath(user_path(export.file), device.file.parent)).as_posix()
    return "\n".join(
        [
            f"{export.file} is up to date" if export.is_current else f"Wrote {export.file}",
            *(f"  {path}" for path in export.changed),
            f"To build the same files from the {version} release instead of the tree, put under [vllm]:",
            f"patches = [{json.dumps(entry, ensure_ascii=False)}]",
        ]
    )
