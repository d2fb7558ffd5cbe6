"""Run a shell or a command in an image, with its cards and the current folder."""

import os
import shlex
import shutil
import subprocess
import uuid
from collections.abc import Sequence
from pathlib import Path

from vllm_kiln._util.plugin import serve_flags
from vllm_kiln.devices.schema import Spec
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.launch import Launch, csv_line, run_flags
from vllm_kiln.errors import UnavailableError
from vllm_kiln.host.wiring import Wiring

FOLDER = "/workspace"
_PASSED_NAMES = (*serve_flags.SECRET_VARIABLES.values(), "HF_ENDPOINT", "VLLM_NO_USAGE_STATS")
# As the entrypoint does, this sources the start scripts first. One of them may read $1, so they get no arguments.
_START = """
command=("$@"); set --
for script in {scripts}; do . "/opt/kiln/start/$script"; done
exec "${{command[@]}}"
"""


def run_shell(
    engine: Engine, image: Image, spec: Spec, wiring: Wiring, command: Sequence[str], user: str
) -> int:
    """The engine's own client does this, since it knows terminals. Return the command's exit code."""
    site = engine.site
    if not shutil.which(engine.command, path=site.environment.get("PATH")):
        raise UnavailableError("`shell` needs the `docker` or `podman` command.", "Install one of them.")
    name = f"kiln-shell-{uuid.uuid4().hex[:12]}"
    words = [engine.command, "run", "--rm", "--interactive", f"--name={name}", "--entrypoint=bash"]
    if os.isatty(0) and os.isatty(1):
        words.append("--tty")
    words += run_flags(Launch(image.id, "shell", (), wiring=wiring), engine.traits)
    words += _folder_flags(engine)
    words += _user_flags(engine, user, spec.serve.user)
    for variable, value in wiring.environment.items():
        words += ["--env", f"{variable}={value}"]
    for variable in _PASSED_NAMES:
        if site.environment.get(variable):
            words += ["--env", variable]
    scripts = shlex.join(Path(script).name for script in spec.serve.start_scripts)
    words += [image.id, "-c", _START.format(scripts=scripts), "bash", *(command or ["bash"])]
    # Podman's client runs containers itself, unless it is given a socket.
    variables = {**site.environment, "CONTAINER_HOST": engine.address}
    with engine.temporary("container", name):
        return subprocess.call(words, env=variables)


def _folder_flags(engine: Engine) -> list[str]:
    if engine.traits.is_remote:
        engine.site.progress.note(f"note: The engine is on another machine, so there is no {FOLDER}.")
        return []
    flags = [
        "--mount",
        csv_line("type=bind", f"source={Path.cwd()}", f"target={FOLDER}"),
        "--workdir",
        FOLDER,
    ]
    # A new SELinux label on the user's own folder would stay after the shell has ended.
    return [*flags, "--security-opt", "label=disable"] if engine.traits.has_selinux else flags


def _user_flags(engine: Engine, user: str, images_user: str) -> list[str]:
    """By default the files that the command writes in the folder belong to whoever ran it."""
    if user:
        return ["--user", user]
    # A vendor's image that runs as root may let no other user open its files and cards.
    if engine.traits.is_remote or int(images_user.partition(":")[0]) == 0:
        return []
    if engine.traits.is_rootless:  # Its root is this user.
        return ["--user", "0:0"]
    # The image has neither a name nor a home for this user, and PyTorch needs both.
    return ["--user", f"{os.getuid()}:{os.getgid()}", "--env", "USER=kiln", "--env", "HOME=/tmp"]
