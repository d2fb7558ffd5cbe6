"""The top of a page: what a run has shown, in plain words, and what it has not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from vllm_kiln.errors import KilnError, first_few
from vllm_kiln.evidence.comparisons import Comparison, Finding, Measurement
from vllm_kiln.evidence.records import (
    Evidence,
    describe_emulation,
    describe_waivers,
    describe_weightless,
    failures,
)
from vllm_kiln.evidence.rules import blocks
from vllm_kiln.publishing.releases import Release

Tone = Literal["good", "limited", "bad"]
_MOST_NAMES = 8
_KINDS = {
    "answers": "answers",
    "parsing": "parsing",
    "metrics": "metrics",
    "routes": "API routes",
    "packages": "packages",
    "speed": "speed",
    "memory": "use of memory",
    "start": "start-up",
}


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    limits: Sequence[str] = ()
    """Each of these makes a pass worth less, so a pass that has one is `limited`."""
    notes: Sequence[str] = ()
    """What else was not looked at."""


@dataclass(frozen=True)
class Results:
    """All that a page is about. With nothing in it, the run has not ended."""

    images: Sequence[Evidence] = ()
    comparison: Comparison | None = None
    errors: Sequence[KilnError] = ()
    releases: Sequence[Release] = ()

    def release_of(self, evidence: Evidence) -> Release | None:
        return next((release for release in self.releases if evidence in release.images), None)


def of_run(results: Results) -> Verdict:
    parts = [of_image(evidence, results.release_of(evidence)) for evidence in results.images]
    if results.comparison:
        parts.append(of_comparison(results.comparison))
    failed = [part for part in parts if part.tone == "bad"]
    if results.errors and not failed:
        if len(parts) != 1:
            return Verdict("bad", "This run failed.")
        return Verdict("bad", "This run failed.", parts[0].limits, [parts[0].headline, *parts[0].notes])
    if not parts:
        return Verdict("bad", "This run was interrupted or is still running, so it has no result.")
    if len(parts) == 1:
        return parts[0]
    if failed:
        return Verdict("bad", f"{len(failed)} of {len(parts)} images did not pass.")
    limited = [part for part in parts if part.tone == "limited"]
    if limited:
        return Verdict("limited", f"All {len(parts)} images passed, {len(limited)} of them with limits.")
    return Verdict("good", f"All {len(parts)} images passed.")


def of_image(evidence: Evidence, release: Release | None = None) -> Verdict:
    limits = list(_limits_of_image(evidence, release))
    notes = list(_notes_on_image(evidence))
    comparisons = [of_comparison(comparison) for comparison in evidence.comparisons]
    for comparison in comparisons:
        limits += comparison.limits
        notes += comparison.notes

    subject = f"The {evidence.device} image"
    failure = _failure_of(evidence)
    if failure:
        return Verdict("bad", f"{subject} {failure}.", limits, notes)
    for comparison in comparisons:
        if comparison.tone == "bad":
            return Verdict("bad", comparison.headline, limits, [f"{subject} passed its own checks.", *notes])

    if evidence.evidence == "static" and evidence.without_weights:
        success = "passed the audit and a test with no weights, but served no real model"
    elif evidence.evidence == "static":
        success = "passed the audit of its files, but its answers were not tested"
    elif evidence.evidence == "device" and evidence.accelerator:
        success = f"served correct answers on {evidence.accelerator.name}"
    else:
        success = "served correct answers on a CPU"
    headline = " ".join([f"{subject} {success}.", *(part.headline for part in comparisons)])
    is_limited = bool(limits) or any(comparison.tone == "limited" for comparison in comparisons)
    return Verdict("limited" if is_limited else "good", headline, limits, notes)


def _failure_of(evidence: Evidence) -> str:
    names = first_few([check.name for check in failures(evidence.checks)], _MOST_NAMES)
    if not evidence.id:
        return "was not built"
    if names and not blocks(evidence):
        return f"could not be tested to the end ({names}), so this run proves nothing"
    if names:
        return f"failed these checks: {names}"
    if evidence.evidence == "none":
        return "has passed no test"
    if evidence.held:
        return "passed this test, but an earlier failure still blocks it"
    if evidence.scan and evidence.scan.blocking:
        return f"is blocked by known vulnerabilities ({len(evidence.scan.blocking)})"
    return ""


def _limits_of_image(evidence: Evidence, release: Release | None) -> Iterator[str]:
    if evidence.rehearsal:
        yield "This was a rehearsal on a stand-in for the vendor's software. The image cannot be published."
    if evidence.evidence == "static":
        yield f"No real model was shown to answer correctly. {_sentence(evidence.limited_by)}".strip()
    elif evidence.evidence == "cpu" and not evidence.reaches(evidence.top_evidence):
        yield f"It was tested on a CPU only, and not on its accelerator. {_sentence(evidence.limited_by)}".strip()
    if evidence.lent_kernels:
        yield "Portable kernels computed in the test. The image's own kernels did not run."
    if evidence.emulated:
        yield _sentence(describe_emulation(evidence))
    if evidence.compared_model:
        yield f"The answers of {evidence.compared_model} were checked, and not those of {evidence.model}."
    if evidence.accepted:
        yield "Somebody released it although it was not tested at its highest level."
    if evidence.waivers:
        yield _sentence(f"A failed test was waived: {describe_waivers(evidence.waivers)}")
    if evidence.id and evidence.compares_with and not evidence.comparisons:
        yield f"Its device asks for a comparison with {evidence.compares_with}, and this result has none."
    if release and release.status == "candidate":
        reason = release.held_back.partition("\n")[0]  # The further lines tell an engineer what to type.
        yield f"It is published as a candidate, and is not released. {reason}".strip()
    if release and release.status == "verified" and not release.signature.startswith("valid"):
        yield "No signature was checked, so nothing shows who made this image and this evidence."


def _notes_on_image(evidence: Evidence) -> Iterator[str]:
    if not evidence.id:
        return
    skipped = [check.name for check in evidence.checks if check.status == "skipped"]
    if skipped:
        yield f"These checks were skipped, and do not count as passed: {first_few(skipped, _MOST_NAMES)}."
    if evidence.without_weights:
        yield _sentence(describe_weightless(evidence))
    if evidence.reused:
        yield f"The test did not run again. Its result is from {evidence.time:%Y-%m-%d %H:%M} UTC."
    if not evidence.built_by_kiln:
        yield "vllm-kiln only tested this image, and did not build it."
    if evidence.patched_files_not_imported:
        files = first_few(evidence.patched_files_not_imported, _MOST_NAMES)
        yield f"No server process imported these patched files, so they were not tested: {files}."
    if not evidence.comparisons and not evidence.compares_with:
        yield "It was not compared with another image."
    if evidence.scan is None:
        yield "This result includes no scan for known vulnerabilities."
    elif evidence.scan.findings:
        yield f"The scan lists known vulnerabilities ({len(evidence.scan.findings)})."


def of_comparison(comparison: Comparison) -> Verdict:
    limits = []
    for finding in comparison.findings:
        if finding.accepted:
            limits.append(_sentence(f"Somebody accepted the change {finding.full_name}: {finding.accepted}"))
    figures: list[Finding | Measurement] = [*comparison.findings, *comparison.measurements]
    noisy = list(dict.fromkeys(figure.name for figure in figures if figure.outcome == "noisy"))
    if noisy:
        limits.append(f"Too noisy to judge, so neither a pass nor a failure: {', '.join(noisy)}.")
    limits += map(_sentence, comparison.skipped)

    notes = []
    if comparison.measurements and not comparison.accelerator:
        notes.append("Both images computed on a CPU. The figures say nothing about an accelerator.")

    verdict = comparison.verdict
    if verdict == "worse":
        kinds = dict.fromkeys(_KINDS[finding.kind] for finding in comparison.blocking)
        return Verdict(
            "bad", f"The new image is worse than the old one in its {_listed(list(kinds))}.", limits, notes
        )
    if verdict == "not-compared":
        return Verdict("bad", "The new image could not be compared with the old one.", limits, notes)
    if verdict == "first-release":
        return Verdict("limited", "This is the first release, so nothing was compared.", limits, notes)
    if verdict == "accepted":
        return Verdict("limited", "The new image is worse only in ways that were accepted.", limits, notes)
    headline = "Nothing was found to be worse than in the old image."
    return Verdict("limited" if limits else "good", headline, limits, notes)


def _listed(words: Sequence[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:].rstrip('.')}." if text else ""
