"""What a scanner found in an image, and what the policy made of it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import AwareDatetime

from vllm_kiln._util.tables import Record
from vllm_kiln.site.scan_policy import ScanPolicy


class Finding(Record):
    id: str
    aliases: list[str] = []
    severity: str
    package: str
    version: str
    purl: str
    fixed_in: list[str] = []
    fix_state: str = ""
    """Grype's word, such as `fixed`, `not-fixed` or `wont-fix`."""
    path: str = ""
    """The file, if no package manager lists the package."""
    origin: Literal["ours", "base"] = "ours"
    """`base` if a vendor's base, or the team's Dockerfile, brought the package."""
    status: Literal["blocking", "open", "excepted", "patched"] = "open"
    reason: str = ""

    @property
    def ids(self) -> set[str]:
        return {name.upper() for name in (self.id, *self.aliases)}

    def __str__(self) -> str:
        text = f"{self.id} ({self.severity}) in {self.package} {self.version}"
        if self.path:
            text += f" at {self.path}"
        if self.fixed_in:
            text += f", fixed in {' or '.join(self.fixed_in)}"
        if self.reason:
            text += f": {self.reason}"
        return text


def by_origin(findings: Sequence[Finding]) -> Iterator[tuple[str, list[Finding]]]:
    """Each group that has a finding, with its heading."""
    for origin, heading in (("ours", "In what the build added:"), ("base", "In what its base brought:")):
        group = [finding for finding in findings if finding.origin == origin]
        if group:
            yield heading, group


class Scan(Record):
    scanner: str
    database_date: AwareDatetime
    policy: ScanPolicy
    findings: list[Finding]
    left_out: list[str] = []
    """What the findings do not cover, in words."""
    device_file: str = ""
    """Its path from the top of its git repository, for SARIF."""

    @property
    def blocking(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "blocking"]

    def __str__(self) -> str:
        parts = []
        for origin, title in (("ours", "ours"), ("base", "the base's")):
            counts = Counter(finding.status for finding in self.findings if finding.origin == origin)
            if counts:
                listed = ", ".join(f"{count} {status}" for status, count in counts.items())
                parts.append(f"{title}: {listed}")
        summary = "; ".join(parts) or "no finding"
        text = f"{summary} ({self.scanner}, database of {self.database_date:%Y-%m-%d})"
        if self.left_out:
            text += f". Left out: {'; '.join(self.left_out)}"
        return text
