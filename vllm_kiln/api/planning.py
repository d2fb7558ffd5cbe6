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
from vllm_kiln._util.progress import Event, Progress
from vllm_kiln.api.options import LockOptions, PlanOptions, RenderOptions
from vllm_kiln.building.preparing import check_lock, render_context, update_lock
from vllm_kiln.devices.catalog import Catalog, Device
from vllm_kiln.devices.variants import as_rehearsal, with_base_image, with_vllm_source
from vllm_kiln.engine.client import ENGINE_ERRORS, explain_engine_error
from vllm_kiln.errors import KilnError, UnavailableError
from vllm_kiln.locking.device_locks import Locker, LockState
from vllm_kiln.patching.ahead import check_portable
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
            folder = Path(out, plan.device.name)
            return render_context(
                plan, self._site, folder, locked=chosen.locked, mounts=chosen.engine == "buildkit"
            )

    def lock(self, device: str | Plan, **options: Any) -> LockState:
        """Bring the device's lock up to date. With `check`, a stale one is an error."""
        with self._explaining():
            chosen = LockOptions.of(options)
            plan = self._plan(device, chosen)
            if chosen.check:
                return check_lock(plan, self._site)
            return update_lock(
                plan,
                self._site,
                upgrade_all=chosen.upgrade,
                upgrade=chosen.upgrade_package,
                before_resolving=check_portable,
            )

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
        plans = [plan_image(device, platform) for device in devices]
        for notice in dict.fromkeys(notice for plan in plans for notice in plan.inputs.notices):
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
