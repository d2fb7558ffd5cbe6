"""Install system packages with the base's own manager. Its settings, lists and caches live in a temporary folder.

The locked files are installed where they are given. Otherwise the packages are fetched by their names.

Usage: install_system.py apt=PACKAGE... dnf=PACKAGE...
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# BuildKit's secret, or a file in the stage that the classic builder throws away.
_SITE_FILES = (Path("/kiln-site.json"), Path("/inputs/site.json"))
_ETC = Path("/etc")
_LOCKED = Path("/kiln-downloads")
# Hooks and helper programs write these, whatever the manager itself was told.
_LEFTOVERS = (
    "cache/apt/**/*",
    "cache/dnf/**/*",
    "cache/yum/**/*",
    "cache/ldconfig/*",
    "log/alternatives.log",
)


def mirrored_apt_sources(
    sources: Mapping[str, str], mirrors: Mapping[str, str], release: Mapping[str, str], machine: str
) -> dict[str, str]:
    """Point each of the distribution's own archives at its mirror. Those of other publishers stay."""
    system = release["ID"].lower()
    if system in mirrors:
        mirrors = {f"{system}-security": _security_mirror(mirrors[system], system), **mirrors}
    own = re.compile(rf"https?://[^/\s]+/({re.escape(system)}(?:-ports|-security)?)/?(?=\s)")
    if any(own.search(re.sub(r"#.*", "", text)) for text in sources.values()):

        def mirror_of(archive: re.Match[str]) -> str:
            return mirrors.get(archive[1], archive[0])

        return {name: own.sub(mirror_of, text) for name, text in sources.items()}
    # Ubuntu keeps the packages of all other processors in an archive of their own.
    mirror = mirrors.get("ubuntu-ports" if system == "ubuntu" and machine != "x86_64" else system)
    if not mirror:
        return dict(sources)
    suite = release["VERSION_CODENAME"]
    components = "main universe" if system == "ubuntu" else "main"
    security = mirrors["debian-security"] if system == "debian" else mirror
    lines = f"deb {mirror} {suite} {components}\ndeb {security} {suite}-security {components}\n"
    return {**sources, "kiln-mirror.list": lines}


def _security_mirror(mirror: str, system: str) -> str:
    """A snapshot's address has a date after the archive's name, as in `archive/debian/20260101T000000Z`."""
    parts = re.fullmatch(rf"(https?://.+/{re.escape(system)})(/.*)?", mirror)
    if parts is None:
        return f"{mirror}-security"
    return f"{parts[1]}-security{parts[2] or ''}"


def mirrored_dnf_files(files: Mapping[str, str], mirrors: Mapping[str, str], system: str) -> dict[str, str]:
    """A mirror serves the files whose names start with its own, as `openeuler` does `openEuler.repo`."""
    has_own_files = any(name.lower().startswith(system) for name in files)
    fallback = mirrors.get(system) or mirrors.get("dnf", "")
    if system in mirrors and has_own_files:
        fallback = ""  # The other files are other publishers'.
    mirrored = {}
    for name, text in files.items():
        prefixes = [prefix for prefix in mirrors if name.lower().startswith(prefix)]
        mirror = mirrors[max(prefixes, key=len)] if prefixes else fallback
        mirrored[name] = mirrored_repositories(text, mirror) if mirror else text
    return mirrored


def mirrored_repositories(text: str, mirror: str) -> str:
    """The mirror takes the place of each address's host, and of the mirror list beside it."""
    sections = []
    for section in re.split(r"(?m)^(?=\[)", text):
        address = r"(?m)^#?[ \t]*(baseurl|gpgkey)[ \t]*=[ \t]*https?://[^/\s]+(\S*)"
        section = re.sub(address, lambda found: _mirrored_setting(found[1], found[2], mirror), section)
        if f"baseurl={mirror}" in section:
            section = re.sub(r"(?m)^(metalink|mirrorlist)\b.*\n?", "", section)
        sections.append(section)
    return "".join(sections)


def _mirrored_setting(key: str, path: str, mirror: str) -> str:
    """A public mirror lacks the origin's leading folders, and a proxy of the origin has them. dnf tries both."""
    short_path = re.sub(r"^/(\$contentdir|pub/[^/]+)(?=/)", "", path)
    if key == "baseurl" and short_path != path:
        return f"{key}={mirror}{short_path} {mirror}{path}"
    return f"{key}={mirror}{path}"


def _write_all(files: Mapping[str, str], folder: Path) -> Path:
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def _has_locked_files() -> bool:
    return (_LOCKED / "installed.json").exists()


