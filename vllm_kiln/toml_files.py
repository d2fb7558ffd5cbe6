"""Read a TOML file the way people save it."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

from vllm_kiln.errors import UsageError
from vllm_kiln.redaction import SECRET_NAME
from vllm_kiln.user_files import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    try:
        import tomli as tomllib
    except ImportError:  # The bootstrap reads kiln.toml before anything is installed.
        from pip._vendor import tomli as tomllib

__all__ = ["UnquotedNumber", "read_text", "read_toml"]
_UNQUOTED_VALUE = re.compile(r"""\s*([\w.-]+)\s*=\s*([^\s"'\[{#][^"#]*)(#|$)""")


class UnquotedNumber(float):
    """A float that remembers how it was written, so that `0.30` can be quoted back as typed."""

    text: str


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return dict(tomllib.loads(text, parse_float=_unquoted_number))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: not valid TOML: {error}", _syntax_remedy(text, str(error))) from None
    except ValueError:
        raise UsageError(f"{path}: not valid TOML: a number has too many digits.") from None
    except RecursionError:
        raise UsageError(f"{path}: its lists or tables are nested too deeply.") from None


def _unquoted_number(text: str) -> UnquotedNumber:
    number = UnquotedNumber(text)
    number.text = text
    return number


def _syntax_remedy(text: str, message: str) -> str:
    position = re.search(r"at line (\d+)", message)
    lines = text.rstrip("\n").split("\n")
    line = lines[min(int(position[1]), len(lines)) - 1 if position else -1]
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return 'That line has typographic quotes. Use plain ones: "...".'
    if line.startswith("```"):
        return "That line is a Markdown fence. Remove it, and its partner."
    if "\xa0" in line:
        return "That line has a no-break space. Use a plain one."
    if "overwrite" in message or "twice" in message:
        return "A key or table may appear only once. Merge the two."
    if unquoted := _UNQUOTED_VALUE.match(line):
        may_be_secret = "@" in line or SECRET_NAME.search(unquoted[1].rpartition(".")[2])
        return f'Quote the value: {unquoted[1]} = "{"..." if may_be_secret else unquoted[2].rstrip()[:200]}"'
    return "Correct that line."
