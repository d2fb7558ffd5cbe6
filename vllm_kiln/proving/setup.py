"""What one smoke test is given: its model, flags and checks, and how its containers are started."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_kiln._util.plugin import flag_value, model_traits
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.devices.team_checks import TeamCheck
from vllm_kiln.downloads import model_files
from vllm_kiln.downloads.models import Model
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.proving import questions
from vllm_kiln.proving.injecting import Injection
from vllm_kiln.proving.known_answers import known_answers
from vllm_kiln.proving.patched_files import PatchedFile
from vllm_kiln.proving.placement import Placement, SmokeOptions
from vllm_kiln.proving.team_programs import TeamProgram

OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
MODEL = "/model"
_READ_TRAITS = (
    "import json, pathlib, sys; from vllm_kiln_plugin.model_traits import traits_of; "
    "folder = pathlib.Path(sys.argv[1]); print(json.dumps(traits_of(folder) if folder.is_dir() else {}))"
)
# float32, and room for the copy that loading makes.
_REFERENCE_BYTES_PER_PARAMETER = 5
# The oldest tested release in which one request can ask for token ids.
_TOKEN_IDS_BY_REQUEST = Version("0.11")


@dataclass(frozen=True)
class SmokeSetup:
    image_id: str
    manifest: Manifest
    model: Model
    options: SmokeOptions
    placement: Placement
    injection: Injection = field(default_factory=Injection)
    team_checks: tuple[TeamCheck | TeamProgram, ...] = ()
    traits_in_image: model_traits.Traits | None = None
    patched_files: tuple[PatchedFile, ...] = ()
    replaced_files: Mapping[str, Path] = field(default_factory=dict)
    """Files of the image that the server's container gets other contents for."""
    companion: "SmokeSetup | None" = None
    """The test of a smaller model, which has the witnesses that `model` lacks."""
    why_uncompared: str = ""
    """Why the reference cannot score `model`."""
    is_emulated: bool = False

    @cached_property
    def traits(self) -> model_traits.Traits:
        return self.traits_in_image or model_traits.traits_of(self.model.folder)

    @property
    def continues_text(self) -> bool:
        is_pooling = flag_value(self.all_arguments, "--runner") == "pooling"
        is_converted = flag_value(self.all_arguments, "--convert") not in (None, "", "auto", "none")
        return self.traits["continues_text"] and not is_pooling and not is_converted

    def obstacle_to_reference(self, free_memory: int | None) -> str:
        needed = self.traits["parameters"] * _REFERENCE_BYTES_PER_PARAMETER
        if not self.continues_text:
            return "the reference scores only models that continue a text"
        if self.traits["is_quantised"]:
            return "the reference cannot load quantised weights"
        if free_memory is not None and needed > free_memory:
            return f"the reference would need {needed / 1e9:.1f} GB of memory, and {free_memory / 1e9:.1f} GB are free"
        return ""

    @property
    def has_known_answers(self) -> bool:
        return known_answers().are_of(self.model)

    @property
    def substitutes_kernels(self) -> bool:
        """Whether the portable kernels compute in place of the image's own."""
        return self.placement.falls_back or (self.manifest.lent and self.manifest.spec.serve.portable)

    def through_own_entrypoint(self) -> "SmokeSetup":
        """For an image that we did not build. Its entrypoint may set what every one of its servers needs."""
        companion = self.companion.through_own_entrypoint() if self.companion else None
        return replace(self, injection=replace(self.injection, uses_own_entrypoint=True), companion=companion)

    def in_dtype(self, dtype: str) -> "SmokeSetup":
        changes = {"vllm_arguments": (*self.options.vllm_arguments, "--dtype", dtype), "keep": False}
        return replace(self, options=self.options.model_copy(update=changes))

    @property
    def runs_team_programs(self) -> bool:
        return any(isinstance(check, TeamProgram) for check in self.team_checks)

    @property
    def asks_for_token_ids(self) -> bool:
        """Our own questions then ask for them. With the server's flag, a team's program would get ids for text too."""
        with suppress(InvalidVersion):
            return (
                self.runs_team_programs and Version(self.manifest.spec.vllm.version) >= _TOKEN_IDS_BY_REQUEST
            )
        return False

    @cached_property
    def arguments(self) -> list[str]:
        chosen = [*self.manifest.spec.smoke.args, *self.placement.arguments, *self.options.vllm_arguments]
        own_template = flag_value([*self.manifest.default_arguments, *chosen], "--chat-template")
        if not own_template and self.traits["continues_text"] and not self.traits["has_chat_template"]:
            chosen += ["--chat-template", questions.MINIMAL_CHAT_TEMPLATE]
        return chosen if self.asks_for_token_ids else [*chosen, "--return-tokens-as-token-ids"]

    @property
    def all_arguments(self) -> list[str]:
        """With those that the entrypoint adds by itself."""
        return [*self.manifest.spec.serve.args, *self.arguments]

    @property
    def finer_dtype(self) -> str:
        """The dtype in which to serve again after bfloat16, unless one was chosen."""
        if flag_value(self.all_arguments, "--dtype") not in (None, "auto"):
            return ""
        if not self.placement.wiring.cards:
            return "float32"
        # A card's float32 is no more exact than float16. Some models overflow in float16, but the pinned one does not.
        return "float16" if self.has_known_answers else ""

    @property
    def operators(self) -> tuple[str, ...]:
        is_portable = self.placement.falls_back or self.manifest.spec.serve.portable
        return () if is_portable else self.manifest.spec.smoke.operators

    @property
    def nodes_to_open(self) -> list[str]:
        """Where a plugin has a CPU mode, only an open node shows that it uses the card."""
        if not self.manifest.spec.rehearsal.cpu_mode:
            return []
        hardware = self.placement.hardware
        entries = []
        for pattern in hardware.card_nodes:
            entries += [pattern.replace("{n}", str(card)) for card in self.placement.wiring.cards]
        return [entry.removeprefix("?") for entry in (*entries, *hardware.nodes)]

    @property
    def model_path(self) -> str:
        return str(self.model.folder) if self.model.in_image else MODEL

    def with_model(self, launch: Launch) -> Launch:
        """Each file goes in by itself, so neither a symlink out of the folder nor the folder's own mode matters.

        A file that only its owner may read is copied in; the user's own is never changed.
        """
        folder = self.model.folder
        launch = self.injection.added_to(launch)
        if self.model.in_image:
            return launch
        files = {f"{MODEL}/{name}": (folder / name).resolve() for name in model_files.needed_in(folder)}
        public = {target: file for target, file in files.items() if file.stat().st_mode & stat.S_IROTH}
        private = {target: file for target, file in files.items() if target not in public}
        return replace(launch, mounts=public, copies={**launch.copies, **private})

    def server_launch(self) -> Launch:
        environment = OFFLINE | dict(self.placement.environment)
        if self.operators:
            environment["KILN_WATCH_OPERATORS"] = ",".join(self.operators)
        if self.patched_files:
            environment["KILN_WATCH_MODULES"] = ",".join(sorted({file.module for file in self.patched_files}))
        own_model = self.manifest.model
        if self.model.in_image and own_model and own_model.folder == self.model_path:
            arguments = self.arguments  # The image's own model is not named, as with `docker run IMAGE`.
        else:
            arguments = [self.model_path, *self.arguments]
        launch = Launch(
            self.image_id, "smoke", arguments, environment=environment, wiring=self.placement.wiring
        )
        launch = self.with_model(launch)
        return replace(launch, copies={**launch.copies, **self.replaced_files})


def model_in_image(
    engine: Engine, image_id: str, manifest: Manifest, injection: Injection, given: str
) -> tuple[Model, model_traits.Traits] | None:
    """The image's own model, or the one at a path that this machine lacks and the image has."""
    own = manifest.model
    if own and given in ("", own.name, own.folder):
        model = Model(own.name, own.revision, Path(own.folder), in_image=True)
    elif os.path.isabs(given) and not os.path.lexists(given):
        model = Model(given, "", Path(given), in_image=True)
    else:
        return None
    launch = Launch(image_id, "model", ["-c", _READ_TRAITS, str(model.folder)], "python")
    traits = run_to_end(engine, injection.added_to(launch), 300).printed_json()
    return (model, traits) if traits else None
