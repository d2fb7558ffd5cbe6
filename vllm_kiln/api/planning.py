"""What every method starts from, and those that need no engine: devices, plans and locks."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from vllm_kiln._util.cache import find_cache
from vllm_kiln._util.masking import redact
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln._util.plugin import describe_patches
from vllm_kiln._util.progress import Event, Progress
from vllm_kiln.api.options import LockOptions, PlanOptions, RenderOptions
from vllm_kiln.building.bases import base_to_lock_against, is_at_hand, probed_base
from vllm_kiln.building.downloads import standalone_context
from vllm_kiln.building.pins import pinned_base
from vllm_kiln.building.system import System
from vllm_kiln.devices.catalog import Catalog, Device
from vllm_kiln.devices.values import patch_files
from vllm_kiln.devices.variants import as_rehearsal, with_base_image, with_vllm_source
from vllm_kiln.engine.client import ENGINE_ERRORS, explain_engine_error
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import KilnError, UnavailableError
from vllm_kiln.locking.device_locks import Locker, LockState, system_inputs
from vllm_kiln.patching.ahead import check_portable
from vllm_kiln.planning.context import write_context
from vllm_kiln.planning.plan import Plan, plan_image
from vllm_kiln.site.settings import images_folders
from vllm_kiln.site.site import Site, open_site

AnyPath = str | os.PathLike[str]


class Planning:
    def __init__(
        self,
        images: AnyPath | Iterable[AnyPath] = (),
        *,
        progress: Callable[[Event], object] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """`images` replace the folders that kiln.toml names, and `environment` this process's variables."""
        self._given = [Path(it) for it in ([images] if isinstance(images, str | os.PathLike) else images)]
        self._environment = dict(os.environ if environment is None else environment)
        self._progress = Progress(progress)
        self._cache = find_cache(self._environment)
        self._cache.sweep()

    @cached_property
    def _images(self) -> list[Path]:
        named = () if self._given else images_folders(self._environment, Path.cwd())
        return self._given or [
            it.relative_to(Path.cwd()) if it.is_relative_to(Path.cwd()) else it for it in named
        ]

    @cached_property
    def _site(self) -> Site:
        return open_site(self._environment, self._progress)

    @property
    def _catalog(self) -> Catalog:
        """Read again for each call, so that an edit to a device file counts."""
        return Catalog(self._images)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """The scope of one command. `clean` cannot run meanwhile."""
        with self._explaining_errors(), self._cache.held():
            yield

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Whatever the engine or the disk refuses becomes a `KilnError`, and no error holds a secret."""
        try:
            yield
        except (KilnError, *ENGINE_ERRORS, OSError) as cause:
            error = explained(cause, self._cache.root)
            error.problem, error.remedy = redact(error.problem), redact(error.remedy)
            error.args = (error.problem,)
            raise error from None

    def devices(self, *selectors: str) -> list[Device]:
        """Those that the names or globs select, or all of them."""
        with self._explaining():
            return self._catalog.select(selectors or ["all"])

    def plan(self, device: str, **options: Any) -> Plan:
        with self._explaining():
            return self._plan(device, PlanOptions.of(options))

    def plans(self, *selectors: str, **options: Any) -> list[Plan]:
        with self._explaining():
            return self._plans(selectors or ["all"], LockOptions.of(options))

    def render(self, device: str | Plan, out: AnyPath, **options: Any) -> Path:
        """Write `out`/DEVICE, a context for plain `docker build`, and return its Dockerfile."""
        with self._explaining():
            chosen = RenderOptions.of(options)
            plan = self._plan(device, chosen)
            locker, folder = plan.locker(self._site), Path(out, plan.device.name)
            if not (state := locker.state()).is_fresh:
                if (
                    chosen.locked or state.inputs.direct or state.inputs.model
                ):  # Only this machine can fetch those.
                    raise locker.stale_error(state)
                locker.check_indexes()
                self._progress.note(
                    f"The lock {state.staleness}, so `docker build` will resolve the difference. "
                    f"For a repeatable build, run `lock --device {plan.device.name}` and render again."
                )
            locker.check_extras(state)
            if source := plan.device.spec.base.dockerfile:
                self._progress.note(f"It starts from {plan.base_image}. Build {source} with that tag first.")
            write_context(
                standalone_context(plan, state, self._site, mounts=chosen.engine == "buildkit"), folder
            )
            return folder / "Dockerfile"

    def lock(self, device: str | Plan, **options: Any) -> LockState:
        """Bring the device's lock up to date. With `check`, a stale one is an error."""
        with self._explaining():
            chosen = LockOptions.of(options)
            plan = self._plan(device, chosen)
            locker, upgrade = plan.locker(self._site), set(chosen.upgrade_package)
            state, moves_system = locker.state(), chosen.upgrade or "os" in upgrade
            if chosen.check and not state.is_fresh:
                raise locker.stale_error(state)
            if chosen.check:
                locker.check_extras(state)
                locker.keep_release(state, writes=False)
                return state
            upgrade.discard("os")
            moves_stack = chosen.upgrade or bool(upgrade)
            has_vendors_base = plan.base_image and not (plan.stand_in or plan.team_dockerfile)
            if has_vendors_base and ("base" in upgrade or (chosen.upgrade and locker.base_pin())):
                pinned_base(connect(self._site), plan, upgrade=True)
                upgrade.discard("base")
            if not state.inputs.adds_nothing and (moves_stack or not state.is_fresh):
                check_portable(locker)
                base = base_to_lock_against(plan, self._site)
                locker.refresh(locker.state(base), sorted(upgrade), afresh=chosen.upgrade)
            else:
                locker.check_extras(state)
            self._lock_system(plan, upgrade=moves_system)
            locker.keep_release(locker.state())
            return locker.state()

    def _lock_system(self, plan: Plan, *, upgrade: bool) -> None:
        """It needs an engine, and a vendor's base. Without them the rest of the lock is still of use."""
        site, locker, asked = self._site, plan.locker(self._site), system_inputs(plan.device)
        lock = locker.state().lock
        known = lock.system.for_inputs(asked) if lock and lock.system else None
        is_whole = known and known.os_packages and not asked.wanted
        if not (asked.os_image or asked.wanted) or plan.team_dockerfile or (is_whole and not upgrade):
            return
        try:
            engine = connect(site)
            if plan.base_image and not (upgrade or is_at_hand(plan, site)):
                raise UnavailableError(f"{plan.base_image} is not here.")
        except UnavailableError as error:
            if upgrade:
                raise
            self._progress.note(f"The system of {plan.device.name} was not looked at. {error.problem}")
            return
        base = probed_base(engine, plan) if plan.base_image else None
        lock = locker.current(base.contents if base else None, locked=False)
        System(engine, plan, base.image if base else None).locked(lock, upgrade=upgrade)

    def _plan(self, device: str | Plan, options: PlanOptions) -> Plan:
        if isinstance(device, Plan):
            return device
        return self._plans([self._catalog.one(device).name], options)[0]

    def _plans(self, selectors: Sequence[str], options: PlanOptions) -> list[Plan]:
        platform, site, devices = parse_platform(options.platform), self._site, []
        upgrade = isinstance(options, LockOptions) and "vllm" in map(str.lower, options.upgrade_package)
        for device in self._rehearsed(selectors) if options.rehearse else self._catalog.select(selectors):
            device = with_vllm_source(device, options.vllm_source) if options.vllm_source else device
            device = with_base_image(device, options.base_image) if options.base_image else device
            devices.append(Locker(device, platform, site).with_local_source(upgrade=upgrade))
        files = {file for device in devices for entry in device.source_patches for file in patch_files(entry)}
        notices = [f"{it['id']}: {text}" for it in describe_patches(sorted(files)) for text in it["notices"]]
        plans = [plan_image(device, platform) for device in devices]
        for notice in dict.fromkeys([*notices, *(notice for plan in plans for notice in plan.notices)]):
            self._progress.note(notice)
        return plans

    def _rehearsed(self, selectors: Sequence[str]) -> Iterator[Device]:
        """A device that only `all` or a glob selected is taken as it is if it has no rehearsal."""
        catalog, parts = self._catalog, [part.strip() for group in selectors for part in group.split(",")]
        names = [name for name in parts if name and name.lower() != "all" and not re.search(r"[*?\[]", name)]
        named = {device.name for device in catalog.select(names)} if names else set()
        for device in catalog.select(selectors):
            if device.name in named or (device.spec.rehearsal.stand_in and device.spec.base.image):
                yield as_rehearsal(device, catalog)
            else:
                self._progress.note(f"{device.name} has no rehearsal, so it is taken as it is.")
                yield device


def explained(error: Exception, cache: Path) -> KilnError:
    if isinstance(error, KilnError):
        return error
    if isinstance(error, ENGINE_ERRORS) or not isinstance(error, OSError):
        return explain_engine_error(error)
    problem = f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return UnavailableError(
            problem,
            "Check that path and its permissions. "
            "KILN_CACHE_DIR moves the tool's cache, and KILN_STATE_HOME its test results.",
        )
    # Only temporary files have no name, and the large ones are in the cache.
    path = Path(error.filename or cache).absolute()
    disk = next(folder for folder in (path, *path.parents) if os.path.ismount(folder))
    other = "move the tool's cache with KILN_CACHE_DIR" if path.is_relative_to(cache) else "write to another"
    return UnavailableError(problem, f"The disk mounted at {disk} is full. Free space there, or {other}.")
