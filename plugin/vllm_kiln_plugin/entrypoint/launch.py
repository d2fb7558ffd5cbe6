"""Decides vLLM's arguments and environment. Whatever the user set wins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.version import Version

from .. import manifest, portable, serve_flags
from ..portable import fast_start
from ..vllm_plugins import VARIABLE, Plugins
from .limits import Limits

GIB = 2**30
MIB = 2**20
PORTABLE_KV_CACHE_SHARE = 0.25


@dataclass
class Launch:
    command: serve_flags.Command
    environment: dict[str, str]
    spec: dict[str, Any]
    notes: list[str] = field(default_factory=list)

    @property
    def release(self) -> tuple[int, ...]:
        return Version(self.spec["vllm"]["version"]).release


def plan(
    words: Sequence[str],
    environment: Mapping[str, str],
    spec: dict[str, Any],
    limits: Limits,
    own_model: Mapping[str, str] | None = None,
) -> Launch:
    command = serve_flags.parse_over(words, spec["serve"]["args"])
    if own_model and command.model in (None, own_model["name"]):
        command = replace(command, positional=(own_model["folder"],))
        command = command.over([f"--served-model-name={own_model['name']}"])
    launch = Launch(command, dict(environment), spec)
    _choose_plugins(launch)
    share = spec["serve"]["kv_cache_share"]
    if environment.get(portable.SWITCH) == "1":
        _make_portable(launch)
        share = share or PORTABLE_KV_CACHE_SHARE
    # Only a server that computes on the CPU has a share.
    if share:
        _size_kv_cache(launch, share, limits)
        _fit_threads(launch, limits)
        is_plain = launch.command.workers == 1 and "VLLM_WORKER_MULTIPROC_METHOD" not in environment
        # A fast start forks. An accelerator's image gets none: its torch may have opened a driver by then.
        if spec["serve"].get("portable") and launch.release >= (0, 32) and is_plain:
            launch.environment.setdefault(fast_start.SWITCH, "1")
    return launch


def _make_portable(launch: Launch) -> None:
    launch.command = launch.command.over(portable.SERVE_ARGUMENTS)
    launch.environment = portable.ENVIRONMENT | launch.environment


def _choose_plugins(launch: Launch) -> None:
    environment = launch.environment
    plugins = Plugins(manifest.home())
    if left_out := plugins.left_out(environment):
        launch.notes.append(f"WARNING: {VARIABLE} leaves out {', '.join(map(str, left_out))}.")
    if environment.get(portable.SWITCH) == "1":
        environment[VARIABLE] = plugins.portable_names(environment.get(VARIABLE))
    elif names := plugins.names_with_endpoints():
        environment.setdefault(VARIABLE, names)


def _size_kv_cache(launch: Launch, share: float, limits: Limits) -> None:
    command = launch.command
    chosen = command.has("kv-cache-memory-bytes") or command.has("gpu-memory-utilization")
    if chosen or launch.environment.get("VLLM_CPU_KVCACHE_SPACE") or limits.memory_bytes is None:
        return
    size = max(MIB, int(limits.memory_bytes * share / command.workers) // MIB * MIB)
    rounding = ""
    # The flag dates from 0.11, but the CPU worker of 0.18 still ignores it.
    if launch.release >= (0, 23):
        launch.environment.pop("VLLM_CPU_KVCACHE_SPACE", None)
        launch.command = command.over(["--kv-cache-memory-bytes", str(size)])
        setting = "--kv-cache-memory-bytes"
    else:
        size = max(GIB, size // GIB * GIB)
        launch.environment["VLLM_CPU_KVCACHE_SPACE"] = str(size // GIB)
        setting = "VLLM_CPU_KVCACHE_SPACE"
        rounding = ", in whole GiB"
    launch.notes.append(
        f"KV cache: {size / GIB:.2f} GiB per worker, from {share:.0%} of the"
        f" {limits.memory_bytes / GIB:.2f} GiB that this container can use{rounding}."
        f" Set {setting} to change it."
    )


def _fit_threads(launch: Launch, limits: Limits) -> None:
    """vLLM and torch start a thread per visible core, and a quota then stalls them all at each barrier."""
    environment = launch.environment
    if limits.cpu_quota is None or "VLLM_CPU_OMP_THREADS_BIND" in environment:
        return
    # Binding would replace the thread count with the number of cores.
    environment["VLLM_CPU_OMP_THREADS_BIND"] = "nobind" if launch.release >= (0, 18) else "all"
    if not environment.get("OMP_NUM_THREADS"):
        threads = max(1, int(limits.cpu_quota / launch.command.workers))
        environment["OMP_NUM_THREADS"] = str(threads)
        launch.notes.append(
            f"Threads: {threads} per worker, for a CPU quota of {limits.cpu_quota:g}."
            " Set OMP_NUM_THREADS to change it."
        )
