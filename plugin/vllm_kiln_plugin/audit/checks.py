"""The list of checks, and how one is run."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..manifest import ManifestError
from ..runtime.errors import PatchError
from . import files, gaps, hygiene, overlaps, packages
from .added_plugins import added_plugins
from .image import Image, Verdict

CHECKS: dict[str, Callable[[Image], Verdict]] = {
    "vllm": packages.vllm,
    "packages": packages.locked,
    "forbidden": packages.forbidden,
    "protected": files.protected,
    "requirements": packages.requirements,
    "overlaps": overlaps.overlaps,
    "run-time": gaps.run_time,
    "source-patches": files.source_patches,
    "runtime-patches": files.runtime_patches,
    "plugin": files.plugin,
    "added-plugins": added_plugins,
    "hygiene": hygiene.hygiene,
}
_NEEDING_NO_RECORD = ("vllm", "requirements", "overlaps", "run-time", "added-plugins")
_MOSTLY_WAITING = ("protected", "run-time", "added-plugins", "hygiene")


def run(image: Image) -> list[dict[str, str]]:
    # Read here, or each thread would read all the metadata for itself. The checks report what breaks.
    with suppress(Exception):
        _ = image.versions
    with ThreadPoolExecutor(len(_MOSTLY_WAITING)) as pool:
        beside = {name: pool.submit(_verdict, name, image) for name in _MOSTLY_WAITING}
        verdicts = {name: _verdict(name, image) for name in CHECKS if name not in beside}
    verdicts |= {name: future.result() for name, future in beside.items()}
    return [{"name": name, **verdicts[name]._asdict()} for name in CHECKS]


def _verdict(name: str, image: Image) -> Verdict:
    try:
        if image.is_foreign and name not in _NEEDING_NO_RECORD:
            return Verdict(
                "skipped", "vllm-kiln did not build the image, so there is no record to compare with"
            )
        return CHECKS[name](image)
    except (ManifestError, PatchError) as error:
        return Verdict("failed", str(error))
    except Exception as error:
        # A damaged image can break a check in any way; the other checks still have something to say.
        return Verdict("failed", f"the check broke: {type(error).__name__}: {error}")
