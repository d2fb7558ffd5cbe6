"""Whether a device's image will hold a package, told by its import name and without a build."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from packaging.utils import canonicalize_name

from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.consistency import matches_any
from vllm_kiln.devices.values import package_name
from vllm_kiln.downloads import store
from vllm_kiln.downloads.package_sources import PackageSources
from vllm_kiln.errors import KilnError
from vllm_kiln.locking.device_locks import LockState, local_files
from vllm_kiln.locking.lock_file import Lock, LockedFile
from vllm_kiln.patching.unpacking import folder_names
from vllm_kiln.progress import Progress
from vllm_kiln.site.settings import Site


@dataclass
class HeldPackages:
    device: Device
    state: LockState
    site: Site
    progress: Progress

    def is_known(self, package: str) -> bool:
        """Looks only where the package is likely to be: `yaml` in PyYAML, and anything in the device's own."""
        name, lock, spec = canonicalize_name(package), self.state.lock, self.device.spec
        asked = {
            *map(package_name, spec.python.packages),
            *(step.package for step in self.state.inputs.steps),
        }
        files = [*lock.python, *lock.steps] if lock else []
        if name in {*asked, *spec.base.requires, *(lock.base.packages if lock else ())}:
            return True
        if name in {file.name for file in files} or package in sys.stdlib_module_names:
            return True
        wheels = [*self.state.inputs.local_wheels, *(s.wheel for s in self.state.inputs.steps if s.wheel)]
        return self._is_in(package, [*wheels, *(f for f in files if name in f.name or f.name in asked)])

    def is_absent(self, package: str) -> bool:
        """True only where that is certain. Somebody else's base, a script or a template can bring anything."""
        spec = self.device.spec
        if spec.base.image or spec.template or not all(step.package for step in spec.steps):
            return False
        if self.is_known(package):
            return False
        if matches_any(canonicalize_name(package), [*spec.python.exclude, *spec.python.forbidden]):
            return True
        lock = self._fresh_lock
        return lock is not None and not self._is_in(package, [*lock.python, *lock.steps, *lock.conda])

    @cached_property
    def _fresh_lock(self) -> Lock | None:
        """What a build would make of a stale lock. It is not written."""
        from vllm_kiln.locking.resolving import Resolver

        if self.state.is_fresh or self.state.lock is None:
            return self.state.lock
        with suppress(KilnError), self.progress.step(f"Resolve the packages of {self.device.name}", "lock"):
            sources = PackageSources(self.site)
            return Resolver(self.state.inputs, self.state.lock, frozenset(), sources, self.progress).resolve()
        return None

    def _is_in(self, package: str, files: Sequence[LockedFile]) -> bool:
        for path in local_files(self.device):
            store.store_local_file(path)
        if not all(store.stored_path(file.sha256).exists() for file in files):
            with self.progress.step(f"Look for {package} in the packages of {self.device.name}", "download"):
                PackageSources(self.site).fetch(files, self.progress)  # A build needs these very files.
        return any(package in folder_names(store.stored_path(file.sha256), file.file) for file in files)
