"""Keep an index's own package from taking the place of another index's package of the same name, unasked."""

from collections.abc import Collection, Iterator, Sequence

from packaging.version import Version

from vllm_kiln.downloads.indexes import Indexes, by_version
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.errors import UsageError


def check_namesakes(files: Sequence[LockedFile], listed: Collection[str], sources: Packages) -> None:
    """Stop at a file that could pass for its namesake. Warn of one that the user seems to want."""
    unasked = {}
    wanted = {}
    for file in files:
        for supplier, other, has_version in _namesakes(file, sources.indexes):
            rival = "other files for that version" if has_version else "a package of that name too"
            problem = f"{file.name} {file.version} is from {supplier}, but {other} has {rival}."
            # Teams build vLLM itself again under its own version.
            if file.name == "vllm" or (
                not has_version and _seems_wanted(file, listed, other, sources.indexes)
            ):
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


def _seems_wanted(file: LockedFile, listed: Collection[str], other_index: str, indexes: Indexes) -> bool:
    """A version above all of the other index's is how a stranger's package takes over a name."""
    version = Version(file.version)
    theirs = by_version(indexes.files(other_index, file.name))
    if all(Version(version.public) > other for other in theirs):
        return False
    return bool(version.local) or file.name in listed


def _namesakes(file: LockedFile, indexes: Indexes) -> Iterator[tuple[str, str, bool]]:
    """The file's index, a later one that has the name but not this file, and whether it has the version."""
    if file.name not in indexes.contested:
        return
    (supplier,), holders = indexes.suppliers(file.name), indexes.holders(file.name)
    chosen = [offer for offer in indexes.files(supplier, file.name) if offer.file == file.file]
    later = holders[holders.index(supplier) + 1 :]
    theirs = {it: by_version(indexes.files(it, file.name)).get(Version(file.version), []) for it in later}
    if chosen and not any(indexes.share_a_file(chosen, offers) for offers in theirs.values()):
        yield from ((supplier, other, bool(offers)) for other, offers in theirs.items())
