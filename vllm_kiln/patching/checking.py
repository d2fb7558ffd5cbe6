"""Gather the text that a device's patches target, and have the plugin judge them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from packaging.version import InvalidVersion
from pydantic import ConfigDict, Field

from vllm_kiln._util.plugin import call_plugin, is_in_range
from vllm_kiln._util.tables import Record
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.devices.values import patch_files, patch_id
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import BuildError, KilnError, UnavailableError, UsageError, suggestion
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.patching.packages import DevicePackages, Pin
from vllm_kiln.patching.portable import PortableFit, portable_fit
from vllm_kiln.patching.releases import PackageText, Releases

LATEST = "latest"
_ONLY_RANGES = "only ranges are checked"


@dataclass(frozen=True)
class Description:
    """One file. A source patch may have several, one for each range."""

    id: str
    kind: str
    file: str
    packages: list[str]
    """The import names of the packages that it changes or calls."""
    targets: list[str]
    versions: dict[str, str]
    reason: str
    remove_when: str
    upstream: str
    processes: list[str]
    is_guess: bool
    """Its paths, such as `v1/core.py`, may start with a package or inside vLLM."""
    devices: Sequence[str] = ()

    def covers(self, package: str, version: str) -> bool:
        try:
            return is_in_range(version, self.versions.get(package, ""))
        except InvalidVersion:
            return True  # The plugin says what is wrong with that version.

    def covers_all(self, versions: Mapping[str, str]) -> bool:
        return all(self.covers(package, version) for package, version in versions.items())


def describe(files: Iterable[Path | str], request: Sequence[str] = ("describe",)) -> list[Description]:
    names = list(dict.fromkeys(map(str, files)))
    found = call_plugin("patch_report", [*request, *names])["patches"] if names else []
    return [Description(**patch) for patch in found]


@dataclass
class PackageState:
    """One package, as the plugin is told of it. With no folder and no `unread`, it is not installed."""

    version: str = ""
    folder: str = ""
    baseline: str = ""
    unread: str = ""
    """Why its text is not at hand."""
    uncompared: str = ""
    """Why the device's own release is not at hand."""


class PatchFinding(Record):
    model_config = ConfigDict(extra="allow")

    id: str
    status: str
    detail: str
    in_range: bool
    read: bool
    fails_build: bool


class PatchReport(Record):
    """How a device's patches fare on one release or image."""

    format: Literal[1] = 1
    device: str
    versions: dict[str, str]
    patches: list[PatchFinding]
    portable: PortableFit | None = None
    """Only for a device that serves through the portable kernels."""
    outages: list[Any] = Field(default=[], exclude=True)
    """The errors that kept a package from being read, where trying again may help."""
    checked: Any = Field(default=None, exclude=True, repr=False)
    """The `Device`, whose file an error names."""

    @property
    def failing(self) -> list[PatchFinding]:
        return [found for found in self.patches if found.fails_build]

    @property
    def error(self) -> KilnError | None:
        failing = [found.id for found in self.failing]
        if failing:
            return BuildError(
                f"A build would fail on {', '.join(failing)}.", how_to_settle(self.checked, failing)
            )
        misfit = self.portable.error(self.versions["vllm"]) if self.portable else None
        return misfit or next(iter(self.outages), None)


def how_to_settle(device: Device, failing: Sequence[str]) -> str:
    """`remove_patches` takes only what a parent lists, so the edit depends on which file lists each patch."""
    listed_here = set(map(patch_id, read_spec(device.file)[0].vllm.patches))
    own = [name for name in failing if name in listed_here]
    inherited = [name for name in failing if name not in listed_here]
    lines = ["Update each patch and its range of versions (docs/reference/patches.md), or build without it."]
    if own:
        lines.append(f"To leave out {', '.join(own)}, edit vllm.patches in {device.file}.")
    if inherited:
        lines.append(f"To leave out what a parent lists, add this under [vllm] in {device.file}:")
        lines.append(f"  remove_patches = {json.dumps(inherited)}")
    return "\n".join(lines)


