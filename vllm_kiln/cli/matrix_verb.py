from __future__ import annotations

import argparse
import json
from dataclasses import asdict

from vllm_kiln.ci.gitlab import child_pipeline
from vllm_kiln.ci.history import hashes_at
from vllm_kiln.ci.matrix import matrix_entry
from vllm_kiln.cli.main import program_name
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.site.settings import activate_site


def run(arguments: argparse.Namespace) -> int:
    site, terminal = activate_site(), Terminal()
    devices = Catalog(arguments.images).select(arguments.device or ["all"])
    earlier = hashes_at(arguments.since or "", arguments.images, terminal)
    entries = [matrix_entry(device, arguments.format, site, terminal) for device in devices]
    entries = [entry for entry in entries if any(build.inputs not in earlier for build in entry.builds)]
    if arguments.format == "gitlab":
        script = program_name().partition(" ")[2]
        command = ["python3", script] if script else [program_name()]
        print(child_pipeline(entries, command, list(map(str, arguments.images))), end="")
    else:
        print(json.dumps({"include": list(map(asdict, entries))}))  # One line, as a job's output must be.
    return 0
