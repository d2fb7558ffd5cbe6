"""Find and read the files that users name. This is the one place where their bytes become text."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from vllm_kiln._util.masking import may_name_secret
from vllm_kiln.errors import UsageError

__all__ = ["tomllib"]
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


def as_text(content: bytes, name: str) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes. `json.detect_encoding` works for any text."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        problem = f"{name}: line {line} is not {error.encoding.upper()} text."
        raise UsageError(problem, "Save the file as UTF-8.") from None


def decode_text(content: bytes, name: str) -> str:
    """The text of a file that people edit. Every line ends in a line feed."""
    if len(content) > LARGEST_FILE:
        raise UsageError(f"{name}: larger than 1 MB.", "Is it the right file?")
    return re.sub(r"\r\n?", "\n", as_text(content, name))


def without_long_gaps(text: str) -> str:
    """For configparser and pip's parser, whose time grows with the square of a run of spaces."""
    return re.sub(r"[^\S\n]{100,}", " " * 100, text)


if sys.version_info >= (3, 11):
    import tomllib
else:
    try:
        import tomli as tomllib
    except ImportError:  # The bootstrap reads kiln.toml before anything is installed.
        from pip._vendor import tomli as tomllib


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
    number = min(int(position[1]), len(lines)) if position else len(lines)
    line = lines[number - 1]
    if remedy := pasted_text_remedy(line):
        return remedy
    if "overwrite" in message or "twice" in message:
        return "A key or table may appear only once. Merge the two."
    if unquoted := _UNQUOTED_VALUE.match(line):
        key = unquoted[1]
        value = unquoted[2]
        may_be_secret = "@" in line or "=" in value or "?" in value or may_name_secret(key)
        shown = "..." if may_be_secret else value.rstrip()[:200]
        return f'Quote the value: {key} = "{shown}"'
    return "Correct that line."


def pasted_text_remedy(line: str) -> str:
    """For a line that does not parse: what a web page or a chat has put into it, if anything."""
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return 'That line has typographic quotes. Use plain ones: "...".'
    if line.startswith("```"):
        return "That line is a Markdown fence. Remove it, and its partner."
    if "\xa0" in line:
        return "That line has a no-break space. Use a plain one."
    return ""
