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
from itertools import chain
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
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.host.volumes import COMPILE_CACHE_FOLDER, MODELS_FOLDER, compile_cache_volume, models_volume
from vllm_kiln.host.wiring import container_port, fixed_flags, node_entries, sees_all_cards
from vllm_kiln.oci.tars import (
    BLOCK,
    Entry,
    Readable,
    as_file,
    blocks_of,
    file_header,
    read_entries,
    tar_stream,
)
from vllm_kiln.planning.dockerfile import render_template
from vllm_kiln.publishing import provenance
from vllm_kiln.publishing.documents import (
    EVIDENCE,
    PROVENANCE,
    SBOM,
    VEX,
    evidence_document,
    parse_evidence,
    sbom_image_id,
)
from vllm_kiln.publishing.gate import Proved
from vllm_kiln.publishing.refusals import rehearsal_error
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.scanning.documents import openvex

CHECKSUMS = "SHA256SUMS"
ABOUT = "vllm-kiln.json"
FORMAT = 1
_LONGEST_DOCUMENT = 16 << 20
_GZIP_START = b"\x1f\x8b"
_DAMAGED = "Copy the archive again, or export it again."


def export(engine: Engine, proved: Proved, target: Path) -> str:
    """Return the name that the image has once it is loaded."""
    evidence = proved.evidence
    image = proved.image
    site = engine.site
    version = Tags(evidence.device, evidence.labelled_vllm).series.removeprefix(f"{evidence.device}-")
    is_gzip = target.name.endswith((".gz", ".tgz"))
    with (
        site.progress.step(f"Write {target}", "export"),
        named(engine, image, f"vllm-kiln/{evidence.device}:{version}-{image.id[7:19]}") as name,
        site.cache.replacing(target) as partial,
        partial.open("wb") as file,
        gzip.GzipFile("", "wb", 3, file) if is_gzip else nullcontext(file) as output,
    ):
        documents = _documents_for(proved, name)
        entries = _archive_entries(documents, saved(engine, image, name))
        for block in tar_stream(entries):
            output.write(block)
    return name


def _documents_for(proved: Proved, image_name: str) -> dict[str, bytes]:
    documents = {
        ABOUT: json.dumps({"format": FORMAT, "image": image_name}).encode() + b"\n",
        EVIDENCE.file_name: evidence_document(proved.evidence),
        SBOM.file_name: proved.sbom,
        PROVENANCE.file_name: proved.provenance(proved.image.id),
    }
    vex = openvex(proved.sbom, image_name, proved.evidence.scan)
    if vex:
        documents[VEX.file_name] = vex
    documents["run.sh"] = run_script(image_name, proved.manifest).encode()
    return documents


def _archive_entries(documents: Mapping[str, bytes], saved_image: Readable) -> Iterator[Entry]:
    """Our documents, then the image's files, and last the checksums of both."""
    sums = {}
    for name, document in documents.items():
        yield _document_entry(name, document)
        sums[name] = hashlib.sha256(document).hexdigest()
    for header, content in read_entries(saved_image):
        if content is None:
            yield header, None
        else:
            hashing = _Hashing(content)
            yield header, hashing
            sums[header.name] = hashing.finish()
    lines = [f"{digest}  {name}\n" for name, digest in sums.items()]
    yield _document_entry(CHECKSUMS, "".join(lines).encode())


def _document_entry(name: str, content: bytes) -> Entry:
    mode = 0o755 if name.endswith(".sh") else 0o644
    return file_header(name, len(content), mode), io.BytesIO(content)


