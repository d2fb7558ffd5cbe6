"""Copied into a container of an image that we did not build. Python imports it at every start.

When the image's own entrypoint starts vLLM's server, the command in KILN_TAKE_OVER runs in the server's place.
It finds the server's own command line in KILN_SERVER_COMMAND.
"""

import json
import os
import sys


def starts_the_server(words: list[str]) -> bool:
    if any(word.startswith("vllm.entrypoints.") for word in words):
        return True
    return "serve" in words and any(os.path.basename(word) == "vllm" for word in words)


if "KILN_TAKE_OVER" in os.environ and starts_the_server(sys.orig_argv[:4]):
    command = json.loads(os.environ.pop("KILN_TAKE_OVER"))
    os.environ["KILN_SERVER_COMMAND"] = json.dumps(sys.orig_argv)
    os.execv(command[0], command)
