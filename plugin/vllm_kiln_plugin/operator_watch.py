"""For the smoke test: profile a worker's first step, and report whether the named operators really ran."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from . import process_report
from .import_hooks import when_imported


def install(names: Sequence[str]) -> None:
    when_imported("vllm.v1.worker.worker_base", lambda module: _watch(module.WorkerWrapperBase, names))


def _watch(wrapper: Any, names: Sequence[str]) -> None:
    original = wrapper.execute_model
    uses: dict[str, object] = {}

    @functools.wraps(original)
    def execute_model(self: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if uses or not scheduler_output.total_num_scheduled_tokens:
            return original(self, scheduler_output, *args, **kwargs)
        import torch

        with torch.autograd.profiler.profile() as profile:
            result = original(self, scheduler_output, *args, **kwargs)
        ran = [event.name for event in profile.function_events]
        for name in names:
            uses[name] = {"calls": ran.count(name), "source": _source(torch, name), "library": _library(name)}
        process_report.add_section("operators", lambda: uses)
        return result

    wrapper.execute_model = execute_model


def _source(torch: Any, name: str) -> str:
    """The file that registered the operator's CPU kernel: C++ for a compiled one."""
    table = torch._C._dispatch_dump_table(name)
    found = re.search(r"^CPU: registered at (\S+):\d+", table, re.MULTILINE)
    return os.path.basename(found[1]) if found else ""


def _library(name: str) -> str:
    """Which of vLLM's builds of the operator is loaded: it has one for each instruction set."""
    namespace = re.escape(name.partition("::")[0])
    with open("/proc/self/maps", errors="replace") as maps:
        found = re.search(rf"/vllm/({namespace}(?:_AVX\w+)?)\.\S*so$", maps.read(), re.MULTILINE)
    return f"vllm.{found[1]}" if found else ""
