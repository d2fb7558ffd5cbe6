"""Write the list of an image's packages as a CycloneDX SBOM. The same image always gives the same document."""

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

from vllm_kiln._util.version import __version__
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.engine.client import Image
from vllm_kiln.planning.fixes import declared_fixes, fixes_lines
from vllm_kiln.publishing.documents import SBOM_IMAGE_ID
from vllm_kiln.scanning.components import FROM_BASE, IMAGE_QUALIFIER, add_nvd_names

_Entry = Mapping[str, Any]
_Key = tuple[str, ...]
"""A package's kind, name and version."""
# Some packages put the licence's whole text where its name belongs.
_LONGEST_LICENCE = 200


def sbom_document(contents: _Entry, image: Image, manifest: Manifest) -> bytes:
    """`contents` is what in_image/list_contents.py printed."""
    image_component = Component(
        type=ComponentType.CONTAINER,
        name=f"vllm-kiln/{manifest.device}",
        version=manifest.spec.vllm.version,
        bom_ref="image",
        properties=[Property(name=SBOM_IMAGE_ID, value=image.id)],
    )
    packages = _package_components(contents)
    for applied in contents["patches"]:
        patched = _python_package(packages, applied["target"]) or image_component
        _record_patch(patched, applied, image, manifest)
    system = Component(type=ComponentType.OPERATING_SYSTEM, bom_ref="os", **contents["os"])
    tool = Component(type=ComponentType.APPLICATION, name="vllm-kiln", version=__version__, bom_ref="tool")
    parts = [system, *packages]

    bom = Bom(serial_number=uuid.uuid5(uuid.NAMESPACE_URL, image.id), components=parts)
    bom.metadata.timestamp = image.created
    bom.metadata.component = image_component
    bom.metadata.tools.components.add(tool)
    bom.register_dependency(image_component, parts)
    document = json.loads(JsonV1Dot6(bom).output_as_string())
    add_nvd_names(document["components"])
    return json.dumps(document, indent=1).encode() + b"\n"


def _package_components(contents: _Entry) -> list[Component]:
    """A package that is installed twice is listed once."""
    hashes = _locked_hashes(contents["lock"])
    of_base = set(map(tuple, contents["base"]))
    by_purl = {}
    for entry in contents["packages"]:
        component = _component(entry, contents["os"], hashes, of_base)
        by_purl[component.purl] = component
    return list(by_purl.values())


def _python_package(packages: list[Component], name: str) -> Component | None:
    for package in packages:
        if package.purl and package.purl.type == "pypi" and package.name == canonicalize_name(name):
            return package
    return None


def _record_patch(patched: Component, applied: _Entry, image: Image, manifest: Manifest) -> None:
    fixes = _fixes(applied, manifest)
    if patched.pedigree is None:
        patched.pedigree = Pedigree()
    patched.pedigree.patches.add(_patch(applied, fixes))
    if fixes and patched.purl:
        patched.purl = patched.purl._replace(qualifiers={IMAGE_QUALIFIER: image.id.removeprefix("sha256:")})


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
    python_files = [*lock.get("python", ()), *lock.get("steps", ())]
    if lock.get("vllm"):
        python_files.append(lock["vllm"])
    system = lock.get("system", {})
    system_files = list(system.get("os_packages", ()))
    for layer in system.get("layers", ()):
        system_files += layer["packages"]

    files = [("conda", file) for file in lock.get("conda", ())]
    files += [("pypi", file) for file in python_files]
    files += [(file["file"][-3:], file) for file in system_files]  # The name ends in deb or rpm.
    return {_hash_key(kind, file["name"], file["version"]): file["sha256"] for kind, file in files}


def _hash_key(kind: str, name: str, version: str) -> _Key:
    """A file's name has no epoch, and a build may add a local label."""
    return kind, name, version.rpartition(":")[2].partition("+")[0]


def _component(entry: _Entry, system: _Entry, hashes: Mapping[_Key, str], of_base: set[_Key]) -> Component:
    kind = entry["kind"]
    name = entry["name"]
    version = entry["version"]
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
    fixed = [IssueType(type=IssueClassification.SECURITY, id=fix, name=entry["id"]) for fix in fixes]
    text = AttachedText(content=entry["text"], content_type="text/x-diff" if is_source else "text/x-python")
    kind = PatchClassification.UNOFFICIAL if is_source else PatchClassification.MONKEY
    return Patch(type=kind, diff=Diff(text=text), resolves=[issue, *fixed])
