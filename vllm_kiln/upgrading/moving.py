"""All that can be known of a device on another vLLM release with no build. Nothing here writes its files."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from vllm_kiln._util import paths
from vllm_kiln._util.platforms import PLATFORMS, Platform
from vllm_kiln.building.bases import base_to_lock_against, probed_base
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import inconsistencies, read_spec
from vllm_kiln.devices.variants import with_other_vllm
from vllm_kiln.downloads.store import Store
from vllm_kiln.downloads.vllm_commits import NIGHTLY, built_commit, newest_commit
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import KilnError, UnavailableError, UsageError
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import BaseContents, Lock, read_lock
from vllm_kiln.patching.checking import LATEST, PatchCheck, PatchReport
from vllm_kiln.patching.releases import Releases
from vllm_kiln.planning.plan import Plan, plan_image
from vllm_kiln.proving.history import History
from vllm_kiln.site.site import Site
from vllm_kiln.upgrading.commit_key import with_vllm
from vllm_kiln.upgrading.flags import RemovedFlag, removed_flags


def names_a_commit(wanted: str) -> bool:
    return wanted == NIGHTLY or bool(re.fullmatch(r"[0-9a-f]{7,40}", wanted))


def check_upgradable(device: Device, *, writes: bool) -> None:
    name = device.name
    vllm = device.spec.vllm
    if vllm.source == "base":
        raise UsageError(
            f"The vLLM of {name} comes from its vendor's base image, so only another base can upgrade it.",
            f"Check the new base with `patches check --device {name} --base-image REF`. "
            "Then set base.image and vllm.version, and build.",
        )
    if vllm.tree:
        raise UsageError(
            f"The vLLM of {name} comes from the tree or file in vllm.source, which a version does not change.",
            f"Update that source, set vllm.version or vllm.commit to what it is based on, and "
            f"run `build --device {name}`.",
        )
    if writes and device.built_in and paths.INSTALLED:
        raise UsageError(
            f"{name} is built into this installation, which is never edited.",
            f'Write extends = "{name}" in my-images/team/device.toml, and run '
            "`upgrade --images my-images --device team`.",
        )


class Move:
    """One device, from its vLLM to the `wanted` release or commit. `plan` is the device as it is now."""

    def __init__(self, plan: Plan, wanted: str, site: Site) -> None:
        self._site = site
        self._releases = Releases(site)
        self.locker = plan.locker(site)
        vllm = plan.device.spec.vllm
        version, commit = self._find(wanted)
        self.device = with_other_vllm(plan.device, version, commit)
        self.device_before = plan.device
        own_lock = self.locker.paths[0]
        if (version, commit) == (vllm.version, vllm.commit) and own_lock.exists():
            locked = read_lock(own_lock).inputs  # The file may have been edited by hand.
            self.device_before = with_other_vllm(plan.device, locked.vllm_version, locked.vllm_commit)
        self.old = self.device_before.labelled_vllm
        self.new = self.device.labelled_vllm
        problem = next(iter(inconsistencies(self.device.spec)), None)
        if problem:
            raise UsageError(f"{self.device.file}, on vLLM {self.new}: {problem}")

    def _find(self, wanted: str) -> tuple[str, str]:
        """Return the version, and the commit if it is no release."""
        now = self.locker.device.spec.vllm
        if names_a_commit(wanted):
            store = Store(self._site)
            built = newest_commit(store) if wanted == NIGHTLY else built_commit(wanted, store)
            return built.version, built.id
        if wanted == LATEST:
            wanted = self._releases.newest_version("vllm", [""])
            if Version(wanted) < Version(now.version):  # A mirror that lags behind is no reason to go back.
                return now.version, now.commit
        if Version(wanted) == Version(now.version) and not now.commit:
            return now.version, ""
        return self._releases.published("vllm", wanted).version, ""

    def edited(self, content: bytes) -> bytes:
        """The device's file, with the new vLLM."""
        vllm = self.device.spec.vllm
        return with_vllm(content, vllm.version, vllm.commit, str(self.device.file))

    @property
    def is_needed(self) -> bool:
        return Version(self.old) != Version(self.new)

    @property
    def lock_paths(self) -> dict[Platform, Path]:
        """This platform's, and those of the others that the device is locked or published for."""
        here = self.locker.platform
        paths_by_platform = {}
        for platform in (here, *PLATFORMS):
            path = replace(self.locker, platform=platform).paths[0]
            if platform == here or path.exists() or str(platform) in self.device.spec.publish.platforms:
                paths_by_platform[platform] = path
        return paths_by_platform

    def patches(self, lock: Lock | None = None) -> PatchReport:
        """Without the new `lock`, packages other than vLLM are read as the device has them now."""
        if self.device.spec.vllm.commit:
            return PatchCheck(replace(self.locker, device=self.device), next_lock=lock).against_releases({})
        return PatchCheck(self.locker, next_lock=lock).against_releases({"vllm": self.new})

    def removed_flags(self, passed: tuple[str, ...]) -> list[RemovedFlag] | None:
        spec = self.device.spec
        try:
            old = self._text_of(self.device_before)
            new = self._text_of(self.device)
        except (UsageError, UnavailableError):  # The index may have dropped the old release.
            return None
        return removed_flags(old, new, [*spec.serve.args, *spec.smoke.args, *spec.smoke.forced_args, *passed])

    def _text_of(self, device: Device) -> Path:
        vllm = device.spec.vllm
        if vllm.commit:
            return PatchCheck(replace(self.locker, device=device)).own_vllm()
        return self._releases.published("vllm", vllm.version).folder

    def lock(self, platform: Platform) -> Lock:
        locker = Locker(self.device, platform, self._site)
        state = locker.state(self._vendor_base(plan_image(self.device, platform)))
        return state.lock if state.lock and state.is_fresh else locker.resolve(state)

    def _vendor_base(self, plan: Plan) -> BaseContents | None:
        """As `lock` finds it, except that a base with no pin is not given one."""
        base = plan.device.spec.base
        if plan.base_image:
            with suppress(UnavailableError):
                engine = connect(self._site)
                image = engine.local(plan.base_image, str(plan.platform))
                if (image and image.platform == str(plan.platform)) or not (base.python and base.glibc):
                    return probed_base(engine, plan, locked=True).contents
        return base_to_lock_against(plan, self._site)

    def size_before(self) -> int | None:
        with suppress(KilnError):  # The upgrade replaces a damaged record.
            last = History(self._site.cache).last_build(self.device, platform=self.locker.platform)
            if last and last.evidence.labelled_vllm == self.old:
                return last.evidence.size
        return None


def followers(device: Device, catalog: Catalog) -> list[str]:
    """The devices that will take their version from this one's file."""
    names = []
    for name in catalog.names():
        with suppress(UsageError):  # A broken file is reported when its own device is asked for.
            child = catalog.load(name)
            below = child.files[: child.files.index(device.file)] if device.file in child.chain else ()
            own = [read_spec(file)[0].vllm for file in below]
            if below and not any(vllm.version or vllm.commit for vllm in own):
                names.append(name)
    return names
