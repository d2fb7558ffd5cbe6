"""Run Syft, which finds what no package manager lists: vendored packages, and programs and libraries inside wheels."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.utils import canonicalize_name

from vllm_kiln._util.files import file_sha256, value_sha256, write_atomically
from vllm_kiln._util.processes import run_captured
from vllm_kiln.engine.archives import save_images
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.errors import UnavailableError, last_lines
from vllm_kiln.scanning.components import FOUND_AT, FROM_BASE, Part, add_cpes, cpes_of, kind_of
from vllm_kiln.site.site import Site

_NAME = "syft"
# The first layer that we put on somebody else's base writes this file.
_BASE_RECORD = "/opt/kiln/base-packages.json"
# A file of our own, so that the user's Syft settings leave nothing out and look nothing up.
_SETTINGS = {
    "check-for-app-update": False,
    "file": {"metadata": {"selection": "none"}, "content": {"globs": [_BASE_RECORD]}},
}


def find_syft(site: Site) -> str | None:
    return shutil.which(_NAME, path=site.environment.get("PATH"))


def check_syft(site: Site) -> None:
    if not find_syft(site):
        raise UnavailableError(
            "A scan needs Syft to list what is inside the image's packages, and it is not on PATH.",
            "Install `syft` from Anchore or from conda-forge.",
        )


def is_listed_by_syft(document: Mapping[str, Any]) -> bool:
    tools = document["metadata"].get("tools", {}).get("components", ())
    return any(tool["name"] == _NAME for tool in tools)


def add_what_syft_finds(document: dict[str, Any], engine: Engine, image: Image, program: str) -> None:
    listing = _cached_listing(engine, image, program)
    tool = {"type": "application", "name": _NAME, "version": listing["version"], "bom-ref": _NAME}
    document["metadata"]["tools"]["components"].append(tool)
    known = {_identity(part): part for part in document["components"]}
    whole = next(entry for entry in document["dependencies"] if entry["ref"] == "image")
    for part in listing["components"]:
        kind, name, version = _identity(part)
        conda_package = known.get(("conda", name, version))
        if kind == "generic" and conda_package:  # Syft knows that package by its program.
            add_cpes(conda_package, cpes_of(part))
        elif (kind, name, version) not in known:
            known[kind, name, version] = part
            document["components"].append(part)
            document["dependencies"].append({"ref": part["bom-ref"]})
            whole["dependsOn"].append(part["bom-ref"])


def _identity(part: Part) -> tuple[str, str, str]:
    kind = kind_of(part)
    name = canonicalize_name(part["name"]) if kind == "pypi" else f"{part.get('group', '')}/{part['name']}"
    return kind, name.removeprefix("/"), part.get("version", "")


def _cached_listing(engine: Engine, image: Image, program: str) -> Any:
    """Syft reads the whole image, so it does that once."""
    key = value_sha256([image.id, image.platform, file_sha256(Path(program)), _SETTINGS])
    cached = engine.site.cache.folder("syft") / f"{key}.json"
    if not cached.exists():
        write_atomically(cached, json.dumps(_run_syft(engine, image, program)))
    return json.loads(cached.read_bytes())


def _run_syft(engine: Engine, image: Image, program: str) -> dict[str, Any]:
    site = engine.site
    with site.cache.scratch() as folder:
        save_images(engine, [image.id], folder / "image.tar")
        (folder / "settings.json").write_text(json.dumps(_SETTINGS))
        command = [program, "scan", "docker-archive:image.tar", "--config=settings.json"]
        command += ["--output=cyclonedx-json=parts.json", "--output=syft-json=whole.json"]
        variables = {name: value for name, value in site.environment.items() if not name.startswith("SYFT_")}
        variables["TMPDIR"] = str(folder)
        exit_code, output = run_captured(command, environment=variables, folder=folder)
        if exit_code:
            raise UnavailableError(
                f"Syft could not read {image.reference}:\n{last_lines(output, 4)}",
                "Use Syft 1.0 or later, and leave twice the image's size free on the cache's disk.",
            )
        whole = json.loads((folder / "whole.json").read_bytes())
        parts = json.loads((folder / "parts.json").read_bytes()).get("components", ())
    base_layers = _base_layers(whole)
    # A file with no version can match no advisory.
    packages = [
        _as_ours(part, base_layers)
        for part in parts
        if part["type"] not in ("file", "operating-system") and part.get("version", "UNKNOWN") != "UNKNOWN"
    ]
    # Where the build and the base both contain a package, the build's copy comes first and so is the one kept.
    packages.sort(key=lambda part: (part["purl"], FROM_BASE in part["properties"]))
    return {"version": whole["descriptor"]["version"], "components": packages}


def _base_layers(whole: Mapping[str, Any]) -> list[str]:
    layers = [layer["digest"] for layer in whole["source"]["metadata"]["layers"]]
    for file in whole.get("files", ()):
        if file["location"]["path"] == _BASE_RECORD:
            return layers[: layers.index(file["location"]["layerID"])]
    return []


def _as_ours(part: Part, base_layers: list[str]) -> Part:
    """Syft's component as our SBOM lists it: always with a purl, and with one path and the origin as its location."""
    properties = []
    paths = []
    layers = set()
    for entry in part.get("properties", ()):
        if not entry["name"].startswith("syft:location:"):
            properties.append(entry)
        elif entry["name"].endswith(":layerID"):
            layers.add(entry["value"])
        elif entry["name"].endswith(":path"):
            paths.append(entry["value"])
    properties.append({"name": FOUND_AT, "value": min(paths, default="/")})
    if layers and layers <= set(base_layers):
        properties.append(FROM_BASE)
    purl = part.get("purl") or f"pkg:generic/{quote(part['name'], safe='')}@{quote(part['version'], safe='')}"
    return {**part, "purl": purl, "properties": properties}
