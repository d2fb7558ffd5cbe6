"""Usage: python -m support.programs NAME FOLDER. Put a self-contained program from conda-forge in the folder."""

import sys
from pathlib import Path

from vllm_kiln.downloads.layer_downloads import fetch_downloads
from vllm_kiln.downloads.package_sources import PackageSources
from vllm_kiln.locking.conda_packages import solve_conda
from vllm_kiln.platforms import parse_platform
from vllm_kiln.progress import Progress
from vllm_kiln.rendering.context import write_folder
from vllm_kiln.rendering.download_layout import Download
from vllm_kiln.site.settings import activate_site

if __name__ == "__main__":
    name, folder = sys.argv[1:]
    sources = PackageSources(activate_site())
    (package,) = (file for file in solve_conda([name], parse_platform(None), sources) if file.name == name)
    write_folder(
        fetch_downloads({name: Download(package, is_program=True)}, sources, Progress()), Path(folder)
    )
