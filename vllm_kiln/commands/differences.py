"""What differs between two devices, local images or published ones."""

import hashlib
import json
import re
import tarfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.masking import MASK, is_secret, redact
from vllm_kiln._util.tables import Record
from vllm_kiln.building.manifest import DEVICE_FILE
from vllm_kiln.devices.values import patch_files
from vllm_kiln.engine.archives import read_saved
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.rules import Verdict
from vllm_kiln.oci.images import timestamp
from vllm_kiln.oci.tars import Readable, blocks_of
from vllm_kiln.patching.checking import describe
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.settings import image_variables
from vllm_kiln.proving.history import History
from vllm_kiln.proving.injecting import manifest_and_injection
from vllm_kiln.publishing.published import Published
from vllm_kiln.publishing.sbom import sbom_of
from vllm_kiln.publishing.staleness import is_current
from vllm_kiln.scanning.components import FOUND_AT, values_of
from vllm_kiln.site.site import Site

_KINDS = {"pypi": "python", "conda": "conda", "deb": "system", "rpm": "system"}
# Each of these has a section of its own.
_SHOWN_ELSEWHERE = ("env.", "vllm.patches", "base.image", "base.os_image", "extends", "description")


@dataclass(frozen=True)
class Contents:
    """What is known of one side. A section that it lacks is not compared."""

    base: str
    sections: Mapping[str, Mapping[str, str]]
    partial: frozenset[str] = frozenset()
    """The sections of which it knows only the names that it has."""
    size: int | None = None
    is_compressed: bool = False
    evidence: str = "none"
    notes: list[str] = field(default_factory=list)
    image: Image | None = None
    """If it is on the engine."""


class Change(Record):
    name: str
    a: str | None
    b: str | None
    kind: str = ""


class Difference(Record):
    format: int = 1
    a: str
    b: str
    base: Change | None
    packages: list[Change]
    patches: list[Change]
    variables: list[Change]
    settings: list[Change]
    files: list[Change] = []
    """Of two images on the engine that have the same base and packages."""
    labels: list[Change] = []
    size: dict[str, int | None]
    """In bytes, unpacked. A published image gives its compressed size, as `a_compressed` or `b_compressed`."""
    evidence: dict[str, str]
    notes: list[str]


def difference(names: tuple[str, str], a: Contents, b: Contents) -> Difference:
    packages = []
    for kind in ("python", "conda", "system"):
        packages += _section_changes(a, b, kind, kind)
    notes = [*a.notes, *b.notes]
    uncompared = sorted(a.sections.keys() ^ b.sections.keys())
    if uncompared:
        notes.append(f"Only one side tells these: {', '.join(uncompared)}.")
    return Difference(
        a=names[0],
        b=names[1],
        base=Change(name="base", a=a.base, b=b.base) if _bases_differ(a.base, b.base) else None,
        packages=packages,
        patches=_section_changes(a, b, "patches"),
        variables=_section_changes(a, b, "variables"),
        settings=_section_changes(a, b, "settings"),
        size={_size_key("a", a): a.size, _size_key("b", b): b.size},
        evidence={"a": a.evidence, "b": b.evidence},
        notes=notes,
    )


def _size_key(side: str, contents: Contents) -> str:
    return f"{side}_compressed" if contents.is_compressed else side


def _section_changes(a: Contents, b: Contents, section: str, kind: str = "") -> list[Change]:
    if section not in a.sections or section not in b.sections:
        return []
    changes = _changes(a.sections[section], b.sections[section], kind)
    partial_sides = [side for side in (a, b) if section in side.partial]
    if len(partial_sides) != 1:  # Two devices lack the same part, so all that they have can be compared.
        return changes
    return [change for change in changes if change.name in partial_sides[0].sections[section]]


def _changes(one: Mapping[str, str], other: Mapping[str, str], kind: str = "") -> list[Change]:
    return [
        Change(name=name, a=_shown(name, one), b=_shown(name, other), kind=kind)
        for name in sorted({*one, *other})
        if one.get(name) != other.get(name)
    ]


