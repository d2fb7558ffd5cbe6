"""What sets one engine apart from another. docs/reference/devices.md says how each was tested."""

import os
import re
import shutil
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_kiln.host.fit import Finding
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.host.machine import Machine
from vllm_kiln.host.remedies import CLONE3_REMEDY

_FIRST_DOCKER_WITH_CLONE3 = (20, 10, 10)
_FIRST_PODMAN_WITH_CDI_REQUESTS = (5, 4)


@dataclass(frozen=True)
class Traits:
    version: str = ""
    is_podman: bool = False
    driver: str = ""
    has_containerd_store: bool = False
    is_rootless: bool = False
    has_selinux: bool = False
    host: str = ""
    is_remote: bool = False
    """It has other files, and maybe other hardware, than the tool sees."""
    data_folder: str = ""
    runtimes: tuple[str, ...] = ()

    @classmethod
    def of(cls, api: Any, address: str) -> "Traits":
        version = api.version()
        info = api.info()
        security = {
            option.removeprefix("name=").partition(",")[0] for option in info.get("SecurityOptions") or ()
        }
        return cls(
            version=version["Version"],
            is_podman=any("podman" in part["Name"].lower() for part in version.get("Components") or ()),
            driver=info.get("Driver", ""),
            has_containerd_store=["driver-type", "io.containerd.snapshotter.v1"]
            in (info.get("DriverStatus") or ()),
            is_rootless="rootless" in security,
            has_selinux="selinux" in security,
            host=info["Name"],
            # A socket may be forwarded, or mounted into a CI job's container. The host's name shows that.
            is_remote=not address.startswith("unix://") or info["Name"] != socket.gethostname(),
            data_folder=info.get("DockerRootDir", ""),
            runtimes=tuple(info.get("Runtimes") or ()),
        )

    @classmethod
    def presumed(cls, machine: Machine, *, is_podman: bool) -> "Traits":
        """Of the engine that this user would have here, for a command that is only printed."""
        has_selinux = machine.has("/sys/fs/selinux/enforce")
        return cls(is_podman=is_podman, is_rootless=is_podman and os.getuid() != 0, has_selinux=has_selinux)

    def __str__(self) -> str:
        text = f"rootless {self.product}" if self.is_rootless else self.product
        if self.has_containerd_store:
            text += f" with the containerd store ({self.driver})"
        else:
            text += f" with the {self.driver} store"
        if self.has_selinux:
            text += ", under SELinux"
        if self.is_remote:
            text += f", on {self.host}"
        return text

    @property
    def product(self) -> str:
        return f"{'Podman' if self.is_podman else 'Docker'} {self.version}"

    @property
    def has_dockers_own_store(self) -> bool:
        """Only there does a size count the files alone, and a digest show that a registry had the image."""
        return not (self.is_podman or self.has_containerd_store)

    @property
    def image_folder(self) -> str:
        """Docker keeps containerd's data only if it started containerd itself."""
        has_own_containerd = os.path.isdir(f"{self.data_folder}/containerd/daemon")
        if self.has_containerd_store and not has_own_containerd and os.path.isdir("/var/lib/containerd"):
            return "/var/lib/containerd"
        return self.data_folder

    def limits(self, hardware: Hardware) -> Iterator[Finding]:
        """What will not work on this engine, or not for this hardware."""
        release = release_of(self.version)
        if not self.is_podman and release < _FIRST_DOCKER_WITH_CLONE3:
            yield Finding("engine", "warning", "Newer images may not start threads.", CLONE3_REMEDY)
        if self.is_podman and hardware.gpus and release < _FIRST_PODMAN_WITH_CDI_REQUESTS:
            detail = f"Podman {self.version} ignores a request for a GPU."
            yield Finding("engine", "missing", detail, "Upgrade to Podman 5.4 or newer.")
        if hardware.runtime and self.is_podman:
            detail = f"Podman's API may ignore the request for the {hardware.runtime} runtime."
            yield Finding("engine", "warning", detail, "Make it the default runtime in containers.conf.")
        elif hardware.runtime and hardware.runtime not in self.runtimes:
            detail = f"The engine has no container runtime named {hardware.runtime}."
            remedy = "Install the vendor's runtime, and add it to `runtimes` in Docker's daemon.json."
            yield Finding("engine", "missing", detail, remedy)
        if self.is_rootless and (hardware.locks_memory or hardware.privileged):
            detail = "A rootless engine cannot grant privileges, or lock more memory than its user may."
            yield Finding(
                "engine", "warning", detail, "If the accelerator's container fails, use a root engine."
            )


def release_of(text: str) -> tuple[int, ...]:
    found = re.search(r"\d+(\.\d+)+", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def command_name(environment: Mapping[str, str]) -> str:
    """For the commands that the user is given to run."""
    installed = [name for name in ("docker", "podman") if shutil.which(name, path=environment.get("PATH"))]
    return installed[0] if installed else "docker"