class _Hashing(io.BufferedIOBase):
    """A stream that hashes all that is read from it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._digest = hashlib.sha256()

    def read(self, size: int | None = -1) -> bytes:
        block: bytes = self._stream.read(size)
        self._digest.update(block)
        return block

    def finish(self) -> str:
        """Read the rest, and return the hash of the whole."""
        while self.read(BLOCK):
            pass
        return self._digest.hexdigest()


def _host_paths(hardware: Hardware) -> list[dict[str, Any]]:
    """The nodes and mounts, as the template of run.sh takes them."""
    nodes = [] if hardware.privileged else node_entries(hardware, ["{n}"])
    paths = [_host_path(entry, is_mount=False) for entry in nodes]
    paths += [_host_path(entry, is_mount=True) for entry in hardware.mounts]
    return paths


def _host_path(entry: str, *, is_mount: bool) -> dict[str, Any]:
    return {
        "pieces": entry.removeprefix("?").split("{n}"),
        "per_card": "{n}" in entry,
        "optional": entry.startswith("?"),
        "is_mount": is_mount,
    }


def run_script(image: str, manifest: Manifest) -> str:
    hardware = manifest.spec.hardware
    serve = manifest.spec.serve
    return render_template(
        "run.sh.j2",
        image=image,
        hardware=hardware,
        has_model=bool(manifest.model),
        gpu_kind=GPU_KIND,
        paths=_host_paths(hardware),
        sees_all_cards=sees_all_cards(hardware),
        fixed_flags=fixed_flags(hardware),
        models_volume=f"{models_volume(serve.user)}:{MODELS_FOLDER}",
        cache_volume=f"{compile_cache_volume(f'vllm-kiln/{manifest.device}', serve.user)}:{COMPILE_CACHE_FOLDER}",
        compiles=not serve.portable,
        port=container_port(manifest.default_arguments),
        reports_usage=manifest.spec.env.get("VLLM_NO_USAGE_STATS", "1") != "1",
    )


@dataclass
class _Contents:
    sums: dict[str, str] = field(default_factory=dict)
    unpacked_sums: dict[str, str] = field(default_factory=dict)
    """The image's configuration names a layer by its hash without compression."""
    documents: dict[str, bytes] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)

    def add_file(self, name: str, content: Readable, size: int) -> None:
        """Hash the file. Keep its content too, unless it is a layer."""
        is_document = size <= _LONGEST_DOCUMENT and not name.endswith(".tar")
        start = content.read(size if is_document else BLOCK)
        self.documents[name] = start if is_document else b""
        packed = _Hashing(as_file(chain([start], blocks_of(content))))
        if start.startswith(_GZIP_START):
            self.unpacked_sums[name] = _unpacked_sum(packed)
        else:
            self.unpacked_sums[name] = packed.finish()
        self.sums[name] = packed.finish()


def _unpacked_sum(packed: _Hashing) -> str:
    try:
        return _Hashing(gzip.GzipFile(fileobj=packed, mode="rb")).finish()
    except (gzip.BadGzipFile, EOFError):
        return ""  # It matches no layer, so the checks that follow name the damage.


def verify_archive(path: Path, progress: Progress) -> Evidence:
    """Check an exported archive in one pass, without unpacking it."""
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
    with path.open("rb") as file:
        for member, content in read_entries(file):
            name = posixpath.normpath(member.name)
            if name in contents.sums or name in contents.links:
                raise ValueError(f"it contains {name} twice")
            if content is not None:
                contents.add_file(name, content, member.size)
            elif not member.isdir():  # The engine writes a repeated layer as a link.
                target = posixpath.join(posixpath.dirname(name), member.linkname)
                contents.links[name] = posixpath.normpath(target)
    return contents


def _check_sums(contents: _Contents, path: Path) -> None:
    if CHECKSUMS not in contents.documents:
        raise ValueError(f"it contains no {CHECKSUMS}")
    listed = {line[66:]: line[:64] for line in contents.documents[CHECKSUMS].decode().splitlines()}
    actual = {name: digest for name, digest in contents.sums.items() if name != CHECKSUMS}
    wrong = sorted({name for name, _ in listed.items() ^ actual.items()})
    if wrong:
        raise PublishError(f"These files of {path} do not match {CHECKSUMS}: {', '.join(wrong)}.", _DAMAGED)
    if json.loads(contents.documents[ABOUT])["format"] != FORMAT:
        raise PublishError(f"{path} was written by a newer vllm-kiln.", "Upgrade vllm-kiln.")


def _checked_evidence(contents: _Contents, path: Path) -> Evidence:
    documents = contents.documents
    (image,) = json.loads(documents["manifest.json"])
    layers = [f"sha256:{contents.unpacked_sums[contents.links.get(name, name)]}" for name in image["Layers"]]
    config = json.loads(documents[image["Config"]])
    if layers != config["rootfs"]["diff_ids"]:
        raise PublishError(f"The layers in {path} are not those of its image.", _DAMAGED)
    ids = set(_image_ids(f"sha256:{contents.sums[image['Config']]}", documents))
    evidence = parse_evidence(documents[EVIDENCE.file_name], f"of {path}")
    if not {evidence.id, sbom_image_id(documents[SBOM.file_name])} <= ids:
        raise PublishError(f"The evidence or the SBOM in {path} is about another image.", _DAMAGED)
    if evidence.has_provenance:
        labels = config["config"]["Labels"]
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
