"""Shorten the start of a server with one portable worker, nearly all of which is importing vLLM."""

from __future__ import annotations

import gc
import os

from .import_hooks import after_call, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SWITCH = "KILN_FAST_START"
_OBJECTS_BETWEEN_COLLECTIONS = 2_000_000


def install() -> None:
    # Imports make millions of objects and almost no garbage. vLLM freezes them once it is up.
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    after_call("vllm.utils.gc_utils", "freeze_gc_heap", lambda: gc.set_threshold(*usual))
    # It first collects, in each process. Frozen before any weights are loaded, most objects are spared that.
    when_imported("vllm.v1.engine.core_client", lambda _: gc.freeze())
    when_imported("vllm.platforms.cpu", _fork_the_engine)
    when_imported("importlib.metadata", _list_packages_from_records)


def _fork_the_engine(module: Any) -> None:
    """vLLM spawns it to give native kernels their thread settings, and so imports everything a second time."""
    settle = module.CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(cls: Any, config: Any) -> None:
        settle(cls, config)
        if config.parallel_config.distributed_executor_backend == "uni":
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    module.CpuPlatform.check_and_update_config = classmethod(check_and_update_config)


def _list_packages_from_records(metadata: Any) -> None:
    """transformers asks which distribution has which package, and Python 3.12 then looks for every installed file."""
    usual = metadata.packages_distributions

    def packages_distributions() -> dict[str, list[str]]:
        owners: dict[str, list[str]] = {}
        for distribution in metadata.distributions():
            name = distribution.metadata["Name"]
            for package in _top_level_names(distribution):
                owners.setdefault(package, []).append(name)
        return owners

    metadata.packages_distributions = packages_distributions
    when_imported("transformers.utils.import_utils", lambda _: setattr(metadata, usual.__name__, usual))


def _top_level_names(distribution: Any) -> list[str]:
    import csv
    import inspect

    if declared := (distribution.read_text("top_level.txt") or "").split():
        return declared
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    paths = [row[0] for row in rows if row] or map(str, distribution.files or ())
    names = {path.partition("/")[0] if "/" in path else inspect.getmodulename(path) for path in paths}
    return [name for name in names if name and "." not in name and name != "__pycache__"]
