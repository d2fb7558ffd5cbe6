"""What each step of an image runs, and what it is given. With no lock, a step has no downloads yet."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vllm_kiln._util.files import value_sha256
from vllm_kiln.devices.schema import Spec, Step
from vllm_kiln.devices.values import patch_files, patch_id
from vllm_kiln.devices.variables import HOME
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.locking.lock_file import Lock, lock_text, step_layer
from vllm_kiln.planning import trimming
from vllm_kiln.planning.base_python import ON_BASE_PYTHON, base_environment_script
from vllm_kiln.planning.context import Generated, Input, identity
from vllm_kiln.planning.document import with_locked_facts
from vllm_kiln.planning.download_layout import (
    PACKAGES,
    Downloads,
    download_layout,
    package_layout,
    package_step_names,
    system_folder,
)
from vllm_kiln.planning.inputs import ImageInputs, InputFiles
from vllm_kiln.planning.model_info_step import model_info_steps
from vllm_kiln.planning.model_steps import model_steps
from vllm_kiln.planning.order import (
    MODEL,
    MODEL_INFO,
    SETUP,
    SYSTEM,
    TEAM_SYSTEM,
    step_order,
    system_packages,
)
from vllm_kiln.planning.plugin_files import part_of_plugin, plugin_wheel, scripts
from vllm_kiln.planning.settings import full_vllm_version
from vllm_kiln.planning.steps import BuildStep, Command, DockerfileText, Files
from vllm_kiln.planning.team_files import MODEL_FOLDER

_RECORDS = "/opt/kiln"
# With this many, a bin of `cpu` has about 20 MB compressed.
_BINS = 8
# All that in_image/install_plugin.py writes.
_WRITTEN_BY_THE_PLUGIN = (
    "{site}/vllm_kiln_plugin*",
    "{bin}/vllm",
    "{bin}/../libexec/vllm",
    "/etc/passwd",
    "/usr/share/zoneinfo",
    HOME,
    _RECORDS,
)


@dataclass(frozen=True)
class Recipe:
    inputs: ImageInputs
    lock: Lock | None

    def image_steps(self) -> list[BuildStep]:
        steps: dict[str, Sequence[BuildStep]] = {
            "base": [self._vendor_base() if self.inputs.base_image else self._own_base()],
            SYSTEM: self._system(SYSTEM),
            "kernels": self._kernels(),
            "dependencies": self._dependencies(),
            "vllm": self._vllm(),
            TEAM_SYSTEM: self._system(TEAM_SYSTEM),
            PACKAGES: self._added_packages(),
            MODEL: self._model(),
            "files": self._team_files(),
            SETUP: self._setup(),
            MODEL_INFO: model_info_steps(self.inputs),
            "patches": [self._patches()],
            "plugin": [self._plugin()],
        }
        for number, step in enumerate(self._spec.steps, 1):
            steps[step_layer(number)] = [self._device_step(number, step)]
        for name, block in self.inputs.blocks.items():
            steps[name] = [DockerfileText(block)]
        return [step for name in step_order(self.inputs, self.lock) for step in steps.get(name, ())]

    def hotfix_steps(self, document: Mapping[str, Any], added: Sequence[LockedFile]) -> list[BuildStep]:
        """Those that go on top of a release, which will then describe itself by `document`."""
        assert self.lock is not None
        steps: list[BuildStep] = []
        if added:
            installing = self._installing("hotfix-packages", ["hotfix"])
            steps.append(replace(installing, downloads=package_layout(added, self.lock)))
        files = {
            **scripts("install_hotfix.py"),
            **self._source_patches(),
            **self.inputs.runtime_patches,
            **self._records(document),
        }
        command = _python("install_hotfix.py", *self._runtime_arguments())
        steps.append(Command("hotfix", command, files, watched=self._patched_places(), describes_image=True))
        return steps

    @property
    def _spec(self) -> Spec:
        return self.inputs.device.spec

    @cached_property
    def _stacked_lock(self) -> Lock | None:
        """A device that adds no package takes a child's lock as one layer."""
        if self.lock is None or self.inputs.device.adds_packages:
            return self.lock
        return self.lock.model_copy(update={"stacking": None})

    @cached_property
    def _layout(self) -> dict[str, Downloads]:
        return download_layout(self._stacked_lock) if self._stacked_lock else {}

    def _own_base(self) -> Command:
        options = ["--keep-headers"] if self._spec.base.keep_headers else []
        return Command(
            "base",
            ["sh", "/inputs/install_conda.sh", *options],
            scripts("install_conda.sh"),
            downloads_from="base",
            downloads=self._layout.get("base", {}),
            reads="nothing",
            python=None,
            watched=("/opt/conda", _RECORDS),
            bins=_BINS,
        )

    def _vendor_base(self) -> Command:
        python = ["bash", "-c", ON_BASE_PYTHON, "python"]
        files = {
            **scripts("adopt_base.py"),
            **self._record_reader(),
            "base-environment.sh": base_environment_script(self._spec.base).encode(),
        }
        command = [*python, "-B", "/inputs/adopt_base.py", *self._spec.python.protected]
        return Command("base", command, files, python=python, watched=("{site}/vllm-*.dist-info", _RECORDS))

    def _system(self, name: str) -> list[Command]:
        wanted = system_packages(self.inputs)[name]
        if not wanted:
            return []
        step = Command(
            name,
            _python("install_system.py", *wanted),
            scripts("install_system.py", "stage_changes.py"),
            # A vendor's base may use the system's own Python.
            changes_python=bool(self.inputs.base_image),
        )
        locked = [layer.wanted for layer in self.lock.system.layers] if self.lock and self.lock.system else []
        if wanted not in locked:
            return [replace(step, needs_network=True, reads_site=True)]
        folder = system_folder(locked.index(wanted) + 1)
        return [replace(step, downloads_from=folder, downloads=self._layout[folder])]

    def _kernels(self) -> list[Command]:
        """Before the dependencies, so that adding a package does not compile them again."""
        if not self._spec.compiles_kernels:
            return []
        files = {
            **scripts("compile_kernels.py", "stage_changes.py"),
            **self._record_reader(),
            **self.inputs.vllm_source,
            **self.inputs.kernel_patches,
        }
        command = _python("compile_kernels.py", *sorted(set(self._spec.kernels.instruction_sets)))
        return [
            Command("kernels", command, files, downloads_from="vllm", downloads=self._layout.get("vllm", {}))
        ]

    def _dependencies(self) -> list[Command]:
        if not self._installs_packages:
            return []
        trim = trimming.trim_of_dependencies(self.inputs.device, self._stacked_lock)
        # A vendor's base brings many layers of its own.
        return [replace(self._packages("dependencies", trim), bins=0 if self.inputs.base_image else _BINS)]

    def _added_packages(self) -> list[Command]:
        device = self.inputs.device
        lock = self._stacked_lock
        if not (self._installs_packages and device.adds_packages):
            return []
        if lock is None:
            return [self._packages(PACKAGES, trimming.trim_of_dependencies(device, None))]
        steps = []
        if restored := trimming.to_restore(device, lock):
            trim = trimming.trim_of_restored(device, {file.name for file in restored})
            step = self._installing("untrimmed", ["untrimmed"], {"trim.json": _json(trim)})
            steps.append(replace(step, downloads=package_layout(restored, lock)))
        for name, files in zip(package_step_names(lock), lock.python_layers[1:], strict=True):
            steps.append(
                self._packages(name, trimming.trim_of_added(device, {file.name for file in files}, lock))
            )
        return steps

    @property
    def _installs_packages(self) -> bool:
        spec = self._spec
        has_package_steps = not all(step.script for step in spec.steps)
        return spec.vllm.source != "base" or bool(spec.python.packages) or has_package_steps

    def _packages(self, name: str, trim: trimming.Trim) -> Command:
        arguments = ["dependencies", *self._spec.python.protected]
        return replace(self._installing(name, arguments, {"trim.json": _json(trim)}), bins=0)

    def _vllm(self) -> list[Command]:
        spec = self._spec
        if spec.vllm.source == "base":
            return []
        arguments = ["vllm", full_vllm_version(spec), *_assignments(spec.vllm.build_env)]
        files = {"trim.json": _json(spec.trim.model_dump())}
        if self.inputs.device.has_tree_on_wheel:
            return [self._installing("vllm", arguments, files), self._vllm_tree()]
        return [self._installing("vllm", arguments, {**files, **self.inputs.vllm_source})]

    def _vllm_tree(self) -> Command:
        """A step of its own, so that the large layer of the wheel stays when the tree is edited."""
        files = {**scripts("install_tree.py"), **self.inputs.vllm_source}
        tree = self.lock.vllm_tree if self.lock else None
        if tree:
            files["tree.json"] = _json({**tree.model_dump(), "skip_bytecode": self._spec.trim.skip_bytecode})
        watched = ("package:vllm", "{site}/vllm-*.dist-info", _RECORDS)
        return Command("vllm-tree", _python("install_tree.py"), files, reads="python", watched=watched)

    def _device_step(self, number: int, step: Step) -> Command:
        name = step_layer(number)
        variables = _assignments(step.env)
        files = self.inputs.step_files[number - 1]
        if not step.script:
            return self._installing(name, ["step", *variables], files)
        return replace(self._script(name, variables, files), needs_network=True)

    def _setup(self) -> list[Command]:
        numbered = enumerate(self.inputs.setup_scripts, 1)
        return [self._script(f"{SETUP}-{number}", [], files) for number, files in numbered]

    def _script(self, name: str, variables: Sequence[str], files: InputFiles) -> Command:
        script = self._installing(name, ["script", *variables], files)
        return replace(script, downloads_from="", downloads={}, reads="everything")

    def _installing(self, name: str, arguments: Sequence[str], files: InputFiles | None = None) -> Command:
        """Installed wheels do not depend on the OS. What is built from source may."""
        downloads = self._layout.get(name, {})
        packages = [file for file in downloads if file.startswith("packages/")]
        has_only_wheels = bool(packages) and all(file.endswith(".whl") for file in packages)
        return Command(
            name,
            _python("install_packages.py", *arguments),
            {**scripts("install_packages.py", "stage_changes.py"), **self._record_reader(), **(files or {})},
            downloads_from=name,
            downloads=downloads,
            reads="python" if has_only_wheels else "everything",
        )

    def _model(self) -> list[Files]:
        if self.lock is None:
            return [Files(MODEL, MODEL_FOLDER, [])] if self._spec.serve.model else []
        return model_steps(self.lock.model.files) if self.lock.model and self._spec.serve.model else []

    def _team_files(self) -> list[Command]:
        own = self.inputs.team_files
        if not own.inputs:
            return []
        command = _python("install_files.py", self._spec.serve.user)
        return [Command("files", command, {**scripts("install_files.py"), **own.inputs}, own.targets)]

    def _patches(self) -> Command:
        module = ["env", "PYTHONPATH=/inputs", "python", "-B", "-m", "vllm_kiln_plugin.source_patches"]
        files = {**part_of_plugin(self.inputs.plugin, "source_patches/"), **self._source_patches()}
        command = [*module, "apply", "/inputs/plan.json"]
        return Command("patches", command, files, reads="python", watched=self._patched_places())

    def _patched_places(self) -> list[str]:
        return [_RECORDS, *(f"package:{name}" for name in self.inputs.patched_packages)]

    def _source_patches(self) -> dict[str, Input]:
        device = self.inputs.device
        patches = [
            {
                "id": patch_id(entry),
                "files": [f"diffs/{file.name}" for file in patch_files(entry)],
                "inherited": entry not in device.own_patches,
            }
            for entry in device.source_patches
        ]
        plan = {"format": 1, "versions": {"vllm": self._spec.vllm.version}, "patches": patches}
        return {**self.inputs.source_patches, "plan.json": _json(plan)}

    def _plugin(self) -> Command:
        sources = self.inputs.plugin
        made_from = value_sha256({name: identity(content) for name, content in sources.items()})
        files = {
            **scripts("install_plugin.py"),
            **self.inputs.runtime_patches,
            **self._records(self.inputs.document),
            "vllm_kiln_plugin.whl": Generated(partial(plugin_wheel, sources), made_from),
        }
        command = _python("install_plugin.py", self._spec.serve.user, *self._runtime_arguments())
        return Command("plugin", command, files, watched=_WRITTEN_BY_THE_PLUGIN, describes_image=True)

    def _records(self, document: Mapping[str, Any]) -> dict[str, Input]:
        """The image keeps the lock itself, for its SBOM and for hotfixes."""
        records: dict[str, Input] = {"device.json": _json(with_locked_facts(document, self.lock))}
        if self.lock:
            records["lock.json"] = lock_text(self.lock).encode()
        return records

    def _runtime_arguments(self) -> Iterator[str]:
        device = self.inputs.device
        for entry in device.runtime_patches:
            yield f"/inputs/runtime/{Path(entry).name}" if Path(entry).is_absolute() else entry
            if entry not in device.own_patches:
                yield f"--inherited={patch_id(entry)}"
        yield f"--version=vllm={self._spec.vllm.version}"

    def _record_reader(self) -> dict[str, Input]:
        return part_of_plugin(self.inputs.plugin, "audit/contents.py")


def _python(script: str, *arguments: str) -> list[str]:
    return ["python", "-B", f"/inputs/{script}", *arguments]


def _assignments(variables: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items()]


def _json(value: object) -> bytes:
    return (json.dumps(value, indent=1) + "\n").encode()
