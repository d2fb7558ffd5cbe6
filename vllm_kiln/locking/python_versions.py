"""Choose the version of each Python package to add to a base.

The first attempt breaks no rule. If it fails, a second may break every rule that can give way: the date limit, and the
requirements that `python.conflicts` covers. Each rule that its solution breaks is then put back in turn, and stays
broken only if there is no solution with it.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_kiln.devices.values import package_name
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.locking.candidates import Candidate, Candidates
from vllm_kiln.locking.resolution_errors import check_forbidden, explain_failure, versions_accepted_by
from vllm_kiln.locking.uv_attempt import Attempt, attempt
from vllm_kiln.locking.version_query import DEVICE_KEYS, Allowances, VersionQuery, Waiver

_Exception = Waiver | str
"""A requirement that is waived, or the name of a package that may be later than the date limit."""


def resolve_versions(query: VersionQuery, sources: Packages) -> dict[str, str]:
    """Return name -> version of all that the requirements need, including what the base has."""
    candidates = Candidates(query, sources)
    result = _solve_around_kept(query, sources) or _solve(candidates, _allowances(query, ()), query.preferred)
    if result.versions is None and (query.released_before or query.inputs.conflicts):
        result = _solve_with_exceptions(candidates, result)
    if result.versions is None:
        sources.indexes.check_refusals()
        raise explain_failure(result, candidates)
    check_forbidden(result, query)
    return {name: version for name, version in result.versions.items() if name not in query.requirements}


def _solve_around_kept(query: VersionQuery, sources: Packages) -> Attempt | None:
    """Most changes to a device move no locked package, and then the indexes need not be asked about those."""
    wheels = {name: file for name, file in query.kept.items() if _is_downloaded_wheel(file, sources)}
    if not wheels:
        return None
    result = _solve(Candidates(query, sources, only=wheels), _allowances(query, ()), query.preferred)
    # If a release was passed over, a locked package may have been in its way, and moving that may be better.
    has_passed_over = any(len(versions) > 1 for versions in result.examined.values())
    return None if result.versions is None or has_passed_over else result


def _is_downloaded_wheel(file: LockedFile, sources: Packages) -> bool:
    return file.file.endswith(".whl") and sources.contains(file.sha256)


def _solve_with_exceptions(candidates: Candidates, failed: Attempt) -> Attempt:
    query = candidates.query
    widest = Allowances(is_waived=_waivable(candidates), may_be_late=lambda name: True)
    # Preferring what is in time keeps the list of exceptions short, and each of them costs one attempt.
    best = _solve(candidates, widest, _newest_in_time(candidates, failed) | dict(query.preferred))
    if best.versions is None:
        return best
    exceptions = _exceptions_in(best, candidates)
    exact = _solve(candidates, _allowances(query, exceptions), query.preferred)
    if exact.versions is not None:
        best = exact
    for exception in list(exceptions):
        fewer = [other for other in exceptions if other != exception]
        stricter = _solve(candidates, _allowances(query, fewer), query.preferred)
        if stricter.versions is not None:
            best = stricter
            exceptions = fewer
    return best


def _solve(candidates: Candidates, allowances: Allowances, preferred: Mapping[str, str]) -> Attempt:
    """Repeat an attempt for as long as it teaches something new about the candidates."""
    while True:
        result = attempt(candidates, allowances, preferred)
        if _skip_old_copies(result, candidates):
            continue
        if result.versions is None:
            has_learnt = _offer_needed_sources(result, candidates)
        else:
            read = [candidates.read_source(candidate) for candidate in _chosen(result, candidates)]
            has_learnt = any(read)
        if not has_learnt:
            return result


def _chosen(result: Attempt, candidates: Candidates) -> list[Candidate]:
    versions = result.versions or {}
    found = (candidates.find(name, versions[name]) for name in versions if name not in result.own_versions)
    return [candidate for candidate in found if candidate]


def _skip_old_copies(result: Attempt, candidates: Candidates) -> bool:
    """Stop using stale copies of public packages, and return whether there was any.

    What the device lists may be the team's own, so that is left alone.
    """
    listed = {demand.package for demand in result.demands if demand.asker in DEVICE_KEYS}
    indexes = candidates.sources.indexes
    skipped = [
        indexes.skip_old_releases(demand.package, demand.asker)
        for demand in result.demands
        if demand.package not in listed
    ]
    return any(skipped)


def _offer_needed_sources(failed: Attempt, candidates: Candidates) -> bool:
    """Offer source archives where no wheel has a version that all askers accept. Return whether any is new."""
    offered = []
    for name in sorted({demand.package for demand in failed.demands}):
        if name in failed.own_versions or not candidates.has_listed(name):
            continue
        fitting = {candidate.version for candidate in candidates.of(name)}
        for accepted in versions_accepted_by(name, failed, candidates).values():
            fitting &= accepted
        offered.append(candidates.offer_sources(name, fitting, failed.allowances))
    return any(offered)


def _newest_in_time(candidates: Candidates, failed: Attempt) -> dict[str, str]:
    """Of each package that the failed attempt looked at, the newest version that it was offered."""
    return {
        name: max(versions, key=Version)
        for name, versions in failed.examined.items()
        if name not in candidates.query.exempt_from_date
    }


def _exceptions_in(solution: Attempt, candidates: Candidates) -> list[_Exception]:
    """The rules that a solution breaks. Late packages come first, since the user has declared only the others."""
    versions = solution.versions or {}
    late = [chosen.name for chosen in _chosen(solution, candidates) if candidates.breaks_date_limit(chosen)]
    unmet = {
        demand.waiver
        for demand in solution.demands
        if demand.package in versions and not demand.accepts(versions[demand.package])
    }
    return [*late, *sorted(unmet)]


def _declared(query: VersionQuery) -> list[Waiver]:
    """The entries of `python.conflicts`. A package's name in one may be a pattern."""
    pairs = (conflict.split(" needs ") for conflict in query.inputs.conflicts)
    return [Waiver(canonicalize_name(asker), canonicalize_name(package)) for asker, package in pairs]


def _allowances(query: VersionQuery, exceptions: Collection[_Exception]) -> Allowances:
    """A conflict that is declared with the package's whole name is always waived."""
    allowed = {*_declared(query), *exceptions}
    return Allowances(is_waived=allowed.__contains__, may_be_late=allowed.__contains__)


def _waivable(candidates: Candidates) -> Callable[[Waiver], bool]:
    declared = _declared(candidates.query)
    winners = _winners(candidates, declared)

    def is_waivable(waiver: Waiver) -> bool:
        if waiver.package in winners and waiver.asker not in winners and waiver.asker not in DEVICE_KEYS:
            return True
        patterns = (entry.package for entry in declared if entry.asker == waiver.asker)
        return any(fnmatchcase(waiver.package, pattern) for pattern in patterns)

    return is_waivable


def _winners(candidates: Candidates, declared: list[Waiver]) -> set[str]:
    """The packages whose version is installed even if other packages ask for another one.

    They are the device's own pins that `python.conflicts` names, and their dependencies.
    """
    query = candidates.query
    named = {entry.package for entry in declared}
    listed = query.requirements.get("python-packages", ())
    pins = [line for line in listed if package_name(line) in named and Requirement(line).specifier]
    if not pins:
        return set()
    alone = replace(query, requirements={"python-packages": pins}, local_wheels=(), released_before=None)
    result = _solve(Candidates(alone, candidates.sources), _allowances(alone, ()), query.preferred)
    return {*map(package_name, pins), *(result.versions or ())}
