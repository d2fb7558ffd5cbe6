"""Follow the `include` lists of one device file."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vllm_kiln._util.user_files import user_path
from vllm_kiln.devices.schema import Spec

MOST_INCLUDES = 32


def with_includes(file: Path, spec_in: Callable[[Path], Spec]) -> tuple[list[Path], list[str]]:
    """The files in the order of merging, which ends with `file`, and the problems. None is merged twice."""
    ordered: list[Path] = []
    problems = []

    def visit(trail: list[Path]) -> None:
        current = trail[-1]
        for included in map(Path, spec_in(current).include):
            if included in ordered:
                continue
            if included in map(user_path, trail):
                loop = " -> ".join(map(str, (*trail, included)))
                problems.append(f"{current}: include: these files form a loop: {loop}. Remove one link.")
            elif len(ordered) + len(trail) > MOST_INCLUDES:
                problems.append(f"{file}: include: it includes more than {MOST_INCLUDES} files. Join some.")
            elif spec_in(included).extends:
                problems.append(
                    f"{current}: include: {included} has `extends`, and only a device's own file chooses the "
                    "parent. Remove that line, or extend that device."
                )
            else:
                visit([*trail, included])
        ordered.append(current)

    visit([file])
    return ordered, list(dict.fromkeys(problems))


def files_beside(file: Path, spec: Spec) -> list[Path]:
    """An included file, and what it names in its own folder. The rest of that folder may be a whole repository."""
    named = (Path(text) for text in _texts_in(spec.model_dump(exclude_unset=True)))
    return [file, *(path for path in named if path.is_relative_to(file.parent))]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)
