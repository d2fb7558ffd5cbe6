from __future__ import annotations

import argparse

from vllm_kiln.cli.main import print_error
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.errors import KilnError
from vllm_kiln.locking.device_locks import lock_state, refresh_lock, stale_lock_error
from vllm_kiln.platforms import parse_platform
from vllm_kiln.site.settings import activate_site


def run(arguments: argparse.Namespace) -> int:
    site, terminal, platform = activate_site(), Terminal(), parse_platform(arguments.platform)
    exit_code = 0
    for device in Catalog(arguments.images).select(arguments.device):
        try:
            state = lock_state(device, platform)
            if arguments.check and not state.is_fresh:
                raise stale_lock_error(device, state)
            if arguments.upgrade_package or not state.is_fresh:
                refresh_lock(device, state, site, terminal, arguments.upgrade_package)
            print(f"{device.name}: {lock_state(device, platform).path} is up to date")
        except KilnError as error:
            print_error(error)
            exit_code = exit_code or error.exit_code
    return exit_code
