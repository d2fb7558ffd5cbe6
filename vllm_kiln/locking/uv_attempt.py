"""Run uv's resolver once, and record the requirements that it was shown."""

import re
import sys
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from email.message import Message
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln._util.processes import run_captured
from vllm_kiln.devices.values import matches_any
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.candidates import Candidate, Candidates
from vllm_kiln.locking.extras import marker_values
from vllm_kiln.locking.index_relay import IndexRelay, serving, wheel_name
from vllm_kiln.locking.known_limits import known_limit
from vllm_kiln.locking.version_query import Allowances, Demand, VersionQuery
from vllm_kiln.locking.vllm_source import wheel_metadata

_COMPILE = (
    *("pip", "compile", "asked.txt", "--constraints=fixed.txt"),
    *("--output-file=answer.txt", "--no-annotate", "--no-header", "--quiet", "--color=never"),
    *("--no-build", "--no-config", "--no-python-downloads", "--cache-dir=cache"),
)
# The relay may download a large wheel before it answers.
_VARIABLES = {"UV_HTTP_TIMEOUT": "3600", "UV_CONCURRENT_DOWNLOADS": "16"}
_FIRST_MATCH = "unsafe-first-match"
_END_OF_NAME = re.compile(r"[^\w.-]")  # An old release may have a line that packaging cannot parse.


@dataclass(frozen=True)
class Attempt:
    allowances: Allowances
    versions: dict[str, str] | None
    """None if uv found no solution."""
    demands: list[Demand]
    """Those of the chosen releases. Without a solution, those of every release that uv looked at."""
    examined: dict[str, set[str]]
    """The versions of each package that uv looked at."""
    own_versions: dict[str, str]
    """The packages that were not looked up in an index."""
    output: str
    """uv's own words. They may be shown to the user, and decide nothing."""


def attempt(candidates: Candidates, allowances: Allowances, preferred: Mapping[str, str]) -> Attempt:
    with candidates.sources.site.cache.scratch() as folder:
        return _Run(candidates, allowances, folder).resolve(preferred)


