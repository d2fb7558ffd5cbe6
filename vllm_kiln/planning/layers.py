"""Which layers a device's image has, from slow-changing to fast-changing, and what each is made from."""

import json
import shlex
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from vllm_kiln._util import paths
from vllm_kiln._util.files import source_files, value_sha256
from vllm_kiln._util.platforms import Platform
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.requirements import Direct
from vllm_kiln.devices.schema import Base, Spec, Step
from vllm_kiln.devices.values import conda_name, patch_files, patch_id
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.errors import UsageError, first_few
from vllm_kiln.locking.lock_file import Lock, ModelFile, lock_text, step_layer
from vllm_kiln.planning.context import (
    EmptyFolder,
    Generated,
    Input,
    file_bytes,
    hashed_file,
    identity,
    under,
    user_script,
    write_folder,
)
from vllm_kiln.planning.dockerfile import render_template
from vllm_kiln.planning.fixes import declared_fixes
from vllm_kiln.planning.team_files import MODEL_FOLDER, team_files
from vllm_kiln.planning.user_template import Block, FinalSettings, UserTemplate

# Run after the base's scripts: the first Python on its PATH that is not our own launcher.
RUN_BASE_PYTHON = 'exec "$(type -aP python3 python | grep -vm1 ^/opt/kiln/)" "$@"'
ON_BASE_PYTHON = f". /inputs/base-environment.sh; {RUN_BASE_PYTHON}"
_OWN_VLLM = ("vllm.source", "vllm.build_packages", "vllm.build_env")
MODEL, PACKAGES, TEAM_SYSTEM = "model", "packages", "team-system"
"""The layers that only the lock can settle."""
_INSTALLING = ("install_packages", "compile_bytecode", "probe_base", "record_protected", "stage_changes")


@dataclass(frozen=True)
class Download:
    """A locked file, the program inside one, or a text made from the lock."""

    locked: LockedFile | None = None
    is_program: bool = False
    text: str = ""
    as_source: tuple[str, ...] | None = None
    """The wheel is sent as a source archive of its Python code, with these requirements."""

    @property
    def identity(self) -> str:
        if self.locked and self.as_source is not None:
            return value_sha256([self.locked.sha256, self.as_source])
        return self.locked.sha256 if self.locked else value_sha256(self.text)


@dataclass(frozen=True)
class Layer:
    name: str
    command: Sequence[str] = ()
    files: Mapping[str, Input] = field(default_factory=dict, repr=False)
    """What the command finds in /inputs. Each was read once, so no later edit changes it."""
    downloads_from: str = ""
    downloads: Mapping[str, Download] = field(default_factory=dict, repr=False)
    """What it finds in /kiln-downloads: the part of the lock that `downloads_from` names."""
    model_files: Sequence[ModelFile] = ()
    system: Sequence[str] = ()
    """The system packages that it installs, as `apt=NAME` and `dnf=NAME`."""
    writes: Literal["", "python", "anywhere", "/opt"] = ""
    """Where a builder without mounts looks for its changes. Empty: its inputs are small, and are copied in."""
    before: str = ""
    after: str = ""
    """Instructions around the command."""
    needs_network: bool = False
    reads_site: bool = False
    describes_image: bool = False
    """It writes the image's own account of itself: its device and its lock."""
    block: Block | None = None
    """Where in the user's template its instructions are."""


