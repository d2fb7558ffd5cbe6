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
    origin: Literal["ours", "base"] = "ours"
    """`base` if a vendor's base, or the team's Dockerfile, brought the package."""
    status: Literal["blocking", "open", "excepted", "patched"] = "open"
    reason: str = ""

    def __str__(self) -> str:
        fixed = f", fixed in {' or '.join(self.fixed_in)}" * bool(self.fixed_in)
        return (
            f"{self.id} ({self.severity}) in {self.package} {self.version}{fixed}"
            + f": {self.reason}" * bool(self.reason)
        )


def by_origin(findings: Sequence[Finding]) -> Iterator[tuple[str, list[Finding]]]:
    """Each group that has a finding, with its heading."""
    for origin, heading in (("ours", "In what the build added:"), ("base", "In what its base brought:")):
        if group := [it for it in findings if it.origin == origin]:
            yield heading, group


class Scan(Record):
    scanner: str
    database_date: AwareDatetime
    policy: ScanPolicy
    findings: list[Finding]

    @property
    def blocking(self) -> list[Finding]:
        return [it for it in self.findings if it.status == "blocking"]

    def __str__(self) -> str:
        parts = []
        for origin, title in (("ours", "ours"), ("base", "the base's")):
            counts = Counter(it.status for it in self.findings if it.origin == origin)
            parts += (
                [f"{title}: {', '.join(f'{n} {status}' for status, n in counts.items())}"] if counts else []
            )
        return (
            f"{'; '.join(parts) or 'no finding'} ({self.scanner}, database of {self.database_date:%Y-%m-%d})"
        )
