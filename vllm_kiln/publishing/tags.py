"""The tags of a device. A version contains no `-`, so each tag reads back in one way only."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from packaging.version import InvalidVersion, Version

from vllm_kiln.errors import UsageError
from vllm_kiln.registry.references import LONGEST_TAG, TAG

_HASH_LENGTH = 12
_VERSION = r"\d[\w.]*"
_CANDIDATE = rf"candidate\.\w+\.[0-9a-f]{{{_HASH_LENGTH}}}(\.\d+)?"
_OF_A_VERSION = re.compile(
    rf"(?!sha256-)(?P<device>.+)-(?P<version>{_VERSION})(-r(?P<revision>[1-9]\d*)|-(?P<candidate>{_CANDIDATE}))?"
)


@dataclass(frozen=True)
class Tags:
    device: str
    vllm_version: str
    """With its label if it is a commit or a tree, which so never takes the tags of a release."""

    def __post_init__(self) -> None:
        try:
            longest = self.candidate("linux/amd64", "0" * _HASH_LENGTH)
        except InvalidVersion:
            longest = ""
        if not TAG.fullmatch(longest):
            raise UsageError(
                f"The device {self.device!r} with vLLM {self.vllm_version!r} makes no valid tag.",
                f"A tag has up to {LONGEST_TAG} letters, digits and . _ -; shorten the name or vllm.version.",
            )

    @property
    def series(self) -> str:
        """The alias of this vLLM version's newest revision."""
        return f"{self.device}-{str(Version(self.vllm_version)).replace('+', '_')}"

    @property
    def latest(self) -> str:
        return f"{self.device}-latest"

    def release(self, revision: int) -> str:
        return f"{self.series}-r{revision}"

    def candidate(self, platform: str, inputs: str) -> str:
        architecture = platform.split("/")[1]
        short_hash = inputs.removeprefix("sha256:")[:_HASH_LENGTH]
        return f"{self.series}-candidate.{architecture}.{short_hash}"

    def revisions(self, tags: Iterable[str]) -> list[int]:
        matches = [self._revision(tag) for tag in tags]
        return sorted(int(match[1]) for match in matches if match)

    def is_newest_version(self, tags: Iterable[str]) -> bool:
        pattern = re.compile(rf"{re.escape(self.device)}-({_VERSION})-r\d+")
        own = Version(Version(self.vllm_version).public)
        for tag in tags:
            match = pattern.fullmatch(tag)
            if match and _is_above(match[1], own):
                return False
        return True

    def names_a_release(self, tag: str) -> bool:
        return tag in (self.series, self.latest) or bool(self._revision(tag))

    def _revision(self, tag: str) -> re.Match[str] | None:
        return re.fullmatch(rf"{re.escape(self.series)}-r([1-9]\d*)", tag)


@dataclass(frozen=True)
class OwnTag:
    """One of the tags that `Tags` makes, as it is read back."""

    name: str
    kind: Literal["release", "candidate", "alias"]
    device: str
    vllm: str = ""
    revision: int | None = None


def own_tag(name: str) -> OwnTag | None:
    if found := _OF_A_VERSION.fullmatch(name):
        with suppress(InvalidVersion):
            vllm = str(Version(found["version"].replace("_", "+", 1)))
            if found["revision"]:
                return OwnTag(name, "release", found["device"], vllm, int(found["revision"]))
            return OwnTag(name, "candidate" if found["candidate"] else "alias", found["device"], vllm)
    if name.endswith("-latest"):
        return OwnTag(name, "alias", name.removesuffix("-latest"))
    return None


def looks_like_a_release(tag: str) -> bool:
    return bool(re.fullmatch(rf".+-({_VERSION}-r\d+|latest|\d+\.[\w.]+)", tag))


def _is_above(spelling: str, version: Version) -> bool:
    try:
        return Version(spelling.partition("_")[0]) > version  # A label says nothing about age.
    except InvalidVersion:
        return False
