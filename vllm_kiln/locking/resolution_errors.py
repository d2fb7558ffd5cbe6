"""Say why the Python packages cannot be resolved, from the requirements that the resolver was shown."""

import re
from itertools import combinations

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from vllm_kiln.devices.values import matches_any
from vllm_kiln.errors import BuildError, KilnError, UsageError
from vllm_kiln.locking.candidates import Candidate, Candidates
from vllm_kiln.locking.extras import marker_values
from vllm_kiln.locking.python_files import nearest_versions
from vllm_kiln.locking.uv_attempt import Attempt
from vllm_kiln.locking.version_query import DEVICE_KEYS, Demand, VersionQuery

_CONSTRAINT = "a constraint"
_CLASH_REMEDY = (
    "Change or remove your own requirement, or choose a version of the other package that accepts it.\n"
    'If a requirement may go unmet, declare that: python.conflicts = ["ASKER needs PACKAGE"].'
)


def check_forbidden(solution: Attempt, query: VersionQuery) -> None:
    intruders = [name for name in solution.versions or () if matches_any(name, query.inputs.forbidden)]
    if intruders:
        lines = [f"  {name}, asked for by {_chain_of_askers(name, solution)}" for name in intruders]
        raise BuildError(
            "These packages may not enter this image (python.forbidden):\n" + "\n".join(lines),
            "Remove the package that asks, or keep the unwanted ones out by listing them in python.exclude.",
        )


def _chain_of_askers(name: str, solution: Attempt) -> str:
    chain = [name]
    while True:
        askers = {demand.asker for demand in solution.demands if demand.package == chain[-1]} - set(chain)
        if not askers:
            return " <- ".join(DEVICE_KEYS.get(asker, asker) for asker in chain[1:]) or "python.packages"
        chain.append(min(askers))


def versions_accepted_by(name: str, failed: Attempt, candidates: Candidates) -> dict[str, set[str]]:
    """For each asker that cannot do without the package, the versions that any of its examined releases accepts."""
    if name in failed.own_versions:
        versions = {failed.own_versions[name]}
    else:
        versions = {candidate.version for candidate in candidates.of(name)}
    accepted = {}
    for asker, demands in _firm_demands(name, failed, candidates.query).items():
        accepted[asker] = set[str]()
        for release in {demand.asker_version for demand in demands}:
            of_release = [demand for demand in demands if demand.asker_version == release]
            accepted[asker] |= {
                version for version in versions if all(demand.accepts(version) for demand in of_release)
            }
    return accepted


def _firm_demands(name: str, failed: Attempt, query: VersionQuery) -> dict[str, list[Demand]]:
    """By asker, the demands for a package that are not waived, and that no other release of the asker avoids."""
    by_asker: dict[str, list[Demand]] = {}
    for demand in failed.demands:
        if demand.package == name and not failed.allowances.is_waived(demand.waiver):
            by_asker.setdefault(demand.asker, []).append(demand)
    firm = {
        asker: demands
        for asker, demands in by_asker.items()
        if {demand.asker_version for demand in demands} == failed.examined[asker]
    }
    values = marker_values(query.inputs.platform, query.base.python)
    for requirement in map(Requirement, query.constraints):
        constraint = Demand(_CONSTRAINT, "0", requirement)
        if constraint.package == name and (not requirement.marker or requirement.marker.evaluate(values)):
            firm.setdefault(_CONSTRAINT, []).append(constraint)
    return firm


def explain_failure(failed: Attempt, candidates: Candidates) -> KilnError:
    indexes = candidates.sources.indexes
    demanded = {demand.package for demand in failed.demands}
    names = sorted(name for name in demanded if name in failed.own_versions or candidates.has_listed(name))
    lines = []
    contested = []
    for name in names:
        clash = _clash(name, failed, candidates)
        if clash and name in indexes.contested:
            contested.append(name)
        elif name not in failed.own_versions:
            unavailable = _unavailable(name, failed, candidates)
            if unavailable:
                return unavailable
        lines += clash
    problem = "The Python packages do not fit together:\n" + ("\n".join(lines) or _in_uvs_words(failed))
    if not contested:
        return BuildError(problem, _CLASH_REMEDY)
    problem += f"\nOnly one index was searched for {', '.join(contested)}. Another has different releases."
    return BuildError(problem, f"{indexes.how_to_choose(contested)}\n{_CLASH_REMEDY}")


