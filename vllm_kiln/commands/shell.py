"""Open a shell, or run a command, in a device's image."""

from collections.abc import Sequence

from vllm_kiln.commands.inner_loop import chosen_device, image_to_run
from vllm_kiln.commands.options import ShellOptions
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.machine import machine_of
from vllm_kiln.errors import UsageError
from vllm_kiln.host.fit import blockers, examine, refusal
from vllm_kiln.host.wiring import Wiring, choose_cards, wire
from vllm_kiln.serving.shell import run_shell


def shell(workspace: Workspace, name: str, command: Sequence[str], options: ShellOptions) -> int:
    # The shell may stay open for days, and must not keep `clean` from running.
    with workspace.command():
        device = chosen_device(workspace, name, options)
        spec = device.spec
        if options.cards and not spec.hardware.has_cards:
            raise UsageError(f"{device.repository} computes on the CPU.", "Leave --cards out.")
        engine = connect(workspace.site)
        image = image_to_run(workspace, engine, device, options)
        machine = machine_of(engine, image, spec.hardware)
        flags = [] if options.cards else [*device.configured_arguments, *spec.serve.args]
        cards = choose_cards(spec.hardware, options.cards, flags, machine)
        findings = examine(
            spec.hardware, cards, machine, spec.serve.user, lambda: workspace.catalog.fitting(machine)
        )
        obstacles = blockers(findings)
        if obstacles and options.cards:
            raise refusal(device.name, findings)
        wiring = wire(spec.hardware, cards, machine, spec.serve.user)
        if obstacles:  # Much can be looked at with no card.
            workspace.progress.note(f"note: The shell gets no accelerator. {obstacles[0]}")
            wiring = Wiring()
    with workspace.explaining_errors():
        return run_shell(engine, image, spec, wiring, command, options.user)
