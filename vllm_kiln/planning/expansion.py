"""Expand the variables and remove the quotes in a word of a Dockerfile, by BuildKit's rules."""

import re
from collections.abc import Mapping

from vllm_kiln.planning.instructions import BACKSLASH, InstructionError

_NAME = re.compile(r"\d+|[@*#?$!-]|\w*")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?|\}")


def expand(word: str, values: Mapping[str, str], escape: str = BACKSLASH) -> str:
    """A variable that is not set is empty."""
    return _Reader(word, values, escape).read_until("")


def quote(value: str, escape: str = BACKSLASH) -> str:
    """The word that expands to exactly this value."""
    special = ('"', "$", escape)
    escaped = (escape + character if character in special else character for character in value)
    return f'"{"".join(escaped)}"'


class _Reader:
    def __init__(self, word: str, values: Mapping[str, str], escape: str) -> None:
        self._word = word
        self._unread = word
        self._values = values
        self._escape = escape

    def read_until(self, stop: str, *, is_pattern: bool = False) -> str:
        """With no `stop`, read to the end. In a pattern, an escaped wildcard keeps a backslash."""
        result = ""
        while (character := self._take()) != stop:
            if not character:
                raise self._error(f"it lacks a closing {stop}")
            if character == "$":
                result += self._variable()
            elif character == "'":
                result += self._single_quoted()
            elif character == '"':
                result += self._double_quoted()
            elif character == self._escape:
                escaped = self._take()
                if is_pattern and escaped in ("*", "?", BACKSLASH):
                    result += BACKSLASH
                result += escaped
            else:
                result += character
        return result

    def _take(self) -> str:
        character = self._unread[:1]
        self._unread = self._unread[1:]
        return character

    def _take_match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._unread)
        text = found[0] if found else ""
        self._unread = self._unread[len(text) :]
        return text

    def _single_quoted(self) -> str:
        text, closing, self._unread = self._unread.partition("'")
        if not closing:
            raise self._error("it lacks a closing '")
        return text

    def _double_quoted(self) -> str:
        result = ""
        while (character := self._take()) != '"':
            if not character:
                raise self._error('it lacks a closing "')
            if character == "$":
                result += self._variable()
            elif character == self._escape and self._unread.startswith(('"', "$", self._escape)):
                result += self._take()
            else:
                result += character
        return result

    def _variable(self) -> str:
        """Read what follows a dollar sign."""
        if not self._unread.startswith("{"):
            name = self._take_match(_NAME)
            return self._values.get(name, "") if name else "$"
        self._take()
        name = self._take_match(_NAME)
        operator = self._take_match(_OPERATOR)
        if not (name and operator):
            raise self._error("Docker knows no such form of ${...}")
        value = self._values.get(name, "")
        if operator == "}":
            return value
        if operator[0] == "/":
            pattern = _as_regex(self.read_until("/", is_pattern=True))
            replacement = self.read_until("}")
            return re.sub(pattern, lambda _: replacement, value, count=0 if operator == "//" else 1)
        if operator[0] in "#%":
            return _trim(value, operator, self.read_until("}", is_pattern=True))
        return self._choose(name, operator, self.read_until("}"))

    def _choose(self, name: str, operator: str, alternative: str) -> str:
        """With a colon in the operator, an empty value counts as none."""
        value = self._values.get(name, "")
        has_value = bool(value) if operator.startswith(":") else name in self._values
        if operator.endswith("+"):
            return alternative if has_value else ""
        if has_value:
            return value
        if operator.endswith("?"):
            raise self._error(f"{name} {alternative or 'needs a value'}")
        return alternative

    def _error(self, reason: str) -> InstructionError:
        return InstructionError(f"{self._word[:80]} cannot be expanded: {reason}")


def _as_regex(pattern: str) -> str:
    wildcards = {"*": ".*", "?": "."}
    pieces = re.findall(r"\\.|.", pattern)
    return "".join(wildcards.get(piece, re.escape(piece[-1])) for piece in pieces)


def _trim(value: str, operator: str, pattern: str) -> str:
    """`#` removes the shortest start that matches, and `%` the shortest end. Doubled, they remove the longest."""
    regex = re.compile(_as_regex(pattern))
    lengths = list(range(len(value) + 1))
    if len(operator) == 2:
        lengths.reverse()
    for length in lengths:
        rest = len(value) - length
        if operator[0] == "#" and regex.fullmatch(value[:length]):
            return value[length:]
        if operator[0] == "%" and regex.fullmatch(value[rest:]):
            return value[:rest]
    return value
