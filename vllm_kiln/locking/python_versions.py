"""Ask uv which version of each Python package to add to a base."""

import json
import re
import sys
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln._util.processes import run_captured
from vllm_kiln.devices.values import matches_any
from vllm_kiln.downloads.store import CERTIFICATE_REMEDY, NETWORK_REMEDY, TIMEOUT, LockedFile, Store
from vllm_kiln.errors import BuildError, KilnError, UnavailableError, UsageError
from vllm_kiln.locking.lock_file import BaseContents, LockInputs
from vllm_kiln.site.site import Site

_UV_GLIBC_MINORS = (17, 28, *range(31, 41))
_NOT_LISTED = re.compile(r"(?<![\w.-])([\w.-]+)\s+was\s+not\s+found\s+in\s+the\s+(?:package|provided)")
_REQUIREMENT = r"[\w.-]+(?:\[\S*\])?(?:\{[^}]*\})?\S*"
_DEPENDS = re.compile(
    r"([\w.-]+)(?:\[\S*\])?([=<>!~]\S*)?(?: \(\S+\))? depends? on "
    rf"({_REQUIREMENT})(?: and (?!\S+(?: \(\S+\))? depends? on |all |only |you |we )({_REQUIREMENT}))?"
)
# The packages that stand for a device's own lists while uv resolves, and the keys of those lists.
_KEYS = {
    "python-packages": "python.packages",
    "device-steps": "steps",
    "vllm-build-packages": "vllm.build_packages",
}
_NETWORK_FAULT = re.compile(
    r"Failed to fetch|error sending request|Request failed|40[13] (Unauth|Forbid)|credentials"
)
Waiver = tuple[str, str]
"""Who asks, and for which package."""


@dataclass(frozen=True)
class Question:
    requirements: Mapping[str, Sequence[str]]
    """Who asks -> what for. The asker's name appears in explanations."""
    inputs: LockInputs
    base: BaseContents
    preferred: Mapping[str, str]
    released_before: date | None
    exempt_from_date: frozenset[str]
    local_wheels: Sequence[LockedFile] = ()
    supplied: Mapping[str, str] = field(default_factory=dict)
    """Versions that steps install without their dependencies."""
    no_deps: bool = False


def resolve_versions(question: Question, store: Store) -> dict[str, str]:
    """Return name -> version of all that the requirements need, including what the base holds."""
    waivers = named_waivers(question.inputs.conflicts)
    while True:
        succeeded, text = _ask_uv(question, waivers, store)
        if succeeded:
            return _keeping_the_base(_read_answer(text, question), question, waivers, store)
        unlisted = {str(canonicalize_name(name)) for name in _NOT_LISTED.findall(text)} & _keepable(question)
        if unlisted:
            question = _supplied_by_the_base(question, unlisted)
            continue
        if not (further := waivers_for(text, question.inputs.conflicts) - waivers):
            raise _explain(text, question)
        waivers |= further


def _keepable(question: Question) -> set[str]:
    """The packages of somebody else's base that nothing has been told to replace."""
    told = {*question.supplied, *question.requirements, *(wheel.name for wheel in question.local_wheels)}
    held = () if question.inputs.conda else question.base.packages.items()
    return {name for name, version in held if question.preferred.get(name) == version} - told


def _supplied_by_the_base(question: Question, names: Collection[str]) -> Question:
    return replace(question, supplied={**question.supplied, **{n: question.base.packages[n] for n in names}})


def _keeping_the_base(
    answer: dict[str, str], question: Question, waivers: Collection[Waiver], store: Store
) -> dict[str, str]:
    """uv prefers only versions that an index has, and would trade a vendor's own build for a namesake."""
    for name in sorted(_keepable(question)):
        if answer.get(name, question.base.packages[name]) != question.base.packages[name]:
            keeping = _supplied_by_the_base(question, [name])
            succeeded, text = _ask_uv(keeping, waivers, store)
            other = _read_answer(text, keeping) if succeeded else {}
            if name in other and all(answer.get(n) == version for n, version in other.items() if n != name):
                answer, question = other, keeping
    return answer


def _ask_uv(question: Question, waivers: Collection[Waiver], store: Store) -> tuple[bool, str]:
    """Return whether it succeeded, and its answer or its explanation."""
    with store.site.cache.scratch() as folder:
        command = _prepare(question, waivers, folder, store)
        # Loosen only when needed: some mirrors publish no dates, and some packages no wheels.
        attempts = [["--no-build"], []]
        if question.released_before:
            dated = [f"--exclude-newer={question.released_before}T00:00:00Z", "--no-build"]
            attempts.insert(
                0, dated + [f"--exclude-newer-package={name}=false" for name in question.exempt_from_date]
            )
        for options in attempts:
            exit_code, output = run_captured(
                [*command, *options], environment=_environment(store.site), folder=folder
            )
            if exit_code == 0:
                return True, (folder / "answer.txt").read_text()
            if _NETWORK_FAULT.search(output):
                break
        return False, output.replace(f"{folder}/", "")


