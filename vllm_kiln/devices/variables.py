"""The values of `[env]`, which may refer to other variables as a Dockerfile's ENV does.

Merging a file replaces each reference to a variable that the device has already set. So a merged value refers only to
the variables of the image below, and one ENV instruction can set them all.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

HOME = "/home/kiln"
_LONGEST = 100_000  # Linux takes no variable above 128 KiB.
_DEEPEST = 8
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_PLAIN_REFERENCE = re.compile(rf"\$({_NAME})|\$\{{({_NAME})\}}")
_START_OF_CHOICE = re.compile(rf"\$\{{({_NAME})(:[-+])")
_OTHER_OPERATOR = re.compile(rf"\$\{{{_NAME}([:#%/?+-]|$)")
_ESCAPED_DOLLAR = re.compile(r"\$\$|\\\$")
_MISREAD_DOLLAR = re.compile(r"\$(?=[${A-Za-z_])")
_FORMS = "Use $NAME, ${NAME}, ${NAME:-TEXT} or ${NAME:+TEXT}, and write $$ for a dollar sign."


@dataclass(frozen=True)
class Reference:
    name: str
    operator: str = ""
    """With `:-`, `text` stands in for an empty variable. With `:+`, it replaces one that is not empty."""
    text: Value = ()


Value = tuple[str | Reference, ...]


def checked(typed: str) -> str:
    _parse_typed(typed)
    return typed


def merged(inherited: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """Each of `own` sees what is set before it."""
    known = {name: parse(text) for name, text in {"HOME": HOME, **inherited}.items()}
    result = dict(inherited)
    for name, typed in own.items():
        try:
            result[name] = _as_text(_substituted(_parse_typed(typed), known))
            known[name] = parse(result[name])
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return result


def as_plain_text(text: str) -> str:
    """The value that gives exactly that text."""
    return _as_text((text,))


def expanded(text: str, below: Mapping[str, str]) -> str:
    """A merged value, in an image that has the variables `below`."""
    return _evaluated(parse(text), below)


def could_give(text: str, found: str) -> bool:
    """Whether some image's variables would expand a merged value to what was `found`."""
    pattern = "".join(re.escape(part) if isinstance(part, str) else ".*" for part in parse(text))
    return re.fullmatch(pattern, found) is not None


def plain_references(text: str) -> list[str]:
    """The names that a merged value takes as they are, with no thought of their being empty."""
    return [part.name for part in parse(text) if isinstance(part, Reference) and not part.operator]


def quoted(text: str, special: str = '"$\\') -> str:
    """A merged value in double quotes, as ENV reads it. For a shell, a backquote is `special` too."""

    def written(value: Value) -> Iterator[str]:
        for part in value:
            if isinstance(part, str):
                yield re.sub(f"[{re.escape(special)}]", r"\\\g<0>", part)
            else:
                yield f"${{{part.name}{part.operator}{''.join(written(part.text))}}}"

    return f'"{"".join(written(parse(text)))}"'


def parse(text: str) -> Value:
    value, _ = _parse_from(text, 0, depth=0)
    return value


def _parse_typed(typed: str) -> Value:
    """A Dockerfile's escape works too. A merged value never has it, since a backslash may meet a reference there."""
    return parse(_ESCAPED_DOLLAR.sub("$$", typed))


def _parse_from(text: str, place: int, depth: int) -> tuple[Value, int]:
    """Read to the end or, inside a reference, past its closing brace. Also return the place after that."""
    if len(text) > _LONGEST or depth > _DEEPEST:
        raise ValueError(f"is longer than {_LONGEST} characters, or nested more than {_DEEPEST} deep.")
    parts: list[str | Reference] = []
    while place < len(text):
        if depth and text[place] == "}":
            return _joined(parts), place + 1
        if plain := _PLAIN_REFERENCE.match(text, place):
            parts.append(Reference(plain[1] or plain[2]))
            place = plain.end()
        elif choice := _START_OF_CHOICE.match(text, place):
            inner, place = _parse_from(text, choice.end(), depth + 1)
            parts.append(_choice(choice[1], choice[2], inner))
        elif other := _OTHER_OPERATOR.match(text, place):
            raise ValueError(f"{other[0]} starts a form that is not supported. {_FORMS}")
        else:
            parts.append(text[place])
            place += 2 if text.startswith("$$", place) else 1
    if depth:
        raise ValueError(f"has a ${{ with no }}. {_FORMS}")
    return _joined(parts), place


def _choice(name: str, operator: str, text: Value) -> Reference:
    """Builders and shells disagree about these characters between the braces."""
    if any(isinstance(part, str) and re.search(r"""[{}'"\\]""", part) for part in text):
        raise ValueError(f"the text of ${{{name}{operator}...}} cannot have a brace, a quote or a backslash.")
    return Reference(name, operator, text)


def _joined(parts: Iterable[str | Reference]) -> Value:
    value: list[str | Reference] = []
    for part in filter(None, parts):
        if isinstance(part, str) and value and isinstance(value[-1], str):
            value[-1] += part
        else:
            value.append(part)
    return tuple(value)


def _substituted(value: Value, known: Mapping[str, Value]) -> Value:
    parts: list[str | Reference] = []
    for part in value:
        if isinstance(part, str):
            parts.append(part)
            continue
        text = _substituted(part.text, known)
        if part.name in known:
            parts += _chosen(part, known[part.name], text)
        else:
            parts.append(_choice(part.name, part.operator, text))
        if len(parts) > _LONGEST:
            raise ValueError(f"is longer than {_LONGEST} characters.")
    return _joined(parts)


def _chosen(reference: Reference, value: Value, text: Value) -> Value:
    """What the reference gives, where the device has set its variable to `value`."""
    if not reference.operator:
        return value
    if not value:
        return text if reference.operator == ":-" else ()
    if any(isinstance(part, str) for part in value):
        return value if reference.operator == ":-" else text
    match value:
        case (Reference(name, ""),):
            return (_choice(name, reference.operator, text),)
    raise ValueError(
        f"only the base image decides whether {reference.name} is empty. Test the base's variable."
    )


def _evaluated(value: Value, below: Mapping[str, str]) -> str:
    text = ""
    for part in value:
        if isinstance(part, str):
            text += part
            continue
        found = below.get(part.name, "")
        takes_text = part.operator == (":+" if found else ":-")
        text += _evaluated(part.text, below) if takes_text else found
    return text


def _as_text(value: Value) -> str:
    """A dollar sign is doubled only where it would be misread, so most plain text stays as it is."""
    text = ""
    for place, part in enumerate(value):
        if isinstance(part, Reference):
            text += f"${{{part.name}{part.operator}{_as_text(part.text)}}}"
            continue
        text += _MISREAD_DOLLAR.sub("$$", part)
        if part.endswith("$") and place + 1 < len(value):
            text += "$"
    return text
