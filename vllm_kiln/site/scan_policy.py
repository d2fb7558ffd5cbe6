"""The `[scan]` table, which a device file and `kiln.toml` both take."""

from __future__ import annotations

from datetime import date
from typing import Annotated, Literal, get_args

from pydantic import Field

from vllm_kiln._util.tables import Adds, Line, Table, matching

Threshold = Literal["negligible", "low", "medium", "high", "critical", "never"]
SEVERITIES: tuple[Threshold, ...] = get_args(Threshold)
USUAL_AGE = 5
"""In days. It is Grype's own limit."""


class ScanException(Table):
    """Findings that do not stop a release."""

    id: Annotated[str, matching(r"[A-Za-z]+-[\w.:-]+", 'an id such as "CVE-2026-12345"')]
    """The vulnerability, by any of its ids."""
    package: Line = ""
    """The only package that the exception is for."""
    reason: Annotated[Line, matching(r".*\S.*", "a reason")]
    """Why the finding is accepted. The evidence records it."""
    expires: date
    """The last day on which the exception holds, in UTC, as in `2027-03-31`."""


class ScanPolicy(Table):
    """The vulnerability gate. It is off until `fail_on` or `base_fail_on` is set."""

    fail_on: Threshold | None = None
    """The lowest severity that stops a release."""
    base_fail_on: Threshold | None = None
    """The same for the packages that a vendor's base brought. The default is `fail_on`."""
    max_database_age: Annotated[int, Field(gt=0)] | None = None
    """The greatest age of the scanner's database, in days. The default is 5."""
    exceptions: Annotated[list[ScanException], Adds(lambda it: f"{it.id.upper()} {it.package}")] = []

    @property
    def is_on(self) -> bool:
        return bool(self.fail_on or self.base_fail_on)

    def threshold(self, *, of_base: bool) -> Threshold:
        return (self.base_fail_on if of_base else None) or self.fail_on or "never"

    def joined(self, other: ScanPolicy) -> ScanPolicy:
        """The stricter of each limit, and the exceptions of both."""
        both, is_on = (self, other), self.is_on or other.is_on
        own, base = (
            min((it.threshold(of_base=of) for it in both), key=SEVERITIES.index) for of in (False, True)
        )
        return ScanPolicy(
            fail_on=own if is_on else None,
            base_fail_on=base if is_on else None,
            max_database_age=min(filter(None, (it.max_database_age for it in both)), default=None),
            exceptions=list(dict.fromkeys([*self.exceptions, *other.exceptions])),
        )