def install_with_apt(
    packages: Sequence[str], mirrors: Mapping[str, str], authorities: str, scratch: Path
) -> int:
    for folder in ("lists/partial", "cache/archives/partial", "log"):
        (scratch / folder).mkdir(parents=True)
    settings = {
        "Dir::State::lists": f"{scratch}/lists",
        "Dir::Cache": f"{scratch}/cache",
        "Dir::Log": f"{scratch}/log",
        "DPkg::Options::": f"--log={scratch}/log/dpkg",
        "APT::Sandbox::User": "root",
        "Acquire::Languages": "none",
        "Acquire::Retries": "1",
        "Acquire::http::Timeout": "20",
    }
    if authorities:
        settings["Acquire::https::CAInfo"] = authorities
    if mirrors:
        files = [*(_ETC / "apt").glob("sources.list"), *(_ETC / "apt/sources.list.d").glob("*")]
        own = {file.name: file.read_text() for file in files if file.suffix in (".list", ".sources")}
        release = platform.freedesktop_os_release()
        sources = mirrored_apt_sources(own, mirrors, release, platform.machine())
        if sources == own:
            print(f"mirrors.system has no mirror for this {release['ID']} base, so it uses its own sources.")
        settings["Dir::Etc::sourceparts"] = str(_write_all(sources, scratch / "sources"))
        settings["Dir::Etc::sourcelist"] = os.devnull
    apt = ["apt-get", "--quiet", "--yes", *(f"--option={name}={value}" for name, value in settings.items())]
    os.environ["DEBIAN_FRONTEND"] = "noninteractive"
    if not _has_locked_files():
        subprocess.call([*apt, "update"])  # A vendor's base often lists a source that only it can reach.
    return subprocess.call([*apt, "install", "--no-install-recommends", *packages])


def install_with_dnf(
    packages: Sequence[str], mirrors: Mapping[str, str], authorities: str, scratch: Path
) -> int:
    settings = {
        "cachedir": f"{scratch}/cache",
        "logdir": f"{scratch}/log",
        "install_weak_deps": "False",
        "*.skip_if_unavailable": "True",
        "retries": "2",
        "timeout": "20",
    }
    if authorities:
        settings["sslcacert"] = authorities
    if mirrors:
        files = {file.name: file.read_text() for file in (_ETC / "yum.repos.d").glob("*.repo")}
        repositories = mirrored_dnf_files(files, mirrors, platform.freedesktop_os_release()["ID"].lower())
        settings["reposdir"] = str(_write_all(repositories, scratch / "repositories"))
    options = [f"--setopt={name}={value}" for name, value in settings.items()]
    if _has_locked_files():
        options.append("--disablerepo=*")
    program = "dnf" if shutil.which("dnf") else "yum"
    if program == "yum":  # It passes over a name that it does not know.
        options.append("--setopt=skip_missing_names_on_install=False")
    return subprocess.call([program, "install", "--assumeyes", *options, *packages])


def _leftovers() -> set[tuple[Path, int]]:
    paths = (path for pattern in _LEFTOVERS for path in Path("/var").glob(pattern))
    return {(path, path.stat().st_mtime_ns) for path in paths if path.is_file()}


def _package_manager() -> str:
    if shutil.which("apt-get"):
        return "apt"
    if shutil.which("dnf") or shutil.which("yum"):
        return "dnf"
    sys.exit("The base has none of apt-get, dnf and yum. Install system packages with a `script` step.")


def _site_settings() -> Any:
    for file in _SITE_FILES:
        if file.is_file():
            return json.loads(file.read_text())
    return {}


def _mirrors_in(site: Mapping[str, Any], manager: str) -> dict[str, str]:
    general_name = "debian" if manager == "apt" else "dnf"
    mirrors = {general_name: site.get(manager), **site.get("system", {})}
    return {system: address.rstrip("/") for system, address in mirrors.items() if address}


def main(arguments: Sequence[str]) -> int:
    manager = _package_manager()
    packages = [entry.partition("=")[2] for entry in arguments if entry.startswith(f"{manager}=")]
    if not packages:
        print(f"The base uses {manager}, for which the device lists no system package.")
        return 0
    if _has_locked_files():
        packages = sorted(map(str, _LOCKED.glob("packages/*")))
        if not packages:
            return 0
        os.environ["SOURCE_DATE_EPOCH"] = "1500000000"  # For the dates in /etc/shadow.
    site = _site_settings()
    install = install_with_apt if manager == "apt" else install_with_dnf
    inherited = _leftovers()
    with tempfile.TemporaryDirectory() as scratch:
        authorities = ""
        if site.get("ca"):
            authorities = f"{scratch}/ca.pem"
            Path(authorities).write_text(site["ca"])
        exit_code = install(packages, _mirrors_in(site, manager), authorities, Path(scratch))
    for path, _ in _leftovers() - inherited:
        path.unlink()
    return exit_code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
