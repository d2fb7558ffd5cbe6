"""For the smoke test: report which of the named modules a process imports, and which modules its model comes from."""

from __future__ import annotations

import sys

from . import process_report
from .import_hooks import after_call, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any


def install(modules: Sequence[str]) -> None:
    process_report.add_section("imported", lambda: [name for name in modules if name in sys.modules])
    for name in modules:
        # A request may be the first to import a module, long after the report was written.
        when_imported(name, lambda _: process_report.rewrite())
    after_call("vllm.v1.worker.worker_base", "WorkerWrapperBase.initialize_from_config", _report_model)


def _report_model(wrapper: Any, *_: object, **__: object) -> None:
    try:
        layers = list(wrapper.worker.get_model().modules())
        architectures = wrapper.vllm_config.model_config.hf_config.architectures
    except (AttributeError, NotImplementedError):
        return  # A vendor's worker need not have a torch model.
    classes = {base for layer in layers for base in type(layer).__mro__}
    model = {
        "architectures": architectures or [],
        "served_by": f"{type(layers[0]).__module__}.{type(layers[0]).__name__}",
        "modules": sorted({layer_class.__module__ for layer_class in classes}),
    }
    process_report.add_section("model", lambda: model)
