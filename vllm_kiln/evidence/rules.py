"""Which of an image's records count. Every verb that tags, releases or verifies an image asks here.

These are pure functions, and the order in which the records are given does not matter.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.comparisons import newest_of_each_test
from vllm_kiln.evidence.records import LEVELS, Check, Evidence, Level, Waiver, failures, level_of
from vllm_kiln.evidence.scans import Scan

_PASS_AGAIN = "Fix it and build again, or pass the test with `smoke --image`. No flag overrides this."


@dataclass(frozen=True)
class Verdict:
    best: Evidence | None
    """The best pass, which also states every waiver, acceptance and comparison that counts."""
    unanswered: tuple[Evidence, ...]
    """The failures that no later pass and no waiver has answered, oldest first."""
    damaged: tuple[PublishError, ...]
    """Records that cannot be believed. Any of them may have been a failure."""

    @property
    def is_blocked(self) -> bool:
        return bool(self.unanswered or self.damaged)

    def blocking_error(self, name: str) -> PublishError | None:
        """Why the image called `name` may not be published."""
        if self.damaged:
            return PublishError(f"{name} is blocked. {self.damaged[0].problem}", self.damaged[0].remedy)
        return _failure_error(self.unanswered[0], name) if self.unanswered else None

    def evidence(self, name: str) -> Evidence:
        """What may be said of the image. A blocked image raises."""
        error = self.blocking_error(name)
        if error:
            raise error
        if self.best is None:
            raise PublishError(
                f"{name} has no evidence: it has passed no test.", "Test it with `build` or `smoke`."
            )
        return self.best


def judge(
    trusted: Iterable[Evidence],
    untrusted: Iterable[Evidence] = (),
    unreadable: Iterable[PublishError] = (),
) -> Verdict:
    """A failure counts whoever recorded it. Only a trusted pass can speak for the image, or waive, or accept."""
    trusted = list(trusted)
    claimed = [record for record in trusted if not is_failure(record)]
    passes = [record for record in claimed if not _flaw(record)]
    waivers = _distinct_waivers(passes)
    unanswered = []
    for failure in _distinct_failures([*trusted, *untrusted]):
        is_answered = any(_answers(record, failure) for record in passes)
        is_waived = any(_waives(waiver, failure) for waiver in waivers)
        if not (is_answered or is_waived):
            unanswered.append(failure)

    best = max(passes, key=_rank, default=None)
    if best:
        accepted = any(record.accepted for record in passes) and not best.reaches(best.top_evidence)
        comparisons = newest_of_each_test(entry for record in passes for entry in record.comparisons)
        best = best.but(
            accepted=accepted, waivers=waivers, scan=_newest_scan(passes), comparisons=comparisons
        )
    flaws = sorted(filter(None, map(_flaw, claimed)))
    damaged = (*unreadable, *(PublishError(flaw, _PASS_AGAIN) for flaw in flaws))
    return Verdict(best, tuple(unanswered), damaged)


def _distinct_waivers(passes: Sequence[Evidence]) -> list[Waiver]:
    by_text = {waiver.model_dump_json(): waiver for record in passes for waiver in record.waivers}
    return [by_text[text] for text in sorted(by_text)]


def _distinct_failures(records: Sequence[Evidence]) -> list[Evidence]:
    """Oldest first."""
    by_time = {(record.time, record.model_dump_json()): record for record in records if blocks(record)}
    return [by_time[key] for key in sorted(by_time)]


def _newest_scan(passes: Sequence[Evidence]) -> Scan | None:
    scans = [record.scan for record in passes if record.scan]
    return max(scans, key=lambda scan: (scan.database_date, scan.model_dump_json()), default=None)


def is_failure(record: Evidence) -> bool:
    return record.evidence == "none" or bool(failures(record.checks))


def blocks(record: Evidence) -> bool:
    """A run with only inconclusive failures, such as a timeout, counts neither for the image nor against it."""
    failed = failures(record.checks)
    is_inconclusive = bool(failed) and all(check.inconclusive for check in failed)
    return is_failure(record) and not is_inconclusive


def may_be_released(evidence: Evidence) -> bool:
    return evidence.accepted or evidence.reaches(evidence.top_evidence)


def waive(verdict: Verdict, reason: str, now: datetime) -> Evidence | None:
    """The record that waives each fault found so far, and no later one. None if there is nothing to waive."""
    waivers = [
        Waiver(
            reason=reason,
            time=now,
            tested=failure.time,
            model=failure.model,
            model_revision=failure.model_revision,
            serve_flags=failure.serve_flags,
            checks=faults(failure),
        )
        for failure in verdict.unanswered
        if faults(failure)
    ]
    if not (waivers and verdict.best):
        return None
    return verdict.best.but(waivers=[*verdict.best.waivers, *waivers])


def faults(record: Evidence) -> list[Check]:
    """What a running server did wrong. One that never started may only have been given a bad flag or model.

    A test with no weights knows that difference by itself.
    """
    started = any(check.name == "health" and check.status == "passed" for check in record.checks)
    return [check for check in failures(record.checks) if (started or check.model) and not check.inconclusive]


def _rank(record: Evidence) -> tuple[int, datetime, str]:
    return LEVELS.index(record.evidence), record.time, record.model_dump_json(exclude={"accepted", "waivers"})


def _flaw(claimed_pass: Evidence) -> str:
    """Why the record cannot count as a pass, or nothing."""
    checks = claimed_pass.checks
    level = claimed_pass.evidence
    if level != level_of(checks, checks, "device" if claimed_pass.accelerator else "cpu"):
        return f"Its checks do not bear out any `{level}` evidence."
    return claimed_pass.held


def _answers(record: Evidence, failure: Evidence) -> bool:
    if record.time <= failure.time or not record.reaches(_attempted_level(failure)):
        return False
    passed = set(_names([check for check in record.checks if check.status == "passed"]))
    found = _names(faults(failure))
    return not found or (_test_conditions(record) == _test_conditions(failure) and passed.issuperset(found))


def _attempted_level(failure: Evidence) -> Level:
    if failure.accelerator:
        return "device"
    served = any(check.name == "health" and check.status != "skipped" for check in failure.checks)
    return "cpu" if served else "static"


def _test_conditions(record: Evidence) -> object:
    """The model, the flags and the kind of chip, since each of them chooses which kernels run."""
    chip: object = None
    if record.accelerator:
        chip = (record.accelerator.name, record.accelerator.pci_ids)
    elif record.host:
        chip = record.host.cpu_features
    return record.model_revision or record.model, record.serve_flags, chip


def _waives(waiver: Waiver, failure: Evidence) -> bool:
    waived = (waiver.tested, waiver.model_revision, waiver.serve_flags, _names(waiver.checks))
    found = _names(faults(failure))
    return bool(found) and waived == (failure.time, failure.model_revision, failure.serve_flags, found)


def _names(checks: Sequence[Check]) -> list[str]:
    """A team's check that was edited is another check."""
    return [check.name + check.digest for check in checks]


def _failure_error(failure: Evidence, name: str) -> PublishError:
    listed = "".join(f"\n  {check.name}: {check.detail}" for check in failures(failure.checks))
    problem = f"{name} failed these checks on {failure.time:%Y-%m-%d %H:%M} UTC:{listed}"
    if not faults(failure):
        return PublishError(problem, _PASS_AGAIN)
    chip = "a CPU"
    if failure.accelerator:
        chip = failure.accelerator.name
    elif failure.host:
        chip = failure.host.cpu
    served = any(check.name == "health" and check.status == "passed" for check in failure.checks)
    verb = "served" if served else "gave --no-weights for"
    return PublishError(
        problem,
        f"That test {verb} {failure.model} on {chip}, with: {' '.join(failure.serve_flags)}\n"
        "Fix the image and build again, or pass that same test with `smoke --image`. If the image passes "
        "another test and this failure does not matter to your users, record why with --waive REASON.",
    )
