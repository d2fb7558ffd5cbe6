"""Where a build stands in its repository's history, so that releases can be put in order with no clone."""

from vllm_kiln._util.tables import Record


class Source(Record):
    """The commit that was checked out. A reused image keeps the label of the commit that first built it."""

    commit: str
    time: int
    """The latest commit time of it and its ancestors, so that a wrong clock cannot put it before its parent."""
    depth: int
    """The number of those commits. A rebase gives many commits the same time."""

    @property
    def position(self) -> tuple[int, int]:
        return self.time, self.depth
