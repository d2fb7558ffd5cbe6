"""Evidence as a test needs it, for images that no server ran in."""

import itertools
from datetime import datetime, timedelta, timezone

from vllm_kiln.evidence.records import Accelerator, Evidence, failed, passed

FAKE_CARD = Accelerator(name="Fake card", pci_ids=["1234:0001"], cards=[0], driver="1.0")
_seconds = itertools.count()


def record(level, *, fails=False, **fields):
    """Each is later than the one before."""
    checks = [passed("packages", "as locked")]
    if level != "static":
        checks += [passed("health", "ready"), passed("correctness", "agrees")]
    if fails:
        checks[-1] = failed(checks[-1].name, "wrong answers")
    defaults = {
        "device": "card",
        "vllm_version": "0.32.0",
        "platform": "linux/amd64",
        "evidence": "none" if fails else level,
        "accelerator": FAKE_CARD if level == "device" else None,
        "time": datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(seconds=next(_seconds)),
    }
    return Evidence(**{"checks": checks, **defaults, **fields})
