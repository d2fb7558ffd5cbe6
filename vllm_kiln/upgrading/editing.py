"""Edit a device file as its author would, and write it together with other files or not at all."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from vllm_kiln._util.files import replacing
from vllm_kiln._util.user_files import decode_text, user_path
from vllm_kiln.devices.values import patch_id
from vllm_kiln.errors import UsageError

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def with_version(content: bytes, version: str, name: str) -> bytes:
    """The device file with that `vllm.version`."""
    by_hand = f'Set version = "{version}" under [vllm] yourself, and build.'
    return _rewritten(content, name, by_hand, lambda text: _with_value(text, "version", version))


def with_entry(content: bytes, key: str, entry: str, name: str) -> bytes:
    """The device file with one more entry at the end of that list under [vllm]."""
    by_hand = f"Write {key} = [] under [vllm] yourself, and run this again."
    return _rewritten(content, name, by_hand, lambda text: _with_entry(text, key, entry))


def without_patch(content: bytes, patch: str, name: str) -> bytes:
    """The device file with no source patch of that id in `vllm.patches`."""
    by_hand = f"Take {patch} out of vllm.patches yourself, and run this again."
    return _rewritten(content, name, by_hand, lambda text: _without_patch(text, patch))


def _rewritten(content: bytes, name: str, by_hand: str, edit: Callable[[str], str]) -> bytes:
    """The file keeps its encoding, and each line keeps its ending."""
    try:
        edited = edit(decode_text(content, name))
    except TOMLKitError as error:
        raise UsageError(f"{name} cannot be edited: {error}", by_hand) from None
    encoding = json.detect_encoding(content)
    return _with_line_endings_of(content.decode(encoding), edited).encode(encoding)


def _with_value(text: str, key: str, value: str | list[str]) -> str:
    document: Any = tomlkit.parse(text)
    if "vllm" not in document:
        gap = "\n" * (2 - min(2, len(text) - len(text.rstrip("\n"))))
        return f"{text}{gap}[vllm]\n{tomlkit.dumps({key: value})}"
    wanted = document.unwrap()
    earlier = document["vllm"].get(key)
    if earlier == value:
        return text
    wanted["vllm"][key] = value
    is_literal = earlier is not None and earlier.as_string().startswith("'")
    before = tomlkit.dumps(document)
    document["vllm"][key] = tomlkit.string(value, literal=is_literal) if isinstance(value, str) else value
    return _first_that_means(wanted, _with_same_change(text, before, tomlkit.dumps(document)))


def _with_entry(text: str, key: str, entry: str) -> str:
    document: Any = tomlkit.parse(text)
    entries = document.get("vllm", {}).get(key)
    if entries is None:
        return _with_value(text, key, [entry])
    wanted = document.unwrap()
    wanted["vllm"][key].append(entry)
    before = tomlkit.dumps(document)
    entries.append(entry)
    return _first_that_means(wanted, _with_same_change(text, before, tomlkit.dumps(document)))


def _without_patch(text: str, patch: str) -> str:
    """tomlkit would delete the comment beside an entry too, so the entry is cut out of the text."""
    document: Any = tomlkit.parse(text)
    for position, entry in enumerate(document["vllm"]["patches"]):
        if patch_id(entry) == patch and not entry.endswith(".py"):
            wanted = document.unwrap()
            del wanted["vllm"]["patches"][position]
            shorter = _first_that_means(wanted, _without_item(text, entry.as_string()))
            return _without_patch(shorter, patch)  # It may be listed twice.
    return text


def _without_item(text: str, item: str) -> Iterator[str]:
    """Each way to cut it out of a list, the tidiest first."""
    item = re.escape(item)
    whole_line = rf"^[ \t]*(?:,[ \t]*)?{item}[ \t]*,?[ \t]*\n"
    for pattern in (whole_line, rf"{item}\s*,[ \t]*", rf",[ \t]*{item}", rf"{item}[ \t]*"):
        for found in re.finditer(pattern, text, re.MULTILINE):
            yield text[: found.start()] + text[found.end() :]


def _first_that_means(wanted: object, texts: Iterable[str]) -> str:
    for text in texts:
        with suppress(TOMLKitError):
            if tomlkit.parse(text).unwrap() == wanted:
                return text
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
        raise UsageError(f"{path} cannot be written.", "Check its permissions and its folder's.")


@contextmanager
def written(files: Mapping[Path, bytes], earlier: Mapping[Path, bytes | None]) -> Iterator[None]:
    """Write the files, which must still be as `earlier`. If that or the block fails, they are put back."""
    changed = [path for path in files if content_of(path) != earlier[path]]
    if changed:
        raise UsageError(
            f"{changed[0]} was changed in the meantime, so nothing was written.",
            "Run the command again. Any finished layers are kept.",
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
