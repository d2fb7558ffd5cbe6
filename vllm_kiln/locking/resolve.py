"""Lock all that a device's image is made from. `lock` and a build both call `resolve`.

The order is fixed. The images come first, because the packages and the system are chosen for what the base contains.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from vllm_kiln._util import paths
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.locking.device_locks import Locker, system_inputs
from vllm_kiln.locking.lock_file import BaseContents, Lock
from vllm_kiln.locking.pins import MissingBaseError, Pins
from vllm_kiln.locking.system import System, unlocked_parts


@dataclass(frozen=True)
class LockRequest:
    """What a device needs locked."""

    locker: Locker
    pins: Pins
    system_packages: Sequence[list[str]]
    """The packages of each step that installs some, as far as they can be locked."""


@dataclass(frozen=True)
class Upgrade:
    """What may move although its lock still fits."""

    everything: bool = False
    names: frozenset[str] = frozenset()
    """Packages, and the words `base` and `os`."""


class BaseFinder(Protocol):
    """Gets the base for `resolve`, which cannot build a team's Dockerfile or a stand-in itself."""

    @property
    def is_for_build(self) -> bool:
        """A build needs the engine and the base. `lock` does what it can without them, and says what is left."""

    def engine(self) -> Engine: ...

    def fetch(self, name: str) -> None:
        """Bring one of the images that need a pin onto the engine, by its name."""

    def is_at_hand(self) -> bool: ...

    def image(self) -> Image | None:
        """None for a device that starts from an OS image."""

    def contents(self) -> BaseContents | None:
        """What the Python packages are resolved against."""


_NO_UPGRADE = Upgrade()


def resolve(
    request: LockRequest,
    base: BaseFinder,
    *,
    locked: bool = False,
    upgrade: Upgrade = _NO_UPGRADE,
    before_resolving: Callable[[Locker], object] | None = None,
) -> None:
    """Afterwards the stored lock fits the device. With `locked`, what would have to be written is an error."""
    if locked:
        check_locked(request)
    else:
        _pin_images(request, base, upgrade)
        _lock_packages(request, base, upgrade, before_resolving)
        _lock_system(request, base, upgrade)


def check_locked(request: LockRequest) -> None:
    """Raise if the lock is stale or a pin is missing. This needs no engine."""
    locker = request.locker
    state = locker.state()
    if not state.is_fresh:
        raise locker.stale_error(state)
    missing = unpinned_parts(request)
    if missing and must_be_pinned(locker):
        raise UsageError(
            f"The lock of {locker.device.name} does not pin {' or '.join(missing)}.", locker.how_to_lock
        )


def unpinned_parts(request: LockRequest) -> list[str]:
    """What `lock` can pin and has not, in words for a message."""
    images = [f"the image {name}" for name in request.pins.missing()]
    lock = request.locker.state().lock
    return images + unlocked_parts(request.locker, request.system_packages, lock)


def must_be_pinned(locker: Locker) -> bool:
    """False where the user has no lock to commit: it would be the tool's own, or be for this run alone."""
    device = locker.device
    is_from_archive = bool(locker.site.settings.offline_archive)
    return not (device.built_in or device.base_given or device.rehearsal or is_from_archive)


def _pin_images(request: LockRequest, base: BaseFinder, upgrade: Upgrade) -> None:
    locker = request.locker
    pins = request.pins
    if base.is_for_build and locker.paths[0].is_relative_to(paths.BUILT_IN_DEVICES):
        return  # Only `lock` writes a pin into the tool's own checkout.
    moving: list[str] = []
    if "base" in upgrade.names:
        moving = list(pins.platforms)
    elif upgrade.everything:
        moving = [name for name, pin in pins.stored().items() if pin.digest]
    for name in dict.fromkeys([*moving, *pins.open_names()]):
        if base.is_for_build:
            base.fetch(name)
        try:
            pin = pins.current(base.engine(), name, upgrade=name in moving)
        except UnavailableError as error:
            if base.is_for_build or name in moving:
                raise
            if name in pins.missing():
                _note_left_out(locker, f"{name} was not pinned.", error)
        else:
            pins.write(pin)


def _lock_packages(
    request: LockRequest,
    base: BaseFinder,
    upgrade: Upgrade,
    before_resolving: Callable[[Locker], object] | None,
) -> None:
    """The conda packages, the Python packages and the model."""
    locker = request.locker
    packages = upgrade.names - {"os"}
    if request.pins.platforms:
        packages -= {"base"}
    # Only the real base can show that a lock which was made from declared facts does not fit.
    state = locker.state(base.contents() if base.is_for_build else None)
    moves = upgrade.everything or bool(packages)
    if not state.inputs.adds_nothing and (moves or not state.is_fresh):
        if before_resolving:
            before_resolving(locker)
        locker.refresh(locker.state(base.contents()), sorted(packages), afresh=upgrade.everything)


def _lock_system(request: LockRequest, base: BaseFinder, upgrade: Upgrade) -> None:
    locker = request.locker
    moves = upgrade.everything or "os" in upgrade.names
    if not _system_needs_a_look(request, base, moves):
        return
    try:
        engine = base.engine()
    except UnavailableError as error:
        if moves:
            raise
        _note_left_out(locker, f"The system of {locker.device.name} was not looked at.", error)
        return
    try:
        image = base.image()
    except MissingBaseError as error:
        if moves or base.is_for_build:
            raise
        _note_left_out(locker, f"The system of {locker.device.name} was not looked at.", error)
        return
    lock = locker.current(base.contents(), locked=False)
    System(engine, locker, request.system_packages, image).update_lock(lock, upgrade=moves)


def _system_needs_a_look(request: LockRequest, base: BaseFinder, moves: bool) -> bool:
    locker = request.locker
    asked = system_inputs(locker.device)
    state = locker.state()
    if not state.is_fresh:
        return True
    if not (asked.os_image or request.system_packages):
        return False
    if moves or unlocked_parts(locker, request.system_packages, state.lock):
        return True
    if not asked.os_image:
        return base.is_for_build or base.is_at_hand()  # It may have been replaced under its name.
    return not _has_only_locked_debian(state.lock, request)


def _has_only_locked_debian(lock: Lock | None, request: LockRequest) -> bool:
    if lock is None or lock.system is None or request.system_packages:
        return False
    return bool(lock.system.for_inputs(system_inputs(request.locker.device)).os_packages)


def _note_left_out(locker: Locker, what: str, cause: UnavailableError) -> None:
    lines = [f"{what} {cause.problem}", cause.remedy]
    if must_be_pinned(locker):
        lines.append("--locked, the default in CI, fails until `lock` has pinned all that it can.")
    locker.site.progress.note("\n".join(filter(None, lines)))
