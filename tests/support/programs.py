"""Usage: python -m support.programs FOLDER. Put the other makers' programs that the tests run in FOLDER/bin."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from vllm_kiln.downloads.debian_packages import unpack_debian_packages
from vllm_kiln.downloads.layer_downloads import fetch_downloads
from vllm_kiln.downloads.package_sources import PackageSources
from vllm_kiln.locking.conda_packages import solve_conda
from vllm_kiln.platforms import parse_platform
from vllm_kiln.progress import Progress
from vllm_kiln.rendering.context import write_folder
from vllm_kiln.rendering.download_layout import Download
from vllm_kiln.site.settings import activate_site

FROM_CONDA = ["actionlint", "cosign 3.0.*", "docker-buildx", "docker-compose", "oras", "shellcheck", "skopeo"]
FROM_DEBIAN = ["docker-registry"]


def install_conda(prefix, scratch):
    sources, platform = PackageSources(activate_site()), parse_platform(None)
    packages = solve_conda(FROM_CONDA, platform, sources)
    layout = {file.file: Download(file) for file in packages}
    layout["micromamba"] = Download(
        solve_conda(["micromamba >=2,<3"], platform, sources)[-1], is_program=True
    )
    write_folder(fetch_downloads(layout, sources, Progress()), scratch)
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
        install_conda(folder / "conda", Path(scratch))
    unpack_debian_packages(FROM_DEBIAN, folder / "debian", "Run the tests on Debian or Ubuntu.")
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
