"""The two forms in which a registry stores a document about an image.

The first is an OCI 1.1 artifact. Where that is refused, the document is the one file of a plain Docker image, which
every registry takes and every scanner can open. Its labels then say what the artifact's manifest would.
"""

import gzip
import io
import json
import tarfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_kiln.errors import PublishError
from vllm_kiln.oci.manifests import DOCKER_MANIFEST, OCI_MANIFEST, OciManifest, descriptor_of, digest_of
from vllm_kiln.oci.tars import file_header, tar_stream
from vllm_kiln.registry import limits
from vllm_kiln.registry.repository import Repository

EMPTY_CONFIG = "application/vnd.oci.empty.v1+json"
_EMPTY = b"{}"
_TYPE_LABEL = "io.vllm-kiln.artifact-type"
_SUBJECT_LABEL = "io.vllm-kiln.subject"


@dataclass(frozen=True)
class Kind:
    media_type: str
    file_name: str
    annotations: Mapping[str, str] = field(default_factory=dict, compare=False)
    """What other programs look for on the artifact."""


def put_artifact(
    repository: Repository, subject: OciManifest, kind: Kind, content: bytes, created: str
) -> OciManifest:
    title = {"annotations": {"org.opencontainers.image.title": kind.file_name}}
    artifact = OciManifest.of(
        OCI_MANIFEST,
        artifactType=kind.media_type,
        config=descriptor_of(EMPTY_CONFIG, _EMPTY),
        layers=[descriptor_of(kind.media_type, content) | title],
        subject=subject.descriptor,
        annotations={"org.opencontainers.image.created": created, **kind.annotations},
    )
    repository.put_blob(_EMPTY)
    repository.put_blob(content)
    repository.put(artifact)
    return artifact


def upload_as_image(
    repository: Repository, subject: OciManifest, kind: Kind, content: bytes, created: str
) -> OciManifest:
    """Upload its blobs. The manifest is left to the caller, since only a tag makes it found."""
    labels = {_TYPE_LABEL: kind.media_type, _SUBJECT_LABEL: subject.digest}
    return _upload_file(repository, kind.file_name, content, labels, created)


def upload_note(repository: Repository, text: str) -> OciManifest:
    """The same for an image that is about no other."""
    return _upload_file(repository, "note.txt", text.encode(), {}, "1970-01-01T00:00:00Z")


def _upload_file(
    repository: Repository, name: str, content: bytes, labels: Mapping[str, str], created: str
) -> OciManifest:
    archive = _tar_of(name, content)
    packed = io.BytesIO()
    with gzip.GzipFile("", "wb", fileobj=packed, mtime=0) as packer:
        packer.write(archive)
    settings = {
        "created": created,
        "os": "unknown",
        "architecture": "unknown",
        "config": {"Labels": labels},
        "rootfs": {"type": "layers", "diff_ids": [digest_of(archive)]},
        "history": [{"created": created, "created_by": "vllm-kiln"}],
    }
    config = json.dumps(settings).encode()
    layer = packed.getvalue()
    repository.put_blob(config)
    repository.put_blob(layer)
    return OciManifest.of(
        DOCKER_MANIFEST,
        config=descriptor_of("application/vnd.docker.container.image.v1+json", config),
        layers=[descriptor_of("application/vnd.docker.image.rootfs.diff.tar.gzip", layer)],
    )


def _tar_of(name: str, content: bytes) -> bytes:
    """The time and the padding are part of the document's digest. With others, a rerun would attach it again."""
    header = file_header(name, len(content))
    header.mtime = 0
    archive = b"".join(tar_stream([(header, io.BytesIO(content))]))
    return archive + bytes(-len(archive) % tarfile.RECORDSIZE)


def type_and_subject(repository: Repository, document: OciManifest) -> tuple[str, str]:
    """Each is empty where the manifest does not say."""
    if _is_plain(document):
        labels = repository.image_config(document).config.labels
        return labels.get(_TYPE_LABEL, ""), labels.get(_SUBJECT_LABEL, "")
    contents = document.contents
    subject_digest = contents.subject.digest if contents.subject else ""
    return contents.artifact_type, subject_digest


def content_of(repository: Repository, document: OciManifest) -> bytes:
    layer = repository.blob(document.contents.layers[0])
    return _only_file(layer, f"{repository.name}@{document.digest}") if _is_plain(document) else layer


def _is_plain(document: OciManifest) -> bool:
    """The media type does not tell, because a copy to another registry may have changed it."""
    return document.contents.subject is None and document.contents.config is not None


def _only_file(layer: bytes, name: str) -> bytes:
    try:
        archive = gzip.GzipFile(fileobj=io.BytesIO(layer)).read(limits.BLOB_BYTES + 1)
        if len(archive) > limits.BLOB_BYTES:
            raise limits.exceeded(f"{name} is a document of more than {limits.BLOB_BYTES} bytes")
        entry = tarfile.TarInfo.frombuf(archive[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise PublishError(
            f"The document {name} cannot be unpacked: {error}.",
            "Somebody changed the repository by hand. Do not use this image.",
        ) from None
    return archive[tarfile.BLOCKSIZE :][: entry.size]
