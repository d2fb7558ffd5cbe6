from __future__ import annotations

import argparse

from vllm_kiln.cli.terminal import printable
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.errors import UnavailableError
from vllm_kiln.host.doctor import diagnose
from vllm_kiln.host.machine import Machine
from vllm_kiln.serving.service import one_device
from vllm_kiln.site.settings import activate_site


def run(arguments: argparse.Namespace) -> int:
    site, catalog = activate_site(), Catalog(arguments.images)
    device = None if arguments.device is None else one_device(catalog, arguments.device)
    missing = []
    for finding in diagnose(device, catalog, site, Machine()):
        print(printable(f"{finding.status:<8} {finding.topic:<8} {finding.detail}"), flush=True)
        if finding.remedy:
            print(printable(f"{'':<18}{finding.remedy}"), flush=True)
        if finding.status == "missing":
            missing.append(finding.topic)
    if missing:
        raise UnavailableError(f"Something needed is missing: {', '.join(dict.fromkeys(missing))}.")
    return 0
