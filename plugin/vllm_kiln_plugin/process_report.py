"""Each server process says what it is and what it runs with, in KILN_STATE_DIR/processes/<pid>.json.

This loads while the interpreter starts, so anything heavier than `os` is imported on first use.
"""

from __future__ import annotations

import os
import sys
from _thread import RLock

from .import_hooks import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_APP_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.app")
_WORKER_MODULES = ("vllm.worker.worker_base", "vllm.v1.worker.worker_base")

_roles: set[str] = set()
_config: dict[str, object] = {}
_sections: dict[str, Callable[[], object]] = {"patches": dict}
_lock = RLock()


def install() -> None:
    """Watch the places where a process takes a role. Each vLLM release has only some of them."""
    os.register_at_fork(after_in_child=_forget_parent)
    for module in _APP_MODULES:
        _after(module, "build_app", lambda *_, **__: report("front-end"))
    _after("vllm.v1.engine.core", "EngineCore.__init__", _engine_built)
    _after("vllm.engine.llm_engine", "LLMEngine.__init__", _engine_built)
    for module in _WORKER_MODULES:
        _after(module, "WorkerWrapperBase.init_worker", lambda *_, **__: report("worker"))
        _after(module, "WorkerWrapperBase.initialize_from_config", _worker_cache_ready)


def add_section(name: str, content: Callable[[], object]) -> None:
    """Put `content()` under `name` in every report from now on. Call `rewrite` when it changes."""
    _sections[name] = content
    rewrite()


def report(role: str, vllm_config: Any = None) -> None:
    with _lock:
        _roles.add(role)
        _config.update(_settings(vllm_config))
        rewrite()


def rewrite() -> None:
    """Write this process's report. A process with no role, such as a compiler's helper, has none."""
    state = os.environ.get("KILN_STATE_DIR")
    if not state or not _roles:
        return
    import json

    path = os.path.join(state, "processes", f"{os.getpid()}.json")
    with _lock:
        record = {
            "format": 1,
            "pid": os.getpid(),
            "roles": sorted(_roles),
            "platform": _platform(),
            **({"config": _config} if _config else {}),
            **{name: content() for name, content in _sections.items()},
        }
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
    # Asking the module for `current_platform` would start detection; its namespace holds only a finished one.
    names = getattr(sys.modules.get("vllm.platforms"), "__dict__", {})
    platform = names.get("current_platform") or names.get("_current_platform")
    return None if platform is None else f"{type(platform).__module__}.{type(platform).__qualname__}"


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


def _engine_built(engine: Any, *_: object, **__: object) -> None:
    # The V0 engine holds the parts of the config itself.
    report("engine-core", getattr(engine, "vllm_config", engine))


def _worker_cache_ready(wrapper: Any, *_: object, **__: object) -> None:
    report("worker", getattr(wrapper, "vllm_config", None))


def _after(module_name: str, target: str, observer: Callable[..., None]) -> None:
    """Call `observer` with the arguments of `target`, a function or `Class.method`, whenever that returns."""

    def wrap(module: ModuleType) -> None:
        import functools

        class_name, _, name = target.rpartition(".")
        owner = vars(module).get(class_name) if class_name else module
        original = vars(owner).get(name) if owner is not None else None
        # Old modules live on as aliases of other things: from 0.11, LLMEngine is only a client of the core.
        if original is None or (class_name and owner.__module__ != module_name):
            return

        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            observer(*args, **kwargs)
            return result

        setattr(owner, name, observed)

    when_imported(module_name, wrap)
