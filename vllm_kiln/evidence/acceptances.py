"""What a user is told when a comparison stops an image, and how an intended change is accepted."""

import json
import shlex
from collections.abc import Mapping, Sequence

from vllm_kiln.errors import KilnError, SmokeError, UnavailableError, first_few
from vllm_kiln.evidence.comparisons import Comparison

_MOST_NAMES = 20


def with_acceptances(
    comparison: Comparison, typed: Mapping[str, str], written: Sequence[Mapping[str, str]]
) -> Comparison:
    """An entry of the device file counts only against the old image that it names."""
    old = comparison.old
    names_of_old = (old.short_id, old.vllm_version) if old else ()
    reasons = {entry["name"]: entry["reason"] for entry in written if entry["old"] in names_of_old}
    return comparison.accepting({**reasons, **typed})


def comparison_error(comparison: Comparison, *, is_gate: bool) -> KilnError | None:
    blocking = comparison.blocking
    if not blocking or comparison.old is None:
        return None
    names = f"{comparison.new.image} is worse than {comparison.old.image}"
    problem = f"{names}: {first_few([finding.full_name for finding in blocking], _MOST_NAMES)}."
    if comparison.verdict == "not-compared":
        problem = (
            f"{comparison.new.image} could not be compared with {comparison.old.image}. {blocking[0].detail}"
        )
    remedy = how_to_accept(comparison) if is_gate else _flag_to_accept(comparison)
    is_the_hosts_fault = comparison.verdict == "not-compared" and not is_gate
    return UnavailableError(problem) if is_the_hosts_fault else SmokeError(problem, remedy)


def how_to_accept(comparison: Comparison) -> str:
    lines = [
        f"The image will not be released. {_flag_to_accept(comparison)}",
        "Or add this to the device file, where it counts only against that old image:",
        *(
            f"  {line}"
            for line in acceptance_table(comparison, comparison.blocking[0].full_name).splitlines()
        ),
    ]
    return "\n".join(lines)


def acceptance_table(comparison: Comparison, name: str) -> str:
    """Across vLLM releases it names the old release, which holds for any build of it."""
    assert comparison.old is not None
    old = comparison.old
    is_upgrade = old.vllm_version and old.vllm_version != comparison.new.vllm_version
    values = {"name": name, "old": old.vllm_version if is_upgrade else old.short_id, "reason": "..."}
    return "\n".join(["[[compare.accept]]", *(f"{key} = {json.dumps(text)}" for key, text in values.items())])


def _flag_to_accept(comparison: Comparison) -> str:
    example = shlex.quote(f"{comparison.blocking[0].full_name}=REASON")
    return f"If a change is intended, accept it by its name or its kind: --accept-change {example}"
