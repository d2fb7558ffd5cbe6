"""The hardware that a smoke test ran on."""

from __future__ import annotations

import os
import platform
from pathlib import Path

from vllm_kiln.evidence import Host

# The features by which PyTorch and vLLM choose kernels.
_FEATURES = ("avx", "amx", "fma", "f16c", "bf16", "sve", "asimd", "i8mm")


def this_host(cpuinfo: Path = Path("/proc/cpuinfo")) -> Host:
    lines = cpuinfo.read_text(encoding="utf-8", errors="replace").splitlines() if cpuinfo.exists() else []
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    arm_name = " ".join(f"{key} {facts[key]}" for key in ("CPU implementer", "CPU part") if key in facts)
    flags = (facts.get("flags") or facts.get("Features") or "").split()
    return Host(
        cpu=facts.get("model name") or arm_name or platform.processor(),
        architecture=platform.machine(),
        cores=os.cpu_count() or 1,
        cpu_features=sorted(flag for flag in flags if flag.startswith(_FEATURES)),
    )
