"""Builders that buildx manages, which may be on other machines and see none of this engine's images."""

from __future__ import annotations

import json
import re
import shutil
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import docker

from vllm_kiln.engine.builders import BuildKit, programs_on_path
from vllm_kiln.engine.client import Image
from vllm_kiln.errors import UnavailableError, last_lines
from vllm_kiln.files import file_sha256
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.paths import cache_folder
from vllm_kiln.processes import run_captured
from vllm_kiln.registry.repository import OCI_INDEX, OCI_MANIFEST, OciManifest


@dataclass(frozen=True)
class Buildx:
    program: tuple[str, ...]
    name: str
    is_engines_own: bool

    def builder(self, options: Sequence[str]) -> BuildKit:
        command = (*self.program, "build", f"--builder={self.name}", "--load", *options)
        return BuildKit(command, f"the builder {self.name}")


def find_buildx(name: str) -> Buildx:
    """With no name, the builder that buildx would use."""
    programs = [(path, "buildx") for path in programs_on_path("docker")]
    alone = [(path,) for path in programs_on_path("docker-buildx")]
    program = next((each for each in (*programs, *alone) if run_captured([*each, "version"])[0] == 0), None)
    if program is None:
        raise UnavailableError(
            "--builder, --cache-from and --cache-to need buildx.", "Install the docker-buildx plugin."
        )
    exit_code, output = run_captured([*program, "inspect", *([f"--builder={name}"] if name else [])])
    found = re.search(r"^Name:\s+(\S+)\s+Driver:\s+(\S+)", output, re.MULTILINE)
    if exit_code or not found:
        raise UnavailableError(
            f"buildx cannot use the builder {name or 'in use'}:\n{last_lines(output, 3)}",
            "`docker buildx ls` shows the builders, and `docker buildx create` adds one.",
        )
    return Buildx(program, found[1], found[2] == "docker")


def as_oci_layout(client: docker.DockerClient, image: Image) -> str:
    """Write an image that no registry has where a builder can be sent it, and return it as a build context."""
    layout = cache_folder("layouts") / image.id.removeprefix("sha256:")
    if not layout.exists():
        with scratch_folder() as folder:
            _convert(client, image, folder)
            shutil.move(folder / "layout", layout)
    return (
        f"oci-layout://{layout}@{json.loads((layout / 'index.json').read_bytes())['manifests'][0]['digest']}"
    )


def _convert(client: docker.DockerClient, image: Image, folder: Path) -> None:
    blobs = folder / "layout/blobs/sha256"
    blobs.mkdir(parents=True)
    with (folder / "saved.tar").open("wb") as file:
        file.writelines(client.api.get_image(image.id))
    with tarfile.open(folder / "saved.tar") as saved:

        def store(member: str, media_type: str) -> dict[str, object]:
            with (blobs / "new").open("wb") as target:
                shutil.copyfileobj(cast(IO[bytes], saved.extractfile(member)), target)
            blob = (blobs / "new").rename(blobs / file_sha256(blobs / "new"))
            with blob.open("rb") as start:
                suffix = "+gzip" if start.read(2) == b"\x1f\x8b" else ""
            return {
                "mediaType": media_type + suffix,
                "digest": f"sha256:{blob.name}",
                "size": blob.stat().st_size,
            }

        (listing,) = json.load(cast(IO[bytes], saved.extractfile("manifest.json")))
        manifest = OciManifest.of(
            OCI_MANIFEST,
            config=store(listing["Config"], "application/vnd.oci.image.config.v1+json"),
            layers=[store(layer, "application/vnd.oci.image.layer.v1.tar") for layer in listing["Layers"]],
        )
    (blobs / manifest.digest.removeprefix("sha256:")).write_bytes(manifest.content)
    (folder / "layout/index.json").write_bytes(
        OciManifest.of(OCI_INDEX, manifests=[manifest.descriptor]).content
    )
    (folder / "layout/oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