def _prepare(question: Question, waivers: Collection[Waiver], folder: Path, store: Store) -> list[str]:
    inputs, base = question.inputs, question.base
    protected = {
        name: version for name, version in base.packages.items() if matches_any(name, inputs.protected)
    }
    protected = {name: version for name, version in protected.items() if name not in question.requirements}
    protected.update(question.supplied)
    # Metadata-only wheels fix each protected version, and hide the needs of the index's build (CUDA, for torch).
    fixed = [
        f"{name} @ {_metadata_wheel(folder, name, version, ()).as_uri()}"
        for name, version in protected.items()
    ]
    asked: list[str] = []
    for asker, requirements in question.requirements.items():
        version = inputs.vllm_version if asker == "vllm" else "0"
        needs = [loosened(asker, line, waivers) for line in requirements] if waivers else requirements
        needs = [_without_cpu_label(line, protected) for line in needs] if inputs.conda else needs
        wheel_of_needs = f"{asker} @ {_metadata_wheel(folder, asker, version, needs).as_uri()}"
        asked += needs if question.no_deps else [wheel_of_needs]
    (folder / "uv.toml").write_text(uv_overrides([w for w in waivers if w[0] not in question.requirements]))
    for wheel in question.local_wheels:
        asked.append(f"{wheel.name} @ {store.named_path(wheel.sha256, wheel.file).as_uri()}")
    preferred = [
        f"{name}=={version}" for name, version in question.preferred.items() if name not in protected
    ]
    for file, lines in {
        "asked": asked,
        "fixed": [*fixed, *inputs.vllm_constraints],
        "excluded": inputs.exclude,
        "answer": preferred,
    }.items():
        (folder / f"{file}.txt").write_text("\n".join(lines) + "\n")
    glibc = max(minor for minor in _UV_GLIBC_MINORS if minor <= max(Version(base.glibc).minor, 17))
    return [
        *(find_uv_bin(), "pip", "compile", "asked.txt", "--constraints=fixed.txt", "--excludes=excluded.txt"),
        *("--output-file=answer.txt", "--annotation-style=line", "--no-header", "--quiet", "--color=never"),
        *(
            "--config-file=uv.toml",
            *(["--no-deps"] if question.no_deps else []),
            "--no-python-downloads",
            f"--python={sys.executable}",
            f"--python-version={base.python}",
        ),
        f"--python-platform={parse_platform(inputs.platform).machine}-manylinux_2_{glibc}",
    ]


def _without_cpu_label(line: str, from_conda: Collection[str]) -> str:
    """vLLM's CPU wheel asks for torch==X+cpu, and conda's CPU build of X carries no such label."""
    found = re.match(r"([\w.-]+)(\s*\(?==\s*[\w.]+)\+cpu\b(?!\.)", line)
    if not found or canonicalize_name(found[1]) not in from_conda:
        return line
    return found[1] + found[2] + line[found.end() :]


def _metadata_wheel(folder: Path, name: str, version: str, requirements: Sequence[str]) -> Path:
    stem = f"{name.replace('-', '_')}-{Version(version)}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
    return path


def _environment(site: Site) -> dict[str, str]:
    """Addresses go through the environment, where no other user's `ps` shows their passwords."""
    inherited = {name: value for name, value in site.environment.items() if not name.startswith("UV_")}
    options = {
        "UV_DEFAULT_INDEX": site.settings.python_index,
        "UV_INDEX": " ".join(site.settings.extra_python_indexes),
        "UV_FIND_LINKS": ",".join(site.settings.find_links),
        "UV_NO_INDEX": "1" if site.settings.no_index else "",
        "UV_INSECURE_HOST": " ".join(site.settings.insecure_hosts),
        "UV_HTTP_TIMEOUT": str(TIMEOUT[1]),
        "UV_CACHE_DIR": str(site.cache.folder("uv")),
        "UV_SYSTEM_CERTS": "1",
    }
    return {**inherited, **{name: value for name, value in options.items() if value}}


