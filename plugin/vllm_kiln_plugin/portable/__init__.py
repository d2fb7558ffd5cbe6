"""vLLM's native CPU operators in plain PyTorch, so that a vLLM with no CPU kernels serves on a CPU.

vLLM imports this module in every process and only logs an import error, so it needs neither torch nor vLLM.

`cache.py` writes and gathers the paged cache, `batch.py` plans a step once for all layers, and `attention.py`,
`layers.py`, `experts.py` and `sampling.py` compute. An adapter in `adapters/` binds them to a range of vLLM's
releases. It is chosen by the modules and signatures that vLLM has, and not by the version: `eras.py` declares what
each adapter relies on, and `fit.py` compares that with a release's source text.
"""

from __future__ import annotations

import os
import sys

from ..import_hooks import when_imported

SWITCH = "KILN_PORTABLE"
PLATFORM_CLASS = "vllm.platforms.cpu.CpuPlatform"

ENVIRONMENT: dict[str, str] = {
    # A vendor's torch backend would look for its driver as soon as torch is imported.
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    # The sampler calls torch.compile even in eager mode, and that needs a C++ compiler.
    "TORCHDYNAMO_DISABLE": "1",
    # Keeps a lone worker in the engine's process: a faster start, and no queue too big for a 64 MB /dev/shm.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # oneDNN and PyTorch each keep a kernel for every batch size, by default until those fill some 600 MB.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32",
    "LRU_CACHE_CAPACITY": "32",
}

# The adapter settles eager mode and custom operators itself, so that the Python API gets them too.
SERVE_ARGUMENTS: tuple[str, ...] = ()


def arm() -> None:
    """Run as Python starts in portable mode: torch and vLLM read the environment before they call a plugin."""
    _set_environment()
    when_imported("torch", _hide_torch_backends)
    when_imported("vllm.plugins", lambda _: _hide_vendor_plugins())
    when_imported("vllm.platforms", _activate_without_plugins)
    when_imported("vllm", _watch_adapted_modules)
    # vLLM would launch Triton kernels on CPU tensors if a card is there, or CUDA_VISIBLE_DEVICES is empty.
    when_imported("vllm.triton_utils.importing", lambda module: setattr(module, "HAS_TRITON", False))


def _set_environment() -> None:
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def _hide_vendor_plugins() -> None:
    from .. import manifest
    from ..vllm_plugins import VARIABLE, Plugins

    if VARIABLE not in os.environ:
        os.environ[VARIABLE] = Plugins(manifest.home()).portable_names(None)


def _watch_adapted_modules(vllm: object) -> None:
    """vLLM may choose the platform midway through one, and only a module watched from its start is waited for."""
    from .eras import ERAS

    for module in {module for era in ERAS for module in era.modules}:
        when_imported(module, lambda module: None)


def _hide_torch_backends(torch: object) -> None:
    """transformers imports any vendor backend that it finds, autoload or not, and that needs the driver."""
    from importlib.metadata import entry_points

    for backend in entry_points(group="torch.backends"):
        sys.modules.setdefault(backend.module.partition(".")[0], None)  # type: ignore[arg-type]


def _activate_without_plugins(platforms: object) -> None:
    # vLLM 0.6.4 has no platform plugins, and has chosen by now. Later ones choose on first use.
    if "current_platform" in vars(platforms):
        platform()


def _forced_platform() -> str | None:
    """KILN_PLATFORM is a class, after any modules that vLLM would have imported had it chosen that itself."""
    *modules, name = os.environ.get("KILN_PLATFORM", "").split(",")
    for module in modules:
        try:
            __import__(module)
        except Exception as error:
            raise SystemExit(f"vllm-kiln: KILN_PLATFORM needs {module}, which fails: {error}") from error
    return name or None


def platform() -> str | None:
    """The `vllm.platform_plugins` entry point. Inert unless portable mode is on, or a platform is forced."""
    if os.environ.get(SWITCH) != "1":
        return _forced_platform()
    _set_environment()
    _hide_vendor_plugins()
    try:
        from .adapters import activate

        activate()
    except Exception as error:
        # vLLM swallows any Exception from a platform plugin and carries on with another platform.
        raise SystemExit(f"vllm-kiln: portable mode ({SWITCH}=1) cannot start: {error}") from error
    return PLATFORM_CLASS
