"""Collect all that a rebuild of one device needs, and put it where a build at another site looks for it."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_kiln._util.cache import seal
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln.building.assembling import Assembly
from vllm_kiln.building.downloads import fetch_downloads, locked_files
from vllm_kiln.downloads import model_files
from vllm_kiln.downloads.git import tree_of
from vllm_kiln.downloads.models import Model, fetch_model, fetch_small_files, remember_model, small_files_key
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import Store
from vllm_kiln.engine.archives import load_file, save_images
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.debian import debian_key
from vllm_kiln.locking.lock_file import lock_text
from vllm_kiln.locking.locked_model import locked_name
from vllm_kiln.oci.store import LayerStore
from vllm_kiln.offline.archive import ArchivedModel, Listing
from vllm_kiln.offline.sources import built_in_files
from vllm_kiln.offline.tool_wheels import dependency_wheels, write_own_wheel
from vllm_kiln.planning.plan import Plan
from vllm_kiln.proving.known_answers import known_answers

LOCK = "lock.json"
_IMAGES = "images.tar"
_PACKAGES = "packages"
_VLLM = "vllm"
_STEPS = "steps"
_LAYERS = "layers"


@dataclass
class InputCollector:
    """The files for an archive of a locked plan's inputs. Large files other than images are not copied to `folder`."""

    engine: Engine
    plan: Plan
    folder: Path
    files: dict[str, Path] = field(default_factory=dict)
    models: dict[str, ArchivedModel] = field(default_factory=dict)

    def add_tool(self) -> None:
        packages = Packages(self.engine.site)
        with packages.site.progress.step("Fetch the tool's own wheels", "download"):
            wheels = dependency_wheels(self.plan.platform, packages)
            own = write_own_wheel(self.folder, built_in_files(self.plan.device, self.folder / "rewritten"))
            packages.fetch(wheels)
        self.files[f"tool/{own.name}"] = own
        self.files |= {f"tool/{wheel.file}": packages.path(wheel.sha256) for wheel in wheels}

    def add_packages(self) -> None:
        packages = Packages(self.engine.site)
        lock = self.plan.lock
        assert lock is not None
        fetch_downloads(self.plan, self.plan.steps, packages)
        locked = locked_files(self.plan.steps)
        packages.fetch(lock.python_files)
        locked += lock.python_files
        if lock.system:
            locked += lock.system.os_packages
        for package in locked:
            self.files[_package_member(package.sha256, package.file)] = packages.path(package.sha256)
        (self.folder / LOCK).write_text(lock_text(lock), encoding="utf-8")
        self.files[LOCK] = self.folder / LOCK

    def add_vllm_source(self) -> str:
        """Add a vLLM that was fetched from a URL. Return its commit, if it is a repository."""
        tree = self.plan.device.spec.vllm.tree
        pin = self.plan.device.source_pin.partition("@")[2]
        if not (tree and pin):
            return ""
        if not os.path.isdir(tree.path):
            self.files[_package_member(pin, tree.path)] = Path(tree.path)
            return ""
        for name, path in list_tree(Path(tree.path), fetched=True).files.items():
            self.files[f"{_VLLM}/{name}"] = path
        return pin

    def add_models(self, tested: str) -> None:
        """Add the image's own model, and those that the tests need."""
        spec = self.plan.device.spec
        lock = self.plan.lock
        names = []
        if lock and lock.model and not os.path.isabs(spec.serve.model):
            names.append(locked_name(spec.serve.model, lock.model))
        names += [tested, spec.smoke.model, spec.smoke.card_model]
        if not known_answers().are_of(fetch_model(spec.smoke.model, self.engine.site)):
            names.append(known_answers().pinned_name)
        for name in dict.fromkeys(names):
            if name:
                self._add_model(name, fetch_model(name, self.engine.site))
        for name in filter(None, spec.smoke.models):
            model = fetch_small_files(name, self.engine.site, beside_cwd=False)
            if not os.path.isabs(name):  # A folder goes with the device's own files.
                self._add_model(small_files_key(name), model)

    def _add_model(self, name: str, model: Model) -> None:
        folder = f"models/{len(self.models)}/{Path(model.name).name}"
        is_local_folder = os.path.isdir(os.path.expanduser(name))
        key = folder if is_local_folder else name  # The other site does not have this machine's folders.
        self.models[key] = ArchivedModel(name=model.name, revision=model.revision, folder=folder)
        for file in model_files.needed_in(model.folder):
            self.files[f"{folder}/{file}"] = model.folder / file

    def add_fetching_steps(self, root: Image) -> None:
        """What a script or a template fetches is not locked, so the steps up to there go in as they are built."""
        steps = self.plan.steps
        count = max((number for number, step in enumerate(steps, 1) if step.needs_network), default=0)
        if not count:
            return
        assembly = Assembly(self.engine, self.plan, root, needs_blobs=True)
        assembly.add(steps[:count])
        system = self.plan.lock.system if self.plan.lock else None
        os_keys = [debian_key(system.os_packages)] if system and system.os_packages else []
        store = LayerStore(self.engine.site.cache)
        for key in (*os_keys, *assembly.keys):
            self.files[f"{_STEPS}/{key}.json"] = store.result_path(key)
            result = store.result(key)
            if result is None:
                continue
            for layer in result.layers:
                blob = store.blob_path(layer)
                self.files[f"{_LAYERS}/{blob.name}"] = blob

    def add_images(self, tags: Sequence[str]) -> None:
        if tags:
            with self.engine.site.progress.step(f"Save {tags[0]}", "export"):
                save_images(self.engine, tags, self.folder / _IMAGES)
            self.files[_IMAGES] = self.folder / _IMAGES


def _package_member(sha256: str, file: str) -> str:
    return f"{_PACKAGES}/{sha256[:12]}/{Path(file).name}"


def install_inputs(listing: Listing, folder: Path, engine: Engine) -> None:
    """Fill the cache and the engine from an unpacked archive that has been checked. The models stay in `folder`."""
    site = engine.site
    store = Store(site)
    for name, sha256 in listing.files.items():
        if name.startswith(f"{_PACKAGES}/") and not store.contains(sha256):
            (folder / name).replace(store.path(sha256))
    shutil.rmtree(folder / _PACKAGES, ignore_errors=True)
    LayerStore(site.cache).take(folder / _STEPS, folder / _LAYERS)
    if listing.vllm_commit:
        tree = tree_of(listing.vllm_commit, site)
        shutil.rmtree(tree, ignore_errors=True)
        tree.parent.mkdir(parents=True, exist_ok=True)
        seal((folder / _VLLM).replace(tree))
    for name, archived in listing.models.items():
        remember_model(name, Model(archived.name, archived.revision, folder / archived.folder), site.cache)
    if listing.images:
        with site.progress.step(f"Load {listing.images[0]}", "base"):
            load_file(engine, folder / _IMAGES)
        (folder / _IMAGES).unlink()
