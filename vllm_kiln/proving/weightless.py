"""Test models of any size from their small files: the one that was typed, or those that the device lists."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from vllm_kiln._util.cache import Log
from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.masking import redact_arguments
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.downloads.models import fetch_small_files
from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence.records import Check, WeightlessModel, failures, skipped
from vllm_kiln.host.machine import Machine
from vllm_kiln.proving import front_end_checks, miniature
from vllm_kiln.proving.companions import hardware_flags
from vllm_kiln.proving.front_end import started_front_end
from vllm_kiln.proving.injecting import Injection
from vllm_kiln.proving.placement import Placement, SmokeOptions, on_the_cpu, place
from vllm_kiln.proving.setup import SmokeSetup
from vllm_kiln.proving.team_programs import FindDevice
from vllm_kiln.site.site import Site

# An image has only the name of a model's folder, after this.
_FOLDER = "./"
_PROMISED = "The device lists this model in smoke.models, so the image must be able to serve it."
_NEWER_VLLM = (
    "Use a vLLM that has it (`upgrade` moves a device to a newer one), or add the plugin that brings it."
)
_REMEDIES = {
    front_end_checks.ARCHITECTURE: _NEWER_VLLM,
    front_end_checks.QUANTISATION: _NEWER_VLLM,
    front_end_checks.FLAGS: "The flags are those of serve.args in the device file, and any after `--`.",
    "tool-calls": "Check that --tool-call-parser names the parser for this model's format.",
    "reasoning": "Check that --reasoning-parser names the parser for this model's format.",
    miniature.CHECK: "Suspect a kernel, a patch, or vLLM's code for this architecture. If the real model serves well "
    'and only its miniature does not start, set smoke.skip = ["miniature"].',
}


@dataclass(frozen=True)
class Trial:
    """The test of one model."""

    name: str
    is_promised: bool
    """The device lists the model, and the flags are the device's. Otherwise a user only asks about it."""
    setup: SmokeSetup | None = None
    """None if the model's folder is not on this machine."""
    without_card: Placement | None = None
    """Where the miniature is served, if the image has an accelerator and can start without it."""

    @property
    def revision(self) -> str:
        return self.setup.model.revision if self.setup else ""

    @property
    def flags(self) -> list[str]:
        assert self.setup is not None
        return redact_arguments([*self.setup.manifest.spec.serve.args, *self.setup.options.vllm_arguments])

    @property
    def obstacle(self) -> str:
        if self.setup is None:
            return "its folder is not on this machine; give --images the folder that has its device file"
        return self.setup.placement.limited_by if self.setup.placement.level == "static" else ""

    def skipped(self, reason: str) -> list[Check]:
        names = (front_end_checks.ARCHITECTURE, front_end_checks.FLAGS, miniature.CHECK)
        return [self.own(skipped(name, reason)) for name in names]

    def own(self, check: Check) -> Check:
        """An image is not at fault for lacking a model that it never promised. It is, for computing one wrongly."""
        is_excused = check.status == "failed" and not self.is_promised and check.name != miniature.CHECK
        changes = {
            "name": f"{check.name} ({self.name})",
            "model": self.name,
            "digest": self.revision,
            "inconclusive": check.inconclusive or is_excused,
        }
        return check.model_copy(update=changes)


@dataclass(frozen=True)
class TrialResult:
    model: WeightlessModel
    checks: list[Check]
    remedies: list[str]
    has_broken_down: bool
    """A program ended for a reason that only its log has."""


def lists_folders(manifest: Manifest) -> bool:
    return any(name.startswith(_FOLDER) for name in manifest.spec.smoke.models)


