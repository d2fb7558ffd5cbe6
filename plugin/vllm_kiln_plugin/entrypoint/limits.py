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


def read_limits(root: Path) -> Limits:
    available = re.findall(r"^MemAvailable:\s*(\d+) kB", _text(root / "proc/meminfo"), re.MULTILINE)
    memory = [int(kibibytes) * 1024 for kibibytes in available]
    for group in _groups(root, "memory"):
        texts = (_text(group / "memory.max"), _text(group / "memory.limit_in_bytes"))
        # Version 1 spells "no limit" as a number near 2**63.
        memory += [int(text) for text in texts if text.isdigit() and int(text) < 2**62]
    quotas = [quota for group in _groups(root, "cpu") if (quota := _cpu_quota(group))]
    cpus = len(os.sched_getaffinity(0))
    return Limits(min(memory, default=None), min((quota for quota in quotas if quota < cpus), default=None))


def _cpu_quota(group: Path) -> float | None:
    text = _text(group / "cpu.max") or " ".join(
        _text(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    )
    match = re.fullmatch(r"(\d+) ([1-9]\d*)", text)
    return int(match[1]) / int(match[2]) if match else None


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it. A container often has its own mounted as the top one."""
    mount = root / "sys/fs/cgroup"
    yield from (mount, mount / controller)
    for names, path in re.findall(r"^\d+:([^:]*):/(.*)$", _text(root / "proc/self/cgroup"), re.MULTILINE):
        if not names or controller in names.split(","):
            top = mount / controller if names else mount
            yield from (top / group for group in (path, *PurePosixPath(path).parents))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
