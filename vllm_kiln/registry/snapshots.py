"""Read much of a large repository quickly."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from vllm_kiln.registry.repository import Repository

# requests keeps up to ten connections to a host.
AT_ONCE = 8
Result = TypeVar("Result")


class Snapshot(Repository):
    """A repository whose tags are listed only once, however many images are looked at."""

    def __init__(self, repository: Repository) -> None:
        vars(self).update(vars(repository))
        self._tags = repository.tags()

    def tags(self, *, may_be_hidden: bool = False) -> list[str]:
        return self._tags

    def digests(self, tags: Iterable[str]) -> dict[str, str]:
        """What each tag names now. One that has gone meanwhile is left out."""
        return {tag: digest for tag, digest in in_parallel(self.digest_at, tags).items() if digest}


def in_parallel(function: Callable[[str], Result], names: Iterable[str]) -> dict[str, Result]:
    distinct = list(dict.fromkeys(names))
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        return dict(zip(distinct, pool.map(function, distinct), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)  # After a failure or Ctrl-C, thousands may still wait.
