"""What the scan reads from a package's entry in our SBOM, and the names that it adds there."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Part = dict[str, Any]
"""A CycloneDX component."""

FROM_BASE = {"name": "vllm-kiln:origin", "value": "base"}
"""The property of a package that somebody else's base brought."""
FOUND_AT = "vllm-kiln:found-at"
"""The property of a package that only Syft lists. Its value is the path of the file."""
IMAGE_QUALIFIER = "kiln_image"
"""In the purl of a package with a security patch, so that a VEX statement can name this copy and no other."""
_MORE_CPES = "syft:cpe23"

# Grype matches a conda package only by the vendor and product that NVD gave it. Unless told, it guesses NAME:NAME.
_NVD_NAMES = {
    "bzip2": ["bzip:bzip2"],
    "fmt": ["fmt:fmt"],
    "giflib": ["giflib_project:giflib"],
    "gmp": ["gmplib:gmp"],
    "lcms2": ["littlecms:little_cms", "littlecms:little_cms_color_engine"],
    "libabseil": ["abseil:common_libraries"],
    "libexpat": ["libexpat_project:libexpat"],
    "libffi": ["libffi_project:libffi"],
    "libfreetype6": ["freetype:freetype"],
    "libjpeg-turbo": ["libjpeg-turbo:libjpeg-turbo"],
    "liblapack": ["lapack_project:lapack"],
    "liblzma": ["tukaani:xz"],
    "libopenblas": ["openblas_project:openblas"],
    "libpng": ["libpng:libpng"],
    "libprotobuf": ["google:protobuf", "google:protobuf-cpp"],
    "libsqlite": ["sqlite:sqlite"],
    "libtiff": ["libtiff:libtiff"],
    "libuuid": ["kernel:util-linux"],
    "libuv": ["libuv:libuv"],
    "libwebp-base": ["webmproject:libwebp"],
    "libxcb": ["x:libxcb"],
    "libzlib": ["zlib:zlib"],
    "mpfr": ["mpfr:gnu_mpfr"],
    "ncurses": ["gnu:ncurses", "invisible-island:ncurses"],
    "openjpeg": ["uclouvain:openjpeg"],
    "openssl": ["openssl:openssl"],
    "python": ["python:python", "python_software_foundation:python"],
    "readline": ["gnu:readline"],
    "xorg-libxdmcp": ["x.org:libxdmcp"],
    "zstd": ["facebook:zstandard"],
}


def kind_of(part: Mapping[str, Any]) -> str:
    """The type of its purl, such as `pypi`."""
    return str(part.get("purl", "")).removeprefix("pkg:").partition("/")[0]


def values_of(part: Mapping[str, Any], name: str) -> list[str]:
    return [entry["value"] for entry in part.get("properties", ()) if entry["name"] == name]


def cpes_of(part: Mapping[str, Any]) -> list[str]:
    return [part["cpe"], *values_of(part, _MORE_CPES)] if "cpe" in part else []


def add_cpes(part: Part, cpes: Iterable[str]) -> None:
    """CycloneDX has room for one CPE. Grype reads the others from properties."""
    for cpe in cpes:
        if "cpe" not in part:
            part["cpe"] = cpe
        elif cpe not in cpes_of(part):
            part.setdefault("properties", []).append({"name": _MORE_CPES, "value": cpe})


def add_nvd_names(parts: Iterable[Part]) -> None:
    for part in parts:
        name = part.get("name", "")
        if kind_of(part) == "conda" and name in _NVD_NAMES:
            products = [*_NVD_NAMES[name], f"{name}:{name}"]
            add_cpes(part, (f"cpe:2.3:a:{product}:{part['version']}:*:*:*:*:*:*:*" for product in products))


def fixes_in(part: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each vulnerability that a patch to this package fixes, with the patch's id."""
    for patch in part.get("pedigree", {}).get("patches", ()):
        for issue in patch["resolves"]:
            if issue["type"] == "security":
                yield issue["id"], issue["name"]
