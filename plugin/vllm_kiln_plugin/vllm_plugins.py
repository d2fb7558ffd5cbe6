"""The vLLM plugins in this image: whose each one is, which ones load, and what a failed import means."""

from __future__ import annotations

import json
import os
import re
import sys
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from importlib.metadata import Distribution, EntryPoint, distributions
from pathlib import Path
from typing import Any, NamedTuple

from . import manifest

VARIABLE = "VLLM_PLUGINS"
OURS = ("kiln_portable", "kiln_patches")
_PLATFORMS = "vllm.platform_plugins"
_ENDPOINTS = "vllm.endpoint_plugins"
# vLLM takes its name in VLLM_PLUGINS as consent to download adapters.
_NEEDS_CONSENT = "lora_hf_hub_resolver"
_BUILT_IN = ("vllm", "vllm_kiln_plugin")


class Plugin(NamedTuple):
    package: str
    point: EntryPoint

    @property
    def top_module(self) -> str:
        return _top(self.point.module)

    def __str__(self) -> str:
        return f"{self.package}'s plugin {self.point.name} ({self.point.value}, in {self.point.group})"


class Plugins:
    """Outside an image there are no records, and every package counts as one that the device added."""

    def __init__(self, home: Path, packages: Iterable[Distribution] | None = None) -> None:
        self._home = home
        self._device: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            self._device = json.loads((home / "device.json").read_bytes())
        found: dict[tuple[str, str], Plugin] = {}
        for package in distributions() if packages is None else packages:
            for point in package.entry_points:
                if point.group.startswith("vllm."):
                    name = _normalised(package.metadata["Name"] or point.module)
                    found.setdefault((point.group, point.name), Plugin(name, point))
        self.all = list(found.values())

    @cached_property
    def vendors(self) -> list[Plugin]:
        """Those that come with an accelerator. They would claim the platform, or patch vLLM for the card."""
        return [plugin for plugin in self._others if self._is_vendors(plugin)]

    @cached_property
    def added(self) -> list[Plugin]:
        """The device's own. A server must have each of them, in portable mode too."""
        return [plugin for plugin in self._others if not self._is_vendors(plugin)]

    def portable_names(self, chosen: str | None) -> str:
        """The value of VLLM_PLUGINS in portable mode. `chosen` is the one that is set, if any."""
        hidden = {plugin.point.name for plugin in self.vendors}
        wanted = self._usual_names() if chosen is None else chosen.split(",")
        names = [name for name in wanted if name and name not in hidden]
        return ",".join(dict.fromkeys([*names, *OURS]))

    def names_with_endpoints(self) -> str | None:
        """vLLM loads an endpoint plugin only if VLLM_PLUGINS names it. None: the device has added none."""
        if any(plugin.point.group == _ENDPOINTS for plugin in self.added):
            return ",".join(self._usual_names())
        return None

    def left_out(self, environment: Mapping[str, str]) -> list[Plugin]:
        if VARIABLE not in environment:
            return []
        allowed = environment[VARIABLE].split(",")
        # vLLM loads every logits processor, whatever the variable says.
        chosen_by_name = [plugin for plugin in self.added if plugin.point.group.endswith("_plugins")]
        return [plugin for plugin in chosen_by_name if plugin.point.name not in allowed]

    @property
    def is_rehearsal(self) -> bool:
        return bool(self._device.get("rehearsal"))

    @property
    def may_need_a_card(self) -> bool:
        if self.is_rehearsal or self._is_foreign_image:
            return True
        is_card = self._setting("hardware", "name") and not self._setting("hardware", "cpu_vendor")
        return bool(is_card) and not self._setting("serve", "portable")

    def is_for_lack_of_a_card(self, plugin: Plugin, error: BaseException) -> bool:
        """Whether the import failed in the accelerator's software, and not in the plugin. No card is here."""
        if not self.may_need_a_card:
            return False
        drivers = self._setting("hardware", "driver_libraries") or ()
        whole_error = "".join(traceback.format_exception(error))
        if any(_matches(name, drivers) for name in re.findall(r"\blib[\w+.-]+?\.so[\d.]*", whole_error)):
            return True
        if isinstance(error, ModuleNotFoundError):
            name = error.name or ""
            # vLLM's native libraries have such names, and a stand-in for the vendor's base has none.
            return name.startswith("vllm._") or self._is_accelerator_module(name)
        frames = [frame for frame, _line in traceback.walk_tb(error.__traceback__)]
        raised_in = _top(frames[-1].f_globals.get("__name__", ""))
        if raised_in == plugin.top_module:
            return False
        return raised_in == "vllm" or self._is_accelerator_module(raised_in)

    def _is_accelerator_module(self, module: str) -> bool:
        top = _top(module)
        if top == "vllm":
            return False
        if top in {plugin.top_module for plugin in self.vendors}:
            return True
        return _matches(_normalised(top), ["torch", "torch-*", "triton", *self._protected])

    @cached_property
    def _others(self) -> list[Plugin]:
        return [plugin for plugin in self.all if plugin.top_module not in _BUILT_IN]

    def _usual_names(self) -> list[str]:
        return [
            plugin.point.name
            for plugin in self.all
            if plugin.point.name != _NEEDS_CONSENT
            and (plugin.point.group != _ENDPOINTS or plugin in self.added)
        ]

    def _is_vendors(self, plugin: Plugin) -> bool:
        is_from_base = plugin.package not in self._installed_by_the_build
        is_for_any_cpu = self._setting("serve", "portable") and not self.may_need_a_card
        if is_for_any_cpu and not is_from_base:
            return False
        for platform in self._others:
            is_related = platform.package == plugin.package or platform.top_module == plugin.top_module
            if platform.point.group == _PLATFORMS and is_related:
                return True
        if _matches(plugin.package, self._protected):
            return True
        on_vendors_base = self._setting("base", "image") and not self._setting("base", "dockerfile")
        return bool(is_from_base and on_vendors_base and self.may_need_a_card)

    @cached_property
    def _installed_by_the_build(self) -> set[str]:
        records = [path for path in self._home.glob("installed/*.json") if path.stem != "base"]
        return {name for path in records for name in manifest.read(path, "packages")}

    @property
    def _is_foreign_image(self) -> bool:
        """Whether another tool built this image, and the plugin is here only for a test."""
        return bool(self._device.get("lent"))

    @property
    def _protected(self) -> list[str]:
        """None in a foreign image, whose record lists every package so that the audit checks them all."""
        return [] if self._is_foreign_image else list(self._setting("python", "protected") or ())

    def _setting(self, table: str, key: str) -> Any:
        return self._device.get("spec", {}).get(table, {}).get(key)


