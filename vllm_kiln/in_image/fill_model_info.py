"""Have vLLM inspect its model classes, all in one process, and store what is true on any machine.

An image works without this, so a vLLM that cannot do it is a note and no failure.
Usage: fill_model_info.py FOLDER
"""

import ast
import gc
import importlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_kiln_plugin.model_circumstances import circumstances, file_hash, outside_plugins
else:  # Under its own name, the plugin of a base that is one of our images would hide it.
    from model_circumstances import circumstances, file_hash, outside_plugins

_MODELS = "vllm.model_executor.models."
_INTERFACES = {f"{_MODELS}interfaces", f"{_MODELS}interfaces_base"}  # The registry itself imports them.
_SECONDS = 900
_IN_CHILD = "--in-child"
_ASKS_THE_MACHINE = re.compile(r"\b(current_platform|envs|environ|getenv|is_available)\b")
_PLAIN_VALUES = (bool, int, str, tuple, type(None))
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Import, ast.ImportFrom)


def code_run_on_import(body: list[ast.stmt]) -> Iterator[ast.AST]:
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            yield from (*statement.decorator_list, *statement.bases)
            yield from code_run_on_import(statement.body)
        elif not isinstance(statement, _DEFINITIONS):
            yield statement


def identifiers(code: ast.AST) -> str:
    return " ".join(getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(code))


@cache
def computed_attributes(module: str) -> dict[str, set[str]]:
    """Of each class that is the same on any machine, the attributes that are not written out as constants."""
    body = ast.parse(Path(str(sys.modules[module].__file__)).read_bytes()).body
    if any(_ASKS_THE_MACHINE.search(identifiers(code)) for code in code_run_on_import(body)):
        return {}
    classes = [statement for statement in body if isinstance(statement, ast.ClassDef)]
    return {definition.name: set(_computed_in(definition)) for definition in classes}


def _computed_in(definition: ast.ClassDef) -> Iterator[str]:
    for statement in definition.body:
        if isinstance(statement, (*_DEFINITIONS, ast.ClassDef)) or _is_constant(statement):
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id


def _is_constant(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return False
    return statement.value is None or not identifiers(statement.value).strip()


def is_same_everywhere(ancestor: type) -> bool:
    if not ancestor.__module__.startswith(_MODELS):
        return not ancestor.__module__.startswith("vllm.models.")  # These are chosen by the platform.
    computed = computed_attributes(ancestor.__module__).get(ancestor.__name__)
    if computed is None:
        return False
    return not any(isinstance(vars(ancestor).get(name, ...), _PLAIN_VALUES) for name in computed)


def defining_files(model_class: type) -> Iterator[str]:
    """Those of its ancestors, and of the decorators that gave them methods."""
    for ancestor in model_class.__mro__:
        yield getattr(sys.modules.get(ancestor.__module__), "__file__", None) or ""
        for member in vars(ancestor).values():
            if isinstance(member, FunctionType):
                yield member.__code__.co_filename


class Inspector:
    def __init__(self) -> None:
        registry: Any = importlib.import_module(f"{_MODELS}registry")
        self.registry = registry
        importlib.import_module("vllm.plugins").load_general_plugins()
        self.circumstances = circumstances()
        # What a plugin did to these here, it may not do beside an accelerator.
        self._seen_by_plugins = set(sys.modules)
        self.deciding_files = {self.registry.__file__}
        registry._run_in_subprocess = self._run_here

    def _run_here(self, inspect: Any) -> Any:
        def note_file(frame: FrameType, *_: object) -> None:
            self.deciding_files.add(frame.f_code.co_filename)

        sys.setprofile(note_file)
        try:
            return inspect()
        finally:
            sys.setprofile(None)

    def entry(self, model: Any) -> dict[str, Any] | None:
        """vLLM's own entry, with what it depends on."""
        model_class = model.load_model_cls()
        modules = {model.module_name, *(ancestor.__module__ for ancestor in model_class.__mro__)}
        own_modules = {name for name in modules if name.startswith(_MODELS)} - _INTERFACES
        if own_modules & self._seen_by_plugins or not computed_attributes(model.module_name):
            return None
        if not all(map(is_same_everywhere, model_class.__mro__)):
            return None
        model.inspect_model_cls()
        entry = json.loads((model._get_cache_dir() / model._get_cache_filename()).read_bytes())
        return {
            **entry,
            "circumstances": self.circumstances,
            "modules": sorted(own_modules),
            "sources": set(defining_files(model_class)),
        }


def fill(folder: Path) -> None:
    gc.disable()  # Imports make millions of objects, and almost no garbage.
    inspector = Inspector()
    entries = {}
    for model in inspector.registry.ModelRegistry.models.values():
        if not getattr(model, "module_name", "").startswith(_MODELS):
            continue
        try:
            if entry := inspector.entry(model):
                entries[model._get_cache_filename()] = entry
            else:
                print(f"{model.class_name} may differ on the accelerator.")
        except Exception as error:
            print(f"{model.class_name} cannot be inspected: {error!r}")
    hash_once = cache(file_hash)
    for name, entry in entries.items():
        files = entry["sources"] | inspector.deciding_files
        files = {file for file in files if os.path.isfile(file) and file != __file__}
        entry["sources"] = {file: hash_once(file) for file in sorted(files)}
        (folder / name).write_text(json.dumps(entry, sort_keys=True))


def has_cache() -> bool:
    package = importlib.util.find_spec("vllm")
    folders = (package and package.submodule_search_locations) or ()
    files = [Path(folder, "model_executor/models/registry.py") for folder in folders]
    return any(file.is_file() and b"def _load_modelinfo_from_cache" in file.read_bytes() for file in files)


def has_network() -> bool:
    """The tool gives this step none. A builder of the rendered Dockerfile gives it the build's."""
    tables = [Path("/proc/net/route"), Path("/proc/net/ipv6_route")]
    routes = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()]
    return any("lo" not in route and "Iface" not in route for route in routes)


def fill_in_child(folder: Path, scratch: Path) -> str:
    """Returns what went wrong. With no driver, a vendor's library may crash or wait for ever."""
    found = scratch / "found"
    found.mkdir()
    # Nothing that vLLM writes as it is imported may reach the image.
    homes = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "KILN_HOME"), str(scratch))
    switches = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0", "VLLM_NO_USAGE_STATS": "1"}
    command = [sys.executable, __file__, _IN_CHILD, str(found)]
    try:
        exit_code = subprocess.call(command, env=os.environ | homes | switches, cwd=scratch, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return f"vLLM did not finish in {_SECONDS} s"
    if exit_code or not any(found.iterdir()):
        return "vLLM cannot import its models in the build, which has no accelerator"
    shutil.copytree(found, folder, dirs_exist_ok=True)
    print(f"Stored the information of {len(list(found.iterdir()))} model classes.")
    return ""


def main(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # The base may be one of our own images.
    if not has_cache():
        problem = "this vLLM has no such cache"
    elif any(outside_plugins()) and has_network():
        problem = "it would run the image's vLLM plugins, and this builder gives them a network"
    else:
        with tempfile.TemporaryDirectory() as scratch:
            problem = fill_in_child(folder, Path(scratch))
    if problem:
        print(f"vllm-kiln note: The model-information cache is not filled: {problem}.")


if __name__ == "__main__":
    if sys.argv[1] == _IN_CHILD:
        fill(Path(sys.argv[2]))
        sys.stdout.flush()
        os._exit(0)  # Python would take seconds to free all that it imported.
    main(Path(sys.argv[1]))
