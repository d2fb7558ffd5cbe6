"""Choose the highest level at which this host can test an image, and say why it is no higher."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import NonNegativeInt, PositiveFloat

from vllm_kiln._util.masking import redact, redact_arguments
from vllm_kiln._util.plugin import worker_count
from vllm_kiln._util.tables import Options, PathText
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.reading import read_checks
from vllm_kiln.devices.team_checks import TeamCheck
from vllm_kiln.evidence.records import Accelerator, Level
from vllm_kiln.host.fit import blockers, examine, refusal
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.host.machine import Machine
from vllm_kiln.host.wiring import Wiring, choose_cards, parallel_arguments, wire
from vllm_kiln.proving.verdicts import CPU_PLATFORM


class SmokeOptions(Options):
    model: PathText = ""
    """Empty: the one that the image's device names."""
    checks: PathText = ""
    run: str = ""
    """A shell command of the team's own, which tests the live server."""
    timeout: PositiveFloat = 600
    keep: bool = False
    vllm_arguments: tuple[str, ...] = ()
    cards: tuple[NonNegativeInt, ...] = ()

    def team_checks(self) -> list[TeamCheck]:
        return read_checks(Path(self.checks).expanduser()) if self.checks else []

    def flags(self) -> list[str]:
        """Those that repeat the test, and keep its container."""
        words = ["--keep"]
        if self.model:
            words += ["--model", self.model]
        if self.checks:
            words += ["--checks", self.checks]
        if self.run:
            words += ["--run", redact(self.run)]
        if self.cards:
            words += ["--cards", ",".join(map(str, self.cards))]
        if self.timeout != SmokeOptions().timeout:
            words += ["--timeout", f"{self.timeout:g}"]
        if self.vllm_arguments:
            words += ["--", *redact_arguments(list(self.vllm_arguments))]
        return words


@dataclass(frozen=True)
class Placement:
    level: Level = "cpu"
    limited_by: str = ""
    platform_class: str = ""
    hardware: Hardware = field(default_factory=Hardware)
    wiring: Wiring = field(default_factory=Wiring)
    arguments: tuple[str, ...] = ()
    accelerator: Accelerator | None = None
    is_declared: bool = False
    """The device itself says that the test is to be skipped on such a host."""
    falls_back: bool = False
    """An accelerator's image, switched to portable mode."""
    environment: Mapping[str, str] = field(default_factory=dict)

    def own_model(self, manifest: Manifest) -> str:
        smoke = manifest.spec.smoke
        if self.accelerator and smoke.card_model:
            return smoke.card_model
        return smoke.model


def place(manifest: Manifest, options: SmokeOptions, machine: Machine) -> Placement:
    serve = manifest.spec.serve
    hardware = manifest.spec.hardware
    arguments = [*manifest.default_arguments, *manifest.spec.smoke.args, *options.vllm_arguments]
    wants_card = bool(hardware.name) and not serve.portable and not manifest.rehearsal
    if hardware.name and not wants_card:
        hardware = Hardware(cpu_flags=hardware.cpu_flags)
    cards = choose_cards(hardware, options.cards, arguments, machine)
    findings = examine(hardware, cards, machine, serve.user, lambda: Catalog().fitting(machine))
    obstacles = blockers(findings)
    if obstacles and cards and options.cards:
        raise refusal(manifest.device, findings)
    reason = " ".join(map(str, obstacles))
    workers = worker_count(arguments)
    if wants_card and hardware.cpu_vendor:
        return _on_processor(manifest, machine, reason, wire(hardware, (), machine, serve.user, workers))
    if obstacles and (not wants_card or obstacles[0].topic == "cpu"):
        return Placement("static", reason)
    if obstacles and manifest.spec.smoke.needs_card:
        return Placement("static", f"{reason} The device sets smoke.needs_card.", is_declared=True)
    if obstacles:
        return on_the_cpu(manifest, machine, reason, workers)
    wiring = wire(hardware, cards, machine, serve.user, workers)
    if not wants_card:
        if manifest.rehearsal:
            reason = "A rehearsal proves the recipe on a stand-in base, and uses no accelerator."
        return Placement("cpu", reason, serve.platform_class, wiring=wiring)
    accelerator = Accelerator(
        name=hardware.name,
        pci_ids=sorted(set(machine.chips(hardware))),
        cards=list(cards),
        driver=machine.driver_version(hardware) or "unknown",
    )
    spread = tuple(parallel_arguments(cards, arguments))
    return Placement("device", "", serve.platform_class, hardware, wiring, spread, accelerator)


def on_the_cpu(manifest: Manifest, machine: Machine, reason: str = "", workers: int = 1) -> Placement:
    """For an accelerator's image that runs without its card."""
    serve = manifest.spec.serve
    wiring = wire(Hardware(), (), machine, serve.user, workers)
    cpu_mode = manifest.spec.rehearsal.cpu_mode
    if cpu_mode:
        reason += " The vendor's plugin ran in its CPU mode."
        return Placement("cpu", reason, serve.platform_class, wiring=wiring, environment=cpu_mode)
    return Placement(
        "cpu", reason, CPU_PLATFORM, wiring=wiring, falls_back=True, environment={"KILN_PORTABLE": "1"}
    )


def _on_processor(manifest: Manifest, machine: Machine, obstacle: str, wiring: Wiring) -> Placement:
    """On its own processor vLLM must choose the platform by itself. On any other, the platform is forced."""
    spec = manifest.spec
    platform = spec.serve.platform_class
    if obstacle:
        forced = {"KILN_PLATFORM": ",".join([*spec.smoke.forced_imports, platform])}
        return Placement(
            "cpu", obstacle, platform, wiring=wiring, arguments=spec.smoke.forced_args, environment=forced
        )
    processor = Accelerator(name=machine.cpu_name(), pci_ids=[], cards=[], driver="none")
    return Placement(
        "device", "", platform, spec.hardware, wiring, (), processor, environment={"KILN_PLATFORM": ""}
    )


def simulated(manifest: Manifest) -> list[str]:
    """Where the test differs from the image in use."""
    if manifest.lent:
        return [
            "our plugin was copied into its containers, and the server had the test's flags, not the image's"
        ]
    if not manifest.rehearsal:
        return []
    rehearsal = manifest.spec.rehearsal
    differences = [f"the base is the stand-in {rehearsal.stand_in}"]
    if rehearsal.recipe:
        differences.append(f"the recipe is that of {rehearsal.recipe}")
    if rehearsal.card:
        differences.append(f"the accelerator's name is given as {rehearsal.card}")
    if rehearsal.skip_steps:
        differences.append(f"install steps are skipped: {', '.join(rehearsal.skip_steps)}")
    if rehearsal.args:
        differences.append(f"vLLM is also given {' '.join(rehearsal.args)}")
    differences.append("system packages and hardware wiring are left out")
    if rehearsal.cpu_mode:
        differences.append("the vendor's plugin computes in its CPU mode")
    else:
        differences.append("the portable kernels compute")
    return differences
