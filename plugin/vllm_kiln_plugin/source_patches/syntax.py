"""Compares Python code while ignoring its comments and formatting."""

from __future__ import annotations

import ast
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import CodeType

from .hunks import Hunk, encode, split_lines

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|[^\s\\]""")
_Token = tuple[str, int, int | None]  # Its text, its line and, if it starts that line, its column.
_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
# A cache of `_layout`, by column and source. Each patch to a file leaves most of its statements as they were.
_layouts: dict[tuple[int, str], str] = {}
_MOST_LAYOUTS = 20_000


def compile_source(text: str, name: str) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(encode(text), name, "exec", dont_inherit=True, optimize=0)


@lru_cache(maxsize=16)
def syntax_problem(text: str) -> str:
    try:
        compile_source(text, "<patched>")
    except (SyntaxError, ValueError) as error:
        return str(error).replace("<patched>, ", "")
    return ""


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(encode(text))
        except (SyntaxError, ValueError):
            return ast.Module([], [])


def _is_docstring(node: ast.stmt) -> bool:
    return (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and type(node.value.value) is str
    )


def _layout(statement: ast.stmt) -> str:
    for node in ast.walk(statement):
        if isinstance(node, _Definition) and node.body and _is_docstring(node.body[0]):
            del node.body[0]
    return ast.unparse(statement)


def _collect(body: list[ast.stmt], prefix: str, lines: list[str], found: dict[str, str]) -> None:
    if body and _is_docstring(body[0]):
        body = body[1:]
    for node in body:
        members: list[ast.stmt] = []
        if isinstance(node, ast.ClassDef):  # Its members are collected one by one, below.
            members = node.body
            node.body = []
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        source = (node.col_offset, "".join(lines[first - 1 : node.end_lineno]))
        code = _layouts.get(source) or _layout(node)
        _layouts[source] = code
        if isinstance(node, _Definition):
            name = node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        else:
            name = code.partition("\n")[0]
        found[prefix + name] = found.get(prefix + name, "") + code + "\n"
        _collect(members, f"{prefix}{name}.", lines, found)


@lru_cache(maxsize=64)
def definitions(text: str) -> Mapping[str, str]:
    """Each function, method and other outer statement by name, in one layout and without docstrings."""
    found: dict[str, str] = {}
    if len(_layouts) > _MOST_LAYOUTS:  # The tool runs this in its own process, which may live long.
        _layouts.clear()
    _collect(_parse(text).body, "", io.StringIO(text, newline="").readlines(), found)
    return found


def _tokens(lines: list[str]) -> list[_Token]:
    """Works line by line, because a hunk is a fragment that Python's own tokenizer would refuse."""
    found: list[_Token] = []
    for number, line in enumerate(lines, 1):
        for index, match in enumerate(_TOKEN.finditer(line)):
            word = match[0]
            if word in (")", "]", "}") and found and found[-1][0] == ",":
                found.pop()
            if word[0] in "'\"":
                word = f'"{word[1:-1]}"'
            if word[0] != "#":
                found.append((word, number, None if index else match.start()))
    if found and found[-1][0] == ",":
        found.pop()
    return found


@lru_cache(maxsize=1 << 16)
def _bare(line: str) -> str:
    """A line without anything that reformatting changes. Two fragments with equal tokens are equal here."""
    return "".join(word for word, _, _ in _tokens([line]) if word != ",")


def _occurrences(
    lines: list[str], code: list[_Token], places: Mapping[str, list[int]], statement_lines: set[int]
) -> list[range]:
    fragment = _tokens(lines)
    wanted = [token[0] for token in fragment]
    if not wanted:
        return []
    rarest = min(range(len(wanted)), key=lambda index: len(places.get(wanted[index], ())))
    spans = []
    for at in places.get(wanted[rarest], ()):
        start = at - rarest
        if start < 0:
            continue
        candidate = code[start : start + len(wanted)]
        words = [token[0] for token in candidate]
        if words == wanted and _is_indented_alike(fragment, candidate, statement_lines):
            spans.append(range(start, start + len(wanted)))
    return spans


def _is_indented_alike(fragment: list[_Token], candidate: list[_Token], statement_lines: set[int]) -> bool:
    """Where a statement starts, indentation is meaning and not formatting."""
    for (_, _, our_column), (_, line, their_column) in zip(fragment, candidate, strict=True):
        both_start_a_line = our_column is not None and their_column is not None
        if both_start_a_line and line in statement_lines and our_column != their_column:
            return False
    return True


def _is_within(inner: range, spans: list[range]) -> bool:
    return any(span.start <= inner.start and inner.stop <= span.stop for span in spans)


def contains_results(hunks: Sequence[Hunk], text: str) -> bool:
    """Whether the code has what every hunk makes, and no longer what it replaces."""
    lines = split_lines(text)
    # Most patches are not upstream, and this shows it without parsing the file.
    if hunks and "".join(map(_bare, hunks[0].new)) not in "".join(map(_bare, lines)):
        return False
    code = _tokens(lines)
    places: dict[str, list[int]] = {}
    for at, (word, _, _) in enumerate(code):
        places.setdefault(word, []).append(at)
    statement_lines = {node.lineno for node in ast.walk(_parse(text)) if isinstance(node, ast.stmt)}
    proved = False
    for hunk in hunks:
        before = _occurrences(hunk.old, code, places, statement_lines)
        after = _occurrences(hunk.new, code, places, statement_lines)
        if not after:
            return False
        if before == after:  # The hunk edits only comments, so it proves nothing either way.
            continue
        if not all(_is_within(old, after) for old in before):
            return False
        proved = True
    return proved
