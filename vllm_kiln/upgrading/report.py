"""What an upgrade found, as data and as Markdown for a pull request."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from packaging.version import Version
from pydantic import Field

from vllm_kiln._util.masking import redact
from vllm_kiln._util.tables import Record
from vllm_kiln.errors import KilnError
from vllm_kiln.evidence.acceptances import acceptance_table
from vllm_kiln.evidence.comparisons import Comparison
from vllm_kiln.evidence.records import Evidence, describe_checks, megabytes
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.patching.checking import PatchFinding
from vllm_kiln.upgrading.dropping import FLAG, droppable
from vllm_kiln.upgrading.flags import RemovedFlag

# GitHub refuses a description of more than 65,536 characters.
_MOST_LINES = 30
_LONGEST_LINE = 200
_OUTCOMES = {
    "upgraded": "The device file and its lock now name the new release.",
    "dry-run": "This was a dry run: nothing was built, tested or written.",
    "failed": "**The upgrade fails.** The device file and its lock are as they were.",
}
_VERDICTS = {
    "worse": "**The new release is worse than the old one.** Read the findings before you merge this.",
    "not-compared": "**The two could not be compared.**",
    "accepted": "The new release differs only by changes that were accepted.",
    "not-worse": "Nothing was found to be worse.",
}


class MovedPackage(Record):
    """One that is added has no `from`, and one that is removed has no `to`."""

    name: str
    from_: str | None = Field(serialization_alias="from")
    to: str | None


class Size(Record):
    """In bytes. Only an image that was built on this machine has one."""

    before: int | None = None
    after: int | None = None


class Upgrade(Record):
    """A value of None means that the step was not reached, or could not tell."""

    format: Literal[1] = 1
    device: str
    from_: str = Field(serialization_alias="from")
    to: str
    status: Literal["upgraded", "current", "dry-run", "failed"] = "dry-run"
    patches: list[PatchFinding] = []
    dropped_patches: list[str] = []
    """The ids of those that are taken out of the device, or would be, because the new release has them."""
    packages: list[MovedPackage] | None = None
    removed_flags: list[RemovedFlag] | None = None
    size: Size = Size()
    evidence: Evidence | None = None
    comparison: Comparison | None = None
    """With the image of the old release, or with the one that `--against` names."""
    files: list[str] = []
    """Those that were written, or would be."""
    untested_platforms: list[str] = []
    followers: list[str] = []
    """Other devices that inherit this one's version."""
    problem: str = ""
    error: Any = Field(default=None, exclude=True)

    def but(self, **changes: Any) -> "Upgrade":
        return self.model_copy(update=changes)

    def failed(self, error: KilnError) -> "Upgrade":
        evidence = error.evidence or self.evidence
        return self.but(status="failed", error=error, problem=error.problem, evidence=evidence)

    @property
    def markdown(self) -> str:
        return redact("\n\n".join(_paragraphs(self)))


def moved_packages(old: Lock | None, new: Lock) -> list[MovedPackage]:
    before = old.versions() if old else {}
    after = new.versions()
    return [
        MovedPackage(name=name, from_=before.get(name), to=after.get(name))
        for name in sorted({*before, *after})
        if before.get(name) != after.get(name)
    ]


def _paragraphs(upgrade: Upgrade) -> Iterator[str]:
    device = _code(upgrade.device)
    if upgrade.status == "current":
        yield f"{device} is already on vLLM {upgrade.to}. Nothing was changed."
        return
    verb = "Downgrade" if Version(upgrade.to) < Version(upgrade.from_) else "Upgrade"
    yield f"# {verb} {device} from vLLM {upgrade.from_} to {upgrade.to}"
    yield _OUTCOMES[upgrade.status]
    if upgrade.problem:
        yield _block(upgrade.problem)
    if upgrade.untested_platforms:
        yield f"For {_listed(upgrade.untested_platforms)}, it only locks: no image is built or tested."
    if upgrade.followers:
        yield f"These devices inherit the version, so lock and test them too: {_listed(upgrade.followers)}."
    yield from _image(upgrade.evidence, upgrade.size)
    if upgrade.evidence:
        yield from _comparison(upgrade.comparison)
    yield from _patches(upgrade.patches)
    yield from _upstream_patches(upgrade)
    yield from _flags(upgrade.removed_flags)
    yield from _packages(upgrade.packages)


def _image(evidence: Evidence | None, size: Size) -> Iterator[str]:
    if evidence is None:
        return
    yield "## Image"
    growth = f" ({megabytes(evidence.size - size.before, '+')})" if size.before else ""
    before = (
        megabytes(size.before) if size.before else "not known, as this machine has not built that release"
    )
    facts = {
        "Image": _code(evidence.image),
        "Evidence": _code(evidence.evidence),
        "No higher, because": _code(evidence.limited_by),
        "Checks": describe_checks(evidence.checks),
        "Model": _code(evidence.model),
        "Answer": _code(evidence.answer.text if evidence.answer else ""),
        "Size before": before,
        "Size after": megabytes(evidence.size) + growth,
    }
    yield "\n".join(f"- {name}: {text}" for name, text in facts.items() if text)


