"""Check an exported archive against its checksums and its evidence."""

from __future__ import annotations

import hashlib
import json
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from vllm_kiln.errors import PublishError
from vllm_kiln.evidence import ImageEvidence
from vllm_kiln.evidence_rules import judge
from vllm_kiln.progress import Progress
from vllm_kiln.publishing.archive import ABOUT, BLOCK, CHECKSUMS, FORMAT, hashed_blocks
from vllm_kiln.publishing.gate import rehearsal_error
from vllm_kiln.publishing.published import EVIDENCE, SBOM, parse_evidence, sbom_image_id

_LONGEST_DOCUMENT = 16 << 20
_GZIP_START = b"\x1f\x8b"
_DAMAGED = "Copy the archive again, or export it again."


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
        for block in hashed_blocks(stream, digest):
            is_gzip = block.startswith(_GZIP_START) if is_gzip is None else is_gzip
            kept += [block] if size <= _LONGEST_DOCUMENT and not name.endswith(".tar") else []
            while is_gzip and block:
                unpacked.update(inflater.decompress(block, BLOCK))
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
    with closing(tarfile.open(path, mode="r|*", bufsize=BLOCK)) as archive:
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
    if json.loads(contents.documents[ABOUT])["format"] != FORMAT:
        raise PublishError(f"{path} was written by a newer vllm-kiln.", "Upgrade vllm-kiln.")


def _evidence(contents: _Contents, path: Path) -> ImageEvidence:
    documents = contents.documents
    (image,) = json.loads(documents["manifest.json"])
    layers = [f"sha256:{contents.unpacked_sums[contents.links.get(name, name)]}" for name in image["Layers"]]
    if layers != json.loads(documents[image["Config"]])["rootfs"]["diff_ids"]:
        raise PublishError(f"The layers in {path} are not those of its image.", _DAMAGED)
    ids = set(_ids(f"sha256:{contents.sums[image['Config']]}", documents))
    evidence = parse_evidence(documents[EVIDENCE.file_name], f"of {path}")
    if not {evidence.id, sbom_image_id(documents[SBOM.file_name])} <= ids:
        raise PublishError(f"The evidence or the SBOM in {path} is about another image.", _DAMAGED)
    if evidence.rehearsal:
        raise rehearsal_error(str(path))
    return judge([evidence]).evidence(str(path)).model_copy(update={"image": image["RepoTags"][0]})


def _ids(config: str, documents: Mapping[str, bytes]) -> Iterator[str]:
    """With containerd's store, the engine names an image by a manifest that points to its configuration."""
    yield config
    for entry in json.loads(documents.get("index.json", b"{}")).get("manifests", ()):
        content = documents.get(f"blobs/{entry['digest'].replace(':', '/')}", b"")
        if config.encode() in content:
            yield f"sha256:{hashlib.sha256(content).hexdigest()}"