def import_problem(plugin: Plugin, error: BaseException) -> str:
    return f"{plugin} cannot be imported: {type(error).__name__}: {error}"


def stop_at_a_failed_import() -> None:
    """vLLM logs the error and serves without the plugin. Every release loads every group through this method."""
    load = EntryPoint.load

    def load_or_stop(point: EntryPoint) -> Any:
        try:
            return load(point)
        except Exception as error:
            if point.group.startswith("vllm."):
                _judge_failure(point, error)
            raise

    EntryPoint.load = load_or_stop  # type: ignore[assignment, method-assign]


def _judge_failure(point: EntryPoint, error: Exception) -> None:
    from .runtime.stopping import end_server

    plugins = Plugins(manifest.home())
    has_no_card = os.environ.get("KILN_PORTABLE") == "1" or plugins.is_rehearsal
    for plugin in plugins.added:
        if (plugin.point.group, plugin.point.name) != (point.group, point.name):
            continue
        problem = import_problem(plugin, error)
        if has_no_card and plugins.is_for_lack_of_a_card(plugin, error):
            warning = (
                f"vllm-kiln: WARNING: this server has no accelerator, and runs without a plugin: {problem}"
            )
            print(warning, file=sys.stderr, flush=True)
            return
        traceback.print_exception(error)
        end_server(
            f"{problem.rstrip('.')}. Correct the plugin, or take its package out of the device, "
            "and rebuild the image."
        )


def _top(module: str) -> str:
    return module.partition(".")[0]


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
