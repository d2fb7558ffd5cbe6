"""Write a commit in place of the version in a device file, or a version in place of the commit."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vllm_kiln._util.user_files import decode_text, tomllib
from vllm_kiln.errors import UsageError
from vllm_kiln.upgrading.editing import with_version


def with_vllm(content: bytes, version: str, commit: str, name: str) -> bytes:
    """The file then has one of the two keys: `commit` if that is given. It takes the other's line and comment."""
    keys = _parsed(content).get("vllm", {})
    if "commit" in keys:
        new_key = "" if "version" in keys else "version"
        content = _with_key_changed(content, "commit", new_key, name)
    content = with_version(content, commit or version, name)
    return _with_key_changed(content, "version", "commit", name) if commit else content


def _with_key_changed(content: bytes, key: str, new_key: str, name: str) -> bytes:
    """Rename a key of [vllm], or remove it if there is no `new_key`. Each place is tried, and checked by parsing."""
    wanted = _parsed(content)
    value = wanted["vllm"].pop(key)
    if new_key:
        wanted["vllm"][new_key] = value
    encoding = json.detect_encoding(content)
    for text in _attempts(content.decode(encoding), key, new_key):
        edited = text.encode(encoding)
        with suppress(ValueError):
            if _parsed(edited) == wanted:
                return edited
    raise UsageError(
        f"{name} cannot be edited: vllm.{key} is written in an unusual way.",
        f'Write it on a line of its own, as {key} = "{value}" under [vllm].',
    )


def _attempts(text: str, key: str, new_key: str) -> Iterator[str]:
    entry = rf"""(vllm *\. *)?["']?{key}["']?[ \t]*=[ \t]*["'][^"']*["'][ \t]*"""
    removals = [rf"[ \t]*{entry}\r?\n", rf"{entry},?[ \t]*", rf",[ \t]*{entry}"]
    for pattern in [key] if new_key else removals:
        for found in re.finditer(pattern, text):
            yield text[: found.start()] + new_key + text[found.end() :]


def _parsed(content: bytes) -> dict[str, Any]:
    return tomllib.loads(decode_text(content, "the device file"))
