"""The site's settings: what pip, uv and conda are told, overridden by `kiln.toml`."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_kiln._util import paths
from vllm_kiln._util.masking import HOW_TO_WRITE, contains_password, is_misread, remember_password_in
from vllm_kiln._util.user_files import read_toml, user_path
from vllm_kiln.errors import UsageError, first_problems, suggestion
from vllm_kiln.site import other_tools
from vllm_kiln.site.addresses import login_in, without_login
from vllm_kiln.site.other_tools import Source, UvIndex, config_home

CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO")
NO_PROXY_VARIABLES = ("no_proxy", "NO_PROXY")
PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
FIRST_INDEX = "first-index"
_STRATEGIES = (FIRST_INDEX, "unsafe-first-match", "unsafe-best-match")
# Field of Settings -> what it is called in a message.
_ADDRESSES = {
    "python_index": "the Python index",
    "extra_python_indexes": "an extra Python index",
    "pip_indexes": "an extra Python index",
    "package_indexes": "a package's index",
    "find_links": "a find-links page",
    "conda_channel": "the conda mirror",
    "apt_mirror": "the apt mirror",
    "dnf_mirror": "the dnf mirror",
    "system_mirrors": "a system mirror",
    "debian_snapshot": "the snapshot service",
    "huggingface": "the Hugging Face mirror",
    "vllm_wheels": "the mirror of vLLM's wheels",
    "vllm_git": "the mirror of vLLM's repository",
    "proxy": "the proxy",
}
# Libraries read these by themselves, unless the field replaces them.
_ADDRESS_VARIABLES = {
    **dict.fromkeys((*PROXY_VARIABLES, "all_proxy", "ALL_PROXY"), "proxy"),
    "HF_ENDPOINT": "huggingface",
}
FORMAT = 1
# Key in the file -> (field of Settings, the type of its value).
_KEYS: dict[str, tuple[str, type]] = {
    "images": ("images", list),
    "ca_bundle": ("ca_bundles", str),
    "proxy": ("proxy", str),
    "no_proxy": ("no_proxy", str),
    "build_network": ("build_network", str),
    "index_strategy": ("index_strategy", str),
    "insecure_registries": ("insecure_registries", list),
    "mirrors.python": ("python_index", str),
    "mirrors.extra_python": ("extra_python_indexes", list),
    "mirrors.python_packages": ("package_indexes", dict),
    "mirrors.conda": ("conda_channel", str),
    "mirrors.system": ("system_mirrors", dict),
    "mirrors.apt": ("apt_mirror", str),
    "mirrors.dnf": ("dnf_mirror", str),
    "mirrors.debian_snapshot": ("debian_snapshot", str),
    "mirrors.huggingface": ("huggingface", str),
    "mirrors.vllm_wheels": ("vllm_wheels", str),
    "mirrors.vllm_git": ("vllm_git", str),
}
_EXPECTED: dict[type, str] = {
    str: "must be quoted text.",
    list: "must be a list of quoted URLs.",
    dict: 'must be a table with both sides quoted: "name" = "https://mirror.example/path".',
}


@dataclass(frozen=True)
class Settings:
    """An empty value means the default of whichever library does the download."""

    images: tuple[str, ...] = ()
    """The folders of the team's devices, for a command that is given no --images."""
    python_index: str = ""
    extra_python_indexes: tuple[str, ...] = ()
    package_indexes: Mapping[str, str] = field(default_factory=dict)
    """A package's name, or a pattern -> the only index that may supply it."""
    index_strategy: str = FIRST_INDEX
    indexes_that_forbid: tuple[str, ...] = ()
    """The indexes whose 403 means "not found", as the user has told uv. They are written without a login."""
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    insecure_hosts: tuple[str, ...] = ()
    conda_channel: str = ""
    system_mirrors: Mapping[str, str] = field(default_factory=dict)
    """A distribution's ID in os-release, or the name of another of its archives -> the mirror."""
    apt_mirror: str = ""
    """The mirror of Debian's archive."""
    dnf_mirror: str = ""
    """For a distribution that uses dnf or yum, and has no mirror of its own."""
    debian_snapshot: str = ""
    """The site's own service for the packages that have left Debian's mirrors."""
    huggingface: str = ""
    vllm_wheels: str = ""
    """The mirror of the index that has vLLM's wheel of each commit."""
    vllm_git: str = ""
    ca_bundles: tuple[str, ...] = ()
    proxy: str = ""
    no_proxy: str = ""
    registries: Mapping[str, str] = field(default_factory=dict)
    insecure_registries: tuple[str, ...] = ()
    build_network: str = "default"
    may_pull: bool = True
    may_ask_public_snapshot: bool = True
    offline_archive: str = ""
    """With it, nothing is fetched: the cache has been filled from that archive."""
    offline_commit: tuple[str, int] | None = None
    """The commit that the archive was written from, and its time, if the device is still as it was there."""
    scan: tuple[str, Any] | None = None
    """The file that has a `[scan]` table, and that table. The bootstrap lacks the library that checks it."""

    @property
    def python_sources(self) -> tuple[str, ...]:
        return self.python_index, *self.extra_python_indexes, *self.package_indexes.values(), *self.find_links

    def pull_reference(self, reference: str) -> str:
        """Apply the longest registry rewrite that matches whole path segments."""
        full = _with_registry(reference)
        for written in sorted(self.registries, key=len, reverse=True):
            prefix = written.rstrip("/")
            if full.startswith(f"{prefix}/"):
                return self.registries[written].rstrip("/") + full.removeprefix(prefix)
        return reference

    def original_reference(self, reference: str) -> str:
        """Undo `pull_reference`, so that no label names the site's mirror."""
        for prefix, mirror in self.registries.items():
            if reference.startswith(f"{mirror.rstrip('/')}/"):
                return prefix.rstrip("/") + reference.removeprefix(mirror.rstrip("/"))
        return reference