def listed_models(manifest: Manifest, image_id: str, find_device: FindDevice, site: Site) -> list[str]:
    """The image's `smoke.models`, with each folder's path where the device file or an earlier test gives it."""
    names = list(filter(None, manifest.spec.smoke.models))
    if not lists_folders(manifest):
        return names
    memo = site.cache.folder("origins") / f"{value_sha256(image_id)[:32]}.models"
    device = find_device(manifest.device)
    folders = list(filter(os.path.isabs, device.spec.smoke.models)) if device else []
    if folders:
        write_atomically(memo, json.dumps(folders))
    with suppress(OSError, ValueError):
        folders = json.loads(memo.read_bytes())
    for folder in filter(os.path.isdir, folders):
        name = _FOLDER + os.path.basename(folder)
        if name in names:
            names[names.index(name)] = folder
    return names


def plan_trials(
    site: Site,
    image_id: str,
    manifest: Manifest,
    injection: Injection,
    options: SmokeOptions,
    machine: Machine,
    listed: Sequence[str],
    *,
    alone: bool,
) -> list[Trial]:
    """`alone` says that no other test runs. Only then are the typed model and flags meant for this one."""
    if alone:
        _refuse_misfits(options, listed)
    else:
        options = options.model_copy(update={"model": "", "vllm_arguments": ()})
    if not (options.model or listed):
        return []
    # The test's own arguments suit its small model. Here they could hide that the device's flags do not fit.
    manifest = manifest.with_arguments(
        serve=manifest.spec.serve.args, smoke=hardware_flags(manifest.spec.smoke.args)
    )
    placement = place(manifest, options, machine)
    without_card = None
    if not placement.wiring.cards:
        without_card = placement
    elif not manifest.spec.smoke.needs_card:
        without_card = on_the_cpu(manifest, machine)

    trials = []
    for name in [options.model] if options.model else listed:
        if name.startswith(_FOLDER) and not options.model:
            trials.append(Trial(name.removeprefix(_FOLDER), is_promised=True))
            continue
        model = fetch_small_files(name, site, beside_cwd=bool(options.model))
        is_listed = name in listed or os.path.realpath(name) in listed
        own_options = options.model_copy(update={"model": name})
        setup = SmokeSetup(image_id, manifest, model, own_options, placement, injection)
        trials.append(Trial(model.name, is_listed and not options.vllm_arguments, setup, without_card))
    return trials


def _refuse_misfits(options: SmokeOptions, listed: Sequence[str]) -> None:
    if not (options.model or listed):
        raise UsageError(
            "--no-weights needs a model, and the image lists none in smoke.models.", "Add --model."
        )
    if options.checks or options.run:
        raise UsageError(
            "--checks and --run need a model that answers, and --no-weights serves none.",
            "Run them in a test of their own.",
        )


def run_trial(engine: Engine, trial: Trial, log: Log) -> TrialResult:
    setup = trial.setup
    assert setup is not None
    engine.site.progress.activity("starting the front end")
    with started_front_end(engine, setup, log) as started:
        checks = front_end_checks.judge_front_end(started, setup)
    reading = started.reading

    if failures(checks):
        checks.append(skipped(miniature.CHECK, f"the {failures(checks)[0].name} check failed"))
    elif reading is None or checks[0].status != "passed":
        checks.append(skipped(miniature.CHECK, "vLLM did not load the architecture"))
    elif miniature.CHECK in setup.manifest.spec.smoke.skip:
        checks.append(skipped(miniature.CHECK, "the device lists it in smoke.skip"))
    elif trial.without_card is None:
        checks.append(
            skipped(miniature.CHECK, "it is served on the CPU, and the device sets smoke.needs_card")
        )
    else:
        checks.append(
            miniature.check_miniature(engine, replace(setup, placement=trial.without_card), reading, log)
        )

    record = WeightlessModel(
        name=trial.name,
        revision=trial.revision,
        architecture=", ".join(reading.model_architectures) if reading else "",
        quantisation=reading.quantisation if reading else "",
        serve_flags=trial.flags,
    )
    remedies = [_PROMISED] if trial.is_promised else []
    remedies += [_REMEDIES.get(check.name, "") for check in failures(checks)]
    has_broken_down = reading is None or checks[-1].inconclusive
    return TrialResult(record, list(map(trial.own, checks)), remedies, has_broken_down)
