"""Each server process says what it is and what it runs with, in KILN_STATE_DIR/processes/<pid>.json.

This loads while the interpreter starts, so anything heavier than `os` is imported on first use.
"""

from __future__ import annotations

import os
import sys
from _thread import RLock

from .import_hooks import after_call
from .runtime import checkpoints, registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_APP_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.app")
_WORKER_MODULES = ("vllm.worker.worker_base", "vllm.v1.worker.worker_base")

_roles: set[str] = set()
_config: dict[str, object] = {}
_sections: dict[str, Callable[[], object]] = {"patches": registry.states}
_lock = RLock()


def install() -> None:
    """Watch the places where a process takes a role. Each vLLM release has only some of them."""
    os.register_at_fork(after_in_child=_forget_parent)
    after_call("vllm.plugins", "load_general_plugins", _plugins_loaded)
    for module in _APP_MODULES:
        after_call(module, "build_app", lambda *_, **__: report("front-end"))
    after_call("vllm.v1.engine.core", "EngineCore.__init__", _engine_built)
    after_call("vllm.engine.llm_engine", "LLMEngine.__init__", _engine_built)
    for module in _WORKER_MODULES:
        after_call(module, "WorkerWrapperBase.init_worker", _worker_built)
        after_call(module, "WorkerWrapperBase.initialize_from_config", _worker_cache_ready)


def add_section(name: str, content: Callable[[], object]) -> None:
    """Put `content()` under `name` in every report from now on. Call `rewrite` when it changes."""
    _sections[name] = content
    rewrite()


def report(role: str, vllm_config: Any = None, *, ready: bool = True) -> None:
    """Take a role. A process that is `ready` in it must by now have the patches that name it."""
    checkpoints.recheck_applied()
    with _lock:
        _roles.add(role)
        _config.update(_settings(vllm_config))
    if registry.armed:
        from .runtime.guards import require_patches

        _sections["patch_processes"] = _patch_processes
        require_patches(role if ready else None)
    rewrite()


def _patch_processes() -> dict[str, list[str]]:
    return {name: armed.entry.processes for name, armed in registry.armed.items()}


def rewrite() -> None:
    """Write this process's report. A process with no role, such as a compiler's helper, has none."""
    state = os.environ.get("KILN_STATE_DIR")
    if not state or not _roles:
        return
    import json

    path = os.path.join(state, "processes", f"{os.getpid()}.json")
    with _lock:
        record: dict[str, object] = {
            "format": 1,
            "pid": os.getpid(),
            "roles": sorted(_roles),
            "platform": _platform(),
        }
        if _config:
            record["config"] = _config
        for name, content in _sections.items():
            record[name] = content()
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(f"{path}.part", "w", encoding="utf-8") as file:
                json.dump(record, file, default=str)
            os.replace(f"{path}.part", path)
        except OSError as error:
            # Serving matters more than the report, and the smoke test fails without one.
            sys.stderr.write(f"vllm-kiln: cannot write {path}: {error.strerror}\n")


def _forget_parent() -> None:
    """A forked child inherits its parent's patches, but not its roles."""
    global _lock
    _lock = RLock()
    _roles.clear()
    _config.clear()


def _platform() -> str | None:
    # Asking the module for `current_platform` would start detection; its namespace has only a finished result.
    names = getattr(sys.modules.get("vllm.platforms"), "__dict__", {})
    platform = names.get("current_platform") or names.get("_current_platform")
    if platform is None:
        return None
    return f"{type(platform).__module__}.{type(platform).__qualname__}"


def _settings(vllm_config: Any) -> dict[str, object]:
    settings: dict[str, object] = {}
    for part, name in (
        ("model_config", "dtype"),
        ("cache_config", "block_size"),
        ("model_config", "max_model_len"),
        ("parallel_config", "tensor_parallel_size"),
        ("device_config", "device_type"),
    ):
        value = getattr(getattr(vllm_config, part, None), name, None)
        if value is not None:
            settings[name] = str(value).removeprefix("torch.") if name == "dtype" else value
    return settings


def _plugins_loaded() -> None:
    from .runtime.guards import require_vendor_plugins

    require_vendor_plugins()


def _engine_built(engine: Any, *_: object, **__: object) -> None:
    # The V0 engine has the parts of the config as its own attributes.
    report("engine-core", getattr(engine, "vllm_config", engine))


def _worker_built(wrapper: Any, *_: object, **__: object) -> None:
    # A worker imports its model runner later, but old releases have no later step to watch.
    report("worker", ready=not hasattr(type(wrapper), "initialize_from_config"))


def _worker_cache_ready(wrapper: Any, *_: object, **__: object) -> None:
    report("worker", getattr(wrapper, "vllm_config", None))
