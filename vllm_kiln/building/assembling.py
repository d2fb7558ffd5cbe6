"""Put an image together step by step. Each step's layers come from the store, or are made and stored.

A step's key is a hash of its inputs and of the layers that it reads. It names no engine, so it is the same on all.
"""

from collections.abc import Sequence
from functools import cache

from vllm_kiln._util.files import value_sha256
from vllm_kiln.building.blocks import run_block
from vllm_kiln.building.capturing import capture_identity
from vllm_kiln.building.commands import run_command
from vllm_kiln.building.downloads import fetch_downloads, model_folder_for
from vllm_kiln.building.last_steps import LastStep
from vllm_kiln.building.model_layers import write_model_layer
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.engine.client import OUR_LABEL, Engine, Image
from vllm_kiln.engine.loading import as_value, can_be_loaded, load_image
from vllm_kiln.errors import BuildError, first_few
from vllm_kiln.evidence.records import LayerSize
from vllm_kiln.oci.images import MOST_LAYERS
from vllm_kiln.oci.store import LayerStore, StepResult
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.settings import Settings
from vllm_kiln.planning.steps import BuildStep, Command, DockerfileText, Files, step_inputs


class Assembly:
    def __init__(
        self, engine: Engine, plan: Plan, root: Image, *, no_cache: bool = False, needs_blobs: bool = False
    ) -> None:
        """With `needs_blobs`, a step is made again if only the engine has its layers."""
        self._engine = engine
        self._plan = plan
        self._no_cache = no_cache
        self._needs_blobs = needs_blobs
        self._store = LayerStore(engine.site.cache)
        self._model_folder = cache(lambda: model_folder_for(plan, engine.site))
        self._has_downloads = False

        below = as_value(engine, root)
        self.image = below.with_configuration(plan.first_settings.applied_to(below.configuration))
        self.sizes: list[LayerSize] = []
        self.keys: list[str] = []
        # Somebody else's base has the Python. On our own, the first step installs it.
        self._python_layers = list(root.layers) if plan.base_image or plan.is_hotfix else []

    def add(self, steps: Sequence[BuildStep]) -> None:
        unchanged = []
        for place, step in enumerate(steps):
            inputs = {"the layers below": self._what_it_reads(step), **step_inputs(step)}
            last = LastStep(self._engine.site.cache, self._plan, step.name)
            changed = last.changed_inputs(inputs)
            key = value_sha256([step.name, inputs, str(self._plan.platform), capture_identity()])
            with self._store.making(key):
                result = self._stored(key)
                if result:
                    unchanged.append(step.name)
                else:
                    self._fetch_for(steps[place:])
                    result = self._make(step, changed)
                    self._store.remember(key, result)
            self._put_on_top(step, result)
            self.keys.append(key)
            size = sum(layer.file_bytes for layer in result.layers)
            self.sizes.append(LayerSize(name=step.name, size=size, growth=last.growth(size), changed=changed))
            last.remember(inputs, size)
        if unchanged:
            self._engine.site.progress.note(
                f"Unchanged layers of {self._plan.device.name}: {', '.join(unchanged)}"
            )

    def _what_it_reads(self, step: BuildStep) -> str:
        configuration = self.image.configuration
        if isinstance(step, DockerfileText):
            return self.image.digest
        if isinstance(step, Files) or step.reads == "nothing":
            return ""
        layers = self._python_layers if step.reads == "python" else self.image.diff_ids
        return value_sha256([layers, configuration.variables, configuration.working_folder])

    def _stored(self, key: str) -> StepResult | None:
        result = None if self._no_cache else self._store.result(key)
        if result is None:
            return None
        if self._needs_blobs:
            return result if all(map(self._store.is_intact, result.layers)) else None
        return result if can_be_loaded(self._engine, self.image, result.layers) else None

    def _fetch_for(self, steps: Sequence[BuildStep]) -> None:
        """For all the steps that are left, so that a missing file shows now."""
        if not self._has_downloads:
            fetch_downloads(self._plan, steps, Packages(self._engine.site))
            self._has_downloads = True

    def _make(self, step: BuildStep, changed: Sequence[str]) -> StepResult:
        reason = f" (changed: {first_few(changed, 4)})" if changed else ""
        running = self._engine.site.progress.step(f"Build the {step.name} layer{reason}", "build")
        if isinstance(step, Files):
            folder = self._model_folder()  # It shows its own progress, and steps do not nest.
            with running:
                return write_model_layer(step, folder, self._store)
        with running:
            parent = self._load_parent(step)
            if isinstance(step, Command):
                return run_command(self._engine, self._plan, step, parent)
            return run_block(self._engine, self._plan, step, parent, no_cache=self._no_cache)

    def _load_parent(self, step: BuildStep) -> Image:
        """It keeps its tag, so that the next build need not load it, and the user can open a shell in it."""
        configuration = Settings(labels={OUR_LABEL: step.name}).applied_to(self.image.configuration)
        # What a step writes into a volume would not be in the container's own files.
        parent = self.image.with_configuration(configuration.but(volumes={}))
        return load_image(self._engine, parent, f"vllm-kiln/layer:before-{step.name}-{parent.digest[7:19]}")

    def _put_on_top(self, step: BuildStep, result: StepResult) -> None:
        self.image = self.image.with_layers(result.layers)
        if result.configuration:
            volumes = {**self.image.configuration.volumes, **result.configuration.volumes}
            self.image = self.image.with_configuration(result.configuration.but(volumes=volumes))
        if isinstance(step, DockerfileText) or (isinstance(step, Command) and step.changes_python):
            self._python_layers += [layer.diff_id for layer in result.layers]
        if len(self.image.layers) > MOST_LAYERS:
            raise BuildError(
                f"With its {step.name} layer, {self._plan.device.name} has more than {MOST_LAYERS} layers, "
                "which Docker cannot run.",
                "Join some of its steps, or use a base that has fewer layers.",
            )
