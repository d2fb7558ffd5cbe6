"""One method for each command: it hands the flags to `Kiln`, and prints what comes back."""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_kiln._util.user_files import as_text
from vllm_kiln.api import Kiln
from vllm_kiln.ci.job_summary import evidence_table
from vllm_kiln.cli import summaries
from vllm_kiln.cli.comparisons import comparison_text
from vllm_kiln.cli.terminal import open_terminal, printable
from vllm_kiln.errors import KilnError, PublishError, UnavailableError, UsageError
from vllm_kiln.evidence.acceptances import comparison_error
from vllm_kiln.evidence.records import Evidence

if TYPE_CHECKING:
    from vllm_kiln.publishing.releases import Release

_ONLY_FOR_INPUTS = ("base_image", "model")
_ONLY_FOR_IMAGES = ("image", "sarif", "username", "password", "accept_evidence", "waive")
_PLAN_FLAGS = ("platform", "rehearse", "base_image", "vllm_source")


class Commands:
    def __init__(self, program: str, images: Sequence[Path]) -> None:
        self._program = program
        self._images = images
        self._terminal = open_terminal()
        self._kiln = Kiln(images, progress=self._terminal)
        self._exit_code = 0
        self._shown: set[str] = set()
        self._for_job_summary: dict[tuple[str, str], Evidence] = {}

    def run(self, flags: dict[str, Any]) -> int:
        if flags.pop("password_stdin", False):
            flags["password"] = cache(_read_password)
        name = flags.pop("verb")
        if "action" in flags:
            name += f"_{flags.pop('action')}"
        getattr(self, name)(**flags)
        path = os.environ.get("GITHUB_STEP_SUMMARY")
        if self._for_job_summary and path:
            with open(path, "a", encoding="utf-8") as summary:
                summary.write(evidence_table([*self._for_job_summary.values()]))
        return self._exit_code

    def build(self, device: Sequence[str], dry_run: bool, **flags: Any) -> None:
        if dry_run:
            for plan, lock in self._kiln.dry_run(*device, **flags):
                _show(summaries.dry_run(plan, lock, flags))
        else:
            for result in self._kiln.build_all(*device, **flags):
                self._report(result, flags["model"])

    def smoke(self, **flags: Any) -> None:
        try:
            self._report(self._kiln.smoke(**flags), flags["model"])
        except KilnError as error:
            self._report(error, flags["model"])

    def compare(self, json: bool, **flags: Any) -> None:
        comparison = self._kiln.compare(**flags)
        _show(comparison.model_dump(mode="json") if json else comparison_text(comparison))
        if error := comparison_error(comparison, is_gate=False):
            raise error

    def list(self, json: bool) -> None:
        devices = [summaries.device_facts(device) | asdict(state) for device, state in self._kiln.states()]
        _show(devices if json else summaries.device_table(devices))

    def init(self, name: str, **flags: Any) -> None:
        written = self._kiln.init(name, **flags)
        words = shlex.join(["build", "--images", str(written[0].parent.parent), "--device", name])
        _show("\n".join([*(f"Wrote {file}" for file in written), f"Build it: {self._program} {words}"]))

    def show(self, device: str | None, schema: bool, json: bool) -> None:
        from vllm_kiln.cli import reports

        if device is None:
            _show(self._kiln.schema())
        elif json:
            _show(reports.settings_document(self._kiln.devices(device)[0], self._kiln.show(device)))
        else:
            _show(reports.settings(self._kiln.show(device)))

    def diff(self, json: bool, **flags: Any) -> None:
        from vllm_kiln.cli import reports

        result = self._kiln.diff(**flags)
        _show(result.model_dump() if json else reports.difference(result))

    def clean(self, **flags: Any) -> None:
        from vllm_kiln.cli import reports

        result = self._kiln.clean(**flags)
        describe = reports.cleaning if flags["repo"] is None else reports.repository_cleaning
        _show(describe(result, flags["dry_run"]))
        if result.refusals:
            raise PublishError(
                "\n".join(result.refusals), "Exempt candidates from the registry's rule, or leave them."
            )

    def releases(self, repo: str, json: bool, **flags: Any) -> None:
        from vllm_kiln.cli import reports

        listed = self._kiln.releases(repo, **flags)
        entries = [entry.model_dump(mode="json") for entry in listed]
        _show({"format": 1, "releases": entries} if json else reports.releases(repo, listed))

    def render(self, device: Sequence[str], **flags: Any) -> None:
        plan_flags = {name: flags.pop(name) for name in _PLAN_FLAGS}
        for plan in self._kiln.plans(*device, **plan_flags):
            print(self._kiln.render(plan, **flags), flush=True)

    def lock(self, device: Sequence[str], **flags: Any) -> None:
        plan_flags = {name: flags.pop(name) for name in _PLAN_FLAGS}
        for plan in self._kiln.plans(*device, upgrade_package=flags["upgrade_package"], **plan_flags):
            try:
                state = self._kiln.lock(plan, **flags)
            except KilnError as error:
                self._report(error)
                continue
            if state.unpinned:
                parts = " or ".join(state.unpinned)
                _show(f"{plan.device.name}: not ready for --locked: the lock does not pin {parts}")
            elif state.lock is None and not state.path.exists():
                _show(f"{plan.device.name}: it adds no package to its base, so it needs no lock")
            else:
                _show(f"{plan.device.name}: {state.path} is up to date")

    def publish(self, device: Sequence[str], **flags: Any) -> None:
        for selected in self._kiln.devices(*device):
            try:
                self._report(self._kiln.publish(selected.name, **flags))
            except KilnError as error:  # One device's failure does not stop the others.
                self._report(error)

    def promote(self, references: Sequence[str], **flags: Any) -> None:
        self._report(self._kiln.promote(*references, **flags))

    def verify(self, reference: str, **flags: Any) -> None:
        self._report(self._kiln.verify(reference, **flags))

    def scan(self, **flags: Any) -> None:
        try:
            images = self._kiln.scan(**flags)
        except PublishError as error:
            if error.evidence:
                _show(summaries.scanned(error.evidence))
            raise
        _show("\n".join(map(summaries.scanned, images)))

    def export(self, inputs: bool, **flags: Any) -> None:
        for name in _ONLY_FOR_IMAGES if inputs else _ONLY_FOR_INPUTS:
            if flags.pop(name, None):
                verb = "does not go" if inputs else "goes only"
                raise UsageError(f"--{name.replace('_', '-')} {verb} with --inputs.")
        if inputs:
            _show(summaries.exported_inputs(self._kiln.export_inputs(**flags)))
        else:
            _show(summaries.release(self._kiln.export(**flags)))

    def matrix(self, device: Sequence[str], format: str, **flags: Any) -> None:
        if format == "gitlab":
            print(self._kiln.gitlab_pipeline(*device, **flags), end="", flush=True)
        else:  # One line, as a job's output must be.
            entries = self._kiln.matrix(*device, **flags)
            print(json.dumps({"include": [asdict(entry) for entry in entries]}), flush=True)

    def serve(self, form: Any, **flags: Any) -> None:
        if form:
            print(self._kiln.serve_config(form=form, **flags), end="", flush=True)
        else:
            _show(summaries.running(self._kiln.serve(**flags)))

    def shell(self, **flags: Any) -> None:
        self._exit_code = self._kiln.shell(**flags)

    def doctor(self, device: str | None) -> None:
        missing = []
        for finding in self._kiln.doctor(device):
            _show(
                f"{finding.status:<8} {finding.topic:<8} {finding.detail}\n{'':<18}{finding.remedy}".rstrip()
            )
            if finding.status == "missing":
                missing.append(finding.topic)
        if missing:
            raise UnavailableError(f"Something needed is missing: {', '.join(dict.fromkeys(missing))}.")

    def patches_add(self, device: Sequence[str], address: str, **flags: Any) -> None:
        _show(summaries.added_patch(self._kiln.add_patch(",".join(device), address, **flags)))

    def patches_list(self, device: Sequence[str], json: bool) -> None:
        patches = self._kiln.patches(*device)
        facts = [asdict(patch) for patch in patches]
        for entry in facts:
            del entry["is_guess"]
        _show({"format": 1, "patches": facts} if json else summaries.patches(patches))

    def patches_check(self, device: Sequence[str], json: bool, **flags: Any) -> None:
        report = self._kiln.check_patches(",".join(device), **flags)
        _show(report.model_dump() if json else summaries.patch_report(report))
        if report.error:
            raise report.error

    def patches_export(self, device: Sequence[str], **flags: Any) -> None:
        export = self._kiln.export_patches(",".join(device), **flags)
        _show(summaries.exported_patch(export, self._kiln.devices(*device)[0]))

    def upgrade(self, device: Sequence[str], json: bool, **flags: Any) -> None:
        result = self._kiln.try_upgrade(",".join(device), **flags)
        _show(result.model_dump(mode="json", by_alias=True) if json else result.markdown)
        if result.error:
            raise result.error

    def _report(self, result: Evidence | Release | KilnError, model: str = "") -> None:
        if isinstance(result, KilnError):
            if result.evidence:
                # The error of the scan gate says all that is new: the tests were shown before it.
                is_refused_by_scan = isinstance(result, PublishError) and bool(result.evidence.scan)
                is_shown_already = result.evidence.id in self._shown
                self._report_tests(
                    result.evidence, model, is_shown=not (is_refused_by_scan or is_shown_already)
                )
            print(f"error: {result}", file=sys.stderr)
            self._exit_code = self._exit_code or result.exit_code
        elif isinstance(result, Evidence):
            self._report_tests(result, model, is_shown=True)
        else:
            _show(summaries.release(result))
            self._for_job_summary |= {(image.device, image.platform): image for image in result.images}
        self._terminal.timings.clear()

    def _report_tests(self, evidence: Evidence, model: str, *, is_shown: bool) -> None:
        self._for_job_summary[evidence.device, evidence.platform] = evidence
        if evidence.id and is_shown:
            serving = summaries.serve_command(evidence, model, self._program, self._images)
            _show(summaries.tested(evidence, self._terminal.timings, serving))
            self._shown.add(evidence.id)
            for comparison in evidence.comparisons:
                _show(f"\n{comparison_text(comparison)}")


def _read_password() -> str:
    password = as_text(sys.stdin.buffer.read(), "--password-stdin").rstrip("\r\n")
    if password:
        return password
    raise UsageError("--password-stdin read nothing.", 'Pipe it in: printf %s "$PASSWORD" | ...')


def _show(result: object) -> None:
    """Text is for a reader, and is masked. Anything else is for a program, and is printed as JSON."""
    print(printable(result) if isinstance(result, str) else json.dumps(result, indent=2), flush=True)
