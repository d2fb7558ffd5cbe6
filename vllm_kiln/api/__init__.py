"""`Kiln`: each method runs the steps of one command in order."""

from vllm_kiln._util.progress import Event
from vllm_kiln.api.ci import Ci
from vllm_kiln.api.patching import Patching
from vllm_kiln.api.serving import Serving
from vllm_kiln.api.upgrading import Upgrading
from vllm_kiln.api.upkeep import Upkeep
from vllm_kiln.devices.catalog import Device
from vllm_kiln.engine.client import Image
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.planning.plan import Plan
from vllm_kiln.publishing.releases import Release

__all__ = ["Device", "Event", "Evidence", "Image", "Kiln", "Lock", "Plan", "Release"]


class Kiln(Upgrading, Serving, Patching, Upkeep, Ci):
    """All that the commands do. It prints nothing, returns values, and raises `KilnError`.

    A method's keywords are its command's flags: `--no-smoke` is `no_smoke=True`. See docs/python-api.md.
    """