def _with_registry(reference: str) -> str:
    first, slash, _ = reference.partition("/")
    if not slash:
        return f"docker.io/library/{reference}"
    if "." in first or ":" in first or first == "localhost":
        return reference
    return f"docker.io/{reference}"


def _sources(environment: Mapping[str, str], folder: Path, with_conda: bool) -> Iterator[Source]:
    if with_conda:
        yield from other_tools.conda_settings(environment)
    yield from other_tools.pip_and_uv_settings(environment, folder)
    yield from _kiln_toml(environment, folder)


def load_settings(environment: Mapping[str, str], folder: Path, *, with_conda: bool = True) -> Settings:
    """conda's settings need the YAML library, which the bootstrap has yet to install."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    uv_indexes: list[UvIndex] = []
    bundles = [environment[name] for name in CA_VARIABLES if os.path.isfile(environment.get(name, ""))]
    for origin, found in _sources(environment, folder, with_conda):
        bundles += found.pop("ca_bundles", ())
        added = found.pop("uv_indexes", [])
        for index in added:
            _check_address(index.address, origin, "a Python index")
        # As in uv, a stronger source's indexes go first, and replace only those of the same name.
        names = {index.name for index in added if index.name}
        uv_indexes = added + [index for index in uv_indexes if index.name not in names]
        values.update(found)
        origins.update(dict.fromkeys(found, origin))
    values["may_pull"] = _is_allowed("KILN_PULL", environment)
    values["may_ask_public_snapshot"] = _is_allowed("KILN_PUBLIC_SNAPSHOT", environment)
    _check_values(values, origins, environment)
    extra_of_uv = [index.address for index in uv_indexes if index.is_extra]
    extra_of_pip = values.pop("pip_indexes", ())
    values.setdefault("extra_python_indexes", (*extra_of_uv, *extra_of_pip))
    values |= _python_indexes(values, uv_indexes) | _system_mirrors(values)
    return Settings(**values, ca_bundles=tuple(dict.fromkeys(bundles)))


def _is_allowed(variable: str, environment: Mapping[str, str]) -> bool:
    value = environment.get(variable, "").lower() or "missing"
    if value not in ("missing", "never"):
        raise UsageError(f"{variable} is {value!r}.", "Set it to `never`, or to `missing` (the default).")
    return value == "missing"


def _check_values(
    values: Mapping[str, Any], origins: Mapping[str, str], environment: Mapping[str, str]
) -> None:
    for name, subject in _ADDRESSES.items():
        for address in _texts_in(values.get(name, [])):
            _check_address(address, origins[name], subject)
    for variable, name in _ADDRESS_VARIABLES.items():
        if not values.get(name):
            _check_address(environment.get(variable, ""), variable, _ADDRESSES[name])
    if any(map(contains_password, values.get("registries", {}).values())):
        raise UsageError(
            f"{origins['registries']}: registries: a rewrite contains a password.", "Use `docker login`."
        )
    if values.get("index_strategy", FIRST_INDEX) not in _STRATEGIES:
        raise UsageError(
            f"{origins['index_strategy']}: the index strategy is not known.",
            f"Choose one of {', '.join(_STRATEGIES)}.",
        )


def _texts_in(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def _python_indexes(values: Mapping[str, Any], uv_indexes: list[UvIndex]) -> dict[str, Any]:
    """An index that is named in several places needs its login in only one of them."""
    main = values.get("python_index", "")
    extra = values["extra_python_indexes"]
    known = (main, *extra, *(index.address for index in uv_indexes))
    with_logins = {without_login(address): address for address in reversed(known) if login_in(address)}

    def completed(address: str) -> str:
        return address if login_in(address) else with_logins.get(without_login(address), address)

    package_indexes = {}
    for name, address in values.get("package_indexes", {}).items():
        package_indexes[re.sub(r"[-_.]+", "-", name).lower()] = completed(address)
    return {
        "python_index": completed(main),
        "extra_python_indexes": tuple(dict.fromkeys(map(completed, extra))),
        "package_indexes": package_indexes,
        "indexes_that_forbid": tuple(
            without_login(index.address) for index in uv_indexes if index.ignores_403
        ),
    }


def _system_mirrors(values: Mapping[str, Any]) -> dict[str, Any]:
    """`mirrors.apt` names no distribution. It is Debian's, unless the end of its address says Ubuntu."""
    mirrors = {name.lower(): address for name, address in values.get("system_mirrors", {}).items()}
    if address := values.get("apt_mirror"):
        folder = without_login(address).rpartition("/")[2].lower()
        ubuntu = "ubuntu-ports" if "ports" in folder else "ubuntu"
        mirrors.setdefault(ubuntu if "ubuntu" in folder else "debian", address)
    return {"system_mirrors": mirrors, "apt_mirror": mirrors.get("debian", "")}


