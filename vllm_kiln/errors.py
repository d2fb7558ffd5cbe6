"""Every failure that a user can meet, with its exit code."""

import difflib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

INTERRUPTED = 130
_MOST_PROBLEMS = 20
Problem = TypeVar("Problem")


class KilnError(Exception):
    """What went wrong, and what to do about it."""

    exit_code = 4
    evidence: Any = None
    """If an image was tested: its `Evidence`, with the checks that failed."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem}\n{self.remedy}" if self.remedy else self.problem


class UsageError(KilnError):
    """A bad command line, device file, lock or setting."""

    exit_code = 2


class UnavailableError(KilnError):
    """Something that the user must supply or start: an engine, a base image, the network, disk space."""

    exit_code = 3


class BuildError(KilnError):
    """A build step, the audit or a patch failed."""

    exit_code = 4


class SmokeError(KilnError):
    """The image did not serve correct answers, or not at the required level."""

    exit_code = 5


class PublishError(KilnError):
    """The gate refused an image, a registry failed, or what was published does not match its evidence."""

    exit_code = 6


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(typed.lower(), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def one_of(typed: str, known: Collection[str], what: str) -> str:
    if typed not in known:
        raise UsageError(f"There is no {what} {typed!r}.", f"Choose one of {', '.join(known)}.")
    return typed


def first_problems(
    file: object, problems: Sequence[Problem], worded: Callable[[Problem], str] = str
) -> list[str]:
    """A line for each of a file's first problems, and a count of the others."""
    lines = [f"{file}: {worded(problem)}" for problem in problems[:_MOST_PROBLEMS]]
    more = len(problems) - len(lines)
    return [*lines, f"{file}: and {more} more."] if more else lines


def first_few(names: Sequence[str], count: int) -> str:
    shown = ", ".join(names[:count])
    return f"{shown} and {len(names) - count} more" if len(names) > count else shown


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def last_lines(output: str, count: int = 20) -> str:
    lines = [line.rstrip() for line in output.splitlines() if line.strip()]
    return "\n".join(f"  | {line[:300]}" for line in lines[-count:])
