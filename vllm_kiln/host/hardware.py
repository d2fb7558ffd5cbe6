"""The `[hardware]` table of a device file."""

from typing import Annotated

from pydantic import PositiveInt

from vllm_kiln._util.tables import ImagePath, Line, Table, matching

HostPath = Annotated[Line, matching(r"\??/[^,:]*", "an absolute path on the host")]


class Hardware(Table):
    """How a container reaches the accelerator. A node or mount that starts with `?` is optional."""

    name: Line = ""
    """The accelerator's name. A device without one computes on any CPU."""
    pci_ids: list[
        Annotated[str, matching(r"[0-9a-f]{4}(:[0-9a-f*?]{1,4}){1,2}", "VENDOR:DEVICE[:SUBDEVICE]")]
    ] = []
    """The accelerator's PCI ids, as `VENDOR:DEVICE[:SUBDEVICE]` patterns."""
    card_nodes: list[HostPath] = []
    """The device nodes of each accelerator. `{n}` becomes its number."""
    nodes: list[HostPath] = []
    """The device nodes that all accelerators share."""
    mounts: list[HostPath] = []
    """Host paths to mount read-only, such as the driver's libraries."""
    groups: list[Line] = []
    """Host groups that the container's user joins."""
    visible_variable: Annotated[str, matching(r"\w*", "a variable name")] = ""
    """The environment variable that selects accelerators."""
    workers_per_card: PositiveInt = 1
    """How many of vLLM's workers can share one accelerator, if each uses only a part of it."""
    gpus: bool = False
    """Pass the accelerators with `docker run --gpus`."""
    runtime: Annotated[str, matching(r"[\w.-]*", "a container runtime's name")] = ""
    """The vendor's container runtime, for `--runtime`. It brings the device nodes."""
    runtime_variable: Annotated[str, matching(r"\w*", "a variable name")] = ""
    """The environment variable that tells the runtime which accelerators to pass."""
    capabilities: list[Annotated[str, matching(r"(?!CAP_)[A-Z_]+", 'a capability such as "SYS_NICE"')]] = []
    """Linux capabilities for `--cap-add`, such as `SYS_NICE`."""
    privileged: bool = False
    """Run with `--privileged`."""
    host_ipc: bool = False
    """Run with `--ipc=host`."""
    shared_memory: Annotated[str, matching(r"(\d+[kmg])?", 'a size such as "16g"')] = ""
    """The value of `--shm-size`, such as `"16g"`."""
    locks_memory: bool = False
    """Run with `--ulimit memlock=-1`."""
    kubernetes_resource: Line = ""
    """The resource name of the vendor's Kubernetes device plugin."""
    kubernetes_scheduler: Line = ""
    """The pod's `schedulerName`, if the accelerators need a scheduler of their own."""
    driver_version_file: ImagePath = ""
    """The file on the host that contains the driver's version."""
    oldest_driver: Annotated[str, matching(r"[\d.]*", "a driver version")] = ""
    """The oldest driver version that the host may have."""
    driver_libraries: list[Line] = []
    """Shared libraries that the host mounts. The audit does not report them as missing."""
    cpu_flags: list[Line] = []
    """CPU flags that the host must have, such as `avx512f`."""
    cpu_vendor: Line = ""
    """The CPU's `vendor_id`. Set it if the processor itself is the accelerator."""
    compiles_at_run_time: bool = False
    """The server compiles code as it runs, so the audit requires a compiler and Python's headers."""

    @property
    def has_cards(self) -> bool:
        return bool(self.name) and not self.cpu_vendor
