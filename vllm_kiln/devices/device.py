"""A device: its merged settings, and what else its files tell."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln._util import paths
from vllm_kiln._util.files import file_sha256
from vllm_kiln._util.platforms import Platform
from vllm_kiln._util.version import with_label
from vllm_kiln.devices.locked_parents import BuiltInParent
from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.serve_arguments import configured_in_image
from vllm_kiln.devices.trimming import InheritedTrim
from vllm_kiln.devices.values import patch_files, patch_id
from vllm_kiln.errors import UsageError

_COMMIT_LENGTH = 40


@dataclass(frozen=True)
class Device:
    """A device file, merged with its parents and with what they include."""

    name: str
    spec: Spec
    chain: tuple[Path, ...]
    """Its own file, then each parent's."""
    files: tuple[Path, ...]
    """The same with the included files, each after the file that includes it. An earlier one wins."""
    own_patches: frozenset[str]
    """The patch files that its own file or any of the user's files lists. They must fit; others may be out of range."""
    overridden: bool = False
    """The command line changed its base or source, so the lock beside its file does not apply."""
    base_given: bool = False
    """The command line named its base, which is then never pinned."""
    rehearsal: bool = False
    stand_in: Device | None = None
    """What a rehearsal builds as its base."""
    unstripped: tuple[str, ...] = ()
    """The packages that were added after a parent asked for `trim.strip_symbols`. They stay as they are."""
    inherited_trims: tuple[InheritedTrim, ...] = ()
    own_keys: frozenset[str] = frozenset()
    """The keys, such as `python.packages`, that the user's files set on top of the chain's first device."""
    has_users_base: bool = False
    """One of the user's files names its base image or Dockerfile."""
    chosen_keys: frozenset[str] = frozenset()
    """The keys that the user set knowing that base: in the file that names it, in a child, or by a flag."""
    own_system: frozenset[str] = frozenset()
    """The system packages that only those files list."""
    source_pin: str = ""
    """For a vLLM that was fetched from an address: a hash of the address, `@`, and the content's pin."""
    commit_is_resolved: bool = False
    """Only then is `vllm.commit` a full id, and `vllm.version` that commit's version."""
    takes_a_wheel: bool = False
    """Its vLLM is a compiled wheel, or would be if it named no source of its own."""
    parent: BuiltInParent | None = None
    """What a user's device takes from the built-in ones, for its lock to remember."""
    on_todays_parent: Device | None = None
    """If its lock keeps it on an earlier built-in parent, this is the same device on today's parent."""
    dropped_patches: frozenset[str] = frozenset()
    """The ids in `vllm.remove_patches` of the user's files."""
    remarks: tuple[str, ...] = ()
    """What its files may not mean."""

    @property
    def notices(self) -> list[str]:
        return [*self.remarks, *self._on_its_release()]

    def _on_its_release(self) -> list[str]:
        if not (self.on_todays_parent and self.parent):
            return []
        version = self.spec.vllm.version
        newer = self.on_todays_parent.spec.vllm.version
        if version == newer:
            return []
        return [
            f"{self.name} stays on vLLM {version}, as its lock has it. The built-in {self.parent.device} is now on "
            f"{newer}. To move, run `upgrade --device {self.name}`."
        ]

    def refuse_lost_patches(self) -> None:
        """A device that stays on an earlier release may have been locked with a patch that has since been deleted."""
        if (
            not (self.on_todays_parent and self.parent)
            or self.spec.vllm.version == self.on_todays_parent.spec.vllm.version
        ):
            return
        own = set(map(patch_id, self.spec.vllm.patches))
        retired = set(map(patch_id, self.parent.retired_patches))
        lost = sorted(retired - own - self.dropped_patches)
        if lost:
            raise UsageError(
                f"{self.name} was locked with the patch {', '.join(lost)}, which vllm-kiln no longer has.",
                f"Run `upgrade --device {self.name}`. To stay on vLLM {self.spec.vllm.version} without it, write "
                f"remove_patches = {json.dumps(lost)} under [vllm] in {self.file}.",
            )

    @property
    def has_tree_on_wheel(self) -> bool:
        """Whether a source tree's Python files are put on top of the compiled wheel that the tree is based on."""
        return self.takes_a_wheel and self.spec.vllm.has_source_tree and not self.spec.compiles_kernels

    @property
    def vllm_commit(self) -> str:
        """The commit that its vLLM was fetched at. Failing that, the one that it is or is based on."""
        return self._fetched_commit or self.spec.vllm.commit

    @property
    def vllm_label(self) -> str:
        """What tells its vLLM from the release of the same version, in tags. A release has none."""
        parts = [f"g{self.vllm_commit[:9]}"] if self.vllm_commit else []
        if self.spec.vllm.has_source_tree and not self._fetched_commit:
            parts.append("tree")
        return ".".join(parts)

    @property
    def labelled_vllm(self) -> str:
        return with_label(self.spec.vllm.version, self.vllm_label)

    @property
    def _fetched_commit(self) -> str:
        pin = self.source_pin.partition("@")[2]
        return pin if len(pin) == _COMMIT_LENGTH else ""

    def leaves_open(self, key: str) -> bool:
        """The user brought a base, and the key still has a value that was chosen for another one."""
        return (self.has_users_base or self.base_given) and not self.rehearsal and key not in self.chosen_keys

    @property
    def file(self) -> Path:
        return self.chain[0]

    @property
    def file_hashes(self) -> dict[str, str]:
        """The hash of each of its files, under names that are the same on any machine."""
        hashes = {}
        folder = self.file.parent
        for file in self.files:
            if file in self.chain:
                folder = file.parent
            prefix = "built-in/" if is_built_in(folder) else ""
            hashes[f"{prefix}{folder.name}/{os.path.relpath(file, folder)}"] = file_sha256(file)
        return hashes

    @property
    def configured_arguments(self) -> list[str]:
        """As flags, what the --config file of `serve.args` says. Empty if `[files]` does not bring that file."""
        return configured_in_image(self.spec.serve.args, self.spec.files)

    @property
    def repository(self) -> str:
        return f"vllm-kiln/{self.name}{'-rehearsal' if self.rehearsal else ''}"

    @property
    def users_files(self) -> list[Path]:
        return [file for file in self.files if not is_built_in(file)]

    @property
    def users_folders(self) -> list[Path]:
        """Those of the user's devices in its chain, its own first."""
        return [file.parent for file in self.chain if not is_built_in(file)]

    @property
    def adds_packages(self) -> bool:
        """Whether it has packages beyond those of the device that its chain starts from."""
        has_own_steps = "steps" in self.own_keys and any(step.package for step in self.spec.steps)
        return "python.packages" in self.own_keys or has_own_steps

    @property
    def runtime_patches(self) -> list[str]:
        return [entry for entry in self.spec.vllm.patches if patch_files(entry)[0].suffix == ".py"]

    @property
    def source_patches(self) -> list[str]:
        return [entry for entry in self.spec.vllm.patches if patch_files(entry)[0].suffix != ".py"]

    def base_image(self, platform: Platform) -> str:
        """The vendor's or the user's base image. It is empty if the tool makes its own base."""
        base = self.spec.base
        if platform.architecture == "arm64" and base.arm64_image:
            return base.arm64_image
        return base.image

    @property
    def built_in(self) -> bool:
        return is_built_in(self.file)


def is_built_in(file: Path) -> bool:
    return file.is_relative_to(paths.BUILT_IN_DEVICES)
