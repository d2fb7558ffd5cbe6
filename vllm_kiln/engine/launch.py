"""What a container is given, and how each engine must be asked for that."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from docker.types import DeviceRequest, Mount, Ulimit

from vllm_kiln.engine.traits import Traits
from vllm_kiln.host.wiring import Wiring

GPU_KIND = "nvidia.com/gpu"
# The engine's default log driver may be one that cannot be read back.
_READABLE_LOG = {"type": "json-file", "config": {"max-size": "100m", "max-file": "3"}}


@dataclass(frozen=True)
class Port:
    address: str
    port: int
    container_port: int


@dataclass(frozen=True)
class Launch:
    """What to run. With no `entrypoint`, the image's own takes the arguments. Mappings go by the path inside."""

    image_id: str
    purpose: str
    arguments: Sequence[str]
    entrypoint: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)
    mounts: Mapping[str, Path] = field(default_factory=dict)
    """The user's files, read-only. An engine that cannot see them gets copies."""
    copies: Mapping[str, Path] = field(default_factory=dict)
    host_mounts: Mapping[str, Path] = field(default_factory=dict)
    """Read-only paths of the engine's own host."""
    wiring: Wiring = field(default_factory=Wiring)
    volumes: Mapping[str, str] = field(default_factory=dict)
    published: Port | None = None
    user: str = ""
    platform: str = ""
    network: str = "none"
    memory_limit: int | None = None
    memory_folders: Sequence[str] = ()
    streams_output: bool = False
    """Its output is read as it comes, and the engine keeps no log of it."""
    copies_hidden_files: bool = False
    """Otherwise a copy of a folder lacks the names that start with a dot, such as a model's `.git`."""

    def with_copies(self) -> "Launch":
        """What this machine lacks is taken to be on the engine's host."""
        here = {target: source for target, source in self.mounts.items() if source.exists()}
        there = {target: source for target, source in self.mounts.items() if target not in here}
        return replace(
            self, mounts={}, copies={**self.copies, **here}, host_mounts={**self.host_mounts, **there}
        )


@dataclass(frozen=True)
class Access:
    """How one engine is to grant a launch its files and cards."""

    binds: Mapping[str, Path]
    relabelled: Sequence[str]
    """Binds in the short form, which alone can ask for an SELinux label."""
    is_unconfined: bool
    gpus: Sequence[str]
    cdi_names: Sequence[str]
    groups: Sequence[str]
    keeps_groups: bool

    @classmethod
    def of(cls, launch: Launch, traits: Traits) -> "Access":
        wiring = launch.wiring
        hosts = {**{path: Path(path) for path in wiring.mounts}, **launch.host_mounts}
        # A new label on the driver's files would break it for the host, and no label opens a card's nodes.
        has_colon = any(":" in f"{source}{target}" for target, source in launch.mounts.items())
        is_unconfined = traits.has_selinux and bool(hosts or wiring.nodes or wiring.gpus or has_colon)
        relabels = traits.has_selinux and not is_unconfined
        # In a rootless container a group's number means another group.
        keeps_groups = traits.is_podman and traits.is_rootless and bool(wiring.groups)
        return cls(
            binds=hosts if relabels else {**hosts, **launch.mounts},
            relabelled=[f"{source}:{target}:ro,z" for target, source in launch.mounts.items() if relabels],
            is_unconfined=is_unconfined,
            gpus=() if traits.is_podman else wiring.gpus,
            cdi_names=[f"{GPU_KIND}={card}" for card in wiring.gpus if traits.is_podman],
            groups=() if keeps_groups else wiring.groups,
            keeps_groups=keeps_groups,
        )


def host_settings(launch: Launch, traits: Traits) -> dict[str, Any]:
    """For the engine's API."""
    wiring = launch.wiring
    access = Access.of(launch, traits)
    published = launch.published
    ports = {published.container_port: (published.address, published.port)} if published else None
    mounts = [
        Mount(target, str(source), type="bind", read_only=True) for target, source in access.binds.items()
    ]
    requests = []
    if access.gpus:
        requests.append(DeviceRequest(device_ids=list(access.gpus), capabilities=[["gpu"]]))
    if access.cdi_names:
        requests.append(DeviceRequest(driver="cdi", device_ids=list(access.cdi_names)))
    return {
        "network_mode": "default" if published else launch.network,
        "port_bindings": ports,
        "mounts": [*mounts, *(Mount(target, volume) for target, volume in launch.volumes.items())],
        "binds": list(access.relabelled) or None,
        "security_opt": ["label=disable"] if access.is_unconfined else None,
        "devices": list(wiring.nodes),
        "device_requests": requests or None,
        "group_add": list(access.groups),
        "annotations": {"run.oci.keep_original_groups": "1"} if access.keeps_groups else {},
        "mem_limit": launch.memory_limit,
        "shm_size": wiring.shared_memory or None,
        "ipc_mode": "host" if wiring.host_ipc else None,
        "privileged": wiring.privileged,
        "runtime": wiring.runtime or None,
        "cap_add": list(wiring.capabilities) or None,
        "ulimits": [Ulimit(name="memlock", soft=-1, hard=-1)] if wiring.locks_memory else None,
        "tmpfs": dict.fromkeys(launch.memory_folders, "exec") or None,
        "log_config": {"type": "none"} if launch.streams_output else _READABLE_LOG,
    }


def run_flags(launch: Launch, traits: Traits) -> list[str]:
    """The same, for `docker run` or `podman run`."""
    wiring = launch.wiring
    access = Access.of(launch, traits)
    repeated = {
        "--runtime": [wiring.runtime] if wiring.runtime else [],
        "--cap-add": wiring.capabilities,
        "--device": [*wiring.nodes, *access.cdi_names],
        "--gpus": [csv_line(f"device={','.join(access.gpus)}")] if access.gpus else [],
        "--group-add": ["keep-groups"] if access.keeps_groups else access.groups,
        "--security-opt": ["label=disable"] if access.is_unconfined else [],
        "--shm-size": [wiring.shared_memory] if wiring.shared_memory else [],
        "--ulimit": ["memlock=-1:-1"] if wiring.locks_memory else [],
        "--mount": [
            csv_line("type=bind", f"source={source}", f"target={target}", "readonly")
            for target, source in access.binds.items()
        ],
        "-v": [*access.relabelled, *(f"{volume}:{target}" for target, volume in launch.volumes.items())],
    }
    flags = []
    if wiring.privileged:
        flags.append("--privileged")
    if wiring.host_ipc:
        flags.append("--ipc=host")
    for flag, values in repeated.items():
        for value in values:
            flags += [flag, value]
    return flags


def csv_line(*fields: str) -> str:
    """The values of --mount and --gpus are read as a line of CSV."""
    line = io.StringIO()
    csv.writer(line).writerow(fields)
    return line.getvalue().removesuffix("\r\n")
