from __future__ import annotations

import argparse

from vllm_kiln.ci.job_summary import write_job_summary
from vllm_kiln.cli import outcomes
from vllm_kiln.cli.main import explained, print_error
from vllm_kiln.cli.pushing import Destination
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.devices.catalog import Catalog, Device
from vllm_kiln.engine.client import connect
from vllm_kiln.evidence import ImageEvidence, read_report
from vllm_kiln.local_records import last_build
from vllm_kiln.publishing.last_builds import last_built
from vllm_kiln.site.settings import activate_site


def run(arguments: argparse.Namespace) -> int:
    site, devices = activate_site(), Catalog(arguments.images).select(arguments.device)
    destination = Destination.of(arguments.repo, arguments, site)
    outcomes.check_report_path(arguments)
    path, client = arguments.report, connect()
    reported = read_report(path).images if path and path.is_file() and path.stat().st_size else []
    published, exit_codes = [], []
    for device in devices:
        try:
            destination.check(device)
            claim = _reported(device, reported, destination.repository.name)
            evidence = destination.push(client, claim or last_built(client, device, site, Terminal()))
        except Exception as error:  # One device's failure does not stop the others.
            exit_codes.append(print_error(explained(error)))
            continue
        published.append(evidence)
        place = next((n for n, entry in enumerate(reported) if entry.device == device.name), len(reported))
        reported[place : place + 1] = [evidence]
        outcomes.save_report(arguments, reported)
    write_job_summary(published)
    return next(iter(exit_codes), 0)


def _reported(device: Device, reported: list[ImageEvidence], repository: str) -> ImageEvidence | None:
    entry = next((entry for entry in reported if entry.device == device.name), None)
    # A report that an earlier `publish` left there has done its work, and must not hide a newer build.
    return None if entry and entry.repository == repository and last_build(device) else entry
