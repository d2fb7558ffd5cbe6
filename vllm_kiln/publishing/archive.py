"""An export: the engine's own `docker save` archive, which `docker load` takes, with our files added to it."""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import docker

from vllm_kiln.engine.pushing import named
from vllm_kiln.files import replacing
from vllm_kiln.progress import Progress
from vllm_kiln.publishing.gate import Proved
from vllm_kiln.publishing.published import EVIDENCE, SBOM, evidence_document
from vllm_kiln.publishing.run_script import run_script
from vllm_kiln.publishing.sbom import make_sbom
from vllm_kiln.publishing.tags import Tags

CHECKSUMS, ABOUT, FORMAT = "SHA256SUMS", "vllm-kiln.json", 1
BLOCK = 1 << 20


def export(client: docker.DockerClient, proved: Proved, target: Path, progress: Progress) -> str:
    """Return the name that the image has once it is loaded."""
    evidence = proved.evidence
    version = Tags(evidence.device, evidence.vllm_version).series.removeprefix(f"{evidence.device}-")
    with (
        progress.step(f"Write {target}", "export"),
        named(
            client, proved.image, f"vllm-kiln/{evidence.device}", f"{version}-{proved.image.id[7:19]}"
        ) as name,
        replacing(target) as partial,
        partial.open("wb") as file,
        gzip.GzipFile("", "wb", 3, file)
        if target.name.endswith((".gz", ".tgz"))
        else nullcontext(file) as output,
        tarfile.open(fileobj=output, mode="w|", bufsize=BLOCK) as archive,
    ):
        ours = {
            ABOUT: json.dumps({"format": FORMAT, "image": name}).encode() + b"\n",
            EVIDENCE.file_name: evidence_document(evidence),
            SBOM.file_name: make_sbom(client, proved.image, proved.manifest),
            "run.sh": run_script(name, proved.manifest).encode(),
        }
        sums = {member: _add(archive, member, content) for member, content in ours.items()}
        sums |= _copy_image(client.api.get_image(name, BLOCK), archive, progress)
        _add(archive, CHECKSUMS, "".join(f"{digest}  {member}\n" for member, digest in sums.items()).encode())
    return name


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> str:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode, entry.mtime = (
        len(content),
        0o755 if name.endswith(".sh") else 0o644,
        1_000_000_000,
    )
    archive.addfile(entry, io.BytesIO(content))
    return hashlib.sha256(content).hexdigest()


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._rest = iter(chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def hashed_blocks(stream: IO[bytes] | None, digest: Any) -> Iterator[bytes]:
    while stream and (block := stream.read(BLOCK)):
        digest.update(block)
        yield block


def _copy_image(chunks: Iterable[bytes], archive: tarfile.TarFile, progress: Progress) -> dict[str, str]:
    sums = {}
    with tarfile.open(fileobj=io.BufferedReader(_Chunks(chunks)), mode="r|", bufsize=BLOCK) as saved:
        for member in saved:
            progress.activity(f"{member.offset / 1e6:.0f} MB written")
            if not member.isfile():
                archive.addfile(member)
                continue
            digest = hashlib.sha256()
            archive.addfile(
                member, io.BufferedReader(_Chunks(hashed_blocks(saved.extractfile(member), digest)))
            )
            sums[member.name] = digest.hexdigest()
    return sums
