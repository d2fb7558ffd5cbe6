"""Install the plugin's wheel, and give the server its account, home, `vllm` command and time zones.

The wheel is pure Python with no scripts, so unpacking it is a whole install and needs no pip.
Usage: install_plugin.py UID[:GID] ARGUMENTS_OF_THE_RUNTIME_PATCH_INSTALLER...
"""

import compileall
import importlib.util
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path
from py_compile import PycInvalidationMode

HOME = Path("/home/kiln")
VENDORS_PYTHON = Path("/opt/kiln/bin/python")  # On a vendor's base, this folder comes first on PATH.
ZONES = Path("/usr/share/zoneinfo")
_VLLM_LAUNCHER = """#!/bin/sh
exec {python} -m vllm_kiln_plugin.entrypoint vllm "$@"
"""


def install_plugin(wheel: Path) -> None:
    site_packages = Path(sysconfig.get_path("purelib"))
    for earlier in site_packages.glob("vllm_kiln_plugin*/"):
        if earlier.is_dir():
            shutil.rmtree(earlier)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site_packages)
    mode = PycInvalidationMode.CHECKED_HASH
    if not compileall.compile_dir(site_packages / "vllm_kiln_plugin", quiet=1, invalidation_mode=mode):
        sys.exit("The plugin does not compile with this image's Python.")


def make_account(user: str) -> None:
    uid, _, gid = user.partition(":")
    if int(uid) not in {account.pw_uid for account in pwd.getpwall()}:
        with open("/etc/passwd", "a") as accounts:
            accounts.write(f"kiln:x:{uid}:{gid or 0}::{HOME}:/bin/sh\n")
    # Any UID may run the image, and a new named volume takes the mode of the folder that it covers.
    for folder in (HOME, HOME / ".cache", HOME / ".cache/huggingface", HOME / ".cache/vllm"):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o1777)


def wrap_vllm_command() -> None:
    """Helm charts run `vllm serve` in place of the entrypoint, so that command must lead to it too."""
    python = VENDORS_PYTHON if VENDORS_PYTHON.exists() else Path(sys.executable)
    command = python.with_name("vllm")
    if command.exists():
        aside = python.parent.with_name("libexec")
        aside.mkdir(exist_ok=True)
        command.rename(aside / "vllm")
    elif python != VENDORS_PYTHON:
        return
    command.write_text(_VLLM_LAUNCHER.format(python=shlex.quote(str(python))))
    command.chmod(0o755)


def link_time_zones() -> None:
    """The C library looks in one folder only. A slim OS has none, but conda and some Python packages do."""
    specs = filter(None, map(importlib.util.find_spec, ("tzdata", "pytz")))
    folders = [Path(sys.base_prefix, "share"), *(Path(spec.origin).parent for spec in specs if spec.origin)]
    for zones in (folder / "zoneinfo" for folder in folders):
        if zones.is_dir() and not os.path.lexists(ZONES):
            ZONES.symlink_to(zones)


if __name__ == "__main__":
    install_plugin(Path(__file__).with_name("vllm_kiln_plugin.whl"))
    make_account(sys.argv[1])
    wrap_vllm_command()
    link_time_zones()
    for record in map(Path(__file__).with_name, ("device.json", "lock.json")):
        if record.exists():  # A rendered context has no lock while the device's is stale.
            shutil.copyfile(record, f"/opt/kiln/{record.name}")
    sys.exit(
        subprocess.call([sys.executable, "-B", "-m", "vllm_kiln_plugin.runtime", "install", *sys.argv[2:]])
    )
