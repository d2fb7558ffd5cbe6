import os
import subprocess
import sys
import textwrap
from pathlib import Path

from vllm_kiln.devices.catalog import Catalog

CHECKOUT = Path(__file__).parents[2]
KILN = [sys.executable, str(CHECKOUT / "build.py")]
CPU_VLLM = Catalog().load("cpu").spec.vllm.version


class DeviceFolder:
    """A user's `--images` folder."""

    def __init__(self, path):
        self.path = path
        path.mkdir()

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    def add(self, name, text, files=None):
        folder = self.path / name
        for file, content in {"device.toml": textwrap.dedent(text), **(files or {})}.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder

    def load(self, name):
        return Catalog([self.path]).load(name)


def run_kiln(*words, expect=0, command=KILN, env=None, **options):
    """Run the tool as a user does. Both of its streams are in `stdout`."""
    result = subprocess.run(
        [*command, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, **(env or {})},
        **options,
    )
    assert result.returncode == expect, result.stdout
    return result.stdout


def docker(*words, check=True):
    result = subprocess.run(["docker", *map(str, words)], capture_output=True, text=True)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result.stdout.strip()


def run_python(image, code, user=""):
    options = ("--rm", "--pull=never", "--network=none", f"--user={user}", "--entrypoint=python")
    return docker("run", *options, image, "-c", code)