def with_files(result: Difference, engine: Engine, a: Image, b: Image) -> Difference:
    """What is left to explain when two builds of the same packages are not the same image."""
    shared = 0
    for layer_of_a, layer_of_b in zip(a.layers, b.layers, strict=False):
        if layer_of_a != layer_of_b:
            break
        shared += 1
    with engine.site.progress.step("Compare the files", "diff"):
        files = _changes(_files_above(engine, a, shared), _files_above(engine, b, shared))
    return result.model_copy(update={"files": files, "labels": _changes(a.labels, b.labels)})


def _files_above(engine: Engine, image: Image, count: int) -> dict[str, str]:
    """What the layers above the lowest `count` say of each path."""
    files: dict[str, str] = {}
    if len(image.layers) == count:
        return files
    with engine.site.cache.scratch() as folder:
        for layer in read_saved(engine, image, folder).layers[count:]:
            for header, content in layer.entries():
                name, is_removed = re.subn(r"(^|/)\.wh\.(?!\.wh\.)", r"\1", header.name)
                files[f"/{name}"] = "removed" if is_removed else _described(header, content)
    return files


def _described(header: tarfile.TarInfo, content: Readable | None) -> str:
    if content:
        digest = hashlib.sha256()
        for block in blocks_of(content):
            digest.update(block)
        what = digest.hexdigest()[:12]
    else:
        what = f"link to {header.linkname}" if header.linkname else "folder"
    return f"{what} {header.mode:o} {header.uid}:{header.gid} {timestamp(header.mtime)}"


def _shown(name: str, values: Mapping[str, str]) -> str | None:
    if name not in values:
        return None
    return MASK if is_secret(name, values[name]) else redact(values[name])


def _bases_differ(one: str, other: str) -> bool:
    """A device that has not pinned its base knows no digest."""
    if "@" in one and "@" in other:
        return one != other
    return one.partition("@")[0] != other.partition("@")[0]


def of_device(plan: Plan, site: Site) -> Contents:
    device = plan.device
    spec = device.spec
    locker = plan.locker(site)
    state = locker.state()
    pin = locker.base_pin()
    lock = state.lock if state.is_fresh else None
    if not state.is_fresh and not plan.base_image:
        lock = locker.resolve(state)  # This is what a build would lock. It is not written.

    sections: dict[str, Mapping[str, str]] = {}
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
    sections["variables"] = {"HOME": "/home/kiln", **image_variables(spec)}
    sections["settings"] = _settings(plan.inputs.document)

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
    manifest, _ = manifest_and_injection(engine, image)
    sections = _listed(sbom_of(engine, image), image.config.get("Env") or ())
    if not manifest.lent:
        sections["settings"] = _settings(json.loads(read_image_file(engine, image.id, DEVICE_FILE) or b""))
    evidence = _level(History(engine.site.cache).verdict(image.id))
    return Contents(_base_of(image.labels), sections, size=image.size, evidence=evidence, image=image)


def of_published_image(published: Published) -> Contents:
    """From its SBOM and its configuration. No layer is pulled."""
    config = published.repository.image_config(published.manifest).config
    size = sum(layer.size for layer in published.manifest.contents.layers)
    sections = _listed(published.sbom(), config.variables)
    return Contents(
        _base_of(config.labels), sections, size=size, is_compressed=True, evidence=_level(published.verdict)
    )


def _listed(sbom: bytes, variables: Iterable[str]) -> dict[str, Mapping[str, str]]:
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
    sections["variables"] = {}
    for entry in variables:
        name, _, value = entry.partition("=")
        sections["variables"][name] = value
    return dict(sections)


def _public(packages: Mapping[str, str]) -> dict[str, str]:
    """vLLM's version loses its local label, which a build adds by itself."""
    return {
        canonicalize_name(name): version.partition("+")[0] if name == "vllm" else version
        for name, version in packages.items()
    }


def _settings(document: Mapping[str, Any]) -> dict[str, str]:
    values = {"files.digest": document.get("files_digest", "")[:12]}
    for name, value in document["spec"].items():
        if isinstance(value, dict):
            values |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            values[name] = value
    settings = {}
    for key, value in values.items():
        if value and not key.startswith(_SHOWN_ELSEWHERE):
            settings[key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return settings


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
