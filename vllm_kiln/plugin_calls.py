"""Run the plugin's text-only commands on the host. They answer in JSON."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_kiln import paths
from vllm_kiln.errors import BuildError, UsageError

_RUN = "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), run_name='__main__')"


def call_plugin(module: str, arguments: Sequence[str]) -> Any:
    command = [sys.executable, "-B", "-c", _RUN, str(paths.PLUGIN), f"vllm_kiln_plugin.{module}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        kind = UsageError if result.returncode == UsageError.exit_code else BuildError
        raise kind(result.stderr.strip().removeprefix("error: "))
    return json.loads(result.stdout)


def describe_patches(files: Sequence[Path]) -> list[dict[str, Any]]:
    """Read each diff's header. A malformed one is refused here, not minutes into a build."""
    return list(call_plugin("source_patches", ["describe", *map(str, files)])["patches"]) if files else []
