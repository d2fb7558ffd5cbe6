"""The `[scan]` table, which a device file and `kiln.toml` both take."""

from __future__ import annotations

from datetime import date
from typing import Annotated, Literal, get_args

from pydantic import Field

from vllm_kiln._util.tables import Adds, Line, Table, matching

Threshold = Literal["negligible", "low", "medium", "high", "critical", "never"]
Severity = Literal["negligible", "low", "medium", "high", "critical"]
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
    """The last day on which the exception applies, in UTC, as in `2027-03-31`."""


def _identity(exception: ScanException) -> str:
    return f"{exception.id.upper()} {exception.package}"


class ScanPolicy(Table):
    """The vulnerability gate. It is off until `fail_on` or `base_fail_on` is set."""

    fail_on: Threshold | None = None
    """The lowest severity that stops a release. The default is `base_fail_on`."""
    base_fail_on: Threshold | None = None
    """The same for the packages that a vendor's base brought. The default is `fail_on`."""
    unrated_as: Severity | None = None
    """The severity of a finding that nobody has rated. The default is `critical`."""
    only_fixed: bool | None = None
    """Whether a finding passes while its makers have no fix for it. The default is `false`."""
    max_database_age: Annotated[int, Field(gt=0)] | None = None
    """The greatest age of the scanner's database, in days. The default is 5."""
    exceptions: Annotated[list[ScanException], Adds(_identity)] = []

    @property
    def is_on(self) -> bool:
        return bool(self.fail_on or self.base_fail_on)

    def threshold(self, *, of_base: bool) -> Threshold:
        if of_base:
            return self.base_fail_on or self.fail_on or "never"
        return self.fail_on or self.base_fail_on or "never"

    def limits(self) -> ScanPolicy:
        """The same policy, without the keys that let a finding pass."""
        return ScanPolicy(
            fail_on=self.fail_on, base_fail_on=self.base_fail_on, max_database_age=self.max_database_age
        )

    def joined(self, other: ScanPolicy) -> ScanPolicy:
        """The stricter value of each key that both set, and the exceptions of both."""
        both = (self, other)
        own = [policy.fail_on for policy in both if policy.fail_on]
        base = [policy.threshold(of_base=True) for policy in both if policy.is_on]
        unrated = [policy.unrated_as for policy in both if policy.unrated_as]
        only_fixed = [policy.only_fixed for policy in both if policy.only_fixed is not None]
        ages = [policy.max_database_age for policy in both if policy.max_database_age]
        return ScanPolicy(
            fail_on=min(own, key=SEVERITIES.index, default=None),
            base_fail_on=min(base, key=SEVERITIES.index, default=None),
            unrated_as=max(unrated, key=SEVERITIES.index, default=None),
            only_fixed=min(only_fixed, default=None),
            max_database_age=min(ages, default=None),
            exceptions=list(dict.fromkeys([*self.exceptions, *other.exceptions])),
        )
