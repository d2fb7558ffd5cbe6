"""What a comparison of two images found."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from statistics import median
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, Field, computed_field

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.masking import redact
from vllm_kiln._util.tables import Record

Kind = Literal["answers", "parsing", "metrics", "routes", "packages", "speed", "memory", "start"]
Outcome = Literal["worse", "changed", "noisy", "same", "better"]
"""`changed` is a difference that does no harm. `noisy` could not be judged, and is neither a pass nor a block."""
Masked = Annotated[str, AfterValidator(redact)]
# The name of the finding which says that the two images could not be compared at all.
NOT_COMPARED = "not-compared"
# In place of an image's name, this means the device's last release.
LATEST = "latest"


class Finding(Record):
    kind: Kind
    name: str
    old: float | Masked | None = None
    new: float | Masked | None = None
    """None means that this image lacks it."""
    outcome: Outcome = "worse"
    detail: Masked = ""
    accepted: Masked = ""
    """The reason why somebody accepted this change."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def blocks(self) -> bool:
        return self.outcome == "worse" and not self.accepted

    @property
    def status(self) -> str:
        return "accepted" if self.accepted else self.outcome

    @property
    def full_name(self) -> str:
        return f"{self.kind}/{self.name}"

    def is_named_by(self, name: str) -> bool:
        return name in (self.full_name, self.name, self.kind)


class Measurement(Record):
    """One figure of both images. The lists have every sample."""

    kind: Kind
    name: str
    unit: Literal["s", "tokens/s", "MB", "tokens"]
    old: list[float]
    old_again: list[float]
    """From a second server of the old image. Its distance from `old` is the noise."""
    new: list[float]
    change: float
    """From the old image to the new one, as the median of the trials. 0.25 means 25% more."""
    limit: float
    """The `change` at which a regression begins. It is negative for a figure of which more is better."""
    outcome: Outcome

    @property
    def usual_amounts(self) -> tuple[str, str]:
        """The medians of the old image and of the new one, with their unit."""
        return self._amount(median(self.old + self.old_again)), self._amount(median(self.new))

    def _amount(self, value: float) -> str:
        if self.unit == "s" and value < 1:
            return f"{value * 1000:.3g} ms"
        return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"


class AnswerPair(Record):
    """The greedy answers of both images to one request."""

    name: str
    prompt: Masked = ""
    old: Masked = ""
    new: Masked = ""
    is_same: bool
    differences: list[float] = []
    """For each token that both answers share, the new log-probability minus the old one."""


class Side(Record):
    """One of the two images."""

    image: str
    id: str
    """The digest of its configuration, which is the same on every engine."""
    digest: str = ""
    """The digest of its manifest, if it is in a registry."""
    vllm_version: str = ""
    model: str = ""
    serve_flags: list[str] = []

    @property
    def short_id(self) -> str:
        return self.id.removeprefix("sha256:")[:12]


class Comparison(Record):
    format: Literal[1] = 1
    old: Side | None
    """None for a first release, which has nothing to be compared with."""
    new: Side
    against: str = ""
    """In a gate, how the old image was named: by `--against` or `compare.against`."""
    served: bool = False
    """Whether both images served the model. Otherwise at most their front ends and packages were compared."""
    model: str = ""
    prompts: str = ""
    """The SHA-256 of the team's own prompts. It is empty for the built-in ones."""
    accelerator: str = ""
    """It is empty if both images computed on the CPU."""
    findings: list[Finding] = []
    measurements: list[Measurement] = []
    answers: list[AnswerPair] = []
    logprob_limit: float | None = None
    """The largest mean difference of log-probabilities that counts as rounding."""
    skipped: list[Masked] = []
    """A sentence about each thing that was not compared, with the reason."""
    time: AwareDatetime = Field(default_factory=lambda: datetime.now(timezone.utc))
    seconds: float = 0.0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Literal["worse", "not-compared", "accepted", "first-release", "not-worse"]:
        blocking = {finding.name for finding in self.blocking}
        if blocking:
            return "not-compared" if blocking == {NOT_COMPARED} else "worse"
        if any(finding.accepted for finding in self.findings):
            return "accepted"
        return "not-worse" if self.old else "first-release"

    @property
    def blocking(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.blocks]

    @property
    def test(self) -> str:
        """What was compared, and how. Only a later result of the same test replaces this one."""
        old = (self.old.id or self.old.image) if self.old else ""
        return value_sha256([old, self.model, self.prompts, self.accelerator, self.new.serve_flags])

    def accepting(self, reasons: Mapping[str, str]) -> Comparison:
        """`reasons` go by a finding's full name, its name or its kind."""
        findings = []
        for finding in self.findings:
            reason = next((text for name, text in reasons.items() if finding.is_named_by(name)), "")
            is_accepted = reason and finding.blocks
            findings.append(
                finding.model_copy(update={"accepted": redact(reason)}) if is_accepted else finding
            )
        return self.model_copy(update={"findings": findings})

    def without_team_texts(self) -> Comparison:
        """A team's prompts and their answers may be confidential, and evidence goes wherever the image goes."""
        if not self.prompts:
            return self
        answers = [AnswerPair(name=pair.name, is_same=pair.is_same) for pair in self.answers]
        findings = []
        for finding in self.findings:
            has_text = finding.kind in ("answers", "parsing") and isinstance(finding.old, str)
            findings.append(finding.model_copy(update={"old": "", "new": ""}) if has_text else finding)
        return self.model_copy(update={"answers": answers, "findings": findings})


def not_compared(old: Side, new: Side, against: str, reason: str) -> Comparison:
    finding = Finding(kind="start", name=NOT_COMPARED, detail=reason)
    return Comparison(old=old, new=new, against=against, findings=[finding])


def newest_of_each_test(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """Of one result in several records, the one with the most accepted changes counts."""
    ranked = sorted(
        comparisons, key=lambda entry: (entry.time, -len(entry.blocking), entry.model_dump_json())
    )
    return list({entry.test: entry for entry in ranked}.values())


def describe_comparison(comparison: Comparison) -> str:
    """The verdict, in one line."""
    old = comparison.old.image if comparison.old else "the last release"
    noisy = [finding.name for finding in comparison.findings if finding.outcome == "noisy"]
    accepted = [finding for finding in comparison.findings if finding.accepted]
    sentences = {
        "worse": f"Worse than {old}: {', '.join(finding.full_name for finding in comparison.blocking)}.",
        "not-compared": f"It could not be compared with {old}.",
        "accepted": f"It differs from {old} only by accepted changes.",
        "first-release": "This is the first release, so there is nothing to compare it with.",
        "not-worse": f"Nothing was found to be worse than {old}.",
    }
    parts = [sentences[comparison.verdict]]
    parts += [f"Accepted {finding.full_name}: {finding.accepted.rstrip('.')}." for finding in accepted]
    if comparison.verdict in ("not-worse", "accepted") and comparison.model and not comparison.served:
        parts.append("Only the front ends and the packages were compared.")
    if noisy:
        parts.append(f"Too noisy to judge: {', '.join(noisy)}.")
    return " ".join(parts)
