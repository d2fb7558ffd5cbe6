"""What differs between two devices, local images or published ones."""

import hashlib
import json
import re
import tarfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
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
from vllm_kiln.proving.lending import manifest_and_loan
from vllm_kiln.publishing.gate import is_current, sbom_of
from vllm_kiln.publishing.published import Published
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
    def changes(section: str, kind: str = "") -> list[Change]:
        if section not in a.sections or section not in b.sections:
            return []
        one, other = a.sections[section], b.sections[section]
        known = {*one, *other}.intersection(*(it.sections[section] for it in (a, b) if section in it.partial))
        if section in a.partial & b.partial:  # Two devices lack the same part.
            known = {*one, *other}
        return [
            Change(name=name, a=_shown(name, one), b=_shown(name, other), kind=kind)
            for name in sorted(known)
            if one.get(name) != other.get(name)
        ]

    uncompared = sorted(a.sections.keys() ^ b.sections.keys())
    sides = {"a": a, "b": b}
    return Difference(
        a=names[0],
        b=names[1],
        base=Change(name="base", a=a.base, b=b.base) if _bases_differ(a.base, b.base) else None,
        packages=[change for kind in ("python", "conda", "system") for change in changes(kind, kind)],
        patches=changes("patches"),
        variables=changes("variables"),
        settings=changes("settings"),
        size={side + "_compressed" * it.is_compressed: it.size for side, it in sides.items()},
        evidence={side: it.evidence for side, it in sides.items()},
        notes=[
            *a.notes,
            *b.notes,
            *[f"Only one side tells these: {', '.join(uncompared)}."] * bool(uncompared),
        ],
    )


def with_files(result: Difference, engine: Engine, a: Image, b: Image) -> Difference:
    """What is left to explain when two builds of the same packages are not the same image."""
    with engine.site.progress.step("Compare the files", "diff"):
        shared = sum(1 for _ in takewhile(lambda it: it[0] == it[1], zip(a.layers, b.layers, strict=False)))
        files = [_files_above(engine, it, shared) if it.layers[shared:] else {} for it in (a, b)]
    found = {}
    for section, (one, other) in {"files": files, "labels": (a.labels, b.labels)}.items():
        differing = sorted({name for name, _ in one.items() ^ other.items()})
        found[section] = [Change(name=it, a=_shown(it, one), b=_shown(it, other)) for it in differing]
    return result.model_copy(update=found)


def _files_above(engine: Engine, image: Image, count: int) -> dict[str, str]:
    """What the layers above the lowest `count` say of each path."""
    files = {}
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
    return one != other if "@" in one and "@" in other else one.partition("@")[0] != other.partition("@")[0]


def of_device(plan: Plan, site: Site) -> Contents:
    device, locker, spec = plan.device, plan.locker(site), plan.device.spec
    state, pin, sections, notes = locker.state(), locker.base_pin(), dict[str, Mapping[str, str]](), []
    # What a build would lock. It is not written.
    lock = state.lock if state.is_fresh else None if plan.base_image else locker.resolve(state)
    if lock:
        files = (*lock.python, *lock.steps)
        sections["python"] = {**lock.base.packages, **{file.name: file.version for file in files}}
        sections |= {"conda": {file.name: file.version for file in lock.conda}} if lock.conda else {}
    elif not state.is_fresh:
        notes.append(f"The lock {state.staleness}, so the packages that {device.name} adds are not known.")
    python = sections["python"] = _public({**sections.get("python", {}), "vllm": spec.vllm.version})
    patches = describe(file for entry in spec.vllm.patches for file in patch_files(entry))
    sections["patches"] = {
        it.id: _text_digest(_patch_text(Path(it.file)))
        for it in patches
        if all(it.covers(name, python[name]) for name in it.versions.keys() & python.keys())
    }
    sections["variables"] = {"HOME": "/home/kiln", **image_variables(spec)}
    sections["settings"] = _settings(plan.inputs.document)
    size, evidence, history = None, "none", History(site.cache)
    with suppress(PublishError):
        build = history.last_build(device, platform=plan.platform)
        if build and is_current(device, build, site):
            size, evidence = build.evidence.size, _level(history.verdict(build.evidence.id))
    base = (plan.base_image or spec.base.os_image) + (f"@{pin.digest}" if pin else "")
    partial = frozenset({"variables", *(["python"] if plan.base_image else [])})
    return Contents(base, sections, partial, size, False, evidence, notes)


def of_local_image(engine: Engine, image: Image) -> Contents:
    manifest, _ = manifest_and_loan(engine, image)
    sections = _listed(sbom_of(engine, image), image.config.get("Env") or ())
    if not manifest.lent:
        sections["settings"] = _settings(json.loads(read_image_file(engine, image.id, DEVICE_FILE) or b""))
    evidence = _level(History(engine.site.cache).verdict(image.id))
    return Contents(_base_of(image.labels), sections, size=image.size, evidence=evidence, image=image)


def of_published_image(published: Published) -> Contents:
    """From its SBOM and its configuration. No layer is pulled."""
    repository, manifest = published.repository, published.manifest
    config, size = repository.image_config(manifest).config, sum(it.size for it in manifest.contents.layers)
    sections = _listed(published.sbom(), config.variables)
    return Contents(_base_of(config.labels), sections, frozenset(), size, True, _level(published.verdict))


def _listed(sbom: bytes, variables: Iterable[str]) -> dict[str, Mapping[str, str]]:
    document = json.loads(sbom)
    sections: dict[str, dict[str, str]] = {name: {} for name in (*_KINDS.values(), "patches")}
    for part in (document["metadata"]["component"], *document.get("components", ())):
        if values_of(part, FOUND_AT):  # Only some SBOMs list what is bundled inside a package.
            continue
        if kind := _KINDS.get(part.get("purl", "").removeprefix("pkg:").partition("/")[0]):
            sections[kind][part["name"]] = part["version"]
        for patch in part.get("pedigree", {}).get("patches", ()):
            sections["patches"][patch["resolves"][0]["name"]] = _text_digest(patch["diff"]["text"]["content"])
    sections["python"].pop("vllm-kiln-plugin", None)
    pairs = (entry.partition("=")[::2] for entry in variables)
    return {**sections, "python": _public(sections["python"]), "variables": dict(pairs)}


def _public(packages: Mapping[str, str]) -> dict[str, str]:
    """A build labels vLLM's version by itself."""
    return {
        canonicalize_name(name): it.partition("+")[0] if name == "vllm" else it
        for name, it in packages.items()
    }


def _settings(document: Mapping[str, Any]) -> dict[str, str]:
    values = {"files.digest": document.get("files_digest", "")[:12]}
    for name, value in document["spec"].items():
        values |= (
            {f"{name}.{key}": it for key, it in value.items()} if isinstance(value, dict) else {name: value}
        )
    kept = {key: it for key, it in values.items() if it and not key.startswith(_SHOWN_ELSEWHERE)}
    return {
        key: it if isinstance(it, str) else json.dumps(it, ensure_ascii=False) for key, it in kept.items()
    }


def _patch_text(file: Path) -> str:
    content = file.read_bytes()
    return content.decode(json.detect_encoding(content), "replace")


def _text_digest(text: str) -> str:
    return value_sha256(text.split())[:12]


def _base_of(labels: Mapping[str, str]) -> str:
    name, digest = (labels.get(f"org.opencontainers.image.base.{key}") for key in ("name", "digest"))
    return "@".join(filter(None, (name, digest))) or "unknown"


def _level(verdict: Verdict) -> str:
    return "held" if verdict.is_held else verdict.best.evidence if verdict.best else "none"
