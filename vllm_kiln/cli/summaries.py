"""What `Kiln` returns, as text for a reader."""

from __future__ import annotations

import json
import os
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_kiln._util.user_files import user_path
from vllm_kiln.cli.terminal import duration
from vllm_kiln.devices.values import patch_id
from vllm_kiln.engine.traits import command_name
from vllm_kiln.errors import first_few
from vllm_kiln.evidence.comparisons import describe_comparison
from vllm_kiln.evidence.records import (
    Accelerator,
    Evidence,
    describe_checks,
    describe_emulation,
    describe_layers,
    describe_waivers,
    describe_weightless,
)
from vllm_kiln.evidence.scans import by_origin

if TYPE_CHECKING:
    from vllm_kiln.commands.add_patch import AddedPatch
    from vllm_kiln.devices.device import Device
    from vllm_kiln.locking.device_locks import LockState
    from vllm_kiln.patching.checking import Description, PatchReport
    from vllm_kiln.patching.exporting import Export
    from vllm_kiln.planning.plan import Plan
    from vllm_kiln.publishing.releases import Release
    from vllm_kiln.serving.starting import Running

_NOT_OURS = "not by vllm-kiln, which only tested it"
_BLOCKED = "It is not tagged `latest`, and cannot be published."
_MEANINGS = {
    "none": "a check failed or did not run",
    "static": "the audit passed; nothing was served",
    "cpu": "this image served correct answers over HTTP, computing on the CPU",
    "device": "this image served correct answers over HTTP on its accelerator",
}
_WITNESSES = {
    "known-answers": "known answers",
    "tokenizer": "tokenizer.json",
    "transformers": "the image's transformers",
}
_MOST_FILES = 10


def tested(evidence: Evidence, timings: Mapping[str, float], serving: str) -> str:
    reused = f" (reused from {evidence.time:%Y-%m-%d %H:%M} UTC)" if evidence.reused else ""
    rows = {
        "Image": evidence.image,
        "Built": "" if evidence.built_by_kiln else _NOT_OURS,
        "Size": f"{evidence.size / 1e9:.2f} GB",
        "Layers": describe_layers(evidence.layers),
        "Evidence": _verdict(evidence),
        "No higher": evidence.limited_by if evidence.evidence != "none" else "",
        "Card": _card(evidence.accelerator),
        "Emulated": describe_emulation(evidence),
        "Simulated": "; ".join(evidence.simulated),
        "Patches": f"{', '.join(evidence.patches_run)} ran" if evidence.patches_run else "",
        "Skipped": _skipped_patches(evidence),
        "Not run": _files_not_imported(evidence),
        "vLLM": _unreleased_vllm(evidence),
        "PyTorch": _torch_pair(evidence),
        "Checks": describe_checks(evidence.checks) + reused,
        "Model": f"{evidence.model} in {evidence.dtype}" if evidence.dtype else evidence.model,
        "Compared": _compared(evidence),
        "Judged by": _witnesses(evidence),
        "Weights": describe_weightless(evidence),
        "Asked": evidence.answer.prompt if evidence.answer else "",
        "Answer": evidence.answer.text if evidence.answer else "",
        "Time": ", ".join(f"{phase} {duration(seconds)}" for phase, seconds in timings.items())
        or "nothing to do",
        "Waived": describe_waivers(evidence.waivers),
        "Blocked": f"{_BLOCKED} {evidence.held}" if evidence.held else "",
        "Serve it": "" if evidence.evidence == "none" or evidence.held else serving,
    }
    title = evidence.device
    if evidence.rehearsal:
        title += " (rehearsal: not the vendor's stack)"
    lines = ["", _block(title, rows), *(_row("Found", finding) for finding in evidence.findings)]
    for check in evidence.checks:
        if check.model and check.status != "failed":  # The error lists the others.
            lines.append(_row(check.status.capitalize(), f"{check.name}: {check.detail}"))
    return "\n".join(lines)


def _verdict(evidence: Evidence) -> str:
    verdict = f"{evidence.evidence}: {_MEANINGS[evidence.evidence]}"
    if evidence.without_weights and evidence.evidence == "static":
        return "static: the audit passed; no real model was served"
    if evidence.lent_kernels and evidence.evidence == "cpu":
        verdict += " with the portable kernels. Its own kernels did not run"
    return verdict


