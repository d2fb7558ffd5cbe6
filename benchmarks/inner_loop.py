"""From saving a patch, or a file of a vLLM tree, to a restarted server."""

from __future__ import annotations

import json
import re
import socket
import statistics
import tarfile
import time
import uuid
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from benchmarks.contenders import OS_IMAGE, Figures, Pair
from benchmarks.serving import ARGUMENTS
from vllm_kiln._util import paths
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.locking.lock_file import read_lock
from vllm_kiln.planning.context import write_folder


def restarts(pair: Pair) -> Figures:
    module = _add_tree_device(pair)

    def edit_tree() -> None:
        with module.open("a") as source:
            source.write(f"# {uuid.uuid4().hex}\n")

    return {
        "patch_restart": _restarts(pair, "bench", pair.edit_patch),
        "tree_restart": _restarts(pair, "bench-tree", edit_tree),
    }


def _add_tree_device(pair: Pair) -> Path:
    """Return a module of its tree, which is the source of `cpu`'s release."""
    folder = pair.folder / "images/bench-tree"
    source = read_lock(paths.BUILT_IN_DEVICES / "cpu/linux-amd64.lock").vllm
    assert source is not None
    tree = f"vllm-{source.version}"
    device = f'extends = "cpu"\nbase.os_image = "{OS_IMAGE}"\nvllm.source.path = "{tree}"\n'
    write_folder({"device.toml": device.encode()}, folder)
    packages = Packages(pair.site)
    packages.fetch([source])
    with tarfile.open(packages.path(source.sha256)) as archive:
        archive.extractall(folder, filter="data")
    return folder / tree / "vllm/sampling_params.py"


def _restarts(pair: Pair, device: str, edit: Callable[[], None]) -> Figures:
    """`added` is the time before the new container starts. The rest is the server's own start."""
    model = fetch_model(Catalog().load("cpu").spec.smoke.model, pair.site).folder
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ("--images", pair.folder / "images", "--device", device, "--model", model, "--port", port)
    container = ""
    rounds = []
    try:
        for _ in range(pair.rounds + 1):
            edit()
            saved = time.time()
            printed = pair.kiln("serve", *options, "--build", "--", *ARGUMENTS)
            ready = time.time()
            container = re.findall(r"stop (\S+)", printed)[0]
            started = json.loads(pair.docker("inspect", container))[0]["State"]["StartedAt"]
            added = datetime.fromisoformat(f"{started[:23]}+00:00").timestamp() - saved
            rounds.append({"total": ready - saved, "added": added})
    finally:
        if container:
            pair.docker("rm", "--force", container)
            pair.docker("volume", "rm", f"kiln-{device}-cache-10001")
    restarted = rounds[1:]  # The first builds the whole image, and has no server to replace.
    return {key: round(statistics.median(times[key] for times in restarted), 1) for key in ("total", "added")}
