"""Versions that are known to break a release, although its own requirements allow them."""

from typing import NamedTuple

from packaging.specifiers import SpecifierSet


class _Limit(NamedTuple):
    asker: str
    asker_versions: str
    package: str
    working_versions: str


_LIMITS = (
    # FastAPI 0.137 changed its list of routes. With prometheus-fastapi-instrumentator 8.0.0 or older, every request
    # then gets the answer 500. Later vLLM releases have this limit themselves.
    _Limit("vllm", "<0.24", "fastapi", "<0.137"),
)


def known_limit(asker: str, asker_version: str, package: str) -> SpecifierSet:
    """What to add to a release's own requirement of a package."""
    found = SpecifierSet()
    for limit in _LIMITS:
        if (limit.asker, limit.package) != (asker, package):
            continue
        if SpecifierSet(limit.asker_versions).contains(asker_version, prereleases=True):
            found &= limit.working_versions
    return found
