"""Gather the text that a device's patches target, and have the plugin judge them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.values import patch_id
from vllm_kiln.errors import UnavailableError, UsageError, suggestion
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.locking.device_locks import lock_state
from vllm_kiln.patching.descriptions import Description, describe, settle
from vllm_kiln.patching.device_packages import DevicePackages, Pin
from vllm_kiln.patching.held_packages import HeldPackages
from vllm_kiln.patching.releases import Release, Releases
from vllm_kiln.platforms import Platform
from vllm_kiln.plugin_calls import call_plugin
from vllm_kiln.progress import Progress
from vllm_kiln.rendering.layer_files import patch_files
from vllm_kiln.site.settings import Site

LATEST = "latest"


@dataclass
class Reading:
    """One package, as the plugin is told of it. With no folder and no `unread`, it is not installed."""

    version: str = ""
    folder: str = ""
    baseline: str = ""
    unread: str = ""
    """Why its text is not at hand."""
    uncompared: str = ""
    """Why the device's own release is not at hand."""


@dataclass
class PatchCheck:
    device: Device
    platform: Platform
    site: Site
    progress: Progress
    outages: list[UnavailableError] = field(default_factory=list)
    """What kept a package from being read, where trying again may help."""

    def __post_init__(self) -> None:
        self._files = {entry: patch_files(entry) for entry in self.device.spec.vllm.patches}
        self._patches = describe(file for files in self._files.values() for file in files)
        state = lock_state(self.device, self.platform)
        self._own = DevicePackages(self.device, state)
        self._held = HeldPackages(self.device, state, self.site, self.progress)
        self._releases = Releases(self.site, self.progress)

    @property
    def _packages(self) -> set[str]:
        return {name for patch in self._patches for name in (*patch.packages, *patch.versions)}

    def described(self, vllm_version: str = "") -> list[Description]:
        """The patches as a build reads them. vLLM itself is read only if their paths leave a doubt."""

        def vllm() -> Path:
            pin = self._own.pin("vllm")
            if vllm_version or pin is None:
                return Path(self._chosen("vllm", vllm_version).folder)
            return self._tree() or self._read("vllm", pin).folder

        return settle(self._patches, vllm, self._held.is_known)

    def against_releases(self, chosen: Mapping[str, str]) -> dict[str, Any]:
        """`chosen` maps packages to the versions to try. The others stay as the device has them."""
        self._patches = self.described(chosen.get("vllm", ""))
        known = {"vllm", *self._packages}
        for name in sorted(chosen.keys() - known):
            raise UsageError(f"No patch of {self.device.name} concerns {name}.{suggestion(name, known)}")
        readings = {name: self._chosen(name, version) for name, version in chosen.items()}
        pins = {name: self._own.pin(name) for name in sorted(known - chosen.keys())}
        fixed = {name: pin.version for name, pin in pins.items() if pin and name != "vllm"}
        live = [p for p in self._patches if all(p.covers(name, version) for name, version in fixed.items())]
        for name, pin in pins.items():
            readings[name] = self._unvaried(name, pin, live)
        return self._judge(readings)

    def against_image(self, reference: str) -> dict[str, Any]:
        from vllm_kiln.patching.image_packages import installed_packages

        found = installed_packages(reference, {"vllm", *self._packages}, self.site, self.progress)
        if "vllm" in found:
            self._patches = settle(self._patches, lambda: found["vllm"].folder, found.__contains__)
        targeted = {name for patch in self._patches for name in patch.packages}
        readings = {name: Reading() for name in sorted({"vllm", *self._packages})}
        for name, release in found.items():
            # A vendor's vLLM differs from the release whose number it bears, so that one is always compared.
            own = self._own.pin(name) if name in targeted else None
            differs = own and (name == "vllm" or own.version != release.version.partition("+")[0])
            readings[name] = self._compared(name, release, own if differs else None)
        return self._judge(readings)

    def _chosen(self, name: str, version: str) -> Reading:
        if version == LATEST:
            version = self._releases.newest_version(name, [""])
        own = self._own.pin(name)
        if own and own.version == version:
            return self._compared(name, self._read(name, own), None)
        is_targeted = any(name in patch.packages for patch in self._patches)
        release = self._releases.published(name, version)
        return self._compared(name, release, own if is_targeted else None)

    def _tree(self) -> Path | None:
        tree = self.device.spec.vllm.tree
        return Path(tree.path, "vllm") if tree and tree.path and Path(tree.path, "vllm").is_dir() else None

    def _unvaried(self, name: str, pin: Pin | None, live: list[Description]) -> Reading:
        is_targeted = any(name in patch.packages for patch in live)
        if pin and name == "vllm" and (tree := self._tree()):
            return Reading(pin.version, str(tree))
        if not is_targeted:
            return Reading(pin.version if pin else "", unread="no patch in range targets it")
        try:
            if pin is None and self._held.is_absent(name):
                return Reading()
            ranges = sorted({patch.versions.get(name, "") for patch in live if name in patch.packages})
            pin = pin or Pin(self._releases.version_in(name, ranges))
            return self._compared(name, self._read(name, pin), None)
        except (UsageError, UnavailableError) as error:
            if name == "vllm":
                raise
            if isinstance(error, UnavailableError):
                self.outages.append(error)
            return Reading(
                pin.version if pin else "", unread=f"{error.problem} --base-image reads an image's copy"
            )

    def _read(self, name: str, pin: Pin) -> Release:
        return (
            self._releases.locked(name, pin.file) if pin.file else self._releases.published(name, pin.version)
        )

    def _compared(self, name: str, release: Release, own: Pin | None) -> Reading:
        reading = Reading(release.version, str(release.folder))
        try:
            reading.baseline = str(self._read(name, own).folder) if own else ""
        except (UsageError, UnavailableError) as error:
            reading.uncompared = error.problem
        return reading

    def _judge(self, readings: Mapping[str, Reading]) -> dict[str, Any]:
        certain = {p.file: p.packages[0] for p in self._patches if p.kind == "source" and not p.is_guess}
        patches = [
            {
                "id": patch_id(entry),
                "files": list(map(str, files)),
                "target": certain.get(entry, ""),
                "inherited": entry not in self.device.own_patches,
            }
            for entry, files in self._files.items()
        ]
        packages = {name: vars(reading) for name, reading in readings.items()}
        with scratch_folder() as scratch:
            request = scratch / "request.json"
            request.write_text(json.dumps({"format": 1, "patches": patches, "packages": packages}), "utf-8")
            findings = call_plugin("patch_report", ["check", str(request)])["patches"]
        versions = {name: reading.version for name, reading in readings.items() if reading.version}
        return {"format": 1, "device": self.device.name, "versions": versions, "patches": findings}
