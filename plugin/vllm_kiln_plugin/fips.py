"""In FIPS mode, keeps Python from importing a package whose own copy of OpenSSL would abort the process.

Wheels that are built on Red Hat's systems, such as OpenCV's, may contain Red Hat's OpenSSL 1. In FIPS mode it
checks its own file as it loads, and a copy in a wheel always fails that check. FIPS mode itself stays as it is.
"""

from __future__ import annotations

import os
import sys

_VARIABLE = "OPENSSL_FORCE_FIPS_MODE"
_KERNEL_SWITCH = "/proc/sys/crypto/fips_enabled"
_MARKS_OF_THE_CHECK = (b"/proc/sys/crypto/fips_enabled", b"FATAL FIPS SELFTEST FAILURE")


def turned_on_by() -> str:
    """What turns FIPS mode on, as that OpenSSL decides it. Empty: nothing does."""
    if _VARIABLE in os.environ:  # Its value does not matter.
        return _VARIABLE
    return _KERNEL_SWITCH if _read(_KERNEL_SWITCH).startswith(b"1") else ""


def hide_aborting_packages() -> None:
    """An import then raises ImportError, and vLLM does without an optional package."""
    for modules in aborting_packages().values():
        for module in modules:
            sys.modules.setdefault(module, None)  # type: ignore[arg-type]


def warnings() -> list[str]:
    switch = turned_on_by()
    if not switch:
        return []
    return [
        f"WARNING: FIPS mode is on ({switch}), and {package} contains its own OpenSSL, which would abort the server. "
        f"So `import {', '.join(modules)}` fails here, and so does every feature that needs it."
        for package, modules in aborting_packages().items()
    ]


def aborting_packages() -> dict[str, list[str]]:
    """The modules of each such package. Every Python start runs this, and `importlib.metadata` is slow."""
    found = {}
    for folder in filter(os.path.isdir, sys.path):
        for entry in _listing(folder):
            if not entry.endswith(".dist-info"):
                continue
            files = _files_if_aborting(folder, entry)
            if files:
                package = entry.partition("-")[0].replace("_", "-")
                modules = {_importable_top(folder, file) for file in files if file.endswith(".so")}
                found[package] = sorted(filter(None, modules))
    return found


def _files_if_aborting(folder: str, dist_info: str) -> list[str]:
    """All of a package's files, if one of them is an OpenSSL that would abort. Otherwise none."""
    record = _read(os.path.join(folder, dist_info, "RECORD"))
    if b"libcrypto" not in record:
        return []
    files = [os.fsdecode(line).partition(",")[0] for line in record.splitlines()]
    copies = [file for file in files if os.path.basename(file).startswith("libcrypto")]
    if any(_aborts(os.path.join(folder, file)) for file in copies):
        return files
    return []


def _aborts(library: str) -> bool:
    content = _read(library)
    return all(mark in content for mark in _MARKS_OF_THE_CHECK)


def _importable_top(folder: str, file: str) -> str:
    """The outermost package or module that contains the file. A namespace contains other packages too."""
    *parents, name = file.split("/")
    if not all(parent.isidentifier() for parent in parents):
        return ""
    for depth in range(1, len(parents) + 1):
        if os.path.exists(os.path.join(folder, *parents[:depth], "__init__.py")):
            return ".".join(parents[:depth])
    return ".".join([*parents, name.partition(".")[0]])


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
