"""The flags of `vllm serve` that one release has and another lacks, read from their source as text."""

from collections.abc import Sequence
from pathlib import Path

from vllm_kiln._util.plugin import serve_flags
from vllm_kiln._util.tables import Record
from vllm_kiln.patching.flags import declared_flags


class RemovedFlag(Record):
    flag: str
    used: bool
    """The device, or this run's command line, passes it."""


def removed_flags(old: Path, new: Path, arguments: Sequence[str]) -> list[RemovedFlag] | None:
    """`old` and `new` are vLLM's package. None if either does not declare its flags where they are looked for."""
    before = declared_flags(old)
    after = declared_flags(new)
    if before is None or after is None:
        return None
    passed = {option.name for option in serve_flags.split(arguments).options}
    abbreviations = tuple(passed - before - after)
    return [
        RemovedFlag(flag=f"--{name}", used=name in passed or name.startswith(abbreviations))
        for name in sorted(before - after)
    ]
