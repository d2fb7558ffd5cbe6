"""Find and read the files that users name. This is the one place where their bytes become text."""

from __future__ import annotations

import codecs
import os
import re
from pathlib import Path

from vllm_kiln.errors import UsageError

LARGEST_FILE = 1_000_000


def user_path(typed: str | Path, folder: Path = Path()) -> Path:
    """The real path. Unlike pathlib, this leaves a symlink loop or an unknown `~user` to fail when it is used."""
    return Path(os.path.realpath(folder / os.path.expanduser(typed)))


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            return decode_text(stream.read(LARGEST_FILE + 1), str(path))
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None


def decode_text(content: bytes, name: str) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes. Every line ends in a line feed."""
    if len(content) > LARGEST_FILE:
        raise UsageError(f"{name}: larger than 1 MB.", "Is it the right file?")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}: line {line} is not UTF-8 text.", "Save the file as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text)


def without_long_gaps(text: str) -> str:
    """For configparser and pip's parser, whose time grows with the square of a run of spaces."""
    return re.sub(r"[^\S\n]{100,}", " " * 100, text)
