"""List patches, check them against a release, and export a tree's changes as one."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln._util.user_files import user_path
from vllm_kiln.commands.workspace import AnyPath, Workspace
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.values import built_in_patches, patch_files, patch_id
from vllm_kiln.errors import BuildError, KilnError, UsageError, first_few, suggestion
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.patching.checking import LATEST, Description, PatchCheck, PatchReport, describe
from vllm_kiln.patching.exporting import Export, prepare_export
from vllm_kiln.patching.releases import Releases

_MOST_LISTED = 10


def list_patches(workspace: Workspace, selectors: Sequence[str]) -> list[Description]:
    devices = workspace.devices(selectors)
    users: dict[Path, list[str]] = {}
    if not selectors:  # A built-in patch is listed even if no device uses it.
        for files in built_in_patches().values():
            users.update({file: [] for file in files})
    for device in devices:
        for entry in device.spec.vllm.patches:
            for file in patch_files(entry):
                users.setdefault(file, []).append(device.name)

    described = {patch.file: patch for patch in describe(users)}
    in_doubt = set()
    for patch in described.values():
        if patch.is_guess:
            in_doubt.update(users[Path(patch.file)])
    for device in devices:
        if device.name in in_doubt:
            described |= {patch.file: patch for patch in _describe_against_release(workspace, device)}
    return [replace(patch, devices=users[Path(patch.file)]) for patch in described.values()]


def _describe_against_release(workspace: Workspace, device: Device) -> list[Description]:
    check = PatchCheck(Locker(device, parse_platform(None), workspace.site))
    try:
        return list(check.described())
    except KilnError as error:
        workspace.progress.note(f"{device.name}: a patch's target is not certain. {error.problem}")
        return []


def check_patches(
    workspace: Workspace,
    name: str,
    *,
    vllm: str | None,
    packages: Sequence[str],
    base_image: str | None,
    only: Sequence[str],
    platform: str | None,
) -> PatchReport:
    device = workspace.catalog.one(name)
    ids = [patch_id(entry) for entry in device.spec.vllm.patches]
    for asked in only:
        if asked not in ids:
            problem = f"{device.name} has no patch {asked!r}.{suggestion(asked, ids)}"
            raise UsageError(problem, f"Its patches are: {', '.join(ids) or 'none'}.")
    if base_image == "" or (base_image and packages):
        raise UsageError(
            "--base-image takes an image's name, and no --package: the image decides the versions."
        )
    pins = packages if vllm is None else [f"vllm=={vllm}", *packages]
    versions = chosen_versions(pins)
    check = PatchCheck(Locker(device, parse_platform(platform), workspace.site))
    report = check.against_image(base_image) if base_image else check.against_releases(versions)
    wanted = only or ids
    return report.model_copy(update={"patches": [patch for patch in report.patches if patch.id in wanted]})


def export_patches(
    workspace: Workspace, name: str, *, vllm_source: AnyPath | None, out: AnyPath | None, check: bool
) -> Export:
    device = workspace.catalog.one(name)
    tree = _tracked_tree(device, vllm_source)
    folder = Path(out or device.file.parent / "patches")
    if device.built_in and not out:
        raise UsageError(f"{device.name} is built in, so nothing is written beside it.", "Give --out DIR.")
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.", "Give --out a folder.")
    if device.spec.vllm.commit:
        raise UsageError(
            f"{device.name} is based on a commit, and an export is the difference from a release.",
            f"Write the diff with git: `git diff {device.spec.vllm.commit} -- vllm`.",
        )
    release = Releases(workspace.site).published("vllm", device.spec.vllm.version)
    export = prepare_export(tree, release, folder, workspace.cache)
    if export.not_exportable:
        names = first_few(export.not_exportable, _MOST_LISTED)
        workspace.progress.note(f"Not exportable, being outside vllm/: {names}")
    if check and not export.is_current:
        problem = f"{export.file} does not document {tree}."
        raise BuildError(problem, "Run this without --check, and commit it.")
    export.write()
    return export


def chosen_versions(pins: Iterable[str]) -> dict[str, str]:
    chosen = {}
    for text in pins:
        name, equals, version = text.partition("==")
        name = canonicalize_name(name.strip()).replace("-", "_")
        if not equals or name in chosen:
            raise UsageError(f"--package {text}: give each package once, as in vllm-ascend==0.23.0.")
        try:
            chosen[name] = version if version == LATEST else Version(version).public
        except InvalidVersion:
            problem = f"{version!r} is not a version of {name}."
            raise UsageError(problem, "Give one such as 0.33.0, or `latest`.") from None
    return chosen


def _tracked_tree(device: Device, given: AnyPath | None) -> Path:
    source = given
    if not source and device.spec.vllm.tree:
        source = device.spec.vllm.tree.path
    if not source:
        raise UsageError(
            f"{device.name} is not built from a tracked tree.",
            'Give --vllm-source PATH, or set source = { path = "..." } under [vllm].',
        )
    tree = user_path(Path(source))
    if not os.path.isfile(tree / "vllm" / "__init__.py"):
        raise UsageError(f"{tree} is not a vLLM tree.", "Give the folder that contains setup.py and vllm/.")
    return tree