@dataclass
class Recipe:
    device: Device
    platform: Platform
    notices: list[str] = field(default_factory=list)

    def layers(self) -> tuple[Layer, ...]:
        spec, blocks, own_keys = self.device.spec, self._blocks(), self.device.own_keys
        steps = [self._step(step_layer(number), step) for number, step in enumerate(spec.steps, 1)]
        # The lowest layers cannot be the parent's then, and may need the team's system packages.
        shapes_base = "after_base" in blocks or not own_keys.isdisjoint(("base", "kernels", *_OWN_VLLM))
        own_system = frozenset() if shapes_base else self.device.own_system
        found = (
            self._base(),
            blocks.get("after_base"),
            self._system("system", lambda it: it not in own_system),
            self._kernels(),
            self._dependencies("dependencies"),
            blocks.get("after_dependencies"),
            self._vllm(),
            blocks.get("after_vllm"),
            *steps,
            self._patches(),
            self._plugin_layer(),
            blocks.get("before_user"),
        )
        layers = list(filter(None, found))
        # What a team adds goes as high as it can, which is below the first layer of its own that may need it.
        needing = {"after_vllm", "plugin", *(step.name for step in steps if "steps" in own_keys)}
        _insert(layers, Layer(MODEL) if spec.serve.model else None, {*needing, "patches"})
        needing |= {"patches"} if "vllm.patches" in own_keys else set()
        earlier = {"after_dependencies", *(["vllm"] if own_keys.intersection(_OWN_VLLM) else [])}
        _insert(layers, self._system(TEAM_SYSTEM, own_system.__contains__), needing | earlier)
        _insert(
            layers, self._dependencies(PACKAGES) if self.device.adds_packages else None, needing | earlier
        )
        _insert(layers, self._files_layer(), needing)
        *layers, last = layers
        return (*layers, replace(last, after=last.after + render_template("runtime.j2", **self._values)))

    def hotfix_layers(self, document: Mapping[str, Any], *, adds_packages: bool) -> tuple[Layer, ...]:
        packages = replace(self._installing("hotfix-packages", "hotfix"), before="USER root\n")
        files = {**self._source_patches(), **self._runtime_patches(), "device.json": _json(document)}
        # A release from an older vllm-kiln lacks this variable.
        usage = "" if "VLLM_NO_USAGE_STATS" in self.device.spec.env else 'ENV VLLM_NO_USAGE_STATS="1"\n'
        patches = Layer(
            "hotfix",
            _python("install_hotfix", *self._runtime_arguments()),
            _scripts("install_hotfix") | files,
            before="USER root\n",
            after=f"{usage}USER {self.device.spec.serve.user}\n",
            describes_image=True,
        )
        return (packages, patches) if adds_packages else (patches,)

    def _base(self) -> Layer:
        spec = self.device.spec
        if self.device.base_image(self.platform):
            command = ["bash", "-c", ON_BASE_PYTHON, *_python("adopt_base", *spec.python.protected)]
            files = (
                _scripts("adopt_base", "list_contents", "probe_base", "record_protected")
                | self._record_reader()
            )
            files["base-environment.sh"] = base_environment_script(spec.base).encode()
            return Layer("base", command, files, before=render_template("vendor_base.j2"))
        command = ["sh", "/inputs/install_conda.sh", *["--keep-headers"] * spec.base.keep_headers]
        files = _scripts("compile_bytecode", "install_conda.sh", "strip_symbols")
        return Layer("base", command, files, "base", writes="/opt", before=render_template("Dockerfile.base"))

    def _system(self, name: str, takes: Callable[[str], bool]) -> Layer | None:
        names = [f"{manager}={it}" for manager, it in self.device.spec.system.by_manager if takes(it)]
        command, files = _python("install_system", *names), _scripts("install_system", "stage_changes")
        layer = Layer(
            name, command, files, system=names, writes="anywhere", needs_network=True, reads_site=True
        )
        return layer if names else None

    def _kernels(self) -> Layer | None:
        """Before the dependencies, so that adding a package does not compile them again."""
        kernels = self.device.spec.kernels
        if not self.device.spec.compiles_kernels:
            return None
        patches = enumerate(map(Path, kernels.patches))
        files = _scripts("compile_kernels", *_INSTALLING) | self._record_reader() | self._vllm_source
        files |= {f"patches/{number:02}-{path.name}": file_bytes(path) for number, path in patches}
        command = _python("compile_kernels", *sorted(set(kernels.instruction_sets)))
        return Layer("kernels", command, files, "vllm", writes="python")

    def _dependencies(self, name: str) -> Layer | None:
        spec = self.device.spec
        if spec.vllm.source == "base" and not spec.python.packages and all(it.script for it in spec.steps):
            return None
        trim = _json({**spec.trim.model_dump(), "unstripped": self.device.unstripped})
        files = _scripts("strip_symbols") | {"trim.json": trim}
        return self._installing(name, "dependencies", *spec.python.protected, files=files)

    def _vllm(self) -> Layer | None:
        spec = self.device.spec
        if spec.vllm.source == "base":
            return None
        files = {"trim.json": _json(spec.trim.model_dump()), **self._vllm_source}
        variables = _assignments(spec.vllm.build_env)
        return self._installing("vllm", "vllm", self._vllm_version, *variables, files=files)

    def _step(self, name: str, step: Step) -> Layer:
        variables = _assignments(step.env)
        if step.script:
            script = {f"script/{Path(step.script).name}": user_script(Path(step.script))}
            layer = self._installing(name, "script", *variables, files=script)
            return replace(layer, downloads_from="", writes="", needs_network=True)
        files = self._source(Path(step.source)) if step.source else {}
        return self._installing(name, "step", *variables, files=files)

    def _files_layer(self) -> Layer | None:
        files = _scripts("install_files", "compile_bytecode") | self._team_files
        layer = Layer("files", _python("install_files", self.device.spec.serve.user), files)
        return layer if self._team_files else None

    @cached_property
    def _team_files(self) -> dict[str, Input]:
        return team_files(self.device)

    def _patches(self) -> Layer:
        command = ["env", "PYTHONPATH=/inputs", "python", "-B", "-m", "vllm_kiln_plugin.source_patches"]
        files = self._part_of_plugin("source_patches/") | self._source_patches()
        return Layer("patches", [*command, "apply", "/inputs/plan.json"], files)

    def _plugin_layer(self) -> Layer:
        sources = value_sha256({name: identity(content) for name, content in self._plugin.items()})
        files = _scripts("install_plugin") | self._runtime_patches()
        document = device_document(self.device)
        if self._team_files:
            document["files_digest"] = value_sha256(
                {name: identity(it) for name, it in self._team_files.items()}
            )
        files["device.json"] = _json(document)
        files["vllm_kiln_plugin.whl"] = Generated(partial(plugin_wheel, self._plugin), made_from=sources)
        command = _python("install_plugin", self.device.spec.serve.user, *self._runtime_arguments())
        return Layer("plugin", command, files, describes_image=True)

    def _blocks(self) -> dict[str, Layer]:
        if not self.device.spec.template:
            return {}
        template = UserTemplate(Path(self.device.spec.template))
        blocks = template.render(self._values)
        spec = self.device.spec
        template.refuse_overridden(
            FinalSettings({"HOME", *image_variables(spec)}, spec.labels, spec.serve.user)
        )
        return {it.name: Layer(it.name, after=it.text, needs_network=True, block=it) for it in blocks}

    @property
    def _values(self) -> dict[str, object]:
        spec, base = self.device.spec, self.device.base_image(self.platform)
        init = ["tini", "--"] if not base and "tini" in map(conda_name, spec.base.conda) else []
        return {
            "device": self.device.name,
            "spec": spec,
            "rehearsal": self.device.rehearsal,
            "base_image": base,
            "vllm_version": self._vllm_version,
            "environment": image_variables(spec),
            "entrypoint": [*init, "python", "-m", "vllm_kiln_plugin.entrypoint"],
        }

    @property
    def _vllm_version(self) -> str:
        vllm = self.device.spec.vllm
        return f"{vllm.version}+{vllm.local_version}" if vllm.local_version else vllm.version

    @cached_property
    def _vllm_source(self) -> dict[str, Input]:
        tree = self.device.spec.vllm.tree
        return (
            self._source(Path(tree.path), fetched=bool(self.device.source_pin)) if tree and tree.path else {}
        )

    @cached_property
    def _plugin(self) -> dict[str, bytes]:
        return plugin_sources()

    def _part_of_plugin(self, part: str) -> dict[str, Input]:
        """Only what a layer runs goes into it, so that an edit elsewhere in the plugin leaves it alone."""
        files = {name: it for name, it in self._plugin.items() if name.startswith(f"vllm_kiln_plugin/{part}")}
        return {**files, "vllm_kiln_plugin/__init__.py": b""}

    def _record_reader(self) -> dict[str, Input]:
        return self._part_of_plugin("audit/contents.py")

    def _installing(self, name: str, *arguments: str, files: Mapping[str, Input] | None = None) -> Layer:
        files = {**_scripts(*_INSTALLING), **self._record_reader(), **(files or {})}
        return Layer(name, _python("install_packages", *arguments), files, name, writes="python")

    def _source(self, source: Path, *, fetched: bool = False) -> dict[str, Input]:
        if not source.is_dir():
            return {f"source/{source.name}": hashed_file(source)}
        tree = list_tree(source, fetched=fetched)
        if tree.links_to_ignored:
            raise UsageError(
                f"{source}: git ignores what {first_few(tree.links_to_ignored, 5)} links to, "
                "so the build would lack it.",
                "To leave it out, add the link to .gitignore too. To build with it, `git add --force` its target.",
            )
        self.notices += tree.notices
        files = {name: hashed_file(path) for name, path in tree.files.items()}
        return under("source/tree", {**files, **dict.fromkeys(tree.empty_folders, EmptyFolder())})

    def _source_patches(self) -> dict[str, Input]:
        device, files, patches = self.device, dict[str, Input](), []
        for entry in device.source_patches:
            diffs = under("diffs", {path.name: file_bytes(path) for path in patch_files(entry)})
            files |= diffs
            inherited = entry not in device.own_patches
            patches.append({"id": patch_id(entry), "files": list(diffs), "inherited": inherited})
        versions = {"vllm": device.spec.vllm.version}
        return files | {"plan.json": _json({"format": 1, "versions": versions, "patches": patches})}

    def _runtime_patches(self) -> dict[str, Input]:
        files = filter(Path.is_absolute, map(Path, self.device.runtime_patches))
        return {f"runtime/{file.name}": file_bytes(file) for file in files}

    def _runtime_arguments(self) -> Iterator[str]:
        for entry in self.device.runtime_patches:
            yield f"/inputs/runtime/{Path(entry).name}" if Path(entry).is_absolute() else entry
            yield from [] if entry in self.device.own_patches else [f"--inherited={patch_id(entry)}"]
        yield f"--version=vllm={self.device.spec.vllm.version}"


