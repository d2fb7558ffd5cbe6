"""The request keys that vLLM's releases read, as `scripts/request_keys.py` recorded them. vLLM ignores any other."""

import difflib
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_kiln.errors import suggestion

# One wrong letter in a word of ten. A key that a fork or a newer release adds is less like the known ones.
_LIKENESS_OF_A_TYPO = 0.89


@cache
def _table() -> Any:
    return json.loads(Path(__file__).with_name("request-keys.json").read_bytes())


def keys_of_any_release(route: str) -> set[str]:
    """Empty for a route that was not recorded."""
    return set(_table()["routes"].get(route, ()))


def keys_of_release(route: str, version: str) -> set[str]:
    """Empty for a route or a release that was not recorded."""
    if version not in _table()["releases"]:
        return set()
    keys = set()
    for key, span in _table()["routes"].get(route, {}).items():
        first, last = map(Version, span.split())
        if first <= Version(version) <= last:
            keys.add(key)
    return keys


def is_typo(key: str, route: str) -> bool:
    known = keys_of_any_release(route)
    if key in known:
        return False
    return bool(difflib.get_close_matches(key.lower(), known, cutoff=_LIKENESS_OF_A_TYPO))


def describe_ignored(place: str, known: Iterable[str], server: str) -> str:
    """`place` is a key of the request, or the path to one, such as `tools[0].function.name`."""
    key = place.rpartition(".")[2]
    return (
        f"{server} ignores request.{place}.{suggestion(key, known)} "
        f"If code of your own reads it, add extra_keys = [{json.dumps(key)}] to the check."
    )
