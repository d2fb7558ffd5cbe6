"""Find a device's lock and the pin of its base, tell whether the lock is stale, and refresh it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from packaging.utils import canonicalize_name

from vllm_kiln._util import paths
from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.platforms import Platform
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.devices.schema import VllmTree
from vllm_kiln.devices.variants import with_keys
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.errors import BuildError, UnavailableError, UsageError, suggestion
from vllm_kiln.locking.direct_packages import lock_direct, without_addresses
from vllm_kiln.locking.extras import check_extras, check_vllm_extras
from vllm_kiln.locking.kernels import check_kernels
from vllm_kiln.locking.lock_file import (
    BaseContents,
    BasePin,
    Lock,
    LockedDirect,
    LockedModel,
    LockedSystem,
    LockInputs,
    lock_text,
    pins_text,
    read_lock,
    read_pins,
)
from vllm_kiln.locking.lock_inputs import direct_packages, local_files, lock_inputs, requirements_files
from vllm_kiln.locking.lock_summary import describe_changes, describe_date_limit, describe_origins
from vllm_kiln.locking.locked_model import lock_model
from vllm_kiln.locking.requirement_options import check_options, check_sources
from vllm_kiln.locking.source_reader import SourceReader
from vllm_kiln.locking.vllm_commit import on_its_commit
from vllm_kiln.locking.vllm_source import check_wheel_version, fetch_tree
from vllm_kiln.site.site import Site


@dataclass(frozen=True)
class LockState:
    inputs: LockInputs
    path: Path
    """Where the lock is, or where a refreshed one goes."""
    lock: Lock | None
    """The lock that fits; failing that, the nearest one in the `extends` chain."""
    vendor_base: BaseContents | None = None
    system: LockedSystem | None = None
    """What the device asks of its system, if the lock is its own. One that it shares need not have that."""
    unpinned: tuple[str, ...] = ()
    """What `lock` could not pin and `--locked` needs, in words for a message."""

    @property
    def is_own(self) -> bool:
        return self.system is not None

    @property
    def previous(self) -> Lock | None:
        """The lock whose choices a new one keeps. One that added no package has made none."""
        return None if self.lock is None or self.lock.inputs.adds_nothing else self.lock

    @property
    def is_fresh(self) -> bool:
        if self._system_differences:
            return False
        if self.inputs.adds_nothing:
            return True
        if self.lock is None or self.lock.inputs != self.inputs:
            return False
        return self.vendor_base is None or self.lock.fits(self.vendor_base)

    @property
    def staleness(self) -> str:
        if self.lock is None:
            return f"{self.path} is missing"
        differences = [*self.inputs.differences(self.lock.inputs), *self._system_differences]
        changed = ", ".join(differences).replace("_", " ") or "the base"
        condition = "stale" if self.path.exists() else "missing"
        return f"{self.path} is {condition} (changed: {changed})"

    @property
    def _system_differences(self) -> list[str]:
        if self.system is None or self.lock is None or self.lock.system is None:
            return []
        differences = []
        if self.lock.system.os_image != self.system.os_image:
            differences.append("OS image")
        if self.lock.system.wanted != self.system.wanted:
            differences.append("system packages")
        return differences


def system_inputs(device: Device) -> LockedSystem:
    base = device.spec.base
    wanted = {f"{manager}={name}" for manager, name in device.spec.system.by_manager}
    return LockedSystem(os_image="" if base.image else base.os_image, wanted=sorted(wanted))


@dataclass(frozen=True)
class Locker:
    """Keeps the lock of one device for one platform."""

    device: Device
    platform: Platform
    site: Site

    @property
    def paths(self) -> list[Path]:
        """Where the lock may be, the place to write one first."""
        device = self.device
        name = f"linux-{self.platform.architecture}.lock"
        if device.rehearsal:
            name = f"rehearsal-{name}"
        candidates = [file.with_name(name) for file in device.chain]
        # An installed copy never writes into itself, and a choice made for one run changes no committed lock.
        if device.overridden or (device.built_in and paths.INSTALLED):
            candidates.insert(0, self.site.cache.folder("locks", value_sha256(str(device.file))[:12]) / name)
        return candidates

    def state(self, vendor_base: BaseContents | None = None) -> LockState:
        inputs = lock_inputs(self.device, self.platform, self.site)
        system = system_inputs(self.device)
        if inputs.adds_nothing and not system.wanted:
            return LockState(inputs, self.paths[0], None, vendor_base)
        nearest = None
        for path, lock in self._locks():
            is_own = path.parent == self.device.file.parent and not lock.copied
            state = LockState(inputs, path, lock, vendor_base, system if is_own else None)
            if state.is_fresh:
                return state
            nearest = nearest or state.lock
            if is_own:  # A device's own lock has its choices, even when stale.
                return replace(
                    state, path=self.paths[0], lock=nearest, system=system if nearest is state.lock else None
                )
        return LockState(inputs, self.paths[0], nearest, vendor_base)

    def _locks(self) -> Iterator[tuple[Path, Lock]]:
        """In the order in which they count."""
        yield from self._users_locks()
        for path in filter(Path.exists, self.paths):
            if path.is_relative_to(paths.BUILT_IN_DEVICES):
                yield path, read_lock(path)

    def _users_locks(self) -> list[tuple[Path, Lock]]:
        files = [path for path in self.paths if not path.is_relative_to(paths.BUILT_IN_DEVICES)]
        found = [(path, read_lock(path)) for path in files if path.exists()]
        found = [(path, lock) for path, lock in found if not lock.copied or self._is_on_its_release(lock)]
        return sorted(found, key=lambda pair: pair[1].copied)

    def _is_on_its_release(self, lock: Lock) -> bool:
        """Whether the device still has the built-in parent and the vLLM that this lock records."""
        parent = self.device.parent
        if parent is None or lock.parent is None or lock.parent.device != parent.device:
            return False
        return lock.parent.version == lock.inputs.vllm_version == self.device.spec.vllm.version

    def current(self, vendor_base: BaseContents | None = None, *, locked: bool) -> Lock:
        state = self.state(vendor_base)
        if state.inputs.adds_nothing and vendor_base and (state.is_fresh or not locked):
            self.keep_release(state, writes=not locked)
            return self._without_packages(state, vendor_base)
        if state.lock and state.is_fresh:
            self.check_extras(state)
            return self.keep_release(state, writes=not locked) or state.lock
        if locked:
            raise self.stale_error(state)
        return self.refresh(state)

    def _without_packages(self, state: LockState, base: BaseContents) -> Lock:
        system = self._system(state) if system_inputs(self.device).wanted else None
        return Lock(inputs=state.inputs, base=base, system=system)

    def keep_release(self, state: LockState, *, writes: bool = True) -> Lock | None:
        """Write a lock beside a device that a newer vllm-kiln would otherwise move to another vLLM. Return it."""
        if not self._follows_the_tool():
            return None
        if state.inputs.adds_nothing:
            lock = self._without_packages(state, BaseContents(python="", glibc="", packages={}))
        elif state.lock and state.is_fresh:
            lock = state.lock
        else:
            return None
        device = self.device
        lock = lock.model_copy(update={"parent": device.parent, "copied": not state.is_own})
        version = device.spec.vllm.version
        reason = "no lock of its own records that"
        if writes:
            try:
                write_atomically(self.paths[0], lock_text(lock))
            except OSError as error:
                reason = f"{self.paths[0]} cannot be written: {error.strerror}"
            else:
                self.site.progress.note(
                    f"Commit the new lock {self.paths[0]}: it keeps {device.name} on vLLM {version}."
                )
                return lock
        self.site.progress.note(
            f"{device.name} takes vLLM {version} from this vllm-kiln, and {reason}. A newer vllm-kiln may move it. "
            f"To prevent that, run `lock --device {device.name}` where its folder can be written, and commit the lock."
        )
        return None

    def _follows_the_tool(self) -> bool:
        """Whether only the built-in parent of today says which vLLM the device has."""
        device = self.device
        if device.parent is None or device.on_todays_parent or device.overridden or device.rehearsal:
            return False
        if device.spec.vllm.commit or any(read_spec(file)[0].vllm.version for file in device.users_files):
            return False
        return not any(self._is_on_its_release(lock) for _, lock in self._users_locks())

    def check_extras(self, state: LockState) -> None:
        """Before a stale lock is resolved again, only the extras of vLLM itself can be known."""
        self._check_options(state.lock if state.is_fresh else None)
        packages = Packages(self.site)
        try:
            if state.lock and state.is_fresh and not state.inputs.adds_nothing:
                check_extras(state.lock, packages, self._own_projects())
            else:
                with suppress(UnavailableError):  # Locking needs the same release, and says what is wrong.
                    check_vllm_extras(state.inputs, _same_vllm(state), packages)
        except UsageError as error:
            raise UsageError(f"{self.device.file}: {error.problem}", error.remedy) from None

    def _own_projects(self) -> set[str]:
        found = direct_packages(self.device)
        return {wanted.origin for wanted, direct in found if direct.is_local and Path(direct.place).is_dir()}

    def stale_error(self, state: LockState) -> UsageError:
        return UsageError(f"The lock {state.staleness}.", self.how_to_lock)

    @property
    def how_to_lock(self) -> str:
        command = f"lock --device {self.device.name}"
        if self.platform.architecture != "amd64":
            command += f" --platform {self.platform}"
        return (
            f"Run `{command}` and commit the result. --locked, the default in CI, never changes a lock; "
            "--no-locked does."
        )

    def refresh(self, state: LockState, upgrade: Collection[str] = (), *, afresh: bool = False) -> Lock:
        upgraded = frozenset(map(canonicalize_name, upgrade))
        before = state.lock.versions() if state.lock else {}
        unknown = sorted(upgraded - {"vllm", *before})
        if before and unknown:
            hint = suggestion(unknown[0], before)
            raise UsageError(
                f"--upgrade-package: {unknown[0]} is not in the lock of {self.device.name}.{hint}"
            )
        packages = Packages(self.site)
        lock = self._resolve(state, upgraded, packages, afresh=afresh)
        if lock != state.lock:
            details = [*describe_origins(state.lock, lock, packages), *describe_date_limit(state.lock, lock)]
            self.write(lock, state.lock, details)
        return lock

    def write(self, lock: Lock, earlier: Lock | None, details: Sequence[str] = ()) -> Lock:
        """An upgrade belongs to this device, not to the parent whose lock it shared."""
        lock = lock.model_copy(update={"parent": self.device.parent, "copied": False})
        write_atomically(self.paths[0], lock_text(lock))
        summary = f"Wrote {self.paths[0]}: {describe_changes(earlier, lock)}"
        self.site.progress.note("\n  ".join([summary, *details]))
        return lock

    def resolve(self, state: LockState) -> Lock:
        """A fresh lock, which is not written."""
        return self._resolve(state, frozenset(), Packages(self.site), afresh=False)

    def _resolve(
        self, state: LockState, upgrade: frozenset[str], packages: Packages, *, afresh: bool
    ) -> Lock:
        """With `afresh`, no earlier version is preferred."""
        from vllm_kiln.locking.resolving import Resolver  # rattler is slow to import.

        self.check_indexes()
        self._check_options(None)
        model = self._model(state, upgrade)
        with self.site.progress.step(f"Lock {self.device.name}", "lock"):
            for file in local_files(self.device):
                packages.add(file)
            tree = self.device.spec.vllm.tree
            source = Path(tree.path) if tree and tree.path else None
            try:
                lock = Resolver(
                    inputs=state.inputs,
                    previous=None if afresh else state.previous,
                    upgrade=upgrade,
                    sources=packages,
                    vendor_base=state.vendor_base,
                    tree=source,
                    direct=self._direct(state, upgrade, packages),
                    parents=self._parents(),
                    os_image=self.device.spec.base.os_image,
                ).resolve()
                self._check_options(lock)
                check_kernels(self.device, lock)
                check_extras(lock, packages, self._own_projects())
            except (BuildError, UsageError) as error:
                raise type(error)(f"{self.device.file}: {error.problem}", error.remedy) from None
        if lock.torch and lock.torch["installed"] != lock.torch_asked:
            self.site.progress.note(
                f"vLLM {lock.inputs.vllm_version} asks for torch {lock.torch_asked}. "
                f"{self.device.name} gets {lock.torch['installed']}, the nearest that base.conda can be solved with."
            )
        return lock.model_copy(
            update={"parent": self.device.parent, "model": model, "system": self._system(state)}
        )

    def _system(self, state: LockState) -> LockedSystem:
        """The locked system that is still valid. A lock with none takes a parent's, to share its layers."""
        asked = system_inputs(self.device)
        parents = map(read_lock, filter(Path.exists, self.paths[1:]))
        for lock in chain([state.lock], parents):
            if lock and lock.system:
                return lock.system.for_inputs(asked)
        return asked

    def _model(self, state: LockState, upgrade: frozenset[str]) -> LockedModel | None:
        if state.lock and state.lock.inputs.model == state.inputs.model and "model" not in upgrade:
            return state.lock.model
        return lock_model(self.device.spec.serve.model, self.site) if state.inputs.model else None

    def _direct(self, state: LockState, upgrade: frozenset[str], packages: Packages) -> list[LockedDirect]:
        from vllm_kiln.locking.conda_packages import CondaPreferences  # rattler is slow to import.

        # A conda base is solved later, and keeps the Python of the previous lock where it can.
        base = state.vendor_base
        if base is None and state.previous:
            base = state.previous.base
        python = base.python if base else CondaPreferences.python
        reader = SourceReader(packages, self.device.spec.base.os_image)
        earlier = state.lock.direct if state.lock else []
        kept = {package.origin: package for package in earlier if package.file.name not in upgrade}
        tools = {package.file.name: package.build for package in kept.values()}
        found = []
        for wanted, direct in direct_packages(self.device):
            locked = kept.get(wanted.origin)
            # A lock leaves out what an unused extra asks for by address, so other extras need another reading.
            if locked is None or not (state.lock and wanted in state.lock.inputs.direct):
                locked = lock_direct(direct, wanted.origin, reader, python, locked)
            found.append(locked)
        # An edit to a project is no reason to move the tools that build it.
        return [
            package.model_copy(update={"build": tools.get(package.file.name, [])})
            for package in without_addresses(found, state.inputs.direct)
        ]

    def _parents(self) -> list[Lock] | None:
        if not self.device.adds_packages:
            return None
        others = (path for path in self.paths[1:] if path.parent != self.device.file.parent)
        return list(map(read_lock, filter(Path.exists, others)))

    def check_indexes(self) -> None:
        for file in requirements_files(self.device):
            check_sources(file, self.site.settings)

    def _check_options(self, lock: Lock | None) -> None:
        for file in requirements_files(self.device):
            check_options(file, lock)

    def on_its_commit(self) -> "Locker":
        """With the full id and the version of the device's `vllm.commit`, if it has one."""
        locks = map(read_lock, filter(Path.exists, self.paths))
        return replace(self, device=on_its_commit(self.device, locks, self.site))

    def with_local_source(self, *, upgrade: bool = False) -> Device:
        """The device as it can be planned: its commit is resolved, and its vLLM's source is on this machine."""
        device = self.on_its_commit()._with_fetched_source(upgrade=upgrade)
        vllm = device.spec.vllm
        if vllm.tree and not vllm.has_source_tree:
            wheel = Path(vllm.tree.path)
            remedy = f"Set vllm.version in {device.file} to the wheel's version, or name another wheel."
            check_wheel_version(wheel, wheel.name, [vllm.version, *vllm.base_versions], remedy)
        return device

    def _with_fetched_source(self, *, upgrade: bool) -> Device:
        """Replace a vLLM that is named by an address with its local copy, at the pin that a lock has for it."""
        device = self.device
        tree = device.spec.vllm.tree
        if tree is None or tree.path:
            return device
        origin = f"{value_sha256([tree.url, tree.git, tree.ref])[:12]}@"
        # An address on the command line means what is there now.
        locks = [] if upgrade or device.overridden else filter(Path.exists, self.paths)
        pins = (read_lock(path).inputs.vllm_pin for path in locks)
        pinned = next((pin.removeprefix(origin) for pin in pins if pin.startswith(origin)), "")
        path, pin = fetch_tree(tree, pinned, self.site)
        return replace(with_keys(device, "vllm", source=VllmTree(path=str(path))), source_pin=origin + pin)

    def base_pin(self) -> BasePin | None:
        return self.pin_for(self.device.base_image(self.platform))

    def pin_for(self, image: str) -> BasePin | None:
        """The nearest pin of that image in the `extends` chain."""
        for path in filter(Path.exists, self._pin_paths):
            for pin in read_pins(path):
                if pin.image == image:
                    return pin
        return None

    def write_pins(self, pins: Sequence[BasePin]) -> Path:
        path = self._pin_paths[0]
        write_atomically(path, pins_text(pins))
        return path

    @property
    def _pin_paths(self) -> list[Path]:
        return [lock.with_suffix(".base.json") for lock in self.paths]


def _same_vllm(state: LockState) -> LockedFile | None:
    """vLLM's file in a stale lock, if the device still has that release."""
    if state.lock and {"vllm_version", "vllm_commit"}.isdisjoint(state.inputs.differences(state.lock.inputs)):
        return state.lock.vllm
    return None