def image_variables(spec: Spec) -> dict[str, str]:
    return {**({"KILN_PORTABLE": "1"} if spec.serve.portable else {}), **spec.env}


def _insert(layers: list[Layer], layer: Layer | None, before: Collection[str]) -> None:
    if layer:
        layers.insert(next(place for place, it in enumerate(layers) if it.name in before), layer)


def device_document(device: Device) -> dict[str, Any]:
    """What an image says about itself. It holds no path of this machine."""
    spec = device.spec
    stored = spec.model_dump(
        mode="json", exclude={"ci", "git_ignored", "reproducible", "size_budget", "trim"}
    )
    if Path(spec.base.image).is_file():
        stored["base"]["image"] = Path(spec.base.image).name
    stored["kernels"]["patches"] = [Path(file).name for file in spec.kernels.patches]
    stored["template"] = Path(spec.template).name
    for step in stored["steps"]:
        step |= {key: Path(step[key]).name for key in ("package", "source", "script")}
    stored["vllm"]["source"] = "tree" if spec.vllm.tree else spec.vllm.source
    stored["vllm"]["patches"] = [patch_id(entry) for entry in spec.vllm.patches]
    places = {entry: Direct.of(entry) for entry in spec.python.packages}
    stored["python"]["packages"] = [it.name or it.file_name if it else entry for entry, it in places.items()]
    stored["python"]["requirements"] = [Path(file).name for file in spec.python.requirements]
    stored["base"] |= {"dockerfile": Path(spec.base.dockerfile).name, "context": "", "secrets": []}
    stored["files"] = {target: Path(source).name for target, source in spec.files.items() if source}
    stored["serve"]["start_scripts"] = [Path(file).name for file in spec.serve.start_scripts]
    stored["serve"]["model"] = (
        Path(spec.serve.model).name if spec.serve.model[:1] == "/" else spec.serve.model
    )
    return {
        "format": 1,
        "device": device.name,
        "rehearsal": device.rehearsal,
        "source_patches": list(map(patch_id, device.source_patches)),
        "runtime_patches": list(map(patch_id, device.runtime_patches)),
        "patches": [_patch_record(entry, file) for entry in spec.vllm.patches for file in patch_files(entry)],
        "spec": stored,
    }


