"""One adapter for each era of vLLM: a module whose `install()` binds the kernels to what that era has."""

from __future__ import annotations

import atexit
import functools
import gc
import importlib
import importlib.metadata
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ...import_hooks import when_imported
from ..eras import Era
from ..errors import no_adapter
from ..fit import nearest_era


@functools.cache
def activate() -> None:
    """Install the adapter for the installed vLLM, once in each process."""
    era = installed_era()
    importlib.import_module(f"{__name__}.{era.adapter}").install()
    for our_name, their_name in era.replaces.items():
        ours = importlib.import_module(f"{__name__}.{our_name}")
        when_imported(their_name, functools.partial(_replace, ours))
    importlib.import_module(f"{__name__}.features").install()
    when_imported("vllm.model_executor.models.registry", _inspect_models_here)
    # Collecting all of torch and vLLM at exit takes seconds in each process, and `docker stop` allows ten.
    atexit.register(gc.freeze)


def installed_era() -> Era:
    import vllm

    fit = nearest_era(Path(vllm.__path__[0]))
    if fit.problems:
        raise no_adapter(importlib.metadata.version("vllm"), fit.era.adapter, fit.problems)
    return fit.era


def _replace(ours: ModuleType, theirs: ModuleType) -> None:
    for name, function in inspect.getmembers(ours, inspect.isfunction):
        if function.__module__ == ours.__name__ and not name.startswith("_"):
            setattr(theirs, name, _by_name(function, getattr(theirs, name)))


def _by_name(function: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the order of parameters and the defaults that `original` has."""
    parameters = inspect.signature(original).parameters
    defaults = {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }
    names = tuple(parameters)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        positional = dict(zip(names, args, strict=False))
        arguments = defaults | positional | kwargs
        return function(**arguments)

    return call


def _inspect_models_here(registry: Any) -> None:
    # vLLM imports itself again in a new process only to keep CUDA uninitialised, which costs a third of a start.
    registry._run_in_subprocess = lambda inspect: inspect()
