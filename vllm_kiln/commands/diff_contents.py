"""What `diff` can learn of one side: a device, an image on the engine, or a published image."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from pydantic import Field, ValidationError

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.tables import Record
from vllm_kiln.building.manifest import DEVICE_FILE
from vllm_kiln.commands.layer_files import ImageLayer, layers_in_registry, layers_on_engine, record_in
from vllm_kiln.devices.values import patch_files
from vllm_kiln.devices.variables import HOME, expanded
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.rules import Verdict
from vllm_kiln.oci.images import Configuration
from vllm_kiln.oci.manifests import Document, parse_document
from vllm_kiln.patching.checking import describe
from vllm_kiln.planning.document import with_locked_facts
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.settings import image_variables, known_base_variables
from vllm_kiln.proving.history import History
from vllm_kiln.publishing.published import Published
from vllm_kiln.publishing.sbom import sbom_of
from vllm_kiln.publishing.staleness import is_current
from vllm_kiln.scanning.components import FOUND_AT, values_of
from vllm_kiln.site.site import Site

Sections = dict[str, Mapping[str, str]]
FILES_DIGEST = "files.digest"
_KINDS = {"pypi": "python", "conda": "conda", "deb": "system", "rpm": "system"}
# Each of these has a section of its own.
_SHOWN_ELSEWHERE = ("env.", "vllm.patches", "base.image", "base.os_image", "extends", "description")


@dataclass(frozen=True)
class Contents:
    """What is known of one side. A section that it lacks is not compared."""

    base: str
    sections: Sections
    partial: frozenset[str] = frozenset()
    """The sections of which it knows only the names that it has."""
    size: int | None = None
    is_compressed: bool = False
    evidence: str = "none"
    notes: list[str] = field(default_factory=list)
    layers: Sequence[ImageLayer] | None = None
    """None for a device."""
    image: Image | None = None
    """If it is on the engine."""


class _DeviceRecord(Record):
    """The parts of an image's device.json that are compared."""

    spec: dict[str, Any]
    model: dict[str, str] = {}
    files_digest: str = ""
    file_digests: dict[str, str] | None = None
    input_digests: dict[str, str] | None = None


class _HistoryEntry(Document):
    created_by: str = Field(default="", alias="created_by")


class _RootFileSystem(Document):
    diff_ids: list[str] = Field(default=[], alias="diff_ids")


class _ImageDocument(Document):
    config: Configuration = Configuration()
    history: list[_HistoryEntry] = []
    rootfs: _RootFileSystem = _RootFileSystem()


def of_device(plan: Plan, site: Site) -> Contents:
    device = plan.device
    spec = device.spec
    locker = plan.locker(site)
    state = locker.state()
    pin = locker.base_pin()
    lock = state.lock if state.is_fresh else None
    if not state.is_fresh and not plan.base_image:
        lock = locker.resolve(state)  # This is what a build would lock. It is not written.

    sections = _recorded(json.dumps(with_locked_facts(plan.inputs.document, lock)).encode())
    notes = []
    python: dict[str, str] = {}
    if lock:
        python.update(lock.base.packages)
        python.update({file.name: file.version for file in (*lock.python, *lock.steps)})
        if lock.conda:
            sections["conda"] = {file.name: file.version for file in lock.conda}
    elif not state.is_fresh:
        notes.append(f"The lock {state.staleness}, so the packages that {device.name} adds are not known.")
    sections["python"] = _public({**python, "vllm": spec.vllm.version})
    sections["patches"] = _patches_in_range(spec.vllm.patches, sections["python"])
    sections["variables"] = {"HOME": HOME, **image_variables(spec)}
    if below := known_base_variables(spec):
        sections["variables"] = {
            name: expanded(value, below) for name, value in sections["variables"].items()
        }

    size = None
    evidence = "none"
    history = History(site.cache)
    with suppress(PublishError):
        build = history.last_build(device, platform=plan.platform)
        if build and is_current(device, build, site):
            size = build.evidence.size
            evidence = _level(history.verdict(build.evidence.id))
    base = plan.base_image or spec.base.os_image
    if pin:
        base += f"@{pin.identity}"
    partial = {"variables", "python"} if plan.base_image else {"variables"}
    return Contents(base, sections, frozenset(partial), size=size, evidence=evidence, notes=notes)


def _patches_in_range(entries: Iterable[str], versions: Mapping[str, str]) -> dict[str, str]:
    digests = {}
    for patch in describe(file for entry in entries for file in patch_files(entry)):
        if all(patch.covers(name, versions[name]) for name in patch.versions.keys() & versions.keys()):
            digests[patch.id] = _text_digest(_patch_text(Path(patch.file)))
    return digests


