"""The system under the Python stack: lock the OS image and the system packages, and get them for a build."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

from filelock import FileLock

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building import debian
from vllm_kiln.building.pins import image_at_pin, pin_of
from vllm_kiln.building.system_packages import LeftTheMirrorError, NoMirrorError, PackageManager
from vllm_kiln.devices.schema import DEFAULT_OS
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.engine.archives import config_digest
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.os_image import ensure_os_image
from vllm_kiln.engine.transfers import pull_image
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.device_locks import system_inputs
from vllm_kiln.locking.lock_file import Lock, LockedSystem, SystemFile, SystemLayer
from vllm_kiln.planning.plan import Plan


@dataclass(frozen=True)
class System:
    engine: Engine
    plan: Plan
    vendor_base: Image | None = None

    def locked(self, lock: Lock, *, upgrade: bool = False) -> Lock:
        """Fill in what the lock lacks, and write it. A lock from before this part existed waits for an upgrade."""
        if lock.system is None and not upgrade:
            return lock
        before = system_inputs(self.plan.device) if upgrade else self._valid_part(lock)
        system = self._with_layers(self._with_os(before, upgrade=upgrade))
        if system == (lock.system if upgrade else before):
            return lock
        return self.plan.locker(self.engine.site).write(lock.model_copy(update={"system": system}), lock)

    def prepared(self, lock: Lock, *, locked: bool, no_cache: bool = False) -> tuple[Lock, Image, Lock]:
        """The lock, the image to build on, and the lock as far as the build follows it. The store has its files."""
        try:
            lock = lock if locked else self.locked(lock)
            return lock, *self._ready(lock, locked=locked, no_cache=no_cache)
        except LeftTheMirrorError as error:
            if locked:
                raise
            self.engine.site.progress.note(f"{error.problem} So the system is locked again.")
        lock = self.locked(lock, upgrade=True)
        return lock, *self._ready(lock, locked=locked, no_cache=no_cache)

    def fetch_os(self, lock: Lock) -> None:
        """A build needs them only until the engine has their image."""
        self._fetch(lock.system.os_packages if lock.system else [], None)

    def _ready(self, lock: Lock, *, locked: bool, no_cache: bool) -> tuple[Image, Lock]:
        system, name, note = self._valid_part(lock), self.plan.device.name, self.engine.site.progress.note
        is_own = self.plan.locker(self.engine.site).state().is_own and not self.plan.device.built_in
        if is_own and lock.system and lock.system.base_id and not system.layers and self._lockable_lists():
            raise UsageError(
                f"The lock's system packages were chosen for another base than {self.plan.base_image}.",
                f"Run `lock --device {name}` and commit the result.",
            )
        try:
            root = self._root(system, no_cache=no_cache)
        except NoMirrorError as error:
            if is_own:
                raise
            if locked:
                unlocked = f"To start from {system.os_image} instead of the locked OS, give --no-locked."
                raise NoMirrorError(error.problem, f"{error.remedy}\n{unlocked}") from None
            # A site may have a mirror of the registry, and none of Debian.
            note(f"warning: {error.problem}\nSo {name} starts from {system.os_image} as it is here.")
            system = system_inputs(self.plan.device)
            root = self._root(system)
        self._fetch([file for layer in system.layers for file in layer.packages], root)
        loose = [system.os_image] if system.os_image and not (system.os_packages or system.os_pin) else []
        loose += ["system packages"] * (len(system.layers) < sum(bool(it.system) for it in self.plan.layers))
        if loose:
            how = f"`lock --device {name} --upgrade-package os` locks what can be (docs/reference/locks.md)."
            note(f"The lock of {name} does not hold its {' or its '.join(loose)}. {how}")
        return root, lock.model_copy(update={"system": system if lock.system else None})

    def _valid_part(self, lock: Lock) -> LockedSystem:
        """The lock may be a parent's, or have been made for another base."""
        system = (lock.system or LockedSystem()).for_inputs(system_inputs(self.plan.device))
        pairs = zip(system.layers, self._lockable_lists(), strict=False)
        layers = [layer for layer, _ in takewhile(lambda it: it[0].wanted == it[1], pairs)]
        if not layers or system.base_id != self._base_id():
            return system.model_copy(update={"layers": [], "base_id": ""})
        return system.model_copy(update={"layers": layers})

    def _lockable_lists(self) -> list[list[str]]:
        """A team's Dockerfile or template may add sources and packages, which only its build can show."""
        layers = () if self.plan.team_dockerfile else takewhile(lambda it: not it.block, self.plan.layers)
        return [list(layer.system) for layer in layers if layer.system]

    def _base_id(self) -> str:
        return config_digest(self.engine, self.vendor_base) if self.vendor_base else ""

    def _with_os(self, system: LockedSystem, *, upgrade: bool) -> LockedSystem:
        engine, name, platform = self.engine, system.os_image, self.plan.platform
        if not name or system.os_packages or system.os_pin:
            return system
        if name == DEFAULT_OS:
            manager = self._manager(self._any_debian())
            with engine.site.progress.step(f"Lock the packages of {name}", "lock"):
                return system.model_copy(
                    update={"os_packages": manager.resolve([debian.PACKAGES], platform)[0]}
                )
        if upgrade and engine.site.settings.may_pull and not name.startswith("vllm-kiln/"):
            pull_image(engine, name, str(platform))
        pin = pin_of(engine, ensure_os_image(engine, name, platform), name)
        return system.model_copy(update={"os_pin": pin, "layers": []}) if pin else system

    def _with_layers(self, system: LockedSystem) -> LockedSystem:
        lists, layers = self._lockable_lists(), list(system.layers)
        # An OS image that is not pinned may change under them.
        if len(layers) == len(lists) or not (self.vendor_base or system.os_packages or system.os_pin):
            return system
        manager = self._manager(self._root(system))
        with self.engine.site.progress.step("Lock the system packages", "lock"):
            found = manager.resolve(list(accumulate(lists))[len(layers) :])
        for wanted, files in zip(lists[len(layers) :], found, strict=True):
            below = {file for layer in layers for file in layer.packages}
            layers.append(SystemLayer(wanted=wanted, packages=[it for it in files if it not in below]))
        return system.model_copy(update={"layers": layers, "base_id": self._base_id()})

    def _root(self, system: LockedSystem, *, no_cache: bool = False) -> Image:
        engine, platform = self.engine, self.plan.platform
        if self.vendor_base:
            return self.vendor_base
        if system.os_pin:
            return image_at_pin(engine, self.plan, system.os_pin, "os")
        if not system.os_packages:
            return ensure_os_image(engine, system.os_image, platform)
        with FileLock(engine.site.cache.folder("guards") / "debian"):
            if not no_cache and (image := engine.find(debian.debian_tag(system.os_packages))):
                return image
            self._fetch(system.os_packages, None)
            return debian.make_debian(engine, system.os_packages, platform)

    def _fetch(self, files: Sequence[SystemFile], image: Image | None) -> None:
        packages = Packages(self.engine.site)
        if lacking := packages.lacking(files):
            packages.site.refuse_if_offline(lacking[0].file)
            manager = self._manager(image or self._any_debian())
            with self.engine.site.progress.step(f"Download {len(lacking)} system packages", "download"):
                manager.fetch(lacking)

    def _any_debian(self) -> Image:
        """Only its apt is used, so it need not be the locked one, nor for the same platform."""
        return ensure_os_image(self.engine, DEFAULT_OS, parse_platform(self.engine.platform))

    def _manager(self, image: Image) -> PackageManager:
        return PackageManager(self.engine, image, self.plan.device.name)