def _read_answer(text: str, question: Question) -> dict[str, str]:
    versions, askers = {}, {}
    for line in text.splitlines():
        if found := re.match(r"([\w.-]+)(?:==(\S+)| @ \S+/[^/-]+-([^/-]+)-[^/\s]+)\s*(?:# via (.*))?", line):
            name = str(canonicalize_name(found[1]))
            versions[name] = found[2] or unquote(found[3])
            askers[name] = [
                asker for asker in (found[4] or "").split(", ") if asker and not asker.startswith("-")
            ]
    intruders = [name for name in versions if matches_any(name, question.inputs.forbidden)]
    if intruders:
        raise BuildError(
            "These packages may not enter this image (python.forbidden):\n"
            + "\n".join(f"  {name}, asked for by {_who_asked(name, askers)}" for name in intruders),
            "Remove the package that asks, or keep the unwanted ones out by listing them in python.exclude.",
        )
    return {name: version for name, version in versions.items() if name not in question.requirements}


def _who_asked(name: str, askers: Mapping[str, list[str]]) -> str:
    chain = [name]
    while following := [asker for asker in askers.get(chain[-1], []) if asker not in chain]:
        chain.append(following[0])
    return " <- ".join(chain[1:]) or "python.packages"


def _explain(output: str, question: Question) -> KilnError:
    output = output.strip()
    if _NETWORK_FAULT.search(output):
        remedy = CERTIFICATE_REMEDY if "certificate" in output else NETWORK_REMEDY
        return UnavailableError(f"The Python index cannot be read:\n{output}", remedy)
    if absent := sorted(set(_NOT_LISTED.findall(output))):
        problem = f"A package does not exist: no configured index has {', '.join(absent)}."
        return UsageError(problem, "Check its spelling, and the site's indexes.")
    demands: dict[str, dict[str, str]] = {}
    for asker, version, name, wanted in _demands(output):
        demands.setdefault(name, {})[_KEYS.get(asker) or f"{asker} {version.lstrip('=')}".strip()] = wanted
    for name in demands.keys() & question.base.packages.keys():
        if matches_any(name, question.inputs.protected):
            demands[name]["the base (python.protected)"] = f"{name}=={question.base.packages[name]}"
    clashing = [askers for askers in demands.values() if len(set(askers.values())) > 1]
    lines = [f"  {asker} asks for {wanted}" for askers in clashing for asker, wanted in askers.items()]
    for stand_in, key in _KEYS.items():
        output = re.sub(rf"{stand_in}(==0)?", key, output)
    return BuildError(
        "The Python packages do not fit together:\n" + ("\n".join(lines) or output),
        "Change or remove your own requirement, or choose a version of the other package that accepts it.\n"
        'If a requirement may go unmet, declare that: python.conflicts = ["ASKER needs PACKAGE"].',
    )


def _demands(failure: str) -> Iterator[tuple[str, str, str, str]]:
    """From uv's proof: who asks, in which version, for which package, and the whole requirement."""
    for clause in _DEPENDS.finditer(" ".join(failure.split())):
        for wanted in (text.rstrip(".,") for text in clause.groups("")[2:] if text):
            yield clause[1], clause[2] or "", re.split(r"[^\w.-]", wanted)[0], wanted


def _declared(conflicts: Iterable[str]) -> list[Waiver]:
    pairs = (conflict.split(" needs ") for conflict in conflicts)
    return [(canonicalize_name(asker), canonicalize_name(wanted)) for asker, wanted in pairs]


def named_waivers(conflicts: Iterable[str]) -> set[Waiver]:
    return {(asker, wanted) for asker, wanted in _declared(conflicts) if "*" not in wanted}


def waivers_for(failure: str, conflicts: Iterable[str]) -> set[Waiver]:
    """A pattern waives only what a failed resolve blames, so that the asker's other pins still hold."""
    blamed = {(asker, name) for asker, _, name, _ in _demands(failure)}
    declared = _declared(conflicts)
    return {(a, name) for a, name in blamed if any(a == by and fnmatchcase(name, p) for by, p in declared)}


def loosened(asker: str, line: str, waivers: Collection[Waiver]) -> str:
    """Keep the package, its extras and its marker, and accept any version."""
    requirement = Requirement(line)
    if (asker, canonicalize_name(requirement.name)) not in waivers:
        return line
    requirement.specifier = SpecifierSet()
    return str(requirement)


def uv_overrides(waivers: Collection[Waiver]) -> str:
    """The same for askers from an index, as the text of a uv.toml."""
    entries = []
    for asker in sorted({asker for asker, _ in waivers}):
        wanted = json.dumps(sorted(name for by, name in waivers if by == asker))
        entries.append(f'{{ package = {{ name = "{asker}" }}, dependencies = {wanted} }}')
    return f"override-dependencies = [{', '.join(entries)}]\n"