def _check_address(address: str, origin: str, subject: str) -> None:
    """The message never shows the address: where it cannot be parsed, its password cannot be found for certain."""
    if is_misread(address):
        raise UsageError(f"{origin}: the URL of {subject} is not valid.", HOW_TO_WRITE)
    remember_password_in(address)


def kiln_toml_in_use(environment: Mapping[str, str], folder: Path) -> Path | None:
    if named := environment.get("KILN_CONFIG"):
        return Path(named)
    places = [folder]
    if not paths.INSTALLED:
        places.append(paths.DATA)  # The top of the checkout.
    places.append(config_home(environment) / "vllm-kiln")
    for place in places:
        if os.path.lexists(place / "kiln.toml"):
            return place / "kiln.toml"
    return None


def images_folders(environment: Mapping[str, str], folder: Path) -> list[Path]:
    """Only kiln.toml is read, so that listing devices does not depend on pip's or conda's settings."""
    path = kiln_toml_in_use(environment, folder)
    if path is None:
        return []
    return [Path(name) for name in _read_kiln_toml(path).get("images", ())]


def _kiln_toml(environment: Mapping[str, str], folder: Path) -> Iterator[Source]:
    if path := kiln_toml_in_use(environment, folder):
        yield str(path), _read_kiln_toml(path)


def _read_kiln_toml(path: Path) -> dict[str, Any]:
    document = read_toml(path)
    _check_format(document.pop("format", FORMAT), path)
    values: dict[str, Any] = {"registries": document.pop("registries", {})}
    if "scan" in document:
        values["scan"] = (str(path), document.pop("scan"))
    problems: list[tuple[str, str]] = []
    registries = values["registries"]
    if not isinstance(registries, dict) or not all(isinstance(to, str) for to in registries.values()):
        problems.append(
            ("registries", 'write each rewrite with both sides quoted: "quay.io" = "mirror.example/quay".')
        )
    if isinstance(document.get("mirrors"), dict):
        document.update({f"mirrors.{key}": value for key, value in document.pop("mirrors").items()})
    if isinstance(document.get("images"), str):
        document["images"] = [document["images"]]
    for key, value in document.items():
        if problem := _problem_with(key, value):
            problems.append((key, problem))
        elif key == "images":
            values[key] = tuple(str(user_path(name, path.parent)) for name in value)
        elif key == "ca_bundle":
            values["ca_bundles"] = (str(user_path(value, path.parent)),)
        else:
            field_name, _ = _KEYS[key]
            values[field_name] = tuple(value) if isinstance(value, list) else value
    if problems:
        raise UsageError(
            "\n".join(first_problems(path, problems, _with_hint)), "See docs/reference/settings.md."
        )
    if values.get("python_index"):
        values["no_index"] = False
    return values


def _check_format(written: object, path: Path) -> None:
    if written == FORMAT:
        return
    if not isinstance(written, int):
        raise UsageError(
            f"{path}: format: must be a whole number.", f"Write format = {FORMAT}, with no quotes."
        )
    raise UsageError(
        f"{path}: format: this vllm-kiln reads format {FORMAT}.",
        f"Write format = {FORMAT}, or upgrade vllm-kiln.",
    )


def _with_hint(problem: tuple[str, str]) -> str:
    key, text = problem
    if key in _KEYS or key == "registries":
        return f"{key}: {text}"
    return f"{key}: {text}{suggestion(key, [*_KEYS, 'scan'])}"


def _problem_with(key: str, value: Any) -> str:
    if key not in _KEYS:
        return "unknown key."
    _, kind = _KEYS[key]
    items = _texts_in(value)
    if not isinstance(value, kind) or not all(isinstance(item, str) for item in items):
        return "must be a quoted folder, or a list of them." if key == "images" else _EXPECTED[kind]
    if any("\0" in item for item in items):
        return "contains a null character. Remove it."
    if key.startswith("mirrors.") and not all(item.startswith(("http://", "https://")) for item in items):
        return "must start with https:// or http://."
    return ""