def _witnesses(evidence: Evidence) -> str:
    by_model: dict[str, list[str]] = {}
    for witness in evidence.witnesses:
        by_model.setdefault(witness.model, []).append(_WITNESSES[witness.witness])
    if len(by_model) == 1:
        return ", ".join(*by_model.values())
    return "; ".join(f"{', '.join(names)} for {model}" for model, names in by_model.items())


def _skipped_patches(evidence: Evidence) -> str:
    names = ", ".join(evidence.patches_skipped)
    return f"built-in patches for other versions: {names}" if names else ""


def _files_not_imported(evidence: Evidence) -> str:
    files = first_few(evidence.patched_files_not_imported, _MOST_FILES)
    return f"patched files that no server process imported: {files}" if files else ""


def _compared(evidence: Evidence) -> str:
    if not evidence.compared_model:
        return ""
    return f"the answers of {evidence.compared_model}, and not those of {evidence.model}"


def serve_command(evidence: Evidence, model: str, program: str, images: Sequence[Path]) -> str:
    if not evidence.built_by_kiln or (evidence.without_weights and not evidence.dtype):
        return ""
    is_own = not model and any(layer.name.startswith("model-") for layer in evidence.layers)
    may_need_a_card = evidence.accelerator or (evidence.limited_by and not evidence.rehearsal)
    if may_need_a_card:
        words = []
        for folder in images:
            words += ["--images", str(folder)]
        words += ["--device", evidence.device, "--image", evidence.image]
        if not is_own:
            words += ["--model", model or evidence.model or "MODEL"]
        return f"{program} serve {shlex.join(words)}"
    mounts = []
    name = evidence.model or "MODEL"
    if model and os.path.isdir(os.path.expanduser(model)):
        mounts = ["-v", f"{os.path.abspath(os.path.expanduser(model))}:/model:ro"]
        name = "/model"
    elif name.startswith("modelscope://"):
        mounts = ["-v", "MODEL_FOLDER:/model:ro"]
        name = "/model"
    words = [command_name(os.environ), "run", "--rm", "-p", "127.0.0.1:8000:8000"]
    # An image from an older vllm-kiln reports usage unless it is told not to.
    words += ["-e", "VLLM_NO_USAGE_STATS=1", *mounts, evidence.image]
    return shlex.join(words if is_own else [*words, name])


def release(result: Release) -> str:
    more = {
        "Candidate": result.held_back,
        "SBOM": "matches" if result.signature else "",
        "Signature": result.signature,
        "Origin": f"provenance: {result.provenance}" if result.provenance else "",
    }
    if result.status == "exported":
        file = shlex.quote(Path(result.location).name)
        more["Archive"] = f"{result.location}, {os.path.getsize(result.location) / 1e9:.2f} GB"
        more["Use it"] = f"docker load --input {file} && tar -xf {file} run.sh && ./run.sh MODEL_FOLDER"
    status = f"back on r{result.revision}" if result.moves else result.status
    blocks = []
    for evidence in result.images:
        when = f"{evidence.time:%Y-%m-%d %H:%M} UTC"
        rows = {
            "Image": f"{evidence.repository}@{evidence.digest}" if evidence.digest else evidence.image,
            "Built": "" if evidence.built_by_kiln else _NOT_OURS,
            "Revision": f"r{result.revision}" if result.revision else "",
            "Tags": ", ".join(evidence.tags),
            "vLLM": _unreleased_vllm(evidence) or evidence.vllm_version,
            "Commit": evidence.own_commit,
            "Patches": ", ".join(result.patches),
            "Evidence": _verdict(evidence),
            "Accepted": f"by a flag, in place of `{evidence.top_evidence}`" if evidence.accepted else "",
            "Emulated": describe_emulation(evidence),
            "Scan": str(evidence.scan or ""),
            "Waived": describe_waivers(evidence.waivers),
            "Card": _card(evidence.accelerator),
            "Tested": f"{when}, with {evidence.model}" if evidence.dtype else when,
            "Compared": _compared(evidence),
            "Judged by": _witnesses(evidence),
            "Weights": describe_weightless(evidence),
            "Against": " ".join(map(describe_comparison, evidence.comparisons)),
        }
        blocks += ["", _block(f"{evidence.device} for {evidence.platform}: {status}", rows | more)]
    moves = [_row("Alias", text) for text in result.moves]
    return "\n".join([*blocks, *moves, *(_row("Left", text) for text in result.left)])


