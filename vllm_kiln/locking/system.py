"""The system under the Python stack: lock the OS image and the system packages, and follow that lock in a build."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from vllm_kiln._util.paths import BUILT_IN_DEVICES
from vllm_kiln.devices.schema import DEFAULT_OS
from vllm_kiln.engine import debian
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.loading import config_digest
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.device_locks import Locker, system_inputs
from vllm_kiln.locking.lock_file import Lock, LockedSystem, SystemFile, SystemLayer, read_lock
from vllm_kiln.locking.pins import is_at_pin, is_own_image, needs_pin, pin_image, pull_again
from vllm_kiln.locking.system_packages import LeftTheMirrorError, NoMirrorError
from vllm_kiln.locking.system_root import SystemRoot


def unlocked_parts(locker: Locker, lockable: Sequence[list[str]], lock: Lock | None) -> list[str]:
    """What `lock` can pin of the system and has not, in words for a message. This needs no engine."""
    asked = system_inputs(locker.device)
    system = asked
    if lock and lock.system:
        system = lock.system.for_inputs(asked)
    elif lock and _may_stay_without_system(locker, lockable):
        return []
    parts = []
    if asked.os_image and needs_pin(asked.os_image) and not system.pins_os:
        parts.append(f"the OS image {asked.os_image}")
    base_pin = None if locker.device.base_given else locker.base_pin()
    is_for_another_base = base_pin is not None and base_pin.id != system.base_id
    is_incomplete = len(_fitting_layers(system, lockable)) < len(lockable)
    if lockable and not is_own_image(asked.os_image) and (is_incomplete or is_for_another_base):
        parts.append("the system packages")
    return parts


def note_unlockable_packages(locker: Locker, lockable: Sequence[list[str]]) -> None:
    """No command can lock these, so they fail no locked build. They count as part of the user's own commands."""
    device = locker.device
    if not device.spec.system.by_manager:
        return
    os_image = system_inputs(device).os_image
    if device.spec.base.dockerfile:
        reason = f"they are installed on top of {device.spec.base.dockerfile}"
    elif not lockable:
        reason = "the template block after_base comes before them"
    elif is_own_image(os_image):
        reason = f"{os_image} has no pin"
    else:
        return
    locker.site.progress.note(
        f"The system packages of {device.name} cannot be locked, because {reason}. "
        "A build takes the mirror's versions, also with --locked (docs/reference/locks.md)."
    )


def _may_stay_without_system(locker: Locker, lockable: Sequence[list[str]]) -> bool:
    """The first release's locks have no system part. They need none if the device has only the default OS."""
    return not lockable and system_inputs(locker.device).os_image in ("", DEFAULT_OS)


def _fitting_layers(system: LockedSystem, lockable: Sequence[list[str]]) -> list[SystemLayer]:
    """Each layer was chosen on top of those below it, so none counts after the first that differs."""
    layers = []
    for layer, wanted in zip(system.layers, lockable, strict=False):
        if layer.wanted != wanted:
            break
        layers.append(layer)
    return layers


@dataclass(frozen=True)
class ReadySystem:
    lock: Lock
    root: Image
    """The image to build on."""
    followed: Lock
    """The lock as far as the build follows it. The store has its system packages."""