def _patch_record(entry: str, file: Path) -> dict[str, Any]:
    content = file_bytes(file)
    fixes = declared_fixes(content.decode(json.detect_encoding(content), "replace"))
    return {"id": patch_id(entry), "file": file.name, "sha256": identity(content), "fixes": fixes}


def with_lock_recorded(files: Mapping[str, Input], lock: Lock) -> dict[str, Input]:
    """Add what only the lock knows to an image's account of itself."""
    recorded, document = {**files, "lock.json": lock_text(lock).encode()}, files["device.json"]
    model = lock.model and {"name": lock.model.model, "revision": lock.model.revision, "folder": MODEL_FOLDER}
    facts = {name: it for name, it in {"torch": lock.torch, "model": model}.items() if it}
    if facts and isinstance(document, bytes):
        recorded["device.json"] = _json({**json.loads(document), **facts})
    return recorded


def base_environment_script(base: Base) -> str:
    """Puts a vendor's base into its working state. An absent script is passed over here; the probe reports it."""
    lines = ['kiln_load() { local script=$1; shift; [ ! -r "$script" ] || . "$script" >/dev/null; }']
    lines += [f"kiln_load {shlex.quote(script.removeprefix('?'))}" for script in base.env_scripts]
    if base.venv:
        venv = shlex.quote(base.venv)
        lines.append(f'[ ! -d {venv} ] || export VIRTUAL_ENV={venv} PATH={venv}/bin:"$PATH"')
    return "\n".join([*lines, "set +eu", "export KILN_BASE_ENVIRONMENT=1", ""])


