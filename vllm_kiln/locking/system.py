"""The system under the Python stack: lock the OS image and the system packages, and get them for a build."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from filelock import FileLock

from vllm_kiln._util.paths import BUILT_IN_DEVICES
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.schema import DEFAULT_OS
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.engine import debian
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.loading import config_digest
from vllm_kiln.engine.os_image import ensure_os_image
from vllm_kiln.engine.transfers import pull_image
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.device_locks import Locker, system_inputs
from vllm_kiln.locking.lock_file import Lock, LockedSystem, SystemFile, SystemLayer, read_lock
from vllm_kiln.locking.pins import image_at_pin, pin_of
from vllm_kiln.locking.system_packages import LeftTheMirrorError, NoMirrorError, PackageManager


@dataclass(frozen=True)
class System:
    engine: Engine
    locker: Locker
    lockable: Sequence[list[str]]
    """The packages of each step that installs some, as far as they can be locked."""
    vendor_base: Image | None = None

    def locked(self, lock: Lock, *, upgrade: bool = False) -> Lock:
        """Fill in what the lock lacks, and write it. A lock with no system part waits for an upgrade."""
        if upgrade:
            before = lock.system
            system = self._newest()
        elif lock.system is None:
            return lock
        else:
            before = self._valid_part(lock)
            try:
                system = self._with_layers(self._with_os(before, upgrade=False))
            except LeftTheMirrorError as error:
                return self._locked_again(lock, error)
        if system == before:
            return lock
        return self.locker.write(_with_system(lock, system), lock)

    def prepared(
        self, lock: Lock, *, locked: bool, no_cache: bool = False, may_renew: bool = True
    ) -> tuple[Lock, Image, Lock]:
        """The lock, the image to build on, and the lock as far as the build follows it. The store has its files.

        With `may_renew`, today's packages replace those of a built-in lock that nobody serves any longer.
        """
        if not locked:
            lock = self.locked(lock)
        try:
            root, followed = self._ready(lock, locked=locked, no_cache=no_cache)
        except LeftTheMirrorError as error:
            if may_renew and not self._is_users_choice(lock):
                renewed = self._renewed_for_this_build(lock, error)
            elif locked:
                raise
            else:
                lock = self._locked_again(lock, error)
                renewed = lock
            root, followed = self._ready(renewed, locked=locked, no_cache=no_cache)
        return lock, root, followed

    def fetch_os(self, lock: Lock) -> None:
        """Put the OS's packages in the store. A build skips that if the engine has the OS image."""
        if lock.system:
            self._fetch(lock.system.os_packages)

    def _note(self, text: str) -> None:
        self.engine.site.progress.note(text)

    def _is_users_choice(self, lock: Lock) -> bool:
        """Whether the user pinned these system packages. Those that came from a built-in lock are the tool's."""
        if self.locker.device.built_in or lock.copied or lock.system is None:
            return False
        built_in: set[SystemFile] = set()
        for path in self.locker.paths:
            if path.is_relative_to(BUILT_IN_DEVICES) and path.exists():
                system = read_lock(path).system or LockedSystem()
                built_in.update(system.files)
        return not built_in.issuperset(lock.system.files)

    def _locked_again(self, lock: Lock, cause: LeftTheMirrorError) -> Lock:
        self._note(f"{cause.problem}\nSo the system is locked again.")
        return self.locked(lock, upgrade=True)

    def _renewed_for_this_build(self, lock: Lock, cause: LeftTheMirrorError) -> Lock:
        """The lock with today's system packages. It is not written."""
        name = self.locker.device.name
        self._note(f"warning: {cause.problem}\nSo this build of {name} takes today's system packages.")
        system = self._newest()
        moves = _moves(self._valid_part(lock), system)
        self._note("\n  ".join(["These differ from the lock, which was not changed:", *moves]))
        self._note(f"To pin them, run `lock --device {name} --upgrade-package os`.")
        return _with_system(lock, system)

    def _ready(self, lock: Lock, *, locked: bool, no_cache: bool) -> tuple[Image, Lock]:
        """The image to build on, and the part of the lock that the build follows."""
        name = self.locker.device.name
        system = self._valid_part(lock)
        has_own_lock = self.locker.state().is_own and not self.locker.device.built_in
        was_for_a_base = lock.system is not None and lock.system.base_id != ""
        if has_own_lock and was_for_a_base and not system.layers and self.lockable:
            base = self.locker.device.base_image(self.locker.platform)
            raise UsageError(
                f"The lock's system packages were chosen for another base than {base}.",
                f"Run `lock --device {name}` and commit the result.",
            )
        try:
            root = self._root(system, no_cache=no_cache)
        except NoMirrorError as error:
            if has_own_lock:
                raise
            if locked:
                # The plain image may be older than the lock, and an outage must not undo security updates in CI.
                unlocked = f"To start from {system.os_image} instead of the locked OS, give --no-locked."
                raise NoMirrorError(error.problem, f"{error.remedy}\n{unlocked}") from None
            # A site may have a mirror of the registry, and none of Debian.
            self._note(f"warning: {error.problem}\nSo {name} starts from {system.os_image} as it is here.")
            system = system_inputs(self.locker.device)
            root = self._root(system)
        added = [file for layer in system.layers for file in layer.packages]
        self._fetch(added, self._manager_in(root, system))
        self._note_unlocked_parts(system)
        return root, _with_system(lock, system if lock.system else None)

    def _note_unlocked_parts(self, system: LockedSystem) -> None:
        parts = []
        if system.os_image and not (system.os_packages or system.os_pin):
            parts.append(system.os_image)
        asks_for_packages = bool(self.locker.device.spec.system.by_manager)
        if len(system.layers) < len(self.lockable) or (asks_for_packages and not self.lockable):
            parts.append("system packages")
        if parts:
            name = self.locker.device.name
            how = f"`lock --device {name} --upgrade-package os` locks what can be (docs/reference/locks.md)."
            self._note(f"The lock of {name} does not hold its {' or its '.join(parts)}. {how}")

    def _valid_part(self, lock: Lock) -> LockedSystem:
        """The locked system packages that are still valid. The lock may be a parent's, or for another base."""
        system = (lock.system or LockedSystem()).for_inputs(system_inputs(self.locker.device))
        layers = []
        for layer, wanted in zip(system.layers, self.lockable, strict=False):
            if layer.wanted != wanted:
                break
            layers.append(layer)
        if not layers or system.base_id != self._base_id():
            return system.model_copy(update={"layers": [], "base_id": ""})
        return system.model_copy(update={"layers": layers})

    def _base_id(self) -> str:
        return config_digest(self.engine, self.vendor_base) if self.vendor_base else ""

    def _newest(self) -> LockedSystem:
        return self._with_layers(self._with_os(system_inputs(self.locker.device), upgrade=True))

    def _with_os(self, system: LockedSystem, *, upgrade: bool) -> LockedSystem:
        name = system.os_image
        platform = self.locker.platform
        if not name or system.os_packages or system.os_pin:
            return system
        if name == DEFAULT_OS:
            manager = self._any_debians_manager()
            with self.engine.site.progress.step(f"Lock the packages of {name}", "lock"):
                (files,) = manager.resolve([debian.PACKAGES], platform)
            return system.model_copy(update={"os_packages": files})
        if upgrade and self.engine.site.settings.may_pull and not name.startswith("vllm-kiln/"):
            pull_image(self.engine, name, str(platform))
        pin = pin_of(self.engine, ensure_os_image(self.engine, name, platform), name)
        if pin is None:
            return system
        return system.model_copy(update={"os_pin": pin, "layers": []})

    def _with_layers(self, system: LockedSystem) -> LockedSystem:
        lists = self.lockable
        layers = list(system.layers)
        done = len(layers)
        # An OS image that is not pinned may change under the locked packages.
        is_pinned = self.vendor_base or system.os_packages or system.os_pin
        if done == len(lists) or not is_pinned:
            return system
        manager = self._manager_in(self._root(system), system)
        with self.engine.site.progress.step("Lock the system packages", "lock"):
            found = manager.resolve(list(accumulate(lists))[done:])
        for wanted, files in zip(lists[done:], found, strict=True):
            below = {file for layer in layers for file in layer.packages}
            layers.append(SystemLayer(wanted=wanted, packages=[file for file in files if file not in below]))
        return system.model_copy(update={"layers": layers, "base_id": self._base_id()})

    def _root(self, system: LockedSystem, *, no_cache: bool = False) -> Image:
        if self.vendor_base:
            return self.vendor_base
        if system.os_pin:
            return image_at_pin(self.engine, self.locker, system.os_pin, "os")
        if not system.os_packages:
            return ensure_os_image(self.engine, system.os_image, self.locker.platform)
        with FileLock(self.engine.site.cache.folder("guards") / "debian"):
            image = (
                None
                if no_cache
                else debian.find_debian(self.engine, system.os_packages, self.locker.platform)
            )
            if image:
                return image
            self._fetch(system.os_packages)
            return debian.make_debian(self.engine, system.os_packages, self.locker.platform)

    def _fetch(self, files: Sequence[SystemFile], manager: PackageManager | None = None) -> None:
        site = self.engine.site
        lacking = Packages(site).lacking(files)
        if not lacking:
            return
        site.refuse_if_offline(lacking[0].file)
        manager = manager or self._any_debians_manager()
        with site.progress.step(f"Download {len(lacking)} system packages", "download"):
            manager.fetch(lacking)

    def _any_debians_manager(self) -> PackageManager:
        """Only the image's apt is used, so it need not be the locked Debian, nor for the same platform."""
        image = ensure_os_image(self.engine, DEFAULT_OS, parse_platform(self.engine.platform))
        return PackageManager(self.engine, image, self.locker.device.name, is_plain_debian=True)

    def _manager_in(self, root: Image, system: LockedSystem) -> PackageManager:
        is_plain_debian = self.vendor_base is None and system.os_image == DEFAULT_OS
        return PackageManager(self.engine, root, self.locker.device.name, is_plain_debian)


def _with_system(lock: Lock, system: LockedSystem | None) -> Lock:
    return lock.model_copy(update={"system": system})


def _moves(locked: LockedSystem, newest: LockedSystem) -> list[str]:
    before = {file.name: file.version for file in locked.files}
    after = {file.name: file.version for file in newest.files}
    return [
        f"{name} {before.get(name, '(none)')} -> {after.get(name, '(none)')}"
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]
