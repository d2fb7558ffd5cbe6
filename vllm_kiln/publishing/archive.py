"""An export: the engine's own `docker save` archive, which `docker load` takes, with our files added to it."""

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

from vllm_kiln._util.plugin import flag_value
from vllm_kiln._util.progress import Progress
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.transfers import named
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.evidence.rules import judge
from vllm_kiln.host.wiring import fixed_flags, sees_all_cards
from vllm_kiln.planning.dockerfile import render_template
from vllm_kiln.publishing.gate import Proved, rehearsal_error
from vllm_kiln.publishing.published import EVIDENCE, SBOM, evidence_document, parse_evidence, sbom_image_id
from vllm_kiln.publishing.tags import Tags

CHECKSUMS, ABOUT, FORMAT = "SHA256SUMS", "vllm-kiln.json", 1
BLOCK = 1 << 20
_LONGEST_DOCUMENT = 16 << 20
_GZIP_START = b"\x1f\x8b"
_DAMAGED = "Copy the archive again, or export it again."


def export(engine: Engine, proved: Proved, target: Path) -> str:
    """Return the name that the image has once it is loaded."""
    from vllm_kiln.publishing.sbom import make_sbom  # Its library is slow to import.

    evidence, image, site = proved.evidence, proved.image, engine.site
    version = Tags(evidence.device, evidence.vllm_version).series.removeprefix(f"{evidence.device}-")
    is_gzip = target.name.endswith((".gz", ".tgz"))
    with (
        site.progress.step(f"Write {target}", "export"),
        named(engine, image, f"vllm-kiln/{evidence.device}:{version}-{image.id[7:19]}") as name,
        site.cache.replacing(target) as partial,
        partial.open("wb") as file,
        gzip.GzipFile("", "wb", 3, file) if is_gzip else nullcontext(file) as output,
        tarfile.open(fileobj=output, mode="w|", bufsize=BLOCK) as archive,
    ):
        ours = {
            ABOUT: json.dumps({"format": FORMAT, "image": name}).encode() + b"\n",
            EVIDENCE.file_name: evidence_document(evidence),
            SBOM.file_name: make_sbom(engine, image, proved.manifest),
            "run.sh": run_script(name, proved.manifest).encode(),
        }
        sums = {member: _add(archive, member, content) for member, content in ours.items()}
        chunks = _counted(engine.api.get_image(name, BLOCK), image.size, site.progress)
        sums |= _copy_image(chunks, archive)
        _add(archive, CHECKSUMS, "".join(f"{digest}  {member}\n" for member, digest in sums.items()).encode())
    return name


def _counted(chunks: Iterable[bytes], size: int, progress: Progress) -> Iterator[bytes]:
    done = 0
    for chunk in chunks:
        done += len(chunk)
        progress.moved(done, done / max(size, done))
        yield chunk


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> str:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mtime = len(content), 1_000_000_000
    entry.mode = 0o755 if name.endswith(".sh") else 0o644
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


def _copy_image(chunks: Iterable[bytes], archive: tarfile.TarFile) -> dict[str, str]:
    sums = {}
    with tarfile.open(fileobj=io.BufferedReader(_Chunks(chunks)), mode="r|", bufsize=BLOCK) as saved:
        for member in saved:
            if not member.isfile():
                archive.addfile(member)
                continue
            digest = hashlib.sha256()
            archive.addfile(
                member, io.BufferedReader(_Chunks(hashed_blocks(saved.extractfile(member), digest)))
            )
            sums[member.name] = digest.hexdigest()
    return sums


def run_script(image: str, manifest: Manifest) -> str:
    hardware, serve = manifest.spec.hardware, manifest.spec.serve
    nodes = [] if hardware.privileged else [*([] if hardware.gpus else hardware.card_nodes), *hardware.nodes]
    paths = [
        {
            "pieces": entry.removeprefix("?").split("{n}"),
            "per_card": "{n}" in entry,
            "optional": entry.startswith("?"),
            "is_mount": is_mount,
        }
        for entries, is_mount in ((nodes, False), (hardware.mounts, True))
        for entry in entries
    ]
    port = flag_value(serve.args, "--port") or ""
    values = {
        "image": image,
        "hardware": hardware,
        "paths": paths,
        "sees_all_cards": sees_all_cards(hardware),
        "fixed_flags": fixed_flags(hardware),
        "models_volume": f"kiln-models-{serve.user.partition(':')[0]}",
        "port": int(port) if port.isdecimal() else 8000,
    }
    return render_template("run.sh.j2", **values)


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


def verify_archive(path: Path, progress: Progress) -> Evidence:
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


def _evidence(contents: _Contents, path: Path) -> Evidence:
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
    return judge([evidence]).evidence(str(path)).but(image=image["RepoTags"][0])


def _ids(config: str, documents: Mapping[str, bytes]) -> Iterator[str]:
    """With containerd's store, the engine names an image by a manifest that points to its configuration."""
    yield config
    for entry in json.loads(documents.get("index.json", b"{}")).get("manifests", ()):
        content = documents.get(f"blobs/{entry['digest'].replace(':', '/')}", b"")
        if config.encode() in content:
            yield f"sha256:{hashlib.sha256(content).hexdigest()}"
