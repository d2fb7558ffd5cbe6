"""Make a small layer in a container, and append it to an image with `docker load`.

On fuse-overlayfs the engine finds a layer's changes by comparing every file of two images, however few changed.
"""

from __future__ import annotations

import hashlib
import io
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

import docker

from vllm_kiln.engine.client import Image
from vllm_kiln.engine.containers import Deadline, Launch, created
from vllm_kiln.paths import IN_IMAGE_SCRIPTS
from vllm_kiln.progress import StepLog
from vllm_kiln.rendering.context import Content, write_tar

_WORK = "kiln-layer"
_LONGEST_STEP_SECONDS = 1800
_MAKES_NO_LAYER = re.compile(r"(.*#\(nop\) +)?(?!RUN|ADD|COPY|WORKDIR)[A-Z]+ ")


class StepFailedError(Exception):
    """The step's own words are in its log."""


def compares_slowly(client: docker.DockerClient) -> bool:
    info = client.info()
    # containerd's store wants every layer in an archive, also those that it holds.
    return info["Driver"] == "fuse-overlayfs" and "containerd" not in str(info.get("DriverStatus"))


def packed_changes(
    client: docker.DockerClient,
    image: Image,
    files: Mapping[str, Content],
    command: Sequence[str],
    log: StepLog,
) -> bytes | None:
    """Run the command as root, offline, with `files` in place. None means that its writes could not be seen."""
    scripts = {f"{_WORK}/{name}": IN_IMAGE_SCRIPTS / name for name in ("pack_writes.py", "note_writes.py")}
    launch = Launch(image.id, "layer", ["-B", f"/{_WORK}/pack_writes.py", *command], "python", user="0:0")
    with created(client, launch) as container:
        client.api.put_archive(container.name, "/", _tar({**files, **scripts}))
        if container.start():
            return None
        exit_code = container.wait(Deadline(_LONGEST_STEP_SECONDS))
        log.write(container.logs())
        if exit_code != 0:
            raise StepFailedError
        return container.read_file(f"/{_WORK}/layer.tar")


def append_layer(client: docker.DockerClient, image: Image, layer: bytes, made_by: str, tag: str) -> bool:
    """The archive names the layers beneath and leaves them out, as the engine reads only those that it lacks."""
    found = client.api.inspect_image(image.id)
    beneath, now = found["RootFS"]["Layers"], datetime.now(timezone.utc).isoformat()
    config = {
        **{key.lower(): found[key] for key in ("Architecture", "Os", "Variant", "Config") if found.get(key)},
        "created": now,
        "rootfs": {"type": "layers", "diff_ids": [*beneath, f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
        "history": [
            *stored_history(client.api.history(image.id), len(beneath)),
            {"created": now, "created_by": made_by},
        ],
    }
    entry = {"Config": "config.json", "RepoTags": [tag], "Layers": [*["held"] * len(beneath), "layer.tar"]}
    documents = {"manifest.json": [entry], "config.json": config}
    archive = _tar({"layer.tar": layer, **{name: json.dumps(it).encode() for name, it in documents.items()}})
    return not [event for event in client.api.load_image(archive) if "error" in event]


def stored_history(shown: Sequence[Mapping[str, Any]], layers: int) -> list[dict[str, Any]]:
    """The engine shows sizes, and not which entries made a layer; but their number must be that of the layers."""
    entries = list(reversed(shown))
    likeliest_first = sorted(
        range(len(entries)),
        key=lambda n: (not entries[n]["Size"], bool(_MAKES_NO_LAYER.match(entries[n]["CreatedBy"]))),
    )
    with_layer = set(likeliest_first[:layers])
    history = [
        {
            "created": datetime.fromtimestamp(max(0, entry["Created"]), timezone.utc).isoformat(),
            "created_by": entry["CreatedBy"],
            "comment": entry["Comment"],
            "empty_layer": number not in with_layer,
        }
        for number, entry in enumerate(entries)
    ]
    return history + [{"created": "1970-01-01T00:00:00Z"}] * (layers - len(entries))


def _tar(files: Mapping[str, Content]) -> bytes:
    write_tar(files, stream := io.BytesIO())
    return stream.getvalue()
