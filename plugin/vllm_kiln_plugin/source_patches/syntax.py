"""Compares Python code while ignoring its comments and formatting."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import CodeType

from .hunks import Hunk, encode, split_lines

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|[^\s\\]""")
_Token = tuple[str, int, int | None]  # Its text, its line and, if it starts that line, its column.


def compile_source(text: str, name: str) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(encode(text), name, "exec", dont_inherit=True, optimize=0)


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


def _collect(body: list[ast.stmt], prefix: str, found: dict[str, str]) -> None:
    for node in body:
        members: list[ast.stmt] = []
        if isinstance(node, ast.ClassDef):
            members, node.body = node.body, []
        code = ast.unparse(node)
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            name = node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        else:
            name = code.partition("\n")[0]
        found[prefix + name] = found.get(prefix + name, "") + code + "\n"
        _collect(members, f"{prefix}{name}.", found)


@lru_cache(maxsize=64)
def definitions(text: str) -> Mapping[str, str]:
    """Each function, method and other outer statement by name, in one layout and without docstrings."""
    tree = _parse(text)
    for node in ast.walk(tree):
        documentable = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
        if isinstance(node, documentable) and ast.get_docstring(node) is not None:
            del node.body[0]
    found: dict[str, str] = {}
    _collect(tree.body, "", found)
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
    return found[:-1] if found and found[-1][0] == "," else found


def _occurrences(lines: list[str], code: list[_Token], statement_lines: set[int]) -> list[range]:
    fragment = _tokens(lines)
    wanted, words = [token[0] for token in fragment], [token[0] for token in code]
    spans = (range(at, at + len(wanted)) for at, word in enumerate(words) if [word] == wanted[:1])
    return [
        span
        for span in spans
        if words[span.start : span.stop] == wanted
        # Where a statement starts, indentation is meaning and not formatting.
        and all(
            ours is None or theirs is None or ours == theirs or line not in statement_lines
            for (_, _, ours), (_, line, theirs) in zip(fragment, code[span.start : span.stop], strict=True)
        )
    ]


def holds_results(hunks: Sequence[Hunk], text: str) -> bool:
    """Whether the code has what every hunk makes, and no longer what it replaces."""
    code = _tokens(split_lines(text))
    statement_lines = {node.lineno for node in ast.walk(_parse(text)) if isinstance(node, ast.stmt)}
    proved = False
    for hunk in hunks:
        before, after = (_occurrences(side, code, statement_lines) for side in (hunk.old, hunk.new))
        if not after:
            return False
        if before == after:  # The hunk edits only comments, so it proves nothing either way.
            continue
        if not all(any(new.start <= old.start and old.stop <= new.stop for new in after) for old in before):
            return False
        proved = True
    return proved
