"""How much memory and CPU time the container may use, under cgroup v1 or v2."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Limits:
    memory_bytes: int | None
    # In CPUs; set only where it is less than the CPUs that the process can see.
    cpu_quota: float | None
    # The container's own limit. `memory_bytes` is less where the host has less to give.
    memory_limit: int | None = None
    # The file in which the kernel counts the processes that it killed for lack of memory.
    memory_events: str = ""

    @property
    def memory_limit_in_words(self) -> str:
        if self.memory_limit is None:
            return ""
        mebibytes = self.memory_limit // 2**20
        return f"{mebibytes} MiB" if mebibytes % 1024 else f"{mebibytes // 1024} GiB"


def read_limits(root: Path) -> Limits:
    available = re.findall(r"^MemAvailable:\s*(\d+) kB", text_of(root / "proc/meminfo"), re.MULTILINE)
    memory = []
    events = []
    for group in _groups(root, "memory"):
        texts = (text_of(group / "memory.max"), text_of(group / "memory.limit_in_bytes"))
        # Version 1 spells "no limit" as a number near 2**63.
        memory += [int(text) for text in texts if text.isdigit() and int(text) < 2**62]
        events += [path for path in (group / "memory.events", group / "memory.oom_control") if text_of(path)]
    available_bytes = [int(kibibytes) * 1024 for kibibytes in available]
    innermost_events = max(events, key=lambda path: len(path.parts), default="")
    quotas = [_cpu_quota(group) for group in _groups(root, "cpu")]
    cpus = len(os.sched_getaffinity(0))
    return Limits(
        memory_bytes=min(memory + available_bytes, default=None),
        cpu_quota=min((quota for quota in quotas if quota and quota < cpus), default=None),
        memory_limit=min(memory, default=None),
        memory_events=str(innermost_events),
    )


def _cpu_quota(group: Path) -> float | None:
    text = text_of(group / "cpu.max")
    if not text:  # Version 1 has a file for each of the two numbers.
        text = text_of(group / "cpu.cfs_quota_us") + " " + text_of(group / "cpu.cfs_period_us")
    match = re.fullmatch(r"(\d+) ([1-9]\d*)", text)
    return int(match[1]) / int(match[2]) if match else None


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it. A container often has its own mounted as the top one."""
    mount = root / "sys/fs/cgroup"
    yield from (mount, mount / controller)
    for names, path in re.findall(r"^\d+:([^:]*):/(.*)$", text_of(root / "proc/self/cgroup"), re.MULTILINE):
        if not names or controller in names.split(","):
            top = mount / controller if names else mount
            yield from (top / group for group in (path, *PurePosixPath(path).parents))


def text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
