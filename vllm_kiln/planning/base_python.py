"""How to start the Python of somebody else's base, which may need its scripts and its venv."""

import shlex

from vllm_kiln.devices.schema import Base

RUN_BASE_PYTHON = 'exec "$(type -aP python3 python | grep -vm1 ^/opt/kiln/)" "$@"'
"""For bash, after the base's scripts: the first Python on its PATH that is not our own launcher."""
ON_BASE_PYTHON = f". /inputs/base-environment.sh; {RUN_BASE_PYTHON}"


def base_environment_script(base: Base) -> str:
    """Puts a vendor's base into its working state. An absent script is passed over here; the probe reports it."""
    lines = ['kiln_load() { local script=$1; shift; [ ! -r "$script" ] || . "$script" >/dev/null; }']
    lines += [f"kiln_load {shlex.quote(script.removeprefix('?'))}" for script in base.env_scripts]
    if base.venv:
        venv = shlex.quote(base.venv)
        lines.append(f'[ ! -d {venv} ] || export VIRTUAL_ENV={venv} PATH={venv}/bin:"$PATH"')
    return "\n".join([*lines, "set +eu", "export KILN_BASE_ENVIRONMENT=1", ""])
