"""Turn a failed layer's log into its cause and a remedy."""

from __future__ import annotations

import re

from vllm_kiln.engine.build_network import NO_ROUTE, network_remedy
from vllm_kiln.engine.client import DISK_REMEDY, Image
from vllm_kiln.errors import BuildError, KilnError, UnavailableError, last_lines
from vllm_kiln.progress import StepLog
from vllm_kiln.remedies import thread_remedy
from vllm_kiln.rendering.plan import Layer

# BuildKit closes a failure with a frame that repeats it; the step's own words come before.
_BUILDKIT_CLOSING = re.compile(r"^#\d+ ERROR.*", re.MULTILINE | re.DOTALL)


def layer_failure(layer: Layer, beneath: Image, log: StepLog, network: str) -> KilnError:
    output = log.text()
    own_words = re.sub(
        r"^#\d+ [\d.]+ ", "", _BUILDKIT_CLOSING.sub(lambda e: e[0].split("\n")[0], output), flags=re.MULTILINE
    )
    problem = f"The {layer.name} layer failed:\n{last_lines(own_words)}"
    if "no space left" in output.lower():
        return UnavailableError(problem, f"{DISK_REMEDY}\nLog: {log.path}")
    if remedy := thread_remedy(output):
        return UnavailableError(problem, f"{remedy}\nLog: {log.path}")
    if layer.needs_network and NO_ROUTE.search(output):
        return UnavailableError(problem, f"{network_remedy(network)}\nLog: {log.path}")
    shell = f"docker run --rm -it --user 0 --entrypoint sh {beneath.reference}"
    return BuildError(problem, f"Log: {log.path}\nA shell at the last good layer: {shell}")
