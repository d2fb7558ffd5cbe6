"""Read the host's PCI devices, nodes, driver and CPU."""

import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from vllm_kiln.host.hardware import Hardware

# The features by which PyTorch and vLLM choose kernels.
_FEATURES = ("avx", "amx", "fma", "f16c", "bf16", "sve", "asimd", "i8mm")
# Accelerator vendors also make storage, network, audio, bridge and USB functions.
_NON_ACCELERATOR_CLASSES = ("0x01", "0x02", "0x0403", "0x06", "0x0c")
PCI_SLOTS = "/sys/bus/pci/devices/*"
GROUP_FILE = "/etc/group"
_PCI_ID_FILES = ("vendor", "device", "subsystem_device")
READ_FILES = (
    "/proc/cpuinfo",
    "/proc/meminfo",
    GROUP_FILE,
    *(f"{PCI_SLOTS}/{name}" for name in (*_PCI_ID_FILES, "class")),
)


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")
    architecture: str = platform.machine()
    cores: int = os.cpu_count() or 1

    def status(self, name: str) -> os.stat_result | None:
        with suppress(OSError):
            return (self.root / name.lstrip("/")).stat()
        return None

    def glob(self, pattern: str) -> list[str]:
        return sorted(f"/{path.relative_to(self.root)}" for path in self.root.glob(pattern.lstrip("/")))

    def read(self, name: str) -> str:
        """One read that cannot block, because some drivers give their version through a device node."""
        try:
            handle = os.open(self.root / name.lstrip("/"), os.O_RDONLY | os.O_NONBLOCK)
            with open(handle, "rb", buffering=0) as stream:
                return (stream.read(1 << 20) or b"").decode(errors="replace").strip()
        except OSError:
            return ""

    def has(self, name: str) -> bool:
        return self.status(name) is not None

    def pci_ids(self) -> list[str]:
        """VENDOR:DEVICE:SUBDEVICE of each function that might be an accelerator."""
        return [
            ":".join(self.read(f"{slot}/{part}").removeprefix("0x") for part in _PCI_ID_FILES)
            for slot in self.glob(PCI_SLOTS)
            if not self.read(f"{slot}/class").startswith(_NON_ACCELERATOR_CLASSES)
        ]

    def chips(self, hardware: Hardware) -> list[str]:
        """The PCI id of each of this host's chips that the hardware names."""
        patterns = [_with_subdevice(pattern) for pattern in hardware.pci_ids]
        chips = []
        for pci_id in self.pci_ids():
            if any(fnmatchcase(pci_id, pattern) for pattern in patterns):
                chips.append(pci_id)
        return chips

    def cards(self, hardware: Hardware) -> list[int]:
        """The numbers that `--cards` can name."""
        pattern = next((node for node in hardware.card_nodes if not node.startswith("?")), "")
        # The engine's GPU hook makes missing nodes itself, and counts from 0 whatever they are called.
        if not pattern or (hardware.gpus and self.chips(hardware)):
            count = len(self.chips(hardware)) if hardware.pci_ids else 1
            return list(range(count))
        numbered = re.escape(pattern).replace(re.escape("{n}"), r"(\d+)")
        numbers = []
        for node in self.glob(pattern.replace("{n}", "*")):
            match = re.fullmatch(numbered, node)
            if match:
                numbers.append(int(match[1]) if match.groups() else 0)
        return sorted(numbers)

    def driver_version(self, hardware: Hardware) -> str:
        text = self.read(hardware.driver_version_file) if hardware.driver_version_file else ""
        found = re.search(r"\d+(\.\w+)+", text)
        return found[0] if found else ""

    def group_id(self, name: str) -> str:
        """The number, where the host knows it: the image may lack the name, or number it differently."""
        for line in self.read(GROUP_FILE).splitlines():
            fields = line.split(":")
            if fields[0] == name and len(fields) > 2:
                return fields[2]
        return name

    def free_memory(self) -> int | None:
        found = re.search(r"^MemAvailable:\s*(\d+) kB", self.read("/proc/meminfo"), re.MULTILINE)
        return int(found[1]) * 1024 if found else None

    def cpu_vendor(self) -> str:
        return self._cpu_facts().get("vendor_id", "")

    def cpu_flags(self) -> list[str]:
        facts = self._cpu_facts()
        return (facts.get("flags") or facts.get("Features") or "").split()

    def cpu_name(self) -> str:
        facts = self._cpu_facts()
        arm_name = " ".join(f"{key} {facts[key]}" for key in ("CPU implementer", "CPU part") if key in facts)
        return facts.get("model name") or arm_name or self.architecture

    def cpu_features(self) -> list[str]:
        return sorted(flag for flag in self.cpu_flags() if flag.startswith(_FEATURES))

    def _cpu_facts(self) -> dict[str, str]:
        """What /proc/cpuinfo says of the first processor."""
        facts: dict[str, str] = {}
        for line in self.read("/proc/cpuinfo").splitlines():
            name, _, value = line.partition(":")
            facts.setdefault(name.strip(), value.strip())
        return facts


def _with_subdevice(pattern: str) -> str:
    return pattern if pattern.count(":") == 2 else f"{pattern}:*"


def this_machine(environment: Mapping[str, str]) -> Machine:
    return Machine(Path(environment.get("KILN_HOST_ROOT") or "/"))