class _Run:
    def __init__(self, candidates: Candidates, allowances: Allowances, folder: Path) -> None:
        self._candidates = candidates
        self._query = candidates.query
        self._allowances = allowances
        self._folder = folder
        self._shown: dict[tuple[str, str], list[Demand]] = {}
        self._own_versions: dict[str, str] = {}
        settings = candidates.sources.site.settings
        # Only this strategy needs uv to know which index has a release. For the others, one list is enough.
        self._index_count = 1
        if settings.index_strategy == _FIRST_MATCH:
            self._index_count += len(settings.extra_python_indexes)

    def resolve(self, preferred: Mapping[str, str]) -> Attempt:
        self._write_question(preferred)
        relay = IndexRelay(self._offered, self._candidate_metadata)
        with serving(relay):
            exit_code, output = run_captured(
                self._command(relay), environment=_VARIABLES, folder=self._folder
            )
        if relay.failure:
            raise relay.failure
        versions = self._read_answer() if exit_code == 0 else None
        examined: dict[str, set[str]] = {}
        demands = []
        for (name, version), of_release in sorted(self._shown.copy().items()):
            examined.setdefault(name, set()).add(version)
            if versions is None or versions.get(name) == version or self._query.no_deps:
                demands += of_release
        output = output.replace(f"{self._folder}/", "").strip()
        demands = _applicable(demands, self._query)
        return Attempt(self._allowances, versions, demands, examined, self._own_versions, output)

    def _command(self, relay: IndexRelay) -> list[str]:
        machine = parse_platform(self._query.inputs.platform).machine
        *extra, default = map(relay.address, range(self._index_count))
        # The addresses are in a file, where no other user's `ps` shows them.
        indexes = [f"--index-url {default}", *(f"--extra-index-url {address}" for address in extra)]
        self._write("indexes.txt", indexes)
        command = [find_uv_bin(), *_COMPILE, f"--python={sys.executable}", f"--index-strategy={_FIRST_MATCH}"]
        command.append(f"--python-version={self._query.base.python}")
        command.append(f"--python-platform={machine}-unknown-linux-gnu")
        if self._query.no_deps:
            command.append("--no-deps")
        return command

    def _write_question(self, preferred: Mapping[str, str]) -> None:
        query = self._query
        fixed = [self._own_wheel(name, version, []) for name, version in query.fixed.items()]
        for direct in query.direct:
            fixed.append(self._own_wheel(direct.file.name, direct.file.version, direct.requires))
        asked = ["-r indexes.txt"]
        for asker, all_lines in query.requirements.items():
            lines = _not_excluded(all_lines, query)
            version = query.inputs.vllm_version if asker == "vllm" else "0"
            wheel = self._own_wheel(asker, version, lines)
            asked += lines if query.no_deps else [wheel]
        for file in query.local_wheels:
            metadata = wheel_metadata(self._candidates.sources.path(file.sha256))
            asked.append(self._own_wheel(file.name, file.version, metadata.get_all("Requires-Dist", [])))
        self._write("asked.txt", asked)
        self._write("fixed.txt", [*fixed, *query.constraints])
        # uv keeps the versions that it finds in its output file, where they fit.
        movable = sorted(preferred.keys() - self._own_versions.keys())
        self._write("answer.txt", [f"{name}=={preferred[name]}" for name in movable])

    def _write(self, file: str, lines: Iterable[str]) -> None:
        (self._folder / file).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def _own_wheel(self, name: str, version: str, requirements: Iterable[str]) -> str:
        """Write a wheel that contains only metadata, and return the requirement that names it."""
        version = str(Version(version))
        self._own_versions[name] = version
        path = self._folder / wheel_name(name, version)
        text = self._metadata(name, version, requirements)
        for demand in _applicable(self._shown[name, version], self._query):
            if demand.requirement.url and demand.package not in self._query.own_files:
                raise UsageError(
                    f"{name} asks for {demand.package} by its URL, which a lock cannot contain.",
                    f'Add "{demand.package} @ URL" to python.packages, or list it in python.exclude.',
                )
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"{name.replace('-', '_')}-{version}.dist-info/METADATA", text)
        return f"{name} @ {path.as_uri()}"

    def _offered(self, place: int, name: str) -> list[Candidate]:
        offered = self._candidates.offered(name, self._allowances)
        return [candidate for candidate in offered if self._index_count == 1 or candidate.place == place]

    def _candidate_metadata(self, candidate: Candidate) -> str:
        metadata: Message = self._candidates.metadata(candidate)
        text = self._metadata(candidate.name, candidate.version, metadata.get_all("Requires-Dist", []))
        if metadata["Requires-Python"]:
            text += f"Requires-Python: {metadata['Requires-Python']}\n"
        return text

    def _metadata(self, name: str, version: str, requirements: Iterable[str]) -> str:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        demands = []
        for line in _not_excluded(requirements, self._query):
            try:
                demand = Demand(name, version, Requirement(line))
            except InvalidRequirement:
                lines.append(f"Requires-Dist: {line}")  # uv corrects the usual mistakes of old releases.
                continue
            self._correct(demand)
            demands.append(demand)
            shown = Requirement(str(demand.requirement))
            if self._allowances.is_waived(demand.waiver):
                shown.specifier = SpecifierSet()
            if name in self._own_versions:
                shown.url = None  # uv would fetch it, even from a wheel that it only looks ahead in.
            lines.append(f"Requires-Dist: {shown}")
        self._shown[name, version] = demands
        return "".join(f"{line}\n" for line in lines)

    def _correct(self, demand: Demand) -> None:
        requirement = demand.requirement
        if not requirement.url:
            requirement.specifier &= known_limit(demand.asker, demand.asker_version, demand.package)
        # vLLM's CPU wheel asks for torch==X+cpu, and conda's CPU build of X carries no such label.
        pin = str(requirement.specifier)
        if pin.endswith("+cpu") and self._query.inputs.conda and demand.package in self._query.fixed:
            requirement.specifier = SpecifierSet(pin.removesuffix("+cpu"))

    def _read_answer(self) -> dict[str, str]:
        versions = {}
        for line in (self._folder / "answer.txt").read_text(encoding="utf-8").splitlines():
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            pin = Requirement(line)
            name: str = canonicalize_name(pin.name)
            versions[name] = self._own_versions[name] if pin.url else next(iter(pin.specifier)).version
        return versions


def _not_excluded(lines: Iterable[str], query: VersionQuery) -> list[str]:
    """uv's own list of exclusions takes no patterns, so it is never shown those requirements."""
    kept = []
    for line in lines:
        name = _END_OF_NAME.split(line.strip())[0]
        if not matches_any(canonicalize_name(name), query.inputs.exclude):
            kept.append(line)
    return kept


def _applicable(demands: list[Demand], query: VersionQuery) -> list[Demand]:
    """The demands whose markers are true for the image, given the extras that these same demands ask for."""
    values = marker_values(query.inputs.platform, query.base.python)
    extras: dict[str, set[str]] = {}
    waiting = demands
    found: list[Demand] = []

    def applies(demand: Demand) -> bool:
        marker = demand.requirement.marker
        asked = ("", *extras.get(demand.asker, ()))
        return marker is None or any(marker.evaluate(values | {"extra": extra}) for extra in asked)

    while True:
        applying = [demand for demand in waiting if applies(demand)]
        if not applying:
            return found
        waiting = [demand for demand in waiting if not applies(demand)]
        found += applying
        for demand in applying:
            extras.setdefault(demand.package, set()).update(demand.requirement.extras)