@dataclass(frozen=True)
class System:
    engine: Engine
    locker: Locker
    lockable: Sequence[list[str]]
    """The packages of each step that installs some, as far as they can be locked."""
    vendor_base: Image | None = None

    def update_lock(self, lock: Lock, *, upgrade: bool = False) -> Lock:
        """Fill in what the lock lacks, and write it."""
        if upgrade:
            before = lock.system
            system = self._newest()
        elif lock.system is None and _may_stay_without_system(self.locker, self.lockable):
            return lock
        else:
            before = self._valid_part(lock)
            try:
                system = self._with_layers(self._with_os(before, upgrade=False))
            except LeftTheMirrorError as error:
                return self._lock_again(lock, error)
        if system == before and self.locker.state().is_fresh:
            return lock
        return self.locker.write(_with_system(lock, system), lock)

    def prepare(
        self, lock: Lock, *, locked: bool, no_cache: bool = False, may_renew: bool = True
    ) -> ReadySystem:
        """With `may_renew`, today's packages replace those of a built-in lock that nobody serves any longer."""
        try:
            root, followed = self._get(lock, locked=locked, no_cache=no_cache)
        except LeftTheMirrorError as error:
            if may_renew and not self._is_users_choice(lock):
                renewed = self._renew_for_this_build(lock, error)
            elif locked:
                raise
            else:
                lock = self._lock_again(lock, error)
                renewed = lock
            root, followed = self._get(renewed, locked=locked, no_cache=no_cache)
        return ReadySystem(lock, root, followed)

    def fetch_os(self, lock: Lock) -> None:
        """Put the OS's packages in the store. A build skips that if the engine has the OS image."""
        if lock.system:
            self._root.fetch(lock.system.os_packages)

    @property
    def _root(self) -> SystemRoot:
        return SystemRoot(self.engine, self.locker, self.vendor_base)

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

    def _lock_again(self, lock: Lock, cause: LeftTheMirrorError) -> Lock:
        self._note(f"{cause.problem}\nSo the system is locked again.")
        return self.update_lock(lock, upgrade=True)

    def _renew_for_this_build(self, lock: Lock, cause: LeftTheMirrorError) -> Lock:
        """The lock with today's system packages. It is not written."""
        name = self.locker.device.name
        self._note(f"warning: {cause.problem}\nSo this build of {name} takes today's system packages.")
        system = self._newest()
        moves = _moves(self._valid_part(lock), system)
        self._note("\n  ".join(["These differ from the lock, which was not changed:", *moves]))
        self._note(f"To pin them, run `lock --device {name} --upgrade-package os`.")
        return _with_system(lock, system)

    def _get(self, lock: Lock, *, locked: bool, no_cache: bool) -> tuple[Image, Lock]:
        """The image to build on, and the part of the lock that the build follows."""
        name = self.locker.device.name
        system = self._valid_part(lock)
        has_own_lock = self.locker.state().is_own and not self.locker.device.built_in
        was_for_a_base = lock.system is not None and lock.system.base_id != ""
        is_users_lock = has_own_lock or (locked and self._must_follow_parents_lock)
        if is_users_lock and was_for_a_base and not system.layers and self.lockable:
            base = self.locker.device.base_image(self.locker.platform)
            raise UsageError(
                f"The lock's system packages were chosen for another base than {base}.",
                f"Run `lock --device {name}` and commit the result.",
            )
        try:
            root = self._root.image(system, no_cache=no_cache)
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
            root = self._root.image(system)
        added = [file for layer in system.layers for file in layer.packages]
        self._root.fetch(added, self._root.manager_in(root, system))
        self._note_unlocked_parts(system)
        return root, _with_system(lock, system if lock.system else None)

    @property
    def _must_follow_parents_lock(self) -> bool:
        device = self.locker.device
        return not (device.built_in or device.base_given)

    def _note_unlocked_parts(self, system: LockedSystem) -> None:
        note_unlockable_packages(self.locker, self.lockable)
        if is_own_image(system.os_image):
            return
        parts = []
        if system.os_image and not system.pins_os:
            parts.append(system.os_image)
        if len(system.layers) < len(self.lockable):
            parts.append("system packages")
        if parts:
            name = self.locker.device.name
            how = f"`lock --device {name} --upgrade-package os` locks what can be (docs/reference/locks.md)."
            self._note(f"The lock of {name} does not contain its {' or its '.join(parts)}. {how}")

    def _valid_part(self, lock: Lock) -> LockedSystem:
        """The locked system packages that are still valid. The lock may be a parent's, or for another base."""
        system = (lock.system or LockedSystem()).for_inputs(system_inputs(self.locker.device))
        layers = _fitting_layers(system, self.lockable)
        if not layers or system.base_id != self._base_id():
            return system.model_copy(update={"layers": [], "base_id": ""})
        return system.model_copy(update={"layers": layers})

    def _base_id(self) -> str:
        return config_digest(self.engine, self.vendor_base) if self.vendor_base else ""

    def _newest(self) -> LockedSystem:
        return self._with_layers(self._with_os(system_inputs(self.locker.device), upgrade=True))

    def _with_os(self, system: LockedSystem, *, upgrade: bool) -> LockedSystem:
        name = system.os_image
        pin = system.os_pin
        if not name or is_own_image(name) or system.os_packages or (pin and pin.digest):
            return system
        if name == DEFAULT_OS:
            manager = self._root.any_debians_manager()
            with self.engine.site.progress.step(f"Lock the packages of {name}", "lock"):
                (files,) = manager.resolve([debian.PACKAGES], self.locker.platform)
            return system.model_copy(update={"os_packages": files})
        if upgrade and self.engine.site.settings.may_pull:
            pull_again(self.engine, name, str(self.locker.platform))
        image = self._root.image_by_name(name)
        if pin and is_at_pin(self.engine, image, pin):
            return system
        return system.model_copy(update={"os_pin": pin_image(self.engine, image, name), "layers": []})

    def _with_layers(self, system: LockedSystem) -> LockedSystem:
        lists = self.lockable
        layers = list(system.layers)
        done = len(layers)
        # An OS image that is not pinned may change under the locked packages.
        is_pinned = self.vendor_base is not None or system.pins_os
        if done == len(lists) or not is_pinned:
            return system
        manager = self._root.manager_in(self._root.image(system), system)
        with self.engine.site.progress.step("Lock the system packages", "lock"):
            found = manager.resolve(list(accumulate(lists))[done:])
        for wanted, files in zip(lists[done:], found, strict=True):
            below = {file for layer in layers for file in layer.packages}
            layers.append(SystemLayer(wanted=wanted, packages=[file for file in files if file not in below]))
        return system.model_copy(update={"layers": layers, "base_id": self._base_id()})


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