def download_layout(lock: Lock) -> dict[str, dict[str, Download]]:
    """Which of a lock's files each layer takes, by the layer's `downloads_from`."""
    layout: dict[str, dict[str, Download]] = {}
    for name, layer in zip(system_layer_names(lock), lock.system.layers if lock.system else (), strict=True):
        # The listing keeps the folder from being empty, which a build context cannot hold.
        layout[name] = {"installed.json": _installed({it.name: it.version for it in layer.packages})}
        layout[name] |= {f"packages/{Path(it.file).name}": Download(it) for it in layer.packages}
    if lock.conda_installer:
        ordered = "".join(f"file:///kiln-downloads/{file.file}\n" for file in lock.conda)
        layout["base"] = {
            "micromamba": Download(lock.conda_installer, is_program=True),
            "explicit.txt": Download(text=f"@EXPLICIT\n{ordered}"),
            "installed.json": _installed(lock.base.packages),
            **{file.file: Download(file) for file in lock.conda},
        }
    tools = {f"build-packages/{file.file}": Download(file) for file in lock.vllm_build}
    layout[PACKAGES] = package_layout([], lock)
    for name, files in zip(("dependencies", *package_layer_names(lock)), lock.python_layers, strict=True):
        layout[name] = package_layout(files, lock)
    layout["vllm"] = package_layout([lock.vllm] if lock.vllm else [], lock) | tools
    if lock.vllm and lock.vllm_as_source is not None:
        del layout["vllm"][f"packages/{lock.vllm.file}"]
        archive = Download(lock.vllm, as_source=tuple(lock.vllm_as_source))
        layout["vllm"][f"packages/vllm-{lock.vllm.version}.tar.gz"] = archive
    for step, file in lock.step_files():
        layout[step_layer(step.number)] = package_layout([file] if file else [], lock)
        layout[step_layer(step.number)] |= {} if file and file.file.endswith(".whl") else tools
    return layout


def system_layer_names(lock: Lock) -> list[str]:
    """What `downloads_from` calls each of the lock's layers of system packages."""
    return [f"system-{number}" for number, _ in enumerate(lock.system.layers if lock.system else (), 1)]


def package_layer_names(lock: Lock) -> list[str]:
    """One for each device in the chain that adds packages."""
    return [
        f"{PACKAGES}-{number}" if number > 1 else PACKAGES for number in range(1, len(lock.python_layers))
    ]


def package_layout(files: Sequence[LockedFile], lock: Lock) -> dict[str, Download]:
    tools = ((it.file, tool) for it in lock.direct if it.file in files for tool in it.build)
    return {
        **{f"tools/{project.file}/{tool.file}": Download(tool) for project, tool in tools},
        "uv": Download(lock.python_installer, is_program=True),
        "installed.json": _installed({file.name: file.version for file in files}),
        **{f"packages/{file.file}": Download(file) for file in files},
    }


def _installed(packages: Mapping[str, str]) -> Download:
    return Download(text=json.dumps({"format": 1, "packages": packages}, indent=1, sort_keys=True) + "\n")


def _python(script: str, *arguments: str) -> list[str]:
    return ["python", "-B", f"/inputs/{script}.py", *arguments]


def _scripts(*names: str) -> dict[str, Input]:
    files = (name if "." in name else f"{name}.py" for name in names)
    return {file: (paths.IN_IMAGE_SCRIPTS / file).read_bytes() for file in files}


def _assignments(variables: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items()]


def _json(value: object) -> bytes:
    return (json.dumps(value, indent=1) + "\n").encode()


def plugin_sources() -> dict[str, bytes]:
    files = source_files(paths.PLUGIN)
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith("patches/")}


def plugin_wheel(sources: Mapping[str, bytes]) -> bytes:
    from hatchling.builders.wheel import WheelBuilder

    with tempfile.TemporaryDirectory() as folder:
        # A copy, because hatchling obeys whatever .gitignore it finds above the source.
        write_folder({**sources, ".gitignore": b""}, Path(folder))
        (wheel,) = WheelBuilder(folder).build(directory=folder, versions=["standard"])
        return Path(wheel).read_bytes()
