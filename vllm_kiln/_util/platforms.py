"""The platforms that images are built for, under each ecosystem's name."""

import platform
from dataclasses import dataclass

from vllm_kiln.errors import UsageError


@dataclass(frozen=True)
class Platform:
    architecture: str
    machine: str
    conda_subdir: str

    def __str__(self) -> str:
        return f"linux/{self.architecture}"


PLATFORMS = (Platform("amd64", "x86_64", "linux-64"), Platform("arm64", "aarch64", "linux-aarch64"))


def parse_platform(text: str | None) -> Platform:
    """Take `linux/arm64`, `arm64` or `aarch64`; nothing means this machine's."""
    wanted = (text or platform.machine()).lower().removeprefix("linux/").removesuffix("/v8")
    for known in PLATFORMS:
        if wanted in (known.architecture, known.machine):
            return known
    raise UsageError(
        f"Images cannot be built for {text or wanted}.",
        f"Give --platform {' or '.join(map(str, PLATFORMS))}.",
    )
