"""Read a requirements file with pip's own grammar, and follow the files that it includes."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field

from packaging.requirements import InvalidRequirement, Requirement

from vllm_kiln.errors import UsageError
from vllm_kiln.user_files import without_long_gaps

_DEEPEST_INCLUDE = 16


@dataclass
class Requirements:
    """Lines as they were written. Options that name an index are left to the site's settings."""

    wanted: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)


def read_requirements(name: str, text_of: Callable[[str], str | None], origin: str) -> Requirements:
    """`text_of` reads a path that is relative to `origin`, which may be a folder or an archive."""
    from pip_requirements_parser import OptionParsingError, TextLine, get_line_parser, preprocess

    found, parse_line = Requirements(), get_line_parser()
    done: set[tuple[str, bool]] = set()

    def read(chain: tuple[str, ...], text: str, is_constraint: bool) -> None:
        for line in (line for line in preprocess(without_long_gaps(text)) if isinstance(line, TextLine)):
            where = f"{origin}/{chain[-1]}: line {line.line_number}"
            try:
                requirement, options, _ = parse_line(line.line)
                if requirement or options.editables:
                    Requirement(requirement)
                    (found.constraints if is_constraint else found.wanted).append(requirement.strip())
            except (InvalidRequirement, OptionParsingError, ValueError):
                raise UsageError(
                    f"{where} is not a requirement such as `orjson>=3`, nor one of pip's options.",
                    "Correct it. A package of your own goes in python.packages, as a wheel.",
                ) from None
            for included in options.requirements:
                include(chain, included, where, is_constraint=False)
            for included in options.constraints:
                include(chain, included, where, is_constraint=True)

    def include(chain: tuple[str, ...], typed: str, where: str, *, is_constraint: bool) -> None:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(chain[-1]), typed))
        if "://" in typed:
            raise UsageError(
                f"{where} includes an address.", "Save that file in the tree, and include its path."
            )
        if path in chain or len(chain) == _DEEPEST_INCLUDE:
            raise UsageError(
                f"{where}: its includes never end: {' -> '.join((*chain, path))}.", "Remove one."
            )
        if (path, is_constraint) not in done:
            done.add((path, is_constraint))
            text = text_of(path)
            if text is None:
                raise UsageError(
                    f"{where} includes {path}, which is not there.", "Add it, or remove that line."
                )
            read((*chain, path), text, is_constraint)

    read((name,), text_of(name) or "", is_constraint=False)
    return found
