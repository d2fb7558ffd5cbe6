"""The `downloads` stage of a rendered Dockerfile: the same downloads, inside a plain `docker build`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from vllm_kiln.downloads.layer_downloads import fetch_downloads
from vllm_kiln.downloads.package_sources import PackageSources
from vllm_kiln.downloads.store import store_local_file
from vllm_kiln.errors import KilnError
from vllm_kiln.locking.device_locks import LockState
from vllm_kiln.locking.lock_file import BaseContents, Lock, LockInputs
from vllm_kiln.locking.resolving import Resolver
from vllm_kiln.progress import Progress
from vllm_kiln.redaction import redact
from vllm_kiln.rendering.context import write_folder
from vllm_kiln.rendering.download_layout import download_layout
from vllm_kiln.site.settings import activate_site


def download_all(request_folder: Path, target: Path) -> None:
    request = json.loads((request_folder / "request.json").read_text())
    inputs = LockInputs.model_validate(request["inputs"])
    lock = Lock.model_validate(request["lock"]) if request["lock"] else None
    sources, progress = PackageSources(activate_site()), Progress()
    for file in request_folder.glob("local/*"):
        store_local_file(file)
    base = None if inputs.conda else BaseContents.model_validate(_probed(Path("/base.json")))
    if not LockState(inputs, target, lock, base).is_fresh or lock is None:
        lock = Resolver(inputs, lock, frozenset(), sources, progress, base).resolve()
    write_folder(fetch_downloads(download_layout(lock), sources, progress), target)


def _probed(path: Path) -> dict[str, object]:
    facts = json.loads(path.read_text().splitlines()[-1])
    return {name: facts[name] for name in BaseContents.model_fields}


if __name__ == "__main__":
    try:
        download_all(Path(sys.argv[1]), Path(sys.argv[2]))
    except KilnError as error:
        sys.exit(redact(str(error)))
