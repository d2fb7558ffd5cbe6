"""A folder of made-up packages, in which fresh Pythons start through the plugin's real .pth file."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from textwrap import dedent
from unittest import mock

import packaging

from vllm_kiln_plugin.runtime.installing import install

PLUGIN = Path(__file__).parents[2] / "plugin"
IMPORTS = "from vllm_kiln_plugin.runtime import NotNeeded, PatchSet\n"


class PatchSite:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"
        venv.create(folder / "venv", symlinks=True)
        self.packages = folder / f"venv/lib/python{sysconfig.get_python_version()}/site-packages"
        (self.packages / "packaging").symlink_to(Path(packaging.__file__).parent)
        (self.packages / "a_checkout.pth").write_text(str(PLUGIN))
        self.hook = self.packages / "vllm_kiln_plugin.pth"
        self.hook.write_bytes((PLUGIN / self.hook.name).read_bytes())
        self.server = {"KILN_STATE_DIR": str(folder), "KILN_SERVER_PID": "1"}

    def write(self, files):
        for name, text in files.items():
            (self.packages / name).parent.mkdir(parents=True, exist_ok=True)
            (self.packages / name).write_text(dedent(text))

    def patch(self, body, arguments="", name="my_fix"):
        path = self.folder / f"{name}.py"
        path.write_text(f"{IMPORTS}patch = PatchSet({arguments})\n{dedent(body)}")
        return str(path)

    def python(self, *arguments, **variables):
        environment = {
            "KILN_HOME": str(self.home),
            "PYTHONPYCACHEPREFIX": sys.pycache_prefix or "",
            **variables,
        }
        command = [self.folder / "venv/bin/python", *arguments]
        return subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True)

    def install(self, *arguments):
        return self.python("-m", "vllm_kiln_plugin.runtime", "install", *arguments)

    def installed(self, body, arguments=""):
        with mock.patch.object(sys, "path", [str(self.packages), *sys.path]):
            install([self.patch(body, arguments)], (), {}, self.home)

    def run(self, script, **variables):
        (self.folder / "script.py").write_text(dedent(script))
        return self.python("script.py", **variables)

    def output(self, script, **variables):
        result = self.run(script, **variables)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.split()

    def reports(self):
        return [json.loads(path.read_text()) for path in self.folder.glob("processes/*.json")]
