"""What one smoke test is given: its model, flags and checks, and how its containers are started."""

import json
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from vllm_kiln._util.paths import in_image_script
from vllm_kiln._util.plugin import flag_value, is_on, model_traits, worker_count
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.devices.team_checks import TeamCheck
from vllm_kiln.downloads import model_files
from vllm_kiln.downloads.models import Model
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.proving import questions
from vllm_kiln.proving.lending import Loan
from vllm_kiln.proving.placement import Placement, SmokeOptions
from vllm_kiln.proving.questions import Reply

OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
_NO_PLUGINS = {"VLLM_PLUGINS": "", "KILN_PATCHES": "off", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
MODEL = "/model"
_READ_TRAITS = (
    "import json, pathlib, sys; from vllm_kiln_plugin.model_traits import traits_of; "
    "folder = pathlib.Path(sys.argv[1]); print(json.dumps(traits_of(folder) if folder.is_dir() else {}))"
)
# float32, and room for the copy that loading makes.
_REFERENCE_BYTES_PER_PARAMETER = 5


@dataclass(frozen=True)
class SmokeSetup:
    image_id: str
    manifest: Manifest
    model: Model
    options: SmokeOptions
    placement: Placement
    loan: Loan = field(default_factory=Loan)
    team_checks: tuple[TeamCheck, ...] = ()
    traits_in_image: model_traits.Traits | None = None
    control: Model | None = None
    """A small model, whose answers are compared with the reference where those of `model` cannot be."""
    why_uncompared: str = ""
    is_emulated: bool = False

    @cached_property
    def traits(self) -> model_traits.Traits:
        return self.traits_in_image or model_traits.traits_of(self.model.folder)

    @property
    def continues_text(self) -> bool:
        pools = flag_value(self.all_arguments, "--runner") == "pooling" or flag_value(
            self.all_arguments, "--convert"
        )
        return self.traits["continues_text"] and pools in (None, "", "auto", "none")

    def obstacle_to_reference(self, free_memory: int | None) -> str:
        needed = self.traits["parameters"] * _REFERENCE_BYTES_PER_PARAMETER
        if not self.continues_text:
            return "the reference scores only models that continue a text"
        if self.traits["is_quantised"]:
            return "the reference cannot load quantised weights"
        if free_memory is not None and needed > free_memory:
            return f"the reference would need {needed / 1e9:.1f} GB of memory, and {free_memory / 1e9:.1f} GB are free"
        return ""

    def for_model(self, control: Model) -> "SmokeSetup":
        """The same test with the small model, without the settings that only the other one can take."""
        neutral = {"--max-model-len": "512", "--runner": "auto", "--convert": "auto"}
        arguments = [f"{flag}={it}" for flag, it in neutral.items() if flag_value(self.all_arguments, flag)]
        if worker_count(self.all_arguments) > 1:
            arguments += ["--tensor-parallel-size=1", "--pipeline-parallel-size=1"]
        changes = {"vllm_arguments": (*self.options.vllm_arguments, *arguments), "keep": False}
        options = self.options.model_copy(update=changes)
        return replace(
            self, model=control, options=options, team_checks=(), traits_in_image=None, control=None
        )

    @cached_property
    def arguments(self) -> list[str]:
        chosen = [*self.manifest.spec.smoke.args, *self.placement.arguments, *self.options.vllm_arguments]
        own_template = flag_value([*self.manifest.spec.serve.args, *chosen], "--chat-template")
        if not own_template and self.traits["continues_text"] and not self.traits["has_chat_template"]:
            chosen += ["--chat-template", questions.MINIMAL_CHAT_TEMPLATE]
        return [*chosen, "--return-tokens-as-token-ids"]

    @property
    def all_arguments(self) -> list[str]:
        """With those that the entrypoint adds by itself."""
        return [*self.manifest.spec.serve.args, *self.arguments]

    @property
    def may_try_float32(self) -> bool:
        """Not on a card, whose float32 is no more exact than float16; and not against a dtype that was chosen."""
        return not self.placement.wiring.cards and flag_value(self.all_arguments, "--dtype") in (None, "auto")

    @property
    def operators(self) -> tuple[str, ...]:
        is_portable = self.placement.falls_back or self.manifest.spec.serve.portable
        return () if is_portable else self.manifest.spec.smoke.operators

    @property
    def nodes_to_open(self) -> list[str]:
        """Where a plugin has a CPU mode, only an open node shows that it uses the card."""
        hardware, cards = self.placement.hardware, self.placement.wiring.cards
        entries = [
            *(it.replace("{n}", str(card)) for it in hardware.card_nodes for card in cards),
            *hardware.nodes,
        ]
        return [entry.removeprefix("?") for entry in entries if self.manifest.spec.rehearsal.cpu_mode]

    @property
    def _path(self) -> str:
        return str(self.model.folder) if self.model.in_image else MODEL

    def with_model(self, launch: Launch) -> Launch:
        """Each file goes in by itself, so neither a symlink out of the folder nor the folder's own mode matters.

        A file that only its owner may read is copied in; the user's own is never changed.
        """
        folder, launch = self.model.folder, self.loan.given_to(launch)
        if self.model.in_image:
            return launch
        files = {f"{MODEL}/{name}": (folder / name).resolve() for name in model_files.needed_in(folder)}
        public = {target: file for target, file in files.items() if file.stat().st_mode & stat.S_IROTH}
        private = {target: file for target, file in files.items() if target not in public}
        return replace(launch, mounts=public, copies={**launch.copies, **private})

    def server_launch(self) -> Launch:
        watched = {"KILN_WATCH_OPERATORS": ",".join(self.operators)} if self.operators else {}
        environment, wiring = OFFLINE | watched | dict(self.placement.environment), self.placement.wiring
        # The image's own model is not named, as with `docker run IMAGE`.
        is_default = self.model.in_image and self.manifest.model and self.manifest.model.folder == self._path
        arguments = [*([] if is_default else [self._path]), *self.arguments]
        return self.with_model(
            Launch(self.image_id, "smoke", arguments, environment=environment, wiring=wiring)
        )

    def reference_launch(self, replies: Sequence[Reply], dtype: str) -> Launch:
        job = {
            "model": self._path,
            "dtype": dtype,
            "chat_template": flag_value(self.all_arguments, "--chat-template"),
            "trust_remote_code": is_on(self.all_arguments, "--trust-remote-code"),
            "items": [
                {
                    "prompt": reply.question.prompt,
                    "chat": reply.question.chat,
                    "tokens": [step.token for step in reply.steps],
                    "asked": [list(step.logprobs) for step in reply.steps],
                }
                for reply in replies
            ],
        }
        environment = {**OFFLINE, **_NO_PLUGINS, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment["KILN_JOB"] = json.dumps(job)
        script = in_image_script("reference_scores")
        return self.with_model(Launch(self.image_id, "reference", ["-c", script], "python", environment))


def model_in_image(
    engine: Engine, image_id: str, manifest: Manifest, loan: Loan, given: str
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
    traits = run_to_end(engine, loan.given_to(launch), 300).printed_json()
    return (model, traits) if traits else None
