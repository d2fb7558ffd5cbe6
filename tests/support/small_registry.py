"""A tiny `vllm` package whose model registry caches as vLLM's does from 0.11, and which imports in no time."""

from pathlib import Path

MODELS = "vllm/model_executor/models"
_REGISTRY = """
import dataclasses, hashlib, importlib, json, os, pathlib, types
from . import interfaces

@dataclasses.dataclass
class _ModelInfo:
    supports_pp: bool

def _run_in_subprocess(inspect):
    print("inspected")
    return inspect()

@dataclasses.dataclass
class _LazyRegisteredModel:
    module_name: str
    class_name: str

    def _get_cache_dir(self):
        return pathlib.Path(os.environ["VLLM_CACHE_ROOT"], "modelinfos")

    def _get_cache_filename(self):
        return f"{self.class_name}.json"

    def _load_modelinfo_from_cache(self, module_hash):
        file = self._get_cache_dir() / self._get_cache_filename()
        entry = json.loads(file.read_text()) if file.exists() else {}
        return _ModelInfo(**entry["modelinfo"]) if entry.get("hash") == module_hash else None

    def _save_modelinfo_to_cache(self, information, module_hash):
        self._get_cache_dir().mkdir(parents=True, exist_ok=True)
        entry = {"hash": module_hash, "modelinfo": dataclasses.asdict(information)}
        (self._get_cache_dir() / self._get_cache_filename()).write_text(json.dumps(entry))

    def load_model_cls(self):
        return getattr(importlib.import_module(self.module_name), self.class_name)

    def inspect_model_cls(self):
        file = pathlib.Path(__file__).with_name(self.module_name.split(".")[-1] + ".py")
        module_hash = hashlib.sha256(file.read_bytes()).hexdigest()
        information = self._load_modelinfo_from_cache(module_hash)
        if information is None:
            information = _run_in_subprocess(lambda: _ModelInfo(interfaces.supports_pp(self.load_model_cls())))
            self._save_modelinfo_to_cache(information, module_hash)
        return information

ModelRegistry = types.SimpleNamespace(models={
    file.stem: _LazyRegisteredModel(f"{__package__}.{file.stem}", file.stem.title())
    for file in sorted(pathlib.Path(__file__).parent.glob("*.py"))
    if file.stem not in ("__init__", "registry", "interfaces")
})
"""
_PLUGINS = """
from importlib.metadata import entry_points

def load_general_plugins():
    for point in entry_points(group="vllm.general_plugins"):
        if point.module == "vendor":
            point.load()()
"""
FILES = {
    "vllm/__init__.py": "",
    "vllm/plugins.py": _PLUGINS,
    "vllm/platforms.py": "class Unspecified: pass\ncurrent_platform = Unspecified()\n",
    "vllm/helpers.py": "def attribute(model, name):\n    return getattr(model, name, False)\n",
    "vllm/worker.py": "STEPS = 1\n",
    "vllm/model_executor/__init__.py": "",
    f"{MODELS}/__init__.py": "",
    f"{MODELS}/registry.py": _REGISTRY,
    f"{MODELS}/interfaces.py": (
        "from vllm.helpers import attribute\n"
        "def supports_pp(model):\n    return attribute(model, 'supports_pp')\n"
    ),
    f"{MODELS}/parent.py": "class Parent:\n    supports_pp = True\n",
    f"{MODELS}/child.py": "from .parent import Parent\nclass Child(Parent):\n    pass\n",
}


def write_files(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
