from __future__ import annotations

import argparse

from vllm_kiln.cli.planning import selected_plans
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.locking.device_locks import lock_state, stale_lock_error
from vllm_kiln.rendering.standalone import standalone_context, write_context
from vllm_kiln.site.settings import activate_site


def run(arguments: argparse.Namespace) -> int:
    terminal = Terminal()
    for plan in selected_plans(arguments, activate_site(), terminal):
        state = lock_state(plan.device, plan.platform)
        if not state.is_fresh:
            if arguments.locked:
                raise stale_lock_error(plan.device, state)
            terminal.note(
                f"The lock {state.staleness}, so `docker build` will resolve the difference. "
                f"For a repeatable build, run `lock --device {plan.device.name}` and render again."
            )
        folder = arguments.out / plan.device.name
        write_context(standalone_context(plan, state), folder)
        print(folder / "Dockerfile")
    return 0
