"""Get the image that a build starts from, and the files of its locked system packages."""

from collections.abc import Sequence
from dataclasses import dataclass

from filelock import FileLock

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.schema import DEFAULT_OS
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.engine import debian
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.os_image import ensure_os_image
from vllm_kiln.errors import counted
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import LockedSystem, SystemFile
from vllm_kiln.locking.pins import image_at_pin, refuse_another_image
from vllm_kiln.locking.system_packages import PackageManager


@dataclass(frozen=True)
class SystemRoot:
    engine: Engine
    locker: Locker
    vendor_base: Image | None

    def image(self, system: LockedSystem, *, no_cache: bool = False) -> Image:
        if self.vendor_base:
            return self.vendor_base
        if system.os_packages:
            return self._locked_debian(system.os_packages, no_cache)
        pin = system.os_pin
        if pin and pin.digest:
            return image_at_pin(self.engine, self.locker, pin, str(self.locker.platform), "os")
        image = self.image_by_name(system.os_image)
        if pin:
            refuse_another_image(self.engine, self.locker, pin, image)
        return image

    def image_by_name(self, name: str) -> Image:
        return ensure_os_image(self.engine, name, self.locker.platform)

    def _locked_debian(self, files: Sequence[SystemFile], no_cache: bool) -> Image:
        platform = self.locker.platform
        with FileLock(self.engine.site.cache.folder("guards") / "debian"):
            image = None if no_cache else debian.find_debian(self.engine, files, platform)
            if image:
                return image
            self.fetch(files)
            return debian.make_debian(self.engine, files, platform)

    def fetch(self, files: Sequence[SystemFile], manager: PackageManager | None = None) -> None:
        site = self.engine.site
        lacking = Packages(site).lacking(files)
        if not lacking:
            return
        site.refuse_if_offline(lacking[0].file)
        manager = manager or self.any_debians_manager()
        with site.progress.step(f"Download {counted(len(lacking), 'system package')}", "download"):
            manager.fetch(lacking)

    def any_debians_manager(self) -> PackageManager:
        """Only the image's apt is used, so it need not be the locked Debian, nor for the same platform."""
        image = ensure_os_image(self.engine, DEFAULT_OS, parse_platform(self.engine.platform))
        return PackageManager(self.engine, image, self.locker.device.name, is_plain_debian=True)

    def manager_in(self, image: Image, system: LockedSystem) -> PackageManager:
        is_plain_debian = self.vendor_base is None and system.os_image == DEFAULT_OS
        return PackageManager(self.engine, image, self.locker.device.name, is_plain_debian)
