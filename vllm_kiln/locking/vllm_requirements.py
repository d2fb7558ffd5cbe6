"""Read what a vLLM wheel, source release or tree needs, without running its `setup.py`."""

from __future__ import annotations

import email
import os
import re
import tarfile
import zipfile
from collections.abc import Callable
from email.message import Message
from functools import cache, partial
from pathlib import Path

from vllm_kiln.errors import UsageError
from vllm_kiln.locking.requirements_files import Requirements, read_requirements
from vllm_kiln.user_files import LARGEST_FILE, decode_text, read_text

# What vLLM needs on any device; the second is its name before 0.8.
_COMMON_REQUIREMENTS = ("requirements/common.txt", "requirements-common.txt")
_REMEDY = "Give a wheel, a .tar.gz source release or the top folder of a tree of vLLM."


def vllm_requirements(source: Path, name: str) -> Requirements:
    try:
        if name.endswith(".whl"):
            return Requirements(list(wheel_metadata(source).get_all("Requires-Dist", [])))
        if source.is_dir():
            return _common(partial(_from_folder, source), name)
        with tarfile.open(source) as release:
            return _common(cache(partial(text_in_archive, release, name)), name)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, StopIteration) as error:
        raise UsageError(
            f"{name} cannot be read: {str(error).splitlines()[:1] or 'no metadata'}", _REMEDY
        ) from None


def _common(text_of: Callable[[str], str | None], name: str) -> Requirements:
    for file in _COMMON_REQUIREMENTS:
        if text_of(file) is not None:
            return read_requirements(file, text_of, name)
    raise UsageError(f"{name} holds no {_COMMON_REQUIREMENTS[0]}.", _REMEDY)


def wheel_metadata(path: Path) -> Message:
    with zipfile.ZipFile(path) as wheel:
        metadata = next(name for name in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        return email.message_from_bytes(wheel.read(metadata))


def _from_folder(folder: Path, path: str) -> str | None:
    return read_text(folder / path) if os.path.lexists(folder / path) else None


def text_in_archive(release: tarfile.TarFile, name: str, path: str) -> str | None:
    """`path` starts beneath the archive's one top folder."""
    for member in release:
        if member.name.partition("/")[2] == path and (stream := release.extractfile(member)):
            return decode_text(stream.read(LARGEST_FILE + 1), f"{name}/{path}")
    return None
