"""Imported by every Python start in an image. It only prepares later imports, and sets variables."""

from __future__ import annotations

import os

from . import fips
from .import_hooks import when_imported
from .runtime import registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


def _guard_plugins(_: object) -> None:
    from .vllm_plugins import stop_at_a_failed_import

    stop_at_a_failed_import()


def _guard_apps(applications: ModuleType) -> None:
    from .api_key import guard_apps

    guard_apps(applications)


def _refuse_unguarded_apps(config: ModuleType) -> None:
    from .api_key import refuse_unguarded_apps

    refuse_unguarded_apps(config)


def _use_stored_model_info(model_registry: ModuleType) -> None:
    from .model_info import install

    install(model_registry)


when_imported("vllm.model_executor.models.registry", _use_stored_model_info)
when_imported("fastapi.applications", _guard_apps)
when_imported("uvicorn.config", _refuse_unguarded_apps)

if fips.turned_on_by():
    fips.hide_aborting_packages()

if os.environ.get("KILN_STATE_DIR") and os.environ.get("KILN_SERVER_PID"):
    from . import process_report

    process_report.install()
    if os.environ.get("KILN_WATCH_MODULES"):
        from . import module_watch

        module_watch.install(os.environ["KILN_WATCH_MODULES"].split(","))
    when_imported("vllm.plugins", _guard_plugins)
    if os.environ.get("KILN_WATCH_OPERATORS"):
        from . import operator_watch

        operator_watch.install(os.environ["KILN_WATCH_OPERATORS"].split(","))

if os.environ.get("KILN_PORTABLE") == "1":
    from . import portable

    portable.arm()
    if os.environ.get("KILN_FAST_START") == "1":
        from .portable import fast_start

        fast_start.install()

registry.arm_installed()
