"""The shell lines that put a vendor's base into its working state."""

from __future__ import annotations

import shlex

from vllm_kiln.devices.schema import Base

# Run after the script: the first Python on its PATH that is not our own launcher.
RUN_BASE_PYTHON = 'exec "$(type -aP python3 python | grep -vm1 ^/opt/kiln/)" "$@"'


def base_environment_script(base: Base) -> str:
    """A script that is absent is passed over here; the probe is what reports it."""
    lines = ['kiln_load() { local script=$1; shift; [ ! -r "$script" ] || . "$script" >/dev/null; }']
    lines += [f"kiln_load {shlex.quote(script)}" for script in base.env_scripts]
    if base.venv:
        venv = shlex.quote(base.venv)
        lines.append(f'[ ! -d {venv} ] || export VIRTUAL_ENV={venv} PATH={venv}/bin:"$PATH"')
    return "\n".join([*lines, "set +eu", "export KILN_BASE_ENVIRONMENT=1", ""])
