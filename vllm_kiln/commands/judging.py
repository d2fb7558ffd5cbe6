"""Whether a run of `build` or `smoke` has proved its image, given all that this machine knows of the image."""

from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import KilnError, SmokeError
from vllm_kiln.evidence.records import Evidence, Level
from vllm_kiln.evidence.rules import Verdict, blocks, is_failure
from vllm_kiln.proving.history import History, mark_as_held, restore_latest
from vllm_kiln.proving.prove import Proof

_BLOCKS = (
    "This failure blocks the image: it cannot be published, promoted, rolled back to or exported "
    "until it passes (docs/guides/troubleshooting.md#a-blocked-image)."
)
_BLOCKED_EARLIER = "This run does not block the image, but an earlier failure still does."
_BLOCKS_NOTHING = "This run says nothing about the image, so it blocks nothing and proves nothing."
_LEVELS = "`cpu` needs the smoke test. `device` needs an accelerator's image, tested on that accelerator."


def judge_run(engine: Engine, proof: Proof, *, require: Level | None, waiver: str | None) -> Proof:
    """The result has no error only if this run passed at the required level, and nothing blocks the image."""
    evidence = proof.evidence
    verdict = History(engine.site.cache).verdict(evidence.id, waiver=waiver)
    if not is_failure(evidence):
        waivers = verdict.best.waivers if verdict.best else []
        evidence = evidence.but(held=str(verdict.blocking_error("The image") or ""), waivers=waivers)

    error = proof.error
    if error:
        error.remedy = f"{error.remedy}\n{_consequence(evidence, verdict)}".strip()
    else:
        error = _blocked_error(evidence, verdict) or _level_error(evidence, require)

    if verdict.is_blocked:
        mark_as_held(engine, evidence.id)
    if error:
        error.evidence = evidence
    else:
        restore_latest(engine, evidence.id)
    return Proof(evidence, error)


def _consequence(evidence: Evidence, verdict: Verdict) -> str:
    if blocks(evidence):
        return _BLOCKS if verdict.is_blocked else ""
    if verdict.is_blocked:
        return _BLOCKED_EARLIER
    return _BLOCKS_NOTHING if is_failure(evidence) else ""


def _blocked_error(evidence: Evidence, verdict: Verdict) -> KilnError | None:
    blocking = verdict.blocking_error("The image")
    if blocking is None:
        return None
    return SmokeError(
        f"{evidence.image} passed this test, but it is blocked. {blocking.problem}", blocking.remedy
    )


def _level_error(evidence: Evidence, require: Level | None) -> KilnError | None:
    if require is None or evidence.reaches(require):
        return None
    return SmokeError(
        f"{evidence.image} reached `{evidence.evidence}` evidence, but `{require}` is required.",
        evidence.limited_by or _LEVELS,
    )
