"""Install a layer's downloaded files into this Python, and note them for the audit.

The files were checked against the lock when they were fetched.

Usage: install_packages.py dependencies PROTECTED_PATTERN...
       install_packages.py vllm VERSION [NAME=VALUE]...
       install_packages.py step|script [NAME=VALUE]...
       install_packages.py hotfix|untrimmed
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import invalidate_caches, metadata
from pathlib import Path
from typing import Any

from compile_bytecode import available_memory, compile_files, jobs_here, matches
from probe_base import installed_packages, normalised
from record_protected import record_protected
from strip_symbols import strip_files

from vllm_kiln_plugin.audit.contents import recorded_files

INPUTS = Path("/inputs")
DOWNLOADS = Path("/kiln-downloads")
HOME = Path("/opt/kiln")
# A compiler at work on vLLM's kernels takes about this much.
BYTES_PER_COMPILER = 3_000_000_000
_UNPACKED_PER_PACKED_BYTE = 8


def dependencies(*protected: str) -> None:
    if not (HOME / "protected.json").exists():  # A vendor's base was recorded as it was adopted.
        record_protected(protected, HOME / "protected.json")
    _install_downloads()
    packages = _read(DOWNLOADS / "installed.json")["packages"]
    _record("dependencies", packages, trim_packages(packages, _read(INPUTS / "trim.json")))


def untrimmed() -> None:
    """A lower layer has these packages already. Install again those that an inherited pattern has trimmed."""
    trim = _read(INPUTS / "trim.json")
    packages = _read(DOWNLOADS / "installed.json")["packages"]
    trimmed = [name for name in packages if is_trimmed_by_a_parent(name, trim)]
    files = [file for file in DOWNLOADS.glob("packages/*") if _package_of(file) in trimmed]
    with _scratch_folder() as scratch:
        install(files, scratch, "--reinstall")
    trim_packages(trimmed, trim)


def trim_packages(packages: Collection[str], trim: Mapping[str, Any]) -> list[str]:
    """Drop, strip and compile their files. Returns the sources that got no bytecode."""
    dropped = _matching_files(packages, trim, "drop")
    for path in dropped:
        os.remove(path)
        with suppress(OSError):  # Python would import an empty folder as a package.
            os.removedirs(os.path.dirname(path))
    if trim["strip_symbols"]:
        strip_files(_files(set(packages) - with_requirements(trim["unstripped"], packages)) - dropped)
    skipped = _matching_files(packages, trim, "skip_bytecode")
    compile_files(_files(packages) - skipped)
    return sorted(path for path in skipped if path.endswith(".py"))


def is_trimmed_by_a_parent(package: str, trim: Mapping[str, Any]) -> bool:
    for kind in ("drop", "skip_bytecode"):
        below = {path for path in _files([package]) if matches(path, trim[kind])}
        if below != _matching_files([package], trim, kind):
            return True
    return False


def _matching_files(packages: Collection[str], trim: Mapping[str, Any], kind: str) -> set[str]:
    """Each entry of `spared` has a parent's patterns, and the packages that were added after it set them."""
    not_for: dict[str, set[str]] = {name: set() for name in packages}
    for parent in trim["spared"]:
        for name in with_requirements(parent["packages"], packages):
            not_for[name].update(parent[kind])
    found = set()
    for name in packages:
        patterns = [pattern for pattern in trim[kind] if pattern not in not_for[name]]
        found |= {path for path in _files([name]) if matches(path, patterns)}
    return found


def _package_of(file: Path) -> str:
    if file.suffix == ".whl":
        return normalised(file.name.partition("-")[0])
    return normalised(file.name.rpartition("-")[0])


def hotfix() -> None:
    added = _read(DOWNLOADS / "installed.json")["packages"]
    _install_downloads("--reinstall")
    _record("dependencies", added, _compile(added))


def vllm(version: str, *assignments: str) -> None:
    # vLLM asks git for its version, and a release or a tagless clone has no answer.
    _install_source(
        [*assignments, f"VLLM_VERSION_OVERRIDE={version}", f"SETUPTOOLS_SCM_PRETEND_VERSION={version}"]
    )
    uncompiled = _compile(["vllm"], _read(INPUTS / "trim.json")["skip_bytecode"])
    _record("vllm", {"vllm": metadata.version("vllm")}, uncompiled)


def step(*assignments: str) -> None:
    with _noting_changes() as changes:
        _install_source(assignments)
    _compile(name for name, version in changes.items() if version)


def script(*assignments: str) -> None:
    (file,) = INPUTS.glob("script/*")
    with _noting_changes(), tempfile.TemporaryDirectory() as folder:
        if exit_code := subprocess.call(["env", *assignments, "bash", str(file)], cwd=folder):
            sys.exit(f"{file.name} ended with exit code {exit_code}.")