def of_local_image(engine: Engine, image: Image) -> Contents:
    layers = layers_on_engine(engine, image)
    sections = _listed(sbom_of(engine, image))
    sections |= _configured(Configuration.model_validate(dict(image.config)), image.platform)
    sections |= _recorded(record_in(layers, DEVICE_FILE) or read_image_file(engine, image.id, DEVICE_FILE))
    evidence = _level(History(engine.site.cache).verdict(image.id))
    base = _base_of(image.labels)
    return Contents(base, sections, size=image.size, evidence=evidence, layers=layers, image=image)


def of_published_image(published: Published) -> Contents:
    """From its SBOM, its configuration and its small top layer."""
    repository = published.repository
    manifest = published.manifest.contents
    assert manifest.config is not None
    name = f"The configuration of {published.name}"
    document = parse_document(_ImageDocument, repository.blob(manifest.config), name)
    titles = [entry.created_by for entry in document.history]
    layers = layers_in_registry(repository, manifest.layers, document.rootfs.diff_ids, titles)
    sections = _listed(published.sbom())
    sections |= _configured(document.config, published.platform)
    sections |= _recorded(record_in(layers, DEVICE_FILE))
    return Contents(
        _base_of(document.config.labels),
        sections,
        size=sum(layer.size for layer in manifest.layers),
        is_compressed=True,
        evidence=_level(published.verdict),
        layers=layers,
    )


def _configured(configuration: Configuration, platform: str) -> Sections:
    others = configuration.model_dump(by_alias=True, exclude={"variables", "labels"}) | {"Platform": platform}
    return {
        "variables": dict(entry.partition("=")[::2] for entry in configuration.variables),
        "labels": configuration.labels,
        "configuration": {name: _as_text(value) for name, value in others.items() if value},
    }


def _recorded(content: bytes | None) -> Sections:
    """An image that we did not build has no device.json, and one of an earlier release has fewer digests in it."""
    try:
        record = _DeviceRecord.model_validate_json(content or b"")
    except ValidationError:
        return {}
    sections: Sections = {"settings": _settings(record), "model": record.model}
    if record.file_digests is not None or not record.files_digest:
        sections["files"] = _shortened(record.file_digests or {})
    if record.input_digests is not None:
        sections["inputs"] = _shortened(record.input_digests)
    return sections


def _shortened(digests: Mapping[str, str]) -> dict[str, str]:
    return {name: re.sub(r"^([0-9a-f]{12})[0-9a-f]+", r"\1", digest) for name, digest in digests.items()}


def _listed(sbom: bytes) -> Sections:
    document = json.loads(sbom)
    sections: dict[str, dict[str, str]] = {name: {} for name in (*_KINDS.values(), "patches")}
    for part in (document["metadata"]["component"], *document.get("components", ())):
        if values_of(part, FOUND_AT):  # Only some SBOMs list what is bundled inside a package.
            continue
        purl_type = part.get("purl", "").removeprefix("pkg:").partition("/")[0]
        if purl_type in _KINDS:
            sections[_KINDS[purl_type]][part["name"]] = part["version"]
        for patch in part.get("pedigree", {}).get("patches", ()):
            sections["patches"][patch["resolves"][0]["name"]] = _text_digest(patch["diff"]["text"]["content"])
    sections["python"].pop("vllm-kiln-plugin", None)
    sections["python"] = _public(sections["python"])
    return dict(sections)


def _public(packages: Mapping[str, str]) -> dict[str, str]:
    """vLLM's version loses its local label, which a build adds by itself."""
    return {
        canonicalize_name(name): version.partition("+")[0] if name == "vllm" else version
        for name, version in packages.items()
    }


def _settings(record: _DeviceRecord) -> dict[str, str]:
    values = {FILES_DIGEST: record.files_digest[:12]}
    for name, value in record.spec.items():
        if isinstance(value, dict):
            values |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            values[name] = value
    settings = {}
    for key, value in values.items():
        if value and not key.startswith(_SHOWN_ELSEWHERE):
            settings[key] = _as_text(value)
    return settings


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _patch_text(file: Path) -> str:
    content = file.read_bytes()
    return content.decode(json.detect_encoding(content), "replace")


def _text_digest(text: str) -> str:
    return value_sha256(text.split())[:12]


def _base_of(labels: Mapping[str, str]) -> str:
    name = labels.get("org.opencontainers.image.base.name")
    digest = labels.get("org.opencontainers.image.base.digest")
    return "@".join(filter(None, (name, digest))) or "unknown"


def _level(verdict: Verdict) -> str:
    if verdict.is_blocked:
        return "held"
    return verdict.best.evidence if verdict.best else "none"
