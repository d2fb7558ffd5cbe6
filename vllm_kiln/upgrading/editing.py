"""Set the version in a device file, and write it together with its locks or not at all."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from vllm_kiln._util.files import replacing
from vllm_kiln._util.user_files import decode_text, user_path
from vllm_kiln.errors import UsageError

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def with_version(content: bytes, version: str, name: str) -> bytes:
    """The device file with that `vllm.version`. It keeps its encoding, and each line keeps its ending."""
    try:
        edited = _edited(decode_text(content, name), version)
    except TOMLKitError as error:
        remedy = f'Set version = "{version}" under [vllm] yourself, and build.'
        raise UsageError(f"{name} cannot be edited: {error}", remedy) from None
    encoding = json.detect_encoding(content)
    return _with_line_endings_of(content.decode(encoding), edited).encode(encoding)


def _edited(text: str, version: str) -> str:
    document: Any = tomlkit.parse(text)
    if "vllm" not in document:
        gap = "\n" * (2 - min(2, len(text) - len(text.rstrip("\n"))))
        return f'{text}{gap}[vllm]\nversion = "{version}"\n'
    wanted = document.unwrap()
    earlier = document["vllm"].get("version")
    if earlier == version:
        return text
    wanted["vllm"]["version"] = version
    is_literal = earlier is not None and earlier.as_string().startswith("'")
    before = tomlkit.dumps(document)
    document["vllm"]["version"] = tomlkit.string(version, literal=is_literal)
    for edited in _with_same_change(text, before, tomlkit.dumps(document)):
        with suppress(TOMLKitError):
            if tomlkit.parse(edited).unwrap() == wanted:
                return edited
    raise TOMLKitError("another key would change too.")


def _with_same_change(text: str, before: str, after: str) -> Iterator[str]:
    """tomlkit gathers [[steps]] that stand apart. So its change is made in the text itself, wherever it may fit."""
    if before == text:
        yield after
    start = before.rfind("\n", 0, max(_same_start(before, after) - 1, 0)) + 1
    same_end = _same_start(before[start:][::-1], after[start:][::-1])
    old = before[start : len(before) - same_end]
    new = after[start : len(after) - same_end]
    for found in re.finditer(f"^{re.escape(old)}", text, re.MULTILINE):
        yield text[: found.start()] + new + text[found.end() :]


def _same_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  These are texts, not paths.


def _with_line_endings_of(typed: str, edited: str) -> str:
    before = _LINE.findall(typed)
    after = _LINE.findall(edited)
    plain = [re.sub(r"\r\n?", "\n", line) for line in before]
    lines: list[str] = []
    for kind, start, end, first, last in SequenceMatcher(None, plain, after).get_opcodes():
        nearest = re.search(r"\r\n?|\n", "".join([*before[start:], *before]))
        changed = (line.replace("\n", nearest[0] if nearest else "\n") for line in after[first:last])
        lines += before[start:end] if kind == "equal" else changed
    return "".join(lines)


def content_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def check_writable(path: Path) -> None:
    real = user_path(path)
    if not all(os.access(part, os.W_OK) for part in (real, real.parent) if part.exists()):
        raise UsageError(
            f"{path} cannot be written.", "Check its permissions and its folder's, or use --dry-run."
        )


@contextmanager
def written(files: Mapping[Path, bytes], earlier: Mapping[Path, bytes | None]) -> Iterator[None]:
    """Write the files, which must still be as `earlier`. If that or the block fails, they are put back."""
    changed = [path for path in files if content_of(path) != earlier[path]]
    if changed:
        raise UsageError(
            f"{changed[0]} was changed during the upgrade, so nothing was written.",
            "Run it again. The finished layers are kept.",
        )
    try:
        for path, content in files.items():
            _put(path, content)
        yield
    except BaseException:
        for path in files:
            _put(path, earlier[path])
        raise


def _put(path: Path, content: bytes | None) -> None:
    real = user_path(path)  # A link stays a link.
    if content is None:
        real.unlink(missing_ok=True)
    elif content != content_of(real):
        with replacing(real) as partial:
            partial.write_bytes(content)
            if real.exists():
                shutil.copymode(real, partial)
