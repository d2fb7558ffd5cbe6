from __future__ import annotations

import argparse

from vllm_kiln.bases import base_to_lock_against, move_pin
from vllm_kiln.cli.main import print_error
from vllm_kiln.cli.planning import selected_plans
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.errors import KilnError
from vllm_kiln.locking.device_locks import lock_state, refresh_lock, stale_lock_error
from vllm_kiln.locking.extras import warn_of_unknown_extras
from vllm_kiln.rendering.plan import Plan
from vllm_kiln.site.settings import Site, activate_site


def run(arguments: argparse.Namespace) -> int:
    site, terminal, exit_code = activate_site(), Terminal(), 0
    for plan in selected_plans(arguments, site, terminal):
        try:
            print(f"{plan.device.name}: {_lock(plan, arguments, site, terminal)}")
        except KilnError as error:
            print_error(error)
            exit_code = exit_code or error.exit_code
    return exit_code


def _lock(plan: Plan, arguments: argparse.Namespace, site: Site, terminal: Terminal) -> str:
    device, state = plan.device, lock_state(plan.device, plan.platform)
    upgrade = list(arguments.upgrade_package)
    moves_base = "base" in upgrade and bool(device.spec.base.image) and not device.stand_in
    if moves_base:
        move_pin(plan, site, terminal)
        upgrade = [name for name in upgrade if name != "base"]
    if state.inputs.adds_nothing:
        return "it adds no package to its base, so it needs no lock"
    if arguments.check and not state.is_fresh:
        raise stale_lock_error(device, state)
    if upgrade or moves_base or not state.is_fresh:
        state = lock_state(device, plan.platform, base_to_lock_against(plan, site, terminal))
        refresh_lock(device, state, site, terminal, upgrade)
    elif state.lock and not arguments.check:
        warn_of_unknown_extras(state.lock, site, terminal)
    return f"{lock_state(device, plan.platform).path} is up to date"
