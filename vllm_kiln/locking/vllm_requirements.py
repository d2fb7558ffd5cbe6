"""Read what a vLLM source release needs, without running its `setup.py`."""

from __future__ import annotations

import re
import tarfile
from pathlib import Path

from vllm_kiln.errors import UsageError

# What vLLM needs on any device; the second is its name before 0.8.
_COMMON_REQUIREMENTS = ("requirements/common.txt", "requirements-common.txt")


def source_requirements(archive: Path, name: str) -> list[str]:
    try:
        with tarfile.open(archive) as release:
            for member in release:
                if member.name.partition("/")[2] in _COMMON_REQUIREMENTS and (
                    stream := release.extractfile(member)
                ):
                    lines = (
                        re.sub(r"(^|\s)#.*", "", line).strip() for line in stream.read().decode().splitlines()
                    )
                    return [line for line in lines if line and not line.startswith("-")]
    except (tarfile.TarError, EOFError) as error:
        raise UsageError(f"{name} is not a readable tar archive: {error}") from None
    raise UsageError(f"{name} holds no {_COMMON_REQUIREMENTS[0]}.", "Give a source release or tree of vLLM.")
