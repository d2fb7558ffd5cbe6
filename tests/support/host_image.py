"""What a device's image holds, installed on the host, with processes in place of containers.

The lock, the patches, the entrypoint and the smoke test are the real ones. The layers and `[trim]` are left out.
"""

import json
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from support.site import cache_folder, locker, this_site
from support.stacks import Stack, install, link_plugin, run
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.engine.containers import Output
from vllm_kiln.evidence.records import Check
from vllm_kiln.host.machine import Machine
from vllm_kiln.planning.context import write_folder
from vllm_kiln.planning.plan import plan_image
from vllm_kiln.proving import reference, smoke
from vllm_kiln.proving.patched_files import PatchRecord
from vllm_kiln.proving.placement import SmokeOptions, place
from vllm_kiln.proving.setup import SmokeSetup

# The other checks read the system's libraries, accounts and caches, which are the host's here.
_AUDIT = """
import json
from vllm_kiln_plugin.audit import checks, image
names, seen = ("vllm", "packages", "forbidden", "requirements", "source-patches"), image.Image()
print(json.dumps([{"name": name, **checks.CHECKS[name](seen)._asdict()} for name in names]))
"""


class HostImage:
    def __init__(self, device, folder):
        self.stack, self.home, self.folder = Stack(folder / "prefix"), folder / "kiln", folder
        device_locker = locker(device)
        self.lock = device_locker.current(locked=False)
        install(self.stack, device, self.lock)
        link_plugin(self.stack.site_packages)
        layers = {it.name: it for it in plan_image(device, device_locker.platform, self.lock).layers}
        records = {name: it.downloads.get("installed.json") for name, it in layers.items()}
        files = {f"installed/{name}.json": it.text.encode() for name, it in records.items() if it}
        (installed,) = distributions(name="vllm", path=[str(self.stack.site_packages)])
        vllm = {"format": 1, "packages": {"vllm": installed.version}}
        files["installed/vllm.json"] = json.dumps(vllm).encode()
        write_folder({**files, "device.json": layers["plugin"].files["device.json"]}, self.home)
        write_folder(layers["patches"].files, folder / "patches")
        self._python("-m", "vllm_kiln_plugin.source_patches", "apply", folder / "patches/plan.json")
        self._python("-m", "vllm_kiln_plugin.runtime", "install", *layers["plugin"].command[4:])
        self.manifest = Manifest.model_validate_json((self.home / "device.json").read_bytes())

    def _python(self, *arguments):
        return run([self.stack.python, *arguments], KILN_HOME=self.home)

    def audit(self):
        return [Check.model_validate(check) for check in json.loads(self._python("-c", _AUDIT))]

    def setup(self, **options):
        model = fetch_model(self.manifest.spec.smoke.model, this_site())
        chosen = SmokeOptions(timeout=1200, **options)
        patches = PatchRecord.model_validate_json((self.home / "source-patches.json").read_bytes())
        placement = place(self.manifest, chosen, Machine())
        return SmokeSetup(
            "", self.manifest, model, chosen, placement, patched_files=tuple(patches.python_files)
        )

    def smoke(self, log):
        setup = self.setup()
        with (
            mock.patch.object(smoke, "created", self._created),
            mock.patch.object(reference, "run_to_end", self._run_to_end),
            mock.patch("vllm_kiln.proving.setup.MODEL", str(setup.model.folder)),
        ):
            return smoke.run_smoke(SimpleNamespace(site=this_site()), setup, log).checks

    @contextmanager
    def _created(self, _engine, launch, keep=False):
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            process = _Process(self, launch, Path(scratch))
            try:
                yield process
            finally:
                process.end()

    def _run_to_end(self, _engine, launch, seconds):
        with self._created(None, launch) as process:
            return process.execute([launch.entrypoint, *launch.arguments], SimpleNamespace(remaining=seconds))


class _Process:
    """It has the methods of `Container` that the smoke test calls."""

    def __init__(self, image, launch, scratch):
        self._launch, self._log, self._server = launch, scratch / "log", None
        self._environment = {
            "PATH": f"{image.stack.prefix}/bin:/usr/bin:/bin",
            "HOME": str(image.folder),
            "KILN_HOME": str(image.home),
            "KILN_STATE_DIR": str(scratch / "state"),
            "KILN_PORTABLE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            **launch.environment,
        }

    def start(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--host", "127.0.0.1", "--port", str(free.getsockname()[1])]
        command = ["python", "-m", "vllm_kiln_plugin.entrypoint", *self._launch.arguments, *address]
        with self._log.open("wb") as log:
            self._server = subprocess.Popen(
                command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )
        return ""

    def execute(self, command, deadline, environment=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=self._environment | (environment or {}), **pipes) as process:
            # A container's commands end with it.
            for _ in range(int(deadline.remaining)):
                with suppress(subprocess.TimeoutExpired):
                    printed = process.communicate(timeout=1)
                    return Output(process.returncode, *printed)
                if self._server and self.exit_code() is not None:
                    break
            process.kill()
            return Output(None)

    def exit_code(self):
        return self._server.poll()

    def wait(self, deadline):
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(deadline.remaining)
        return self.exit_code()

    def signal(self, name):
        self._server.send_signal(signal.Signals[name])

    def end(self):
        if self._server:
            with suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL)
            self._server.wait()

    def logs(self):
        return self._log.read_text(errors="replace")

    def read_file(self, path):
        return Path(path).read_bytes()

    def health_command(self):
        return ["python", "-m", "vllm_kiln_plugin.healthcheck"]

    def ran_out_of_memory(self):
        return False


@contextmanager
def on_host(device):
    with tempfile.TemporaryDirectory(dir=cache_folder("scratch")) as folder:
        yield HostImage(device, Path(folder))
