"""Read the packages that a local image has installed."""

from __future__ import annotations

import json
from pathlib import Path

import docker

from vllm_kiln.engine.client import Image, connect
from vllm_kiln.engine.containers import Deadline, Launch, created
from vllm_kiln.engine.pulling import local_image
from vllm_kiln.errors import UnavailableError, last_lines
from vllm_kiln.files import value_sha256
from vllm_kiln.patching.releases import Release
from vllm_kiln.patching.unpacking import filling, releases_folder, unpack
from vllm_kiln.progress import Progress
from vllm_kiln.site.settings import Site

_SCRIPT = Path(__file__).with_name("pack_installed.py")
_ARCHIVE = "/tmp/kiln-packages.tar"
_SECONDS = 600


def installed_packages(
    reference: str, packages: set[str], site: Site, progress: Progress
) -> dict[str, Release]:
    """Those of `packages` that the image has."""
    client = connect()
    image = local_image(client, reference, site)
    if image is None:
        raise UnavailableError(f"The image {reference} is not on this engine.", "Load or pull it first.")
    script = _SCRIPT.read_text(encoding="utf-8")
    folder = releases_folder("images") / value_sha256([image.id, sorted(packages), script])[:32]
    if not folder.is_dir():
        with progress.step(f"Read {reference}", "download"), filling(folder) as partial:
            archive = partial / "packages.tar"
            versions = _pack(client, image, ["-c", script, _ARCHIVE, *sorted(packages)], archive)
            unpack(archive, packages, partial)
            archive.unlink()
            (partial / "versions.json").write_text(json.dumps(versions), encoding="utf-8")
    versions = json.loads((folder / "versions.json").read_bytes())
    return {name: Release(version, folder / name) for name, version in versions.items()}


def _pack(client: docker.DockerClient, image: Image, arguments: list[str], archive: Path) -> dict[str, str]:
    """An image may have two Pythons. The one with more of the packages is the one that serves."""
    answers, problem = [], ""
    for python in ("python", "python3"):
        with created(client, Launch(image.id, "read", arguments, entrypoint=python)) as container:
            if (reason := container.start()) or container.wait(Deadline(_SECONDS)) != 0:
                problem = reason or container.logs() or f"no answer in {_SECONDS} s"
                continue
            versions: dict[str, str] = json.loads(container.logs(stderr=False).splitlines()[-1])
            answers.append((versions, container.read_file(_ARCHIVE) or b""))
        if "vllm" in versions:
            break
    if not answers:
        raise UnavailableError(
            f"The packages of {image.reference} cannot be read:\n{last_lines(problem, 5)}",
            "It needs `python` or `python3` on its PATH, and a platform that this engine can run.",
        )
    versions, data = max(answers, key=lambda answer: len(answer[0]))
    archive.write_bytes(data)
    return versions