def _comparison(comparison: Comparison | None) -> Iterator[str]:
    yield "## Comparison with the old release"
    if comparison is None:
        yield "The two were not compared, because the new image was not served."
        return
    yield _VERDICTS[comparison.verdict]
    if comparison.measurements:
        rows = [["Figure", "Before", "After", "Result"]]
        for entry in comparison.measurements:
            rows.append([entry.name, *entry.usual_amounts, entry.outcome])
        yield _table(rows)
    measured = {entry.name for entry in comparison.measurements}
    findings = [finding for finding in comparison.findings if finding.name not in measured]
    lines = []
    for finding in sorted(findings, key=lambda finding: not finding.blocks)[:_MOST_LINES]:
        status = "**worse**" if finding.blocks else finding.status
        text = finding.accepted or finding.detail or str(finding.new)
        lines.append(f"- {_code(finding.full_name)}, {status}: {_code(text[: 2 * _LONGEST_LINE])}")
    if len(findings) > _MOST_LINES:
        lines.append(f"- There are {len(findings) - _MOST_LINES} more findings.")
    lines += [f"- Not compared: {_code(sentence[: 2 * _LONGEST_LINE])}" for sentence in comparison.skipped]
    if lines:
        yield "\n".join(lines)
    if comparison.blocking:
        yield "If the device sets `compare.against`, it is not released until its file accepts each change:"
        yield _block(acceptance_table(comparison, comparison.blocking[0].full_name))


def _patches(patches: Sequence[PatchFinding]) -> Iterator[str]:
    if not patches:
        return
    yield "## Patches"
    lines = []
    for patch in patches:
        remarks = [patch.status if patch.read else "not read"]
        if not patch.in_range:
            remarks.append("out of range")
        if patch.fails_build:
            remarks.append("**fails the build**")
        lines.append(f"- {_code(patch.id)}: {', '.join(remarks)}")
    yield "\n".join(lines)
    for patch in patches:
        if patch.fails_build or (patch.in_range and patch.read and patch.status != "ok"):
            yield f"About {_code(patch.id)}:"
            yield _block(patch.detail)


def _upstream_patches(upgrade: Upgrade) -> Iterator[str]:
    if ids := droppable(upgrade.patches):
        yield f"The new release already has {_listed(ids)}. To drop that from the device, give {_code(FLAG)}."
    if upgrade.dropped_patches:
        outcome = "Dropped" if upgrade.status == "upgraded" else "To be dropped"
        yield (
            f"{outcome} from the device by {_code(FLAG)}, because the new release has the change: "
            f"{_listed(upgrade.dropped_patches)}. A patch's file is kept. Delete it once no device lists it."
        )


def _flags(removed: Sequence[RemovedFlag] | None) -> Iterator[str]:
    yield "## Serve flags"
    if removed is None:
        yield "They could not be read from the source of both releases."
    elif not removed:
        yield "The new release takes every flag that the old one took."
    used = [entry.flag for entry in removed or () if entry.used]
    others = [entry.flag for entry in removed or () if not entry.used]
    if used:
        yield f"**The device passes flags that the new release no longer takes:** {_listed(used)}."
    if others:
        yield f"The new release no longer takes these, so look for them in your deployments: {_listed(others)}."


def _packages(moved: Sequence[MovedPackage] | None) -> Iterator[str]:
    if moved:
        yield "## Packages"
        rows = [["Package", "Before", "After"]]
        for package in moved:
            cells = (package.name, package.from_ or "", package.to or "")
            # In a table, even a code span ends at a bare bar.
            rows.append([_code(cell).replace("|", r"\|") for cell in cells])
        yield _table(rows)


def _table(rows: Sequence[Sequence[str]]) -> str:
    heading, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *body))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(_code, names))


def _code(text: str) -> str:
    """Unlike escaped text, code also becomes no link, mention or emoji."""
    text = " ".join(text.split())
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    if "`" in text:
        return f"{ticks} {text} {ticks}"
    return f"`{text}`" if text else ""


def _block(text: str) -> str:
    """No line can end an indented block, or start with the slash of a command to GitLab."""
    lines = [line[:_LONGEST_LINE] for line in redact(text).splitlines()]
    if len(lines) > _MOST_LINES:
        lines = [*lines[:_MOST_LINES], f"... and {len(lines) - _MOST_LINES} more lines"]
    return "\n".join(f"    {line}" for line in lines)
