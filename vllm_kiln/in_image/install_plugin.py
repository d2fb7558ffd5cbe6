"""Install the plugin's wheel, and make the account and home that the server runs with.

The wheel is pure Python with no scripts, so unpacking it is a whole install and needs no pip.
Usage: install_plugin.py UID[:GID] ARGUMENTS_OF_THE_RUNTIME_PATCH_INSTALLER...
"""

from __future__ import annotations

import compileall
import pwd
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path
from py_compile import PycInvalidationMode

HOME = Path("/home/kiln")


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


if __name__ == "__main__":
    install_plugin(Path(__file__).with_name("vllm_kiln_plugin.whl"))
    make_account(sys.argv[1])
    for record in map(Path(__file__).with_name, ("device.json", "lock.json")):
        if record.exists():  # A rendered context has no lock while the device's is stale.
            shutil.copyfile(record, f"/opt/kiln/{record.name}")
    sys.exit(
        subprocess.call([sys.executable, "-B", "-m", "vllm_kiln_plugin.runtime", "install", *sys.argv[2:]])
    )
