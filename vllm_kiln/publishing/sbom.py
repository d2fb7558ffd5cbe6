"""A CycloneDX SBOM of what an image really holds. The same image always gives the same document."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from cyclonedx.contrib.license.factories import LicenseFactory
from cyclonedx.model import AttachedText, HashAlgorithm, HashType, Property, XsUri
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Component, ComponentType, Diff, Patch, PatchClassification, Pedigree
from cyclonedx.model.issue import IssueClassification, IssueType
from cyclonedx.model.license import DisjunctiveLicense
from cyclonedx.output.json import JsonV1Dot6
from packageurl import PackageURL
from packaging.utils import canonicalize_name

from vllm_kiln import __version__
from vllm_kiln._util.paths import in_image_script
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import PublishError, last_lines
from vllm_kiln.planning.fixes import declared_fixes, fixes_lines
from vllm_kiln.proving.lending import Loan
from vllm_kiln.publishing.published import SBOM_IMAGE_ID
from vllm_kiln.scanning.components import FROM_BASE, IMAGE_QUALIFIER, add_nvd_names

_Entry = Mapping[str, Any]
_Key = tuple[str, ...]
"""A package's kind, name and version."""
# Some packages put the licence's whole text where its name belongs.
_LONGEST_LICENCE = 200


def make_sbom(engine: Engine, image: Image, manifest: Manifest, loan: Loan | None = None) -> bytes:
    launch = Launch(image.id, "sbom", ["-c", in_image_script("list_contents")], "python")
    output = run_to_end(engine, loan.given_to(launch) if loan else launch, 600)
    if output.exit_code != 0:
        raise PublishError(
            f"The packages of {image.reference} cannot be listed:\n{last_lines(output.stderr, 5)}",
            "An image is not published without its SBOM. Build it again.",
        )
    contents = output.printed_json()
    if manifest.lent:
        contents["packages"] = [it for it in contents["packages"] if it["name"] != "vllm-kiln-plugin"]
    return _document(contents, image, manifest)


def _document(contents: _Entry, image: Image, manifest: Manifest) -> bytes:
    hashes, system = _locked_hashes(contents["lock"]), contents["os"]
    whole = Component(
        type=ComponentType.CONTAINER,
        name=f"vllm-kiln/{manifest.device}",
        version=manifest.spec.vllm.version,
        bom_ref="image",
        properties=[Property(name=SBOM_IMAGE_ID, value=image.id)],
    )
    of_base = set(map(tuple, contents["base"]))
    components = (_component(entry, system, hashes, of_base) for entry in contents["packages"])
    packages = {part.purl: part for part in components}
    python = {part.name: part for purl, part in reversed(packages.items()) if purl and purl.type == "pypi"}
    for entry in contents["patches"]:
        patched = python.get(canonicalize_name(entry["target"]), whole)
        patched.pedigree = patched.pedigree or Pedigree()
        fixes = _fixes(entry, manifest)
        patched.pedigree.patches.add(_patch(entry, fixes))
        if fixes and patched.purl:
            patched.purl = patched.purl._replace(
                qualifiers={IMAGE_QUALIFIER: image.id.removeprefix("sha256:")}
            )
    parts = [Component(type=ComponentType.OPERATING_SYSTEM, bom_ref="os", **system), *packages.values()]
    bom = Bom(serial_number=uuid.uuid5(uuid.NAMESPACE_URL, image.id), components=parts)
    bom.metadata.timestamp, bom.metadata.component = image.created, whole
    tool = Component(type=ComponentType.APPLICATION, name="vllm-kiln", version=__version__, bom_ref="tool")
    bom.metadata.tools.components.add(tool)
    bom.register_dependency(whole, parts)
    document = json.loads(JsonV1Dot6(bom).output_as_string())
    add_nvd_names(document["components"])
    return json.dumps(document, indent=1).encode() + b"\n"


def _fixes(applied: _Entry, manifest: Manifest) -> set[str]:
    """A patch may have a file for each range of versions, and only the one that was applied fixes anything."""
    if fixes_lines(applied["text"]):
        return set(declared_fixes(applied["text"]))
    # The image keeps some patches without their header.
    files = [file for file in manifest.patches if file.id == applied["id"]]
    same = [file for file in files if file.sha256.partition(" ")[0] == applied.get("sha256")]
    declared = [set(file.fixes) for file in same or files]
    return set.intersection(*declared) if declared else set()


def _locked_hashes(lock: _Entry) -> dict[_Key, str]:
    """The hash of the file that each package was installed from."""
    python = [*lock.get("python", ()), *lock.get("steps", ()), *filter(None, [lock.get("vllm")])]
    files = [*(("conda", file) for file in lock.get("conda", ())), *(("pypi", file) for file in python)]
    system = lock.get("system", {})
    for file in (
        *system.get("os_packages", ()),
        *(it for layer in system.get("layers", ()) for it in layer["packages"]),
    ):
        files.append((file["file"][-3:], file))
    return {_hash_key(kind, file["name"], file["version"]): file["sha256"] for kind, file in files}


def _hash_key(kind: str, name: str, version: str) -> _Key:
    """A file's name has no epoch, and a build may add a local label."""
    return kind, name, version.rpartition(":")[2].partition("+")[0]


def _component(entry: _Entry, system: _Entry, hashes: Mapping[_Key, str], of_base: set[_Key]) -> Component:
    kind, name, version = entry["kind"], entry["name"], entry["version"]
    qualifiers = {key: entry[key] for key in ("arch", "build", "subdir", "upstream") if entry.get(key)}
    is_system = kind in ("deb", "rpm")
    if is_system and system["version"]:
        qualifiers["distro"] = f"{system['name']}-{system['version']}"
    purl = PackageURL(kind, system["name"].lower() if is_system else None, name, version, qualifiers)
    sha256 = hashes.get(_hash_key(kind, name, version))
    licence = " ".join(entry["licence"].split())
    return Component(
        name=name,
        version=version,
        purl=purl,
        bom_ref=purl.to_string(),
        hashes=[HashType(alg=HashAlgorithm.SHA_256, content=sha256)] if sha256 else [],
        properties=[Property(**FROM_BASE)] if (kind, name, version) in of_base else [],
        licenses=[_licence(licence)] if 0 < len(licence) <= _LONGEST_LICENCE else [],
    )


def _licence(text: str) -> Any:
    try:
        return LicenseFactory().make_from_string(text)
    except Exception:  # The SPDX parser fails in many ways on free text.
        return DisjunctiveLicense(name=text)


def _patch(entry: _Entry, fixes: set[str]) -> Patch:
    is_source = entry["kind"] == "source"
    links = [word for word in entry["upstream"].split() if word.startswith("https://")]
    issue = IssueType(
        type=IssueClassification.DEFECT,
        id=entry["id"],
        name=entry["id"],
        description=entry["reason"] or None,
        references=[XsUri(link) for link in links if "#" not in link and "%" not in link],
    )
    fixed = [IssueType(type=IssueClassification.SECURITY, id=it, name=entry["id"]) for it in fixes]
    text = AttachedText(content=entry["text"], content_type="text/x-diff" if is_source else "text/x-python")
    kind = PatchClassification.UNOFFICIAL if is_source else PatchClassification.MONKEY
    return Patch(type=kind, diff=Diff(text=text), resolves=[issue, *fixed])
