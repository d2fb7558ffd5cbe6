"""Obey or refuse each of pip's options in a device's requirements files. None is dropped in silence."""

import json

from packaging.utils import canonicalize_name

from vllm_kiln.devices.requirements import Direct, Option, Requirements
from vllm_kiln.devices.values import package_name
from vllm_kiln.downloads.indexes import Indexes
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.site.addresses import without_login
from vllm_kiln.site.settings import Settings

# A wheel is always preferred, and the other checks in this module obey the rest.
_OBEYED = ("--prefer-binary", "--only-binary", "--require-hashes", "--no-index", "--trusted-host")
_REMEDIES = {
    "--no-binary": "Build the wheel yourself with `pip wheel --no-binary`, and list that file in python.packages. "
    "Or remove the option, to take the index's wheel.",
    "--pre": "Remove the option, and name the pre-release in its requirement, as in `tool>=2.0rc1`.",
}
_USUAL_REMEDY = "Remove the option. If a package needs it, build its wheel yourself and list that file."


def check_options(file: Requirements, lock: Lock | None) -> None:
    """These options are no input of a lock, so a fresh lock is checked too."""
    for option in file.options:
        if option.name not in _OBEYED and option.names != {":none:"}:
            remedy = _REMEDIES.get(option.name, _USUAL_REMEDY)
            raise UsageError(f"{option.where}: {option.name} is not supported.", remedy)
        if option.name == "--require-hashes":
            _check_hashes(option, file)
        if option.name == "--only-binary" and lock:
            _check_only_binary(option, lock)


def _check_hashes(option: Option, file: Requirements) -> None:
    for entry in file.wanted:
        if not Direct.of(entry) and package_name(entry) not in file.hashes:
            raise UsageError(
                f"{option.where}: --require-hashes is set, but {entry} has no --hash.",
                "Add its hash, or remove the option. The lock records the hash of every file in either case.",
            )


def _check_only_binary(option: Option, lock: Lock) -> None:
    names = set(map(canonicalize_name, option.names))
    for file in lock.python:
        is_covered = ":all:" in names or file.name in names
        if is_covered and file in lock.index_files and not file.file.endswith(".whl"):
            raise UsageError(
                f"{option.where}: --only-binary is set, but {file.name} {file.version} has no wheel for this image.",
                "Choose a version that has one, or remove the option.",
            )


def check_sources(file: Requirements, settings: Settings) -> None:
    """To go on without an index could put a public package in the place of the team's own."""
    known = {without_login(address) for address in (*settings.python_sources, Indexes.public())}
    for address, where in file.indexes.items():
        if without_login(address) not in known:
            raise UsageError(
                f"{where} names a source of packages that your settings do not have.",
                "Indexes are local settings, so that a lock works with any mirror. Remove the line if you do "
                "not need it. Or add the index to kiln.toml (docs/reference/settings.md):\n"
                f"  [mirrors]\n  extra_python = [{json.dumps(without_login(address))}]",
            )
    for option in file.options:
        if option.name == "--no-index" and not settings.no_index:
            raise _not_a_site_setting(option, "PIP_NO_INDEX=1")
        if option.name == "--trusted-host" and not option.names <= set(settings.insecure_hosts):
            raise _not_a_site_setting(option, "PIP_TRUSTED_HOST")


def _not_a_site_setting(option: Option, variable: str) -> UsageError:
    return UsageError(
        f"{option.where}: {option.name} is a local setting, and this machine does not have it.",
        f"Remove the line, or set {variable} (docs/reference/settings.md).",
    )
