"""Turn a device's hardware and the chosen cards into what a container is given."""

import math
import os
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.plugin import flag_value, worker_count
from vllm_kiln._util.progress import Progress
from vllm_kiln.errors import UsageError
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.host.machine import Machine

_SHARED_MEMORY = "4g"
_GROUP_ACCESS = stat.S_IRGRP | stat.S_IWGRP
_PUBLIC_ACCESS = stat.S_IROTH | stat.S_IWOTH


@dataclass(frozen=True)
class Wiring:
    """Nodes and mounts have the same path inside as outside, and mounts are read-only."""

    cards: tuple[int, ...] = ()
    nodes: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    shared_memory: str = ""
    host_ipc: bool = False
    privileged: bool = False
    locks_memory: bool = False
    runtime: str = ""
    capabilities: tuple[str, ...] = ()


def choose_cards(
    hardware: Hardware, asked: Sequence[int], arguments: Sequence[str], machine: Machine
) -> tuple[int, ...]:
    """The cards asked for, or else the host's first, as many as the workers need."""
    workers = worker_count(arguments)
    needed = math.ceil(workers / hardware.workers_per_card)
    if not hardware.has_cards:
        return ()
    if asked and len(asked) < needed:
        raise UsageError(
            f"vLLM's arguments ask for {workers} workers, but --cards names {len(asked)}.",
            f"Name {needed} cards, or leave --cards out.",
        )
    present = machine.cards(hardware)
    absent = [number for number in range(needed) if number not in present]
    cards = asked or [*present, *absent][:needed]
    return tuple(sorted(cards))


def parallel_arguments(cards: Sequence[int], arguments: Sequence[str]) -> list[str]:
    """Spread the model over the cards, unless the arguments say how."""
    if flag_value(arguments, "--tensor-parallel-size") is not None:
        return []
    size = len(cards) // worker_count(arguments)
    return ["--tensor-parallel-size", str(size)] if size > 1 else []


def wire(hardware: Hardware, cards: Sequence[int], machine: Machine, user: str, workers: int = 1) -> Wiring:
    nodes = paths_to_pass(node_entries(hardware, cards), machine)
    groups = [machine.group_id(name) for name in hardware.groups]
    for _, status in restricted_nodes(nodes, machine, user):
        if group_may_use(status):
            groups.append(str(status.st_gid))
    shared_memory = hardware.shared_memory
    if not shared_memory and (cards or workers > 1):
        shared_memory = _SHARED_MEMORY
    return Wiring(
        cards=tuple(cards),
        nodes=() if hardware.privileged else nodes,
        mounts=paths_to_pass(hardware.mounts, machine),
        groups=tuple(dict.fromkeys(groups)),
        gpus=tuple(map(str, cards)) if hardware.gpus else (),
        environment=_card_variables(hardware, cards),
        shared_memory="" if hardware.host_ipc else shared_memory,
        host_ipc=hardware.host_ipc,
        privileged=hardware.privileged,
        locks_memory=hardware.locks_memory,
        runtime=hardware.runtime,
        capabilities=tuple(hardware.capabilities),
    )


def _card_variables(hardware: Hardware, cards: Sequence[int]) -> dict[str, str]:
    """The variables that tell the vendor's runtime and driver which cards to use."""
    if not cards:
        return {}
    variables = {}
    if hardware.runtime_variable:
        variables[hardware.runtime_variable] = ",".join(map(str, cards))
    if hardware.visible_variable:
        numbers_inside = cards if sees_all_cards(hardware) else range(len(cards))
        variables[hardware.visible_variable] = ",".join(map(str, numbers_inside))
    return variables


def sees_all_cards(hardware: Hardware) -> bool:
    """A driver that is shown only some cards counts those from 0. One that sees all keeps the host's numbers."""
    return hardware.privileged or not (hardware.card_nodes or hardware.gpus or hardware.runtime_variable)


def fixed_flags(hardware: Hardware) -> list[str]:
    """The flags of `docker run` that are the same on any host."""
    memory = "--ipc=host" if hardware.host_ipc else f"--shm-size={hardware.shared_memory or _SHARED_MEMORY}"
    flags = [memory]
    if hardware.privileged:
        flags.append("--privileged")
    if hardware.locks_memory:
        flags.append("--ulimit=memlock=-1:-1")
    if hardware.runtime:
        flags.append(f"--runtime={hardware.runtime}")
    flags += [f"--cap-add={name}" for name in hardware.capabilities]
    return flags


def container_port(arguments: Sequence[str]) -> int:
    port = flag_value(arguments, "--port") or ""
    return int(port) if port.isdecimal() else 8000


def node_entries(hardware: Hardware, cards: Sequence[int | str]) -> list[str]:
    # The engine's GPU hook and a vendor's runtime bring their own.
    per_card = [] if hardware.gpus or hardware.runtime else hardware.card_nodes
    entries = []
    for card in cards:
        entries += [node.replace("{n}", str(card)) for node in per_card]
    return [*entries, *hardware.nodes]


def paths_to_pass(entries: Sequence[str], machine: Machine) -> tuple[str, ...]:
    """Every required path, and the optional ones that this host has."""
    kept = (entry for entry in entries if not entry.startswith("?") or machine.has(entry[1:]))
    return tuple(dict.fromkeys(entry.removeprefix("?") for entry in kept))


def restricted_nodes(
    nodes: Sequence[str], machine: Machine, user: str
) -> Iterator[tuple[str, os.stat_result]]:
    """The nodes that `user` cannot open as it is. For a folder, each node in it is checked."""
    uid = int(user.partition(":")[0])
    if uid == 0:
        return
    for node in nodes:
        for name in [node, *machine.glob(f"{node}/*")]:
            status = machine.status(name)
            if status is None or stat.S_ISDIR(status.st_mode):
                continue
            is_public = status.st_mode & _PUBLIC_ACCESS == _PUBLIC_ACCESS
            if status.st_uid != uid and not is_public:
                yield name, status


def group_may_use(status: os.stat_result) -> bool:
    return status.st_mode & _GROUP_ACCESS == _GROUP_ACCESS


@contextmanager
def lock_cards(hardware: Hardware, cards: Sequence[int], progress: Progress) -> Iterator[None]:
    from filelock import FileLock, Timeout  # It is slow to import, and every command imports this module.

    # By vendor and outside the tool's cache, because other devices and other users share the card.
    vendor = hardware.pci_ids[0][:4] if hardware.pci_ids else value_sha256(hardware.name)[:8]
    with ExitStack() as locks:
        for card in sorted(cards):  # One order for all, so that two tests never wait for each other.
            lock = FileLock(Path(tempfile.gettempdir(), f"vllm-kiln-{vendor}-card-{card}.lock"), mode=0o666)
            try:
                locks.enter_context(lock.acquire(blocking=False))
            except Timeout:
                progress.note(f"Waiting for card {card}, which another test is using.")
                locks.enter_context(lock.acquire())
        yield