def scanned(evidence: Evidence) -> str:
    assert evidence.scan is not None
    scan = evidence.scan
    lines = []
    for heading, findings in by_origin(scan.findings):
        lines.append(heading)
        lines += [f"  {finding.status:<9} {finding}" for finding in findings]
    if scan.blocking:
        gate = "stopped"
    elif scan.policy.is_on:
        gate = "passed"
    else:
        gate = "off, since no [scan] policy is set"
    rows = {
        "Image": f"{evidence.repository}@{evidence.digest}" if evidence.digest else evidence.image,
        "Scan": str(scan),
        "Gate": gate,
    }
    return "\n".join([*lines, _block(f"{evidence.device} for {evidence.platform}", rows)])


def exported_inputs(archive: Path) -> str:
    file = shlex.quote(archive.name)
    rows = {
        "Install": f"tar -xf {file} tool && pip install --no-index --find-links tool vllm-kiln",
        "Build": f"vllm-kiln build --offline {file}",
    }
    return _block(f"Wrote {archive}, {archive.stat().st_size / 1e9:.2f} GB. On the offline machine:", rows)


def dry_run(plan: Plan, lock: LockState, flags: Mapping[str, Any]) -> str:
    from vllm_kiln.publishing.tags import Tags

    name = plan.device.name
    spec = plan.device.spec
    hotfix_of = flags["hotfix_of"]
    if lock.inputs.adds_nothing and not lock.lock:
        state = "none: it adds no package"
    elif lock.is_fresh:
        state = str(lock.path)
    else:
        state = f"{lock.staleness}; it would be refreshed"
    checks = "the audit"
    if not flags["no_smoke"]:
        checks += f", and smoke with {flags['model'] or spec.serve.model or spec.smoke.model}"
    rows = {
        "Base": hotfix_of or plan.base_image or spec.base.os_image,
        "Layers": "hotfix" if hotfix_of else ", ".join(layer.name for layer in plan.layers),
        "Lock": state,
        "Checks": checks,
        "Push": f"{flags['push']}, as {Tags(name, plan.device.labelled_vllm).series}-*"
        if flags["push"]
        else "",
    }
    return _block(f"{name}: would build vLLM {plan.device.labelled_vllm} for {plan.platform}", rows)


def running(server: Running) -> str:
    body = json.dumps({"model": server.model, "messages": [{"role": "user", "content": "Hello"}]})
    key = ' -H "Authorization: Bearer $VLLM_API_KEY"' if server.has_key else ""
    address = shlex.quote(f"{server.url}/v1/chat/completions")
    engine = command_name(os.environ)
    where = f" on {server.engine_host}" if server.engine_host else ""
    rows = {
        "Ask it": f"curl {address} -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}",
        "Its log": f"{engine} logs --follow {server.container}",
        "Stop it": f"{engine} stop {server.container} && {engine} rm {server.container}",
    }
    return _block(f"{server.model} is ready at {server.url}/v1{where}", rows)


def device_facts(device: Device) -> dict[str, Any]:
    spec = device.spec
    needs = "access to its base image" if spec.base.pull else "the vendor's base image file"
    return {
        "name": device.name,
        "description": spec.description,
        "built_in": device.built_in,
        "extends": [file.parent.name for file in device.chain[1:]],
        "vllm": f"commit {spec.vllm.commit[:9]}" if spec.vllm.commit else spec.vllm.version,
        "base": spec.base.image or spec.base.os_image,
        "hardware": spec.hardware.name,
        "rehearsable": bool(spec.rehearsal.stand_in),
        "conda": spec.base.conda,
        "patches": [patch_id(entry) for entry in spec.vllm.patches],
        "needs": needs if spec.base.image and not spec.base.dockerfile else "",
    }