class PatchCheck:
    def __init__(self, locker: Locker, *, only_vllm: bool = False, next_lock: Lock | None = None) -> None:
        locker = locker.on_its_commit()
        self.device = locker.device
        self.site = locker.site
        self._only_vllm = only_vllm
        self._files = {entry: patch_files(entry) for entry in self.device.spec.vllm.patches}
        self._patches = describe(file for files in self._files.values() for file in files)
        self._own = DevicePackages(locker, next_lock)
        self._releases = Releases(self.site)
        self._outages: list[UnavailableError] = []

    @property
    def _packages(self) -> set[str]:
        names = {"vllm"}
        for patch in self._patches:
            names.update(patch.packages, patch.versions)
        return names

    def _is_targeted(self, name: str) -> bool:
        return any(name in patch.packages for patch in self._patches)

    def _with_guesses_settled(
        self, vllm: Callable[[], Path], is_in_image: Callable[[str], bool]
    ) -> list[Description]:
        """Read each guess as the build will: inside vLLM, unless the image has a package of that name."""
        files = []
        for patch in self._patches:
            if patch.is_guess and (patch.packages == ["vllm"] or not is_in_image(patch.packages[0])):
                files.append(patch.file)
        if not files:
            return list(self._patches)
        settled = {patch.file: patch for patch in describe(files, ["settle", str(vllm())])}
        return [settled.get(patch.file, patch) for patch in self._patches]

    def described(self, vllm_version: str = "") -> list[Description]:
        """The patches as a build reads them. vLLM itself is read only if their paths leave a doubt."""

        def vllm() -> Path:
            if vllm_version:
                return Path(self._read_chosen("vllm", vllm_version).folder)
            return self.own_vllm()

        return self._with_guesses_settled(vllm, self._own.is_known)

    def own_vllm(self) -> Path:
        return self._tree() or self._read("vllm", self._own.vllm).folder

    def against_releases(self, chosen: Mapping[str, str]) -> PatchReport:
        """`chosen` maps packages to the versions to try. The others stay as the device has them."""
        self._patches = self.described(chosen.get("vllm", ""))
        known = self._packages
        unknown = chosen.keys() - known
        if unknown:
            name = min(unknown)
            raise UsageError(f"No patch of {self.device.name} concerns {name}.{suggestion(name, known)}")
        states = {name: self._read_chosen(name, version) for name, version in chosen.items()}
        pins = {name: self._own.pin(name) for name in sorted(known - chosen.keys())}
        fixed = {name: pin.version for name, pin in pins.items() if pin and name != "vllm"}
        in_range = [patch for patch in self._patches if patch.covers_all(fixed)]
        for name, pin in pins.items():
            states[name] = self._read_as_in_device(name, pin, in_range)
        return self._judge(states)

    def out_of_range(self) -> list[PatchFinding]:
        """The patches that fail a build by their ranges alone. No package is read, so this works for any base."""
        spec = self.device.spec
        may_move_packages = spec.base.image or spec.template or any(not step.package for step in spec.steps)
        is_certain = self._own.state.is_fresh and not may_move_packages
        states = {}
        for name in self._packages:
            pin = self._own.pin(name) if is_certain and name != "vllm" else None
            states[name] = PackageState(pin.version if pin else "", unread=_ONLY_RANGES)
        states["vllm"] = PackageState(spec.vllm.version, unread=_ONLY_RANGES)
        failing = [found for found in self._judge(states).patches if found.fails_build]
        # The last line of a detail gives the range. Those before it only say that nothing was read.
        return [found.model_copy(update={"detail": found.detail.splitlines()[-1]}) for found in failing]

    def against_image(self, reference: str) -> PatchReport:
        found = self._releases.in_image(connect(self.site), reference, self._packages)
        if "vllm" in found:
            self._patches = self._with_guesses_settled(lambda: found["vllm"].folder, found.__contains__)
        states = {name: PackageState() for name in sorted(self._packages)}
        for name, release in found.items():
            # A vendor's vLLM differs from the release whose number it bears, so vLLM is always compared.
            own = self._own.last_fitted(name) if self._is_targeted(name) else None
            if own and name != "vllm" and own.version == release.version.partition("+")[0]:
                own = None
            states[name] = self._state_of(name, release, own)
        return self._judge(states)

    def _read_chosen(self, name: str, version: str) -> PackageState:
        if version == LATEST:
            version = self._releases.newest_version(name, [""])
        own = self._own.pin(name)
        pin = own if own and own.version == version else Pin(version)
        return self._state_of(name, self._read(name, pin), self._baseline(name, pin))

    def _baseline(self, name: str, pin: Pin) -> Pin | None:
        """What to compare `pin` with. A change alone fails no build, so the check before a build compares nothing."""
        fitted = self._own.last_fitted(name) if self._is_targeted(name) and not self._only_vllm else None
        return fitted if fitted and fitted.version != pin.version else None

    def _tree(self) -> Path | None:
        tree = self.device.spec.vllm.tree
        return Path(tree.path, "vllm") if tree and tree.path and Path(tree.path, "vllm").is_dir() else None

    def _read_as_in_device(self, name: str, pin: Pin | None, in_range: list[Description]) -> PackageState:
        ranges = sorted({patch.versions.get(name, "") for patch in in_range if name in patch.packages})
        tree = self._tree() if name == "vllm" else None
        if pin and tree:
            return PackageState(pin.version, str(tree))
        is_needed = ranges or (name == "vllm" and self.device.spec.serve.portable)
        if not is_needed or (self._only_vllm and name != "vllm"):
            return PackageState(pin.version if pin else "", unread="no patch in range targets it")
        try:
            if pin is None and self._own.is_absent(name):
                return PackageState()
            pin = pin or Pin(self._releases.version_in(name, ranges))
            return self._state_of(name, self._read(name, pin), self._baseline(name, pin))
        except (UsageError, UnavailableError) as error:
            if name == "vllm":
                raise
            if isinstance(error, UnavailableError):
                self._outages.append(error)
            unread = f"{error.problem} --base-image reads an image's copy"
            return PackageState(pin.version if pin else "", unread=unread)

    def _read(self, name: str, pin: Pin) -> PackageText:
        if pin.file:
            return self._releases.locked(name, pin.file)
        return self._releases.published(name, pin.version)

    def _state_of(self, name: str, release: PackageText, own: Pin | None = None) -> PackageState:
        """`own` is the device's own release, to compare this one with."""
        state = PackageState(release.version, str(release.folder))
        try:
            state.baseline = str(self._read(name, own).folder) if own else ""
        except (UsageError, UnavailableError) as error:
            state.uncompared = error.problem
        return state

    def _judge(self, states: Mapping[str, PackageState]) -> PatchReport:
        certain_targets = {}
        for patch in self._patches:
            if patch.kind == "source" and not patch.is_guess:
                certain_targets[patch.file] = patch.packages[0]
        patches = [
            {
                "id": patch_id(entry),
                "files": list(map(str, files)),
                "target": certain_targets.get(entry, ""),
                "inherited": entry not in self.device.own_patches,
            }
            for entry, files in self._files.items()
        ]
        packages = {name: vars(state) for name, state in states.items()}
        with self.site.cache.scratch() as scratch:
            request = scratch / "request.json"
            request.write_text(json.dumps({"format": 1, "patches": patches, "packages": packages}), "utf-8")
            findings = call_plugin("patch_report", ["check", str(request)])["patches"]
        versions = {name: state.version for name, state in states.items() if state.version}
        vllm = states["vllm"].folder if self.device.spec.serve.portable else ""
        return PatchReport(
            device=self.device.name,
            versions=versions,
            patches=findings,
            portable=portable_fit(Path(vllm)) if vllm and not self._only_vllm else None,
            outages=self._outages,
            checked=self.device,
        )