def _clash(name: str, failed: Attempt, candidates: Candidates) -> list[str]:
    """A line for each of the fewest askers that no version of the package satisfies together."""
    accepted = versions_accepted_by(name, failed, candidates)
    demands = _firm_demands(name, failed, candidates.query)
    groups = [*combinations(accepted, 1), *combinations(accepted, 2), tuple(accepted)]
    for askers in filter(None, groups):
        if set.intersection(*(accepted[asker] for asker in askers)):
            continue
        lines = [f"  {_in_words(demands[asker], failed)}" for asker in askers]
        if name in failed.own_versions:
            version = failed.own_versions[name]
            query = candidates.query
            is_protected = name in query.fixed and name not in query.supplied
            owner = "the base (python.protected)" if is_protected else "the device"
            lines.append(f"  {owner} asks for {name}=={version}")
        return lines
    return []


def _in_words(demands: list[Demand], failed: Attempt) -> str:
    """What the newest of one asker's releases asks for."""
    version = max((demand.asker_version for demand in demands), key=Version)
    specifier = SpecifierSet()
    for demand in demands:
        if demand.asker_version == version:
            specifier &= demand.requirement.specifier
    asker = demands[0].asker
    if asker in DEVICE_KEYS:
        asker = DEVICE_KEYS[asker]
    elif asker in failed.own_versions:
        asker = f"{asker} {version}"
    return f"{asker} asks for {demands[0].package}{specifier}"


def _unavailable(name: str, failed: Attempt, candidates: Candidates) -> KilnError | None:
    """The error for a requirement that the indexes cannot meet, whatever else is installed."""
    query = candidates.query
    for asker, demands in _firm_demands(name, failed, query).items():
        fitting = [found for found in candidates.of(name) if _any_accepts(demands, found.version)]
        usable = [found for found in fitting if _runs_on(found, query.base.python)]
        asked = _in_words(demands, failed)
        if not usable:
            return _no_usable_release(name, asked, demands, candidates)
        is_pinned = asker in failed.own_versions and "==" in str(demands[0].requirement.specifier)
        if not is_pinned and all(found.file and found.file.is_yanked for found in usable):
            return UsageError(
                f"{asked}, but every such release is yanked.",
                "Choose another version. To take a yanked one, pin it exactly in python.packages.",
            )
    return None


def _no_usable_release(name: str, asked: str, demands: list[Demand], candidates: Candidates) -> KilnError:
    query = candidates.query
    published = candidates.sources.releases(name)
    if not published:
        problem = f"A package does not exist: no configured index has {name}.\n  {asked}"
        return UsageError(problem, "Check its spelling, and your Python indexes.")
    if any(_any_accepts(demands, str(version)) for version in published):
        return UsageError(
            f"{asked}, but no such release has a file for Python {query.base.python} "
            f"on {query.inputs.platform} with glibc {query.base.glibc}.",
            "Choose a version that has one, or build its wheel and list that file in python.packages.",
        )
    bounds = sorted(bound.version.removesuffix(".*") for bound in demands[0].requirement.specifier)
    return UsageError(
        f"{asked}, but no configured index has such a version.",
        f"The nearest versions are {nearest_versions(published, bounds[0])}. "
        "Choose one of them, or check that your mirror is up to date.",
    )


def _any_accepts(demands: list[Demand], version: str) -> bool:
    return any(demand.accepts(version) for demand in demands)


def _runs_on(candidate: Candidate, python: str) -> bool:
    if candidate.file is None:
        return True
    try:
        return SpecifierSet(candidate.file.requires_python or "").contains(python)
    except InvalidSpecifier:
        return True


def _in_uvs_words(failed: Attempt) -> str:
    output = failed.output
    for asker, key in DEVICE_KEYS.items():
        output = re.sub(rf"{asker}(==0)?", key, output)
    return output
