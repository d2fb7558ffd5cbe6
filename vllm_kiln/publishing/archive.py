"""An export: the engine's own `docker save` archive, which `docker load` takes, with our files added to it."""

import gzip
import hashlib
import io
import json
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_kiln._util.progress import Progress
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.engine.archives import saved
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.launch import GPU_KIND
from vllm_kiln.engine.transfers import named
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.evidence.rules import judge
from vllm_kiln.host.wiring import container_port, fixed_flags, node_entries, sees_all_cards
from vllm_kiln.oci.tars import BLOCK, Readable, read_entries
from vllm_kiln.planning.dockerfile import render_template
from vllm_kiln.publishing import provenance
from vllm_kiln.publishing.gate import Proved, rehearsal_error
from vllm_kiln.publishing.published import (
    EVIDENCE,
    PROVENANCE,
    SBOM,
    VEX,
    evidence_document,
    parse_evidence,
    sbom_image_id,
)
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.scanning.documents import openvex

CHECKSUMS, ABOUT, FORMAT = "SHA256SUMS", "vllm-kiln.json", 1
_LONGEST_DOCUMENT = 16 << 20
_GZIP_START = b"\x1f\x8b"
_DAMAGED = "Copy the archive again, or export it again."


def export(engine: Engine, proved: Proved, target: Path) -> str:
    """Return the name that the image has once it is loaded."""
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
            SBOM.file_name: proved.sbom,
            PROVENANCE.file_name: proved.provenance(image.id),
            VEX.file_name: openvex(proved.sbom, name, evidence.scan),
            "run.sh": run_script(name, proved.manifest).encode(),
        }
        sums = {member: _add(archive, member, content) for member, content in ours.items() if content}
        sums |= _copy_image(saved(engine, image, name), archive)
        _add(archive, CHECKSUMS, "".join(f"{digest}  {member}\n" for member, digest in sums.items()).encode())
    return name


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> str:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mtime = len(content), 1_000_000_000
    entry.mode = 0o755 if name.endswith(".sh") else 0o644
    archive.addfile(entry, io.BytesIO(content))
    return hashlib.sha256(content).hexdigest()


class _Hashing(io.BufferedIOBase):
    """A stream that hashes all that is read from it."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._digest = stream, hashlib.sha256()

    def read(self, size: int | None = -1) -> bytes:
        block: bytes = self._stream.read(size)
        self._digest.update(block)
        return block

    def finish(self) -> str:
        """Read the rest, and return the hash of the whole."""
        while self.read(BLOCK):
            pass
        return self._digest.hexdigest()


def _copy_image(source: Readable, archive: tarfile.TarFile) -> dict[str, str]:
    sums = {}
    for header, content in read_entries(source):
        stream = _Hashing(content) if content else None
        archive.addfile(header, stream)
        if stream:
            sums[header.name] = stream.finish()
    return sums


def run_script(image: str, manifest: Manifest) -> str:
    hardware, serve = manifest.spec.hardware, manifest.spec.serve
    nodes = [] if hardware.privileged else node_entries(hardware, ["{n}"])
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
    return render_template(
        "run.sh.j2",
        image=image,
        hardware=hardware,
        has_model=bool(manifest.model),
        gpu_kind=GPU_KIND,
        paths=paths,
        sees_all_cards=sees_all_cards(hardware),
        fixed_flags=fixed_flags(hardware),
        models_volume=f"kiln-models-{serve.user.partition(':')[0]}",
        port=container_port(serve.args),
        reports_usage=manifest.spec.env.get("VLLM_NO_USAGE_STATS", "1") != "1",
    )


@dataclass
class _Contents:
    sums: dict[str, str] = field(default_factory=dict)
    unpacked_sums: dict[str, str] = field(default_factory=dict)
    """Of a compressed layer, as the image's configuration names it."""
    documents: dict[str, bytes] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)

    def add_file(self, name: str, stream: Any, size: int) -> None:
        self.documents[name] = b""
        if size <= _LONGEST_DOCUMENT and not name.endswith(".tar"):
            self.documents[name] = stream.read()
            stream = io.BufferedReader(io.BytesIO(self.documents[name]))
        packed = _Hashing(stream)
        unpacked_sum = _unpacked_sum(packed) if stream.peek().startswith(_GZIP_START) else packed.finish()
        self.sums[name], self.unpacked_sums[name] = packed.finish(), unpacked_sum


def _unpacked_sum(packed: _Hashing) -> str:
    try:
        return _Hashing(gzip.GzipFile(fileobj=packed, mode="rb")).finish()
    except (gzip.BadGzipFile, EOFError):
        return ""  # It matches no layer, so the checks that follow name the damage.


def verify_archive(path: Path, progress: Progress) -> Evidence:
    """Read it once, and unpack nothing."""
    try:
        with progress.step(f"Read {path}", "verify"):
            contents = _read(path)
        _check_sums(contents, path)
        return _checked_evidence(contents, path)
    except (tarfile.TarError, EOFError, zlib.error, KeyError, TypeError, ValueError) as error:
        problem = f"{path} is damaged, or is no archive that `export` wrote: {error}"
        raise PublishError(problem, _DAMAGED) from None


def _read(path: Path) -> _Contents:
    contents = _Contents()
    with tarfile.open(path, mode="r|*", bufsize=BLOCK) as archive:
        for member in archive:
            name = posixpath.normpath(member.name)
            if name in contents.sums or name in contents.links:
                raise ValueError(f"it holds {name} twice")
            if member.isfile():
                contents.add_file(name, archive.extractfile(member), member.size)
            elif not member.isdir():  # The engine writes a repeated layer as a link.
                target = posixpath.join(posixpath.dirname(name), member.linkname)
                contents.links[name] = posixpath.normpath(target)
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


def _checked_evidence(contents: _Contents, path: Path) -> Evidence:
    documents = contents.documents
    (image,) = json.loads(documents["manifest.json"])
    layers = [f"sha256:{contents.unpacked_sums[contents.links.get(name, name)]}" for name in image["Layers"]]
    if layers != json.loads(documents[image["Config"]])["rootfs"]["diff_ids"]:
        raise PublishError(f"The layers in {path} are not those of its image.", _DAMAGED)
    ids = set(_image_ids(f"sha256:{contents.sums[image['Config']]}", documents))
    evidence = parse_evidence(documents[EVIDENCE.file_name], f"of {path}")
    if not {evidence.id, sbom_image_id(documents[SBOM.file_name])} <= ids:
        raise PublishError(f"The evidence or the SBOM in {path} is about another image.", _DAMAGED)
    if evidence.has_provenance:
        labels = json.loads(documents[image["Config"]])["config"]["Labels"]
        provenance.check(documents[PROVENANCE.file_name], ids, labels, str(path))
    if evidence.rehearsal:
        raise rehearsal_error(str(path))
    return judge([evidence]).evidence(str(path)).but(image=image["RepoTags"][0])


def _image_ids(config: str, documents: Mapping[str, bytes]) -> Iterator[str]:
    """With containerd's store, the engine names an image by a manifest that points to its configuration."""
    yield config
    for entry in json.loads(documents.get("index.json", b"{}")).get("manifests", ()):
        content = documents.get(f"blobs/{entry['digest'].replace(':', '/')}", b"")
        if config.encode() in content:
            yield f"sha256:{hashlib.sha256(content).hexdigest()}"
