"""Whether each device is building, built, stale or proved on this machine, as `list` shows it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.devices.device import Device
from vllm_kiln.errors import PublishError, UnavailableError, UsageError
from vllm_kiln.evidence.records import Level
from vllm_kiln.proving.history import History
from vllm_kiln.site.site import Site

if TYPE_CHECKING:
    from vllm_kiln.engine.client import Engine


@dataclass(frozen=True)
class State:
    state: Literal["not built", "building", "failed", "stale", "built", "proved"]
    evidence: Level = "none"
    image: str = ""


def states(workspace: Workspace, selectors: Sequence[str]) -> list[tuple[Device, State]]:
    devices = sorted(workspace.devices(selectors), key=lambda device: device.built_in)
    history = History(workspace.cache)
    # Docker's library and the planner are slow to import, and only a device that was built needs them.
    engine = _engine_if_any(workspace.site) if any(map(history.has_built, devices)) else None
    result = []
    for device in devices:
        try:
            if history.is_building(device):
                state = State("building")
            elif history.has_built(device):
                state = _state_of_last_build(device, history, workspace.site, engine)
            else:
                state = State("not built")
        except PublishError:  # The record of its last build cannot be read.
            state = State("failed")
        result.append((device, state))
    return result


def _engine_if_any(site: Site) -> Engine | None:
    from vllm_kiln.engine.connecting import connect

    with suppress(UnavailableError):
        return connect(site)
    return None


def _state_of_last_build(device: Device, history: History, site: Site, engine: Engine | None) -> State:
    """The build for the engine's own platform goes first. With no engine, its image is taken to be there still."""
    from vllm_kiln.publishing.staleness import is_current

    platform = None
    with suppress(UsageError):  # No image can be built for this machine's own architecture.
        platform = parse_platform(engine.platform if engine else None)
    build = history.last_build(device, platform=platform) or history.last_build(device)
    if build is None or (engine and build.evidence.id and not engine.find(build.evidence.id)):
        return State("not built")

    image = build.evidence.image
    verdict = history.verdict(build.evidence.id)
    best = None if verdict.is_blocked else verdict.best
    if build.evidence.id and not is_current(device, build, site):
        return State("stale", best.evidence if best else "none", image)
    if best is None:
        return State("failed")
    return State("proved" if best.reaches("cpu") else "built", best.evidence, image)
