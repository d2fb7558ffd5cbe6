"""Usage: python -m support.programs FOLDER. Put the other makers' programs that the tests run in FOLDER/bin."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.site import this_site
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.downloads import write_downloads
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.engine.os_image import unpack_debian_packages
from vllm_kiln.locking.conda_packages import solve_conda
from vllm_kiln.planning.layers import Download

FROM_CONDA = [
    "actionlint",
    "cosign >=3.0.4,<3.1",
    "crane",
    "docker-buildx",
    "docker-compose",
    "grype",
    "oras",
    "shellcheck",
    "skopeo",
]
FROM_DEBIAN = ["docker-registry"]


def install_conda(wanted, prefix, scratch):
    site, platform = this_site(), parse_platform(None)
    packages = site.call_in_child(solve_conda, wanted, platform)
    installer = site.call_in_child(solve_conda, ["micromamba >=2,<3"], platform)[-1]
    layout = {file.file: Download(file) for file in packages}
    write_downloads({**layout, "micromamba": Download(installer, is_program=True)}, scratch, Packages(site))
    (scratch / "explicit.txt").write_text(
        "\n".join(["@EXPLICIT", *(f"file://{scratch}/{p.file}" for p in packages)])
    )
    command = [scratch / "micromamba", "create", "-qy", "--offline", "--no-rc", "--prefix", prefix]
    variables = {**os.environ, "MAMBA_ROOT_PREFIX": str(scratch / "mamba"), "HOME": str(scratch)}
    subprocess.run(
        [*command, "--file", scratch / "explicit.txt"], check=True, env=variables, capture_output=True
    )


def install(folder):
    wanted, stamp = " ".join([*FROM_CONDA, *FROM_DEBIAN]), folder / "installed"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Fetching {wanted}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "bin").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        install_conda(FROM_CONDA, folder / "conda", Path(scratch))
    unpack_debian_packages(FROM_DEBIAN, folder / "debian", "Run the tests on Debian or Ubuntu.", this_site())
    for name in (entry.split()[0] for entry in (*FROM_CONDA, *FROM_DEBIAN)):
        found = (
            path
            for path in folder.glob(f"[cd]*/**/bin/{name}")
            if path.is_file() and os.access(path, os.X_OK)
        )
        (folder / "bin" / name).symlink_to(next(found))
    stamp.write_text(wanted)


if __name__ == "__main__":
    install(Path(sys.argv[1]).absolute())
