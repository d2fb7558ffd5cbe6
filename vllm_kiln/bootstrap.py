"""Make the checkout's `.venv` from hashed requirements, then run the tool in it. Standard library only."""

import argparse
import fcntl
import importlib.util
import os
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import cast

from vllm_kiln._util import paths
from vllm_kiln._util.files import file_sha256
from vllm_kiln._util.masking import redact
from vllm_kiln.errors import INTERRUPTED, KilnError, UnavailableError, UsageError, last_lines

_RUN = "import sys; sys.path.insert(0, sys.argv.pop(1)); from vllm_kiln.{} import run; run()"


def main() -> None:
    python = _environment_or_exit(paths.DATA / ".venv", paths.REQUIREMENTS, _offline_archive(sys.argv[1:]))
    command = [str(python), "-I", "-c", _RUN.format("cli.main"), str(paths.DATA), *sys.argv[1:]]
    os.execve(python, command, {**os.environ, "KILN_COMMAND": f"python {sys.argv[0]}"})


def _offline_archive(words: list[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--offline", nargs="?")
    return cast("str | None", parser.parse_known_args(words)[0].offline)


def _unpack_wheels(archive: str, folder: Path) -> None:
    """The tool's wheels come first in the archive. pip checks each against its pinned hash."""
    try:
        with tarfile.open(os.path.expanduser(archive), "r|*") as members:
            for member in members:
                name = Path(member.name)
                wheel = (
                    members.extractfile(member) if name.parent.name == "tool" and member.isfile() else None
                )
                if wheel:
                    (folder / name.name).write_bytes(wheel.read())
                elif member.isfile() and any(folder.iterdir()):
                    break
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        problem = f"--offline {archive}: the tool's own wheels cannot be read from it: {error}"
        raise UsageError(problem, "Give the whole archive that `export --inputs` wrote.") from None


def _environment_or_exit(folder: Path, requirements: Path, archive: str | None = None) -> Path:
    try:
        return _ensure_environment(folder, requirements, archive)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (KilnError, OSError) as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, KilnError) else UnavailableError.exit_code)


def _ensure_environment(folder: Path, requirements: Path, archive: str | None) -> Path:
    """Return the Python of an environment that contains exactly `requirements`."""
    python = folder / "bin/python"
    stamp = folder / "requirements.sha256"
    wanted = file_sha256(requirements)

    def is_ready() -> bool:
        return python.exists() and stamp.exists() and stamp.read_text() == wanted

    if not is_ready():
        with folder.with_name(".venv.lock").open("w") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
            if not is_ready():
                print(f"Setting up {folder} (first run only)", file=sys.stderr)
                with tempfile.TemporaryDirectory() as wheels:
                    if archive:
                        _unpack_wheels(archive, Path(wheels))
                    _install(
                        folder,
                        requirements,
                        {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels} if archive else {},
                    )
                stamp.write_text(wanted)
    return python


def _install(folder: Path, requirements: Path, variables: dict[str, str]) -> None:
    _run([sys.executable, "-m", "venv", "--clear", "--without-pip", str(folder)], "Install python3-venv.")
    python = str(folder / "bin/python")
    pip = importlib.util.find_spec("pip")
    if subprocess.run([python, "-m", "ensurepip"], capture_output=True, check=False).returncode == 0:
        pip_path = []
    elif pip and pip.origin:
        # Debian ships ensurepip apart from Python; the system's pip can fill the environment instead.
        (folder / "pip").symlink_to(Path(pip.origin).parent)
        pip_path = [str(folder)]
    else:
        raise UnavailableError("This Python has neither pip nor ensurepip.", "Install python3-venv.")
    _run(
        [python, "-c", _RUN.format("bootstrap"), str(paths.DATA), str(requirements)],
        "Check the network, or name a mirror, proxy or CA bundle in kiln.toml (docs/reference/settings.md).",
        {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(pip_path)},
    )


def _run(command: list[str], remedy: str, environment: dict[str, str] | None = None) -> None:
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if result.returncode == os.EX_CONFIG:
        raise UsageError(result.stderr.strip())
    if result.returncode:
        output = last_lines(result.stdout + result.stderr, 8)
        raise UnavailableError(f"The tool's own environment could not be set up:\n{output}", remedy)


def run() -> None:
    """Inside the new environment, where even Python 3.10 can read TOML: hand the site's settings to pip."""
    from vllm_kiln._util.progress import Progress
    from vllm_kiln.site.site import open_site

    try:
        site = open_site(os.environ, Progress(), with_conda=False)
    except UsageError as error:
        print(error, file=sys.stderr)
        sys.exit(os.EX_CONFIG)
    options = {
        "PIP_INDEX_URL": site.settings.python_index,
        "PIP_EXTRA_INDEX_URL": " ".join(site.settings.extra_python_indexes),
        "PIP_FIND_LINKS": " ".join(site.settings.find_links),
        "PIP_TRUSTED_HOST": " ".join(site.settings.insecure_hosts),
    }
    given = {name: value for name, value in options.items() if value}
    environment = {**site.environment, **given, "PIP_USER": "0"}
    install = ["install", "--quiet", "--no-input", "--no-deps", "--require-hashes", "-r", sys.argv[1]]
    os.execve(sys.executable, [sys.executable, "-m", "pip", *install], environment)


if __name__ == "__main__":
    _environment_or_exit(Path(sys.argv[1]).absolute(), Path(sys.argv[2]))
