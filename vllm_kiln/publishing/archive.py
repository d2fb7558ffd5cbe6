"""An export: the engine's own `docker save` archive, which `docker load` takes, with our files added to it."""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import posixpath
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import docker

from vllm_kiln.engine.pushing import named
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence import ImageEvidence
from vllm_kiln.files import replacing
from vllm_kiln.progress import Progress
from vllm_kiln.publishing.gate import Proved, refuse_unproved
from vllm_kiln.publishing.published import EVIDENCE, SBOM, evidence_document, parse_evidence, sbom_image_id
from vllm_kiln.publishing.run_script import run_script
from vllm_kiln.publishing.sbom import make_sbom
from vllm_kiln.publishing.tags import Tags

CHECKSUMS, _ABOUT, _FORMAT = "SHA256SUMS", "vllm-kiln.json", 1
_BLOCK = 1 << 20
_LONGEST_DOCUMENT = 16 << 20
_GZIP_START = b"\x1f\x8b"
_DAMAGED = "Copy the archive again, or export it again."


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
        tarfile.open(fileobj=output, mode="w|", bufsize=_BLOCK) as archive,
    ):
        ours = {
            _ABOUT: json.dumps({"format": _FORMAT, "image": name}).encode() + b"\n",
            EVIDENCE.file_name: evidence_document(evidence),
            SBOM.file_name: make_sbom(client, proved.image, proved.manifest),
            "run.sh": run_script(name, proved.manifest).encode(),
        }
        sums = {member: _add(archive, member, content) for member, content in ours.items()}
        sums |= _copy_image(client.api.get_image(name, _BLOCK), archive, progress)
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


def _hashed_blocks(stream: IO[bytes] | None, digest: Any) -> Iterator[bytes]:
    while stream and (block := stream.read(_BLOCK)):
        digest.update(block)
        yield block


def _copy_image(chunks: Iterable[bytes], archive: tarfile.TarFile, progress: Progress) -> dict[str, str]:
    sums = {}
    with tarfile.open(fileobj=io.BufferedReader(_Chunks(chunks)), mode="r|", bufsize=_BLOCK) as saved:
        for member in saved:
            progress.activity(f"{member.offset / 1e6:.0f} MB written")
            if not member.isfile():
                archive.addfile(member)
                continue
            digest = hashlib.sha256()
            archive.addfile(
                member, io.BufferedReader(_Chunks(_hashed_blocks(saved.extractfile(member), digest)))
            )
            sums[member.name] = digest.hexdigest()
    return sums


@dataclass
class _Contents:
    sums: dict[str, str] = field(default_factory=dict)
    unpacked_sums: dict[str, str] = field(default_factory=dict)
    """Of a compressed layer, as the image's configuration names it."""
    documents: dict[str, bytes] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)

    def take(self, name: str, stream: IO[bytes] | None, size: int) -> None:
        digest, unpacked, inflater = hashlib.sha256(), hashlib.sha256(), zlib.decompressobj(wbits=31)
        kept, is_gzip = [], None
        for block in _hashed_blocks(stream, digest):
            is_gzip = block.startswith(_GZIP_START) if is_gzip is None else is_gzip
            kept += [block] if size <= _LONGEST_DOCUMENT and not name.endswith(".tar") else []
            while is_gzip and block:
                unpacked.update(inflater.decompress(block, _BLOCK))
                block = inflater.unconsumed_tail
        unpacked.update(inflater.flush())
        self.sums[name], self.documents[name] = digest.hexdigest(), b"".join(kept)
        self.unpacked_sums[name] = (unpacked if is_gzip else digest).hexdigest()


def verify_archive(path: Path, progress: Progress) -> ImageEvidence:
    """Read it once, and unpack nothing."""
    try:
        with progress.step(f"Read {path}", "verify"):
            contents = _read(path)
        _check_sums(contents, path)
        return _evidence(contents, path)
    except (tarfile.TarError, EOFError, zlib.error, KeyError, TypeError, ValueError) as error:
        raise PublishError(
            f"{path} is damaged, or is no archive that `export` wrote: {error}", _DAMAGED
        ) from None


def _read(path: Path) -> _Contents:
    contents = _Contents()
    with closing(tarfile.open(path, mode="r|*", bufsize=_BLOCK)) as archive:
        for member in archive:
            name = posixpath.normpath(member.name)
            if name in contents.sums or name in contents.links:
                raise ValueError(f"it holds {name} twice")
            if member.isfile():
                contents.take(name, archive.extractfile(member), member.size)
            elif not member.isdir():  # The engine writes a repeated layer as a link.
                contents.links[name] = posixpath.normpath(
                    posixpath.join(posixpath.dirname(name), member.linkname)
                )
    return contents


def _check_sums(contents: _Contents, path: Path) -> None:
    if CHECKSUMS not in contents.documents:
        raise ValueError(f"it holds no {CHECKSUMS}")
    listed = {line[66:]: line[:64] for line in contents.documents[CHECKSUMS].decode().splitlines()}
    actual = {name: digest for name, digest in contents.sums.items() if name != CHECKSUMS}
    if wrong := sorted({name for name, _ in listed.items() ^ actual.items()}):
        raise PublishError(f"These files of {path} do not match {CHECKSUMS}: {', '.join(wrong)}.", _DAMAGED)
    if json.loads(contents.documents[_ABOUT])["format"] != _FORMAT:
        raise PublishError(f"{path} was written by a newer vllm-kiln.", "Upgrade vllm-kiln.")


def _evidence(contents: _Contents, path: Path) -> ImageEvidence:
    documents = contents.documents
    (image,) = json.loads(documents["manifest.json"])
    layers = [f"sha256:{contents.unpacked_sums[contents.links.get(name, name)]}" for name in image["Layers"]]
    if layers != json.loads(documents[image["Config"]])["rootfs"]["diff_ids"]:
        raise PublishError(f"The layers in {path} are not those of its image.", _DAMAGED)
    ids = set(_ids(f"sha256:{contents.sums[image['Config']]}", documents))
    evidence = parse_evidence(documents[EVIDENCE.file_name], str(path))
    if not {evidence.id, sbom_image_id(documents[SBOM.file_name], str(path))} <= ids:
        raise PublishError(f"The evidence or the SBOM in {path} is about another image.", _DAMAGED)
    refuse_unproved(evidence, str(path))
    return evidence.model_copy(update={"image": image["RepoTags"][0]})


def _ids(config: str, documents: Mapping[str, bytes]) -> Iterator[str]:
    """With containerd's store, the engine names an image by a manifest that points to its configuration."""
    yield config
    for entry in json.loads(documents.get("index.json", b"{}")).get("manifests", ()):
        content = documents.get(f"blobs/{entry['digest'].replace(':', '/')}", b"")
        if config.encode() in content:
            yield f"sha256:{hashlib.sha256(content).hexdigest()}"
