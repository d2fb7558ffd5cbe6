"""SLSA v1 provenance: what an image was made from, as an in-toto statement."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from vllm_kiln.building.manifest import Manifest
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.records import BuildRun
from vllm_kiln.publishing.refusals import MISMATCH_REMEDY

PREDICATE = "https://slsa.dev/provenance/v1"
_BUILD_TYPE = "urn:vllm-kiln:build:v1"
_OCI = "org.opencontainers.image"


def statement(
    digest: str,
    manifest: Manifest,
    labels: Mapping[str, str],
    platform: str,
    run: BuildRun | None,
    lock_sha256: str,
) -> bytes:
    """All but `run` comes from the image itself, so the statement cannot describe files that changed later."""
    run = run or BuildRun()
    materials = list(_materials_in_labels(labels))
    if lock_sha256:
        materials.append(_material("lock", sha256=lock_sha256))
    materials += [_material(f"patch:{patch.file}", sha256=patch.sha256) for patch in manifest.patches]
    if manifest.vllm_commit:
        materials.append({"name": "vllm", "digest": {"gitCommit": manifest.vllm_commit}})
    parameters = {"device": manifest.device, "platform": platform}
    if run.repository:
        parameters["source"] = run.repository
    predicate = {
        "buildDefinition": {
            "buildType": _BUILD_TYPE,
            "externalParameters": parameters,
            "internalParameters": {"vllm": manifest.spec.vllm.version},
            "resolvedDependencies": materials,
        },
        "runDetails": {
            "builder": {
                "id": run.builder,
                "version": {"vllm-kiln": labels.get("io.vllm-kiln.version", ""), **run.programs},
            },
            "metadata": {"invocationId": run.job} if run.job else {},
        },
    }
    document = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [_material(f"vllm-kiln/{manifest.device}", sha256=digest.removeprefix("sha256:"))],
        "predicateType": PREDICATE,
        "predicate": predicate,
    }
    return json.dumps(document, indent=1).encode() + b"\n"


def is_ours(content: bytes) -> bool:
    """Other programs attach statements too."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return bool(json.loads(content)["predicate"]["buildDefinition"]["buildType"] == _BUILD_TYPE)
    return False


def patches_in(content: bytes) -> list[str]:
    """The files of the patches, in a statement that `check` has passed."""
    materials = json.loads(content)["predicate"]["buildDefinition"]["resolvedDependencies"]
    names = (str(material.get("name")) for material in materials if isinstance(material, dict))
    return [name.removeprefix("patch:") for name in names if name.startswith("patch:")]


def check(content: bytes, digests: set[str], labels: Mapping[str, str], name: str) -> None:
    """The provenance must be about that image, and agree with what the image says of itself."""
    with suppress(LookupError, TypeError, ValueError):
        document = json.loads(content)
        (subject,) = document["subject"]
        listed = document["predicate"]["buildDefinition"]["resolvedDependencies"]
        is_about_image = f"sha256:{subject['digest']['sha256']}" in digests
        if is_about_image and all(material in listed for material in _materials_in_labels(labels)):
            return
    raise PublishError(f"{name} carries the provenance of another image.", MISMATCH_REMEDY)


def _materials_in_labels(labels: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    if revision := labels.get(f"{_OCI}.revision"):
        commit, is_dirty, _ = revision.partition("-dirty")
        yield _material("source", gitCommit=commit) | {"annotations": {"uncommittedChanges": bool(is_dirty)}}
    for file, sha256 in json.loads(labels.get("io.vllm-kiln.device-files", "{}")).items():
        yield _material(f"device:{file}", sha256=sha256)
    if digest := labels.get(f"{_OCI}.base.digest"):
        yield _material(f"base:{labels.get(f'{_OCI}.base.name', '')}", sha256=digest.removeprefix("sha256:"))
    if release := labels.get("io.vllm-kiln.hotfix-of"):
        yield _material("hotfix-of", sha256=release.removeprefix("sha256:"))


def _material(name: str, **digest: str) -> dict[str, Any]:
    return {"name": name, "digest": digest}