def install(files: Iterable[Path], scratch: str, *options: str, **variables: str) -> None:
    environment = {
        "MAX_JOBS": str(jobs_here(BYTES_PER_COMPILER)),
        **os.environ,
        **dict.fromkeys(("UV_CACHE_DIR", "TMPDIR", "HOME"), scratch),
        **dict.fromkeys(("UV_NO_INSTALLER_METADATA", "PYTHONDONTWRITEBYTECODE"), "1"),
        "UV_LINK_MODE": "copy" if scratch.startswith("/scratch") else "hardlink",
        **variables,
    }
    command = [f"{DOWNLOADS}/uv", "pip", "install", f"--python={sys.executable}", "--break-system-packages"]
    command += ["--no-config", "--offline", "--no-index", "--no-deps", "--no-build-isolation", *options]
    # Wheels go first, so that a source release finds its build tools among them.
    files = sorted(files)
    wheels = [file for file in files if file.suffix == ".whl"]
    sources = [file for file in files if file.suffix != ".whl"]
    for group in filter(None, (wheels, sources)):
        exit_code = subprocess.call([*command, *map(str, group)], env=environment)
        if exit_code:
            sys.exit(exit_code)
    Path(sys.prefix, ".lock").unlink(missing_ok=True)
    invalidate_caches()


def with_requirements(names: Iterable[str], among: Iterable[str]) -> set[str]:
    """Those packages and all that they may need, whatever the extra or marker."""
    known = set(among)
    found: set[str] = set()
    pending = set(names) & known
    while pending:
        found |= pending
        lines = (line for name in pending for line in metadata.requires(name) or ())
        required = {normalised(re.split(r"[^\w.-]", line)[0]) for line in lines}
        pending = (required & known) - found
    return found


def _install_downloads(*options: str) -> None:
    """A team's own project comes last, and is built with its own locked tools."""
    projects = {folder.name: folder for folder in sorted(DOWNLOADS.glob("tools/*"))}
    with _scratch_folder() as scratch:
        others = [file for file in DOWNLOADS.glob("packages/*") if file.name not in projects]
        install(others, scratch, *options)
        for name, folder in projects.items():
            tools = tempfile.mkdtemp(dir=scratch)
            install(folder.iterdir(), scratch, f"--target={tools}")
            variables = {
                "PYTHONPATH": os.pathsep.join(filter(None, (tools, os.environ.get("PYTHONPATH")))),
                "PATH": f"{tools}/bin:{os.environ['PATH']}",
                "SETUPTOOLS_SCM_PRETEND_VERSION": re.sub(r"^\w+-|\.(zip|tar\.gz)$", "", name),
            }
            install([DOWNLOADS / "packages" / name], scratch, "--reinstall", **variables)


def _install_source(assignments: Sequence[str]) -> None:
    variables = dict(entry.split("=", 1) for entry in assignments)
    with _scratch_folder() as scratch:
        tools = f"{scratch}/build-packages"
        install(DOWNLOADS.glob("build-packages/*"), scratch, f"--target={tools}")
        (source,) = (*DOWNLOADS.glob("packages/*"), *INPUTS.glob("source/*"))
        if source.is_dir():  # A build writes into its tree.
            source = Path(shutil.copytree(source, f"{scratch}/tree"))
        path = os.pathsep.join(filter(None, (tools, {**os.environ, **variables}.get("PYTHONPATH"))))
        install([source], scratch, "--reinstall", **{**variables, "PYTHONPATH": path})


@contextmanager
def _noting_changes() -> Iterator[dict[str, str | None]]:
    """Yields each package that the block changes, with its new version, once the block is over."""
    before = installed_packages()
    times = _install_times()
    changes: dict[str, str | None] = {}
    yield changes
    invalidate_caches()
    after = installed_packages()
    changes |= {name: after.get(name) for name, _ in sorted(before.items() ^ after.items())}
    changes |= {name: after[name] for name, _ in sorted(_install_times() - times) if name in after}
    protected = _read(HOME / "protected.json")["packages"]
    # A vLLM that the device itself replaced is no longer the recorded one.
    for name in changes.keys() & protected.keys():
        if before.get(name) == protected[name]["version"]:
            sys.exit(
                f"The step changes {name} {before[name]} to {after.get(name, 'nothing')}, but python.protected "
                "keeps the base's. Drop the step, or use a base without that package."
            )
    _record("steps", changes, [])


def _install_times() -> set[tuple[str, int]]:
    """They tell a package that was installed again at the same version."""
    records = (file for folder in sys.path for file in Path(folder).glob("*.dist-info/RECORD"))
    return {(normalised(file.parent.name.partition("-")[0]), file.stat().st_mtime_ns) for file in records}


def _scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """/scratch is in memory where the builder has mounts, so it is used only when the files surely fit."""
    packed = sum(path.stat().st_size for path in DOWNLOADS.rglob("*"))
    fits = os.path.isdir("/scratch") and packed * _UNPACKED_PER_PACKED_BYTE < available_memory() / 2
    return tempfile.TemporaryDirectory(dir="/scratch" if fits else None)


def _files(packages: Iterable[str]) -> set[str]:
    files = (file for name in packages for file in recorded_files(metadata.distribution(name)))
    return {file.path for file in files if not file.name.startswith("../")}


def _compile(packages: Iterable[str], skipped: Sequence[str] = ()) -> list[str]:
    return compile_files(_files(packages), skipped)


def _read(path: Path) -> Any:
    return json.loads(path.read_text())


def _record(layer: str, packages: Mapping[str, str | None], uncompiled: Sequence[str]) -> None:
    """Add to what earlier layers of that kind have noted."""
    path = HOME / "installed" / f"{layer}.json"
    earlier = _read(path) if path.exists() else {"packages": {}}
    record = {
        "packages": {**earlier["packages"], **packages},
        "uncompiled": earlier.get("uncompiled") or uncompiled,
    }
    path.write_text(json.dumps({"format": 1, **record}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