def device_table(devices: Sequence[Mapping[str, Any]]) -> str:
    rows = [("DEVICE", "VLLM", "STATE", "NEEDS FROM YOU", "DESCRIPTION")]
    for facts in devices:
        state = facts["state"]
        if state == "proved":
            state += f" ({facts['evidence']})"
        rows.append((facts["name"], facts["vllm"], state, facts["needs"] or "nothing", facts["description"]))
    return columns(rows)


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def patches(described: Sequence[Description]) -> str:
    blocks = []
    for patch in described:
        facts = {
            "target": "\n".join(patch.targets),
            "range": ", ".join(f"{name} {text}" for name, text in patch.versions.items()) or "any version",
            "reason": textwrap.fill(patch.reason, 90),
            "remove when": textwrap.fill(patch.remove_when, 90),
            "upstream": patch.upstream,
            "devices": ", ".join(patch.devices),
        }
        lines = []
        for label, text in facts.items():
            indented = (text or "-").replace("\n", "\n" + " " * 15)
            lines.append(f"  {label:<13}{indented}")
        blocks.append("\n".join([f"{patch.id} ({patch.kind} patch)", *lines]))
    return "\n\n".join(blocks) or "There are no patches."


def patch_report(report: PatchReport) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    lines = [f"{report.device} on {versions or 'an image with none of the packages'}:"]
    for found in report.patches:
        remarks = []
        if not found.in_range:
            remarks.append("out of range")
        if found.fails_build:
            remarks.append("fails the build")
        status = found.status if found.read else "not read"
        lines.append(f"  {status:<9} {found.id}" + (f"  ({'; '.join(remarks)})" if remarks else ""))
        lines += [" " * 14 + line for line in found.detail.splitlines()]
    if not report.patches:
        lines.append("  It has no patches.")
    fit = report.portable
    if fit:
        lines.append(f"  {'changed' if fit.moved else 'ok':<9} the portable kernels  (adapter {fit.adapter})")
        lines += [" " * 14 + line for line in (*fit.moved, *fit.doubts)]
    return "\n".join(lines)


def added_patch(added: AddedPatch) -> str:
    if added.status == "current":
        return f"{added.file} already has the diff of {added.origin}. Nothing was changed."
    rows = {
        "From": added.origin,
        "Fits": f"{added.package} {added.version}" if added.version else "not checked",
        "Changes": first_few(added.changed, _MOST_FILES),
        "Left out": first_few(added.left_out, _MOST_FILES),
        "Listed in": str(added.device_file),
    }
    return _block(f"{added.status.capitalize()} {added.file}. Read it before you build.", rows)


def exported_patch(export: Export, device: Device) -> str:
    if not export.changed:
        kept = f" {export.file} keeps only its header: take it out of any device." if export.content else ""
        return f"The tree's vllm/ is that of vLLM {export.version}, so there is no diff.{kept}"
    entry = Path(os.path.relpath(user_path(export.file), device.file.parent)).as_posix()
    lines = [
        f"{export.file} is up to date" if export.is_current else f"Wrote {export.file}",
        *(f"  {path}" for path in export.changed),
        f"To build the same files from the {export.version} release instead of the tree, put under [vllm]:",
        f"patches = [{json.dumps(entry, ensure_ascii=False)}]",
    ]
    return "\n".join(lines)


def _block(title: str, rows: Mapping[str, str]) -> str:
    return "\n".join([title, *(_row(name, text) for name, text in rows.items() if text)])


def _row(name: str, text: str) -> str:
    return f"  {name:<9} {' '.join(text.split())}"


def _unreleased_vllm(evidence: Evidence) -> str:
    commit = f", commit {evidence.vllm_commit}" if evidence.vllm_commit else ""
    return f"{evidence.labelled_vllm}{commit}" if evidence.vllm_label else ""


def _torch_pair(evidence: Evidence) -> str:
    asked = evidence.torch.get("asked")
    installed = evidence.torch.get("installed")
    return f"{installed}, where vLLM {evidence.vllm_version} asks for {asked}" if asked != installed else ""


def _card(card: Accelerator | None) -> str:
    if card and card.cards:
        return f"{card.name}, card {','.join(map(str, card.cards))}, driver {card.driver}"
    return card.name if card else ""
