"""Answers vLLM's look-ups in its model-information cache from what the build stored in the image.

vLLM otherwise starts a second Python to inspect the model's class. It checks only the model's own file, and the
build ran before the patches and with no accelerator. So an entry also says what it is true of, and is checked here.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import manifest
from .model_circumstances import circumstances, file_hash
from .runtime import index
from .runtime.declarations import path_of
from .source_patches.record import read_record

# Code in any file can change a model's class, but it has to name the models to do so.
_NAMES_MODELS = re.compile(r"(\bmodel_executor|\bvllm|\bfrom \.*)([./]| import .*)models\b|\bModelRegistry\b")


def install(registry: Any) -> None:
    home = manifest.home()
    folder = home / "modelinfos"
    lazy_model: Any = getattr(registry, "_LazyRegisteredModel", None)
    if not (folder.is_dir() and hasattr(lazy_model, "_load_modelinfo_from_cache")):
        return
    load_from_cache = lazy_model._load_modelinfo_from_cache

    def load(model: Any, module_hash: str) -> Any:
        try:
            entry = json.loads((folder / model._get_cache_filename()).read_bytes())
            doubt = next(_doubts(entry, module_hash, home), "")
            if not doubt:
                information = registry._ModelInfo(**entry["modelinfo"])
                # For the workers, which ask again after they have imported the model.
                model._save_modelinfo_to_cache(information, module_hash)
                return information
        except FileNotFoundError:
            doubt = "the build stored nothing that fits it"
        except Exception as error:  # Whatever is wrong with an entry, vLLM can do without it.
            doubt = f"its stored information is unusable: {error!r}"
        cached = load_from_cache(model, module_hash)
        if cached is None:
            print(
                f"vllm-kiln: vLLM inspects {model.class_name}, because {doubt}.", file=sys.stderr, flush=True
            )
        return cached

    lazy_model._load_modelinfo_from_cache = load


def _doubts(entry: Mapping[str, Any], module_hash: str, home: Path) -> Iterator[str]:
    if entry["hash"] != module_hash:
        yield "its file has changed"
    for path, digest in entry["sources"].items():
        if file_hash(path) != digest:
            yield f"{path} has changed"
    if entry["circumstances"] != circumstances():
        yield "the platform or the plugins are not those of the build"
    for module in entry["modules"]:
        if module in sys.modules:
            yield f"a plugin may have changed {module}"
    for patch in (*_source_patches_of_models(entry, home), *_runtime_patches_of_models(entry, home)):
        yield f"the patch {patch} may change models"


def _source_patches_of_models(entry: Mapping[str, Any], home: Path) -> Iterator[str]:
    # A plugin that is installed as editable has no hashes of its files.
    plugin_packages = {re.split("[.:]", plugin)[0] for plugin in entry["circumstances"]["plugins"]}
    for patch in read_record(home):
        changed_lines = [line for line in patch.text.splitlines() if line.startswith(("+", "-"))]
        paths = [f"{patch.folder}/{file}" for file in patch.files]
        names_models = _NAMES_MODELS.search("\n".join([*paths, *changed_lines]))
        if patch.status == "applied" and (names_models or patch.target in plugin_packages):
            yield patch.id


def _runtime_patches_of_models(entry: Mapping[str, Any], home: Path) -> Iterator[str]:
    for patch in index.read(str(home))[0]:
        if patch.skipped:
            continue
        files = tuple(f"/{module.replace('.', '/')}.py" for module in patch.modules)
        text = path_of(patch.source(str(home))).read_text(errors="replace")
        if _NAMES_MODELS.search(text) or any(path.endswith(files) for path in entry["sources"]):
            yield patch.id
