"""Read what a vLLM wheel, source release or tree needs, without running its `setup.py`."""

from __future__ import annotations

import email
import re
import tarfile
import zipfile
from pathlib import Path

from vllm_kiln.errors import UsageError

# What vLLM needs on any device; the second is its name before 0.8.
_COMMON_REQUIREMENTS = ("requirements/common.txt", "requirements-common.txt")
_REMEDY = "Give a wheel, a .tar.gz source release or the top folder of a tree of vLLM."


def vllm_requirements(source: Path, name: str) -> list[str]:
    try:
        if name.endswith(".whl"):
            return _wheel_requirements(source)
        text = _from_folder(source) if source.is_dir() else _from_archive(source)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, StopIteration) as error:
        raise UsageError(
            f"{name} cannot be read: {str(error).splitlines()[:1] or 'no metadata'}", _REMEDY
        ) from None
    if text is None:
        raise UsageError(f"{name} holds no {_COMMON_REQUIREMENTS[0]}.", _REMEDY)
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("-")]


def _wheel_requirements(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as wheel:
        metadata = next(name for name in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        return list(email.message_from_bytes(wheel.read(metadata)).get_all("Requires-Dist", []))


def _from_folder(folder: Path) -> str | None:
    files = (folder / name for name in _COMMON_REQUIREMENTS)
    return next((file.read_text(encoding="utf-8") for file in files if file.is_file()), None)


def _from_archive(path: Path) -> str | None:
    with tarfile.open(path) as release:
        for member in release:
            if member.name.partition("/")[2] in _COMMON_REQUIREMENTS and (
                stream := release.extractfile(member)
            ):
                return stream.read().decode()
    return None
