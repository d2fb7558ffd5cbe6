"""Guard against dependency confusion: two indexes that have different packages under one name."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from packaging.version import Version

from vllm_kiln.downloads.indexes import Indexes, by_version
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.errors import UsageError


class _Clash(NamedTuple):
    supplier: str
    """The index that the chosen file is from."""
    other_index: str
    """A later index that has the name, but not this file."""
    other_has_version: bool


def check_name_clashes(files: Sequence[LockedFile], listed: Collection[str], sources: Packages) -> None:
    """Stop at a file that could pass for another index's package. Only warn if the user seems to want that file."""
    unasked = {}
    wanted = {}
    for file in files:
        for clash in _clashes(file, sources.indexes):
            rival = (
                "other files for that version" if clash.other_has_version else "a package of that name too"
            )
            problem = (
                f"{file.name} {file.version} is from {clash.supplier}, but {clash.other_index} has {rival}."
            )
            if _seems_wanted(file, listed, clash, sources.indexes):
                wanted[file.name] = problem
            else:
                unasked[file.name] = problem
    if unasked:
        raise UsageError(
            "Two indexes have different packages under one name:\n  " + "\n  ".join(unasked.values()),
            sources.indexes.how_to_choose(list(unasked)),
        )
    if wanted:
        lines = [f"warning: {problem}" for problem in wanted.values()]
        sources.site.progress.note("\n".join([*lines, sources.indexes.how_to_choose(list(wanted))]))


def _seems_wanted(file: LockedFile, listed: Collection[str], clash: _Clash, indexes: Indexes) -> bool:
    if file.name == "vllm":  # Teams build vLLM itself again under its own version.
        return True
    if clash.other_has_version:
        return False
    version = Version(file.version)
    theirs = by_version(indexes.files(clash.other_index, file.name))
    # A version above all of the other index's is how a stranger's package takes over a name.
    if all(Version(version.public) > other for other in theirs):
        return False
    return bool(version.local) or file.name in listed


def _clashes(file: LockedFile, indexes: Indexes) -> list[_Clash]:
    if file.name not in indexes.contested:
        return []
    (supplier,) = indexes.suppliers(file.name)
    chosen = [offer for offer in indexes.files(supplier, file.name) if offer.file == file.file]
    if not chosen:
        return []
    having = indexes.having(file.name)
    clashes = []
    for other_index in having[having.index(supplier) + 1 :]:
        releases = by_version(indexes.files(other_index, file.name))
        theirs = releases.get(Version(file.version), [])
        if indexes.share_a_file(chosen, theirs):
            return []
        clashes.append(_Clash(supplier, other_index, other_has_version=bool(theirs)))
    return clashes
