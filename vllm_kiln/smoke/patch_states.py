"""Judge the runtime patches by what the server's own processes say of them."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_kiln.evidence import Check, failed, passed, skipped
from vllm_kiln.smoke.verdicts import ROLES, ProcessReport


def judge_patches(processes: Sequence[ProcessReport], declared: Sequence[str]) -> Check:
    serving = [process for process in processes if process.roles]
    names = dict.fromkeys([*declared, *(name for process in serving for name in process.patches)])
    if problems := [problem for name in names for problem in _problems(name, serving)]:
        return failed("patches", "; ".join(dict.fromkeys(problems)))
    if not names:
        return skipped("patches", "the image has no runtime patches")
    return passed("patches", "; ".join(_outcome(name, serving) for name in names))


def applied_patches(processes: Sequence[ProcessReport]) -> list[str]:
    return sorted(
        {name for each in processes for name, patch in each.patches.items() if patch.state == "applied"}
    )


def _problems(name: str, processes: Sequence[ProcessReport]) -> list[str]:
    needed = {role for process in processes for role in process.patch_processes.get(name, ())}
    silent = needed.difference(*(process.roles for process in processes))
    problems = [f"{name}: no report from the {role}" for role in sorted(silent)]
    for process in processes:
        where, patch = " and ".join(process.roles), process.patches.get(name)
        acceptable = ["applied", "not-needed", *(["armed"] if needed.isdisjoint(process.roles) else [])]
        if patch is None or name not in process.patch_processes:
            problems.append(f"{name} is missing from the report of the {where}")
        elif patch.state not in acceptable:
            problems.append(f"{name} is {patch.state} in the {where} ({patch.detail})")
    return problems if processes else [f"{name}: no process reported"]


def _outcome(name: str, processes: Sequence[ProcessReport]) -> str:
    states = [(process.patches[name], process.roles) for process in processes]
    ran = {role for patch, roles in states if patch.state == "applied" for role in roles}
    if ran:
        return f"{name} applied in {', '.join(role for role in ROLES if role in ran)}"
    patch = max((patch for patch, _ in states), key=lambda patch: patch.state == "not-needed")
    return f"{name} ran nowhere ({patch.state}: {patch.detail})"
