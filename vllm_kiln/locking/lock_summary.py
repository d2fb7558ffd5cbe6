"""Tell the user what a new lock changes."""

from collections.abc import Iterator

from packaging.utils import canonicalize_name

from vllm_kiln.downloads.packages import Packages
from vllm_kiln.locking.date_limit import UNDATED
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.site.addresses import without_login

_FEW = 12


def describe_changes(earlier: Lock | None, lock: Lock) -> str:
    """What moved is always listed. What came and went is counted if it is much."""
    before = _versions(earlier) if earlier else {}
    after = _versions(lock)
    moved = []
    others = [f"-{name}" for name in before.keys() - after.keys()]
    for name, version in after.items():
        if name not in before:
            others.append(f"+{name} {version}")
        elif before[name] != version:
            moved.append(f"{name} {before[name]} -> {version}")
    count = len(moved) + len(others)
    if count <= _FEW:
        return ", ".join(sorted([*moved, *others])) or "no version changed"
    listed = [*moved, *others] if len(others) <= _FEW else moved
    return "\n  ".join([f"{count} packages changed", *sorted(listed)])


def _versions(lock: Lock) -> dict[str, str]:
    """Packages of different kinds may share a name, as conda's tzdata and Python's do. Each gets its own entry."""
    in_python = {file.name: file.version for file in (*lock.python, *lock.steps)}
    versions = {}
    for conda in lock.conda:
        name: str = canonicalize_name(conda.name)
        # A conda package that contains the Python package of its name is replaced by a wheel of that name.
        versions[name if name in lock.base.packages else f"{name} (conda)"] = conda.version
    versions |= in_python
    for installer in filter(None, (lock.conda_installer, lock.python_installer)):
        versions[f"{installer.name} (installer)"] = installer.version
    for tool in lock.vllm_build:
        versions[f"{tool.name} (builds vllm)"] = tool.version
    for direct in lock.direct:
        if direct.commit and direct.file.name in versions:
            versions[direct.file.name] += f" (commit {direct.commit[:12]})"
        for tool in direct.build:
            versions[f"{tool.name} (builds {direct.file.name})"] = tool.version
    versions["vllm"] = _vllm_version(lock)
    if lock.model:
        versions["model"] = lock.versions()["model"]
    return versions | (lock.system.versions() if lock.system else {})


def _vllm_version(lock: Lock) -> str:
    inputs = lock.inputs
    if inputs.vllm_pin:
        return f"{inputs.vllm_version} (source at {inputs.vllm_pin.partition('@')[2][:12]})"
    if inputs.vllm_source == "tree":
        return f"{inputs.vllm_version} (local source)"
    if inputs.vllm_commit:
        return f"{inputs.vllm_version} (commit {inputs.vllm_commit[:12]})"
    if inputs.vllm_source == "base":
        return f"{inputs.vllm_version} (the base's)"
    return inputs.vllm_version


def describe_origins(earlier: Lock | None, lock: Lock, sources: Packages) -> Iterator[str]:
    """A line for each index that a new Python file comes from. The lock itself contains no address."""
    known = set(earlier.python_files) if earlier else set()
    by_index: dict[str, list[str]] = {}
    for file in lock.index_files:
        offer = None if file in known else sources.offer_of(file)
        if offer:
            by_index.setdefault(offer.index, []).append(f"{file.name} {file.version}")
    main = by_index.pop(sources.indexes.main, [])
    for index, packages in sorted(by_index.items()):
        yield f"From {without_login(index) or 'find-links'}: {', '.join(sorted(packages))}"
    if main:
        which = ", ".join(sorted(main))
        if len(main) > _FEW:
            amount = "the other" if by_index else "all"
            which = f"{amount} {len(main)} new Python packages"
        yield f"From {without_login(sources.indexes.main)}: {which}"


def describe_date_limit(earlier: Lock | None, lock: Lock) -> Iterator[str]:
    """A line for each way in which the date limit is newly broken."""
    if lock.released_before is None:
        if lock.python:
            yield (
                f"No date limit applies, because no index gives a date for vLLM {lock.inputs.vllm_version}. "
                "To have one, set python.released_before."
            )
        return
    known = earlier.date_exceptions.items() if earlier else set()
    new = sorted(lock.date_exceptions.items() - known)
    versions = lock.versions()
    late = [f"{name} {versions[name]} ({day})" for name, day in new if day != UNDATED]
    undated = [name for name, day in new if day == UNDATED]
    if late:
        yield f"Later than the date limit of {lock.released_before}: {', '.join(late)}"
    if undated:
        yield f"Not checked against the date limit, because the index gives no date: {', '.join(undated)}"
