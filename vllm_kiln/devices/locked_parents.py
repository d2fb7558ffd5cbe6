"""Keep a user's locked device on what its built-in parent was when it was locked."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vllm_kiln._util import paths
from vllm_kiln._util.tables import Frozen, Record, first_problem
from vllm_kiln._util.user_files import read_text
from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.values import built_in_patches, patch_id
from vllm_kiln.errors import UsageError

# What a built-in device brings with its vLLM release.
_RELEASE_KEYS = ("base", "vllm", "kernels", "python", "steps", "env")
# The built-in devices as they were before locks recorded them. It never changes.
_FIRST_RELEASE = "first-release.json"


class BuiltInParent(Frozen):
    """A built-in device, as the lock of a user's device remembers it."""

    device: str
    keys: dict[str, Any]
    """As in a device file that lies in the folder of the built-in devices."""
    has_pins: bool = False
    """It named versions that the release now decides. They are among the lock's inputs, so they stay."""

    @classmethod
    def of(cls, device: str, spec: Spec) -> "BuiltInParent":
        keys = spec.model_dump(mode="json", include=set(_RELEASE_KEYS), exclude_defaults=True)
        for table, key in (("vllm", "remove_patches"), ("python", "remove_packages")):
            keys.get(table, {}).pop(key, None)
        return cls(device=device, keys=_with_relative_paths(keys))

    @property
    def version(self) -> str:
        return str(self.keys.get("vllm", {}).get("version", ""))

    @property
    def retired_patches(self) -> list[str]:
        """The patches that it had then, and that this vllm-kiln no longer ships."""
        listed = self.keys.get("vllm", {}).get("patches", [])
        return [entry for entry in listed if not _is_shipped(entry)]

    def laid_over(self, today: Spec) -> Spec:
        """While the parent stays on its release, the device still gets that parent's new fixes."""
        vllm = self.keys.get("vllm", {})
        patches = [entry for entry in vllm.get("patches", []) if entry not in self.retired_patches]
        keys = {**self.keys, "vllm": {**vllm, "patches": patches}}
        then = Spec.model_validate(keys, context={"folder": paths.BUILT_IN_DEVICES})
        if self.version != today.vllm.version:
            return today.model_copy(update={key: getattr(then, key) for key in _RELEASE_KEYS})
        base = today.base.model_copy(update={"conda": then.base.conda})
        return today.model_copy(update={"base": base, "python": then.python})


class Retired(Frozen):
    """What a built-in device had in an earlier vllm-kiln, and has no longer. Users' files and images still name it."""

    patches: list[str] = []
    """Their ids."""
    variables: dict[str, str] = {}

    @classmethod
    def of(cls, device: str, today: Spec) -> "Retired":
        then = _in_first_release(device)
        if then is None:
            return cls()
        variables = {name: value for name, value in then.keys.get("env", {}).items() if name not in today.env}
        return cls(patches=list(map(patch_id, then.retired_patches)), variables=variables)


def _is_shipped(patch: str) -> bool:
    return patch in built_in_patches() or (paths.BUILT_IN_DEVICES / patch).exists()


class _Inputs(Record):
    vllm_version: str
    vllm_commit: str = ""


class _Lock(Record):
    inputs: _Inputs
    parent: BuiltInParent | None = None
    copied: bool = False
    torch_asked: str = ""


def locked_parent(
    today: BuiltInParent, spec: Spec, users_files: Sequence[Path], own_version: str, own_commit: str
) -> tuple[BuiltInParent, Spec] | None:
    """The parent as the nearest lock has it, if that is not the parent of today, whose merged keys are `spec`."""
    nearest = _nearest_lock(users_files)
    if nearest is None:
        return None
    path, lock = nearest
    then = lock.parent
    if then is None and not lock.torch_asked:  # The first release's locks have neither of the two.
        then = _in_first_release(today.device)
    if then is None or then.device != today.device:
        return None
    try:
        user_moved_it = (own_version or then.version) != lock.inputs.vllm_version
        if own_commit:
            user_moved_it = not lock.inputs.vllm_commit.startswith(own_commit)
        if user_moved_it or (then.version == today.version and not then.has_pins):
            return None
        return then, then.laid_over(spec)
    except (ValidationError, AttributeError, TypeError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else "it is damaged"
        raise UsageError(
            f"{path}: its record of {then.device} cannot be used: {problem}",
            f"Restore the lock from version control, or delete it to move to vLLM {today.version}.",
        ) from None


def _nearest_lock(users_files: Sequence[Path]) -> tuple[Path, _Lock] | None:
    """A copy of a built-in lock counts only where the user's files have no other."""
    lock_files = []
    for file in users_files:
        lock_files += sorted(file.parent.glob("linux-*.lock"))
        lock_files += sorted(file.parent.glob("rehearsal-linux-*.lock"))
    copies = []
    for path in lock_files:
        lock = _read(path)
        if lock is None:
            return None
        if not lock.copied:
            return path, lock
        copies.append((path, lock))
    return copies[0] if copies else None


def _read(path: Path) -> _Lock | None:
    with suppress(ValidationError, UsageError):  # The command that needs the whole lock says what is wrong.
        return _Lock.model_validate_json(read_text(path))
    return None


def _in_first_release(device: str) -> BuiltInParent | None:
    keys = json.loads(read_text(paths.BUILT_IN_DEVICES / _FIRST_RELEASE)).get(device)
    return BuiltInParent(device=device, keys=keys, has_pins=True) if keys else None


def _with_relative_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_relative_paths(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_with_relative_paths, value))
    return value.removeprefix(f"{paths.BUILT_IN_DEVICES}/") if isinstance(value, str) else value
