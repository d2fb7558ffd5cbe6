from __future__ import annotations

import argparse

from vllm_kiln.cli import outcomes
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.engine.client import connect, engine_platform
from vllm_kiln.engine.pulling import local_image, pull_image
from vllm_kiln.proving import prove
from vllm_kiln.site.settings import activate_site


def run(arguments: argparse.Namespace) -> int:
    options = outcomes.smoke_options(arguments, reuse=False)
    site, terminal, client = activate_site(), Terminal(), connect()
    image = local_image(client, arguments.image, site)
    image = image or pull_image(client, arguments.image, engine_platform(client), site, terminal)
    evidence = prove(client, image, options, terminal)
    exit_code = outcomes.conclude(evidence, arguments, terminal.timings)
    outcomes.save_report(arguments, [evidence])
    return exit_code
