"""One test on a card at a time: each takes most of the card's memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vllm_kiln.devices.schema import Hardware
from vllm_kiln.files import value_sha256
from vllm_kiln.progress import Progress


@contextmanager
def holding_cards(hardware: Hardware, cards: Sequence[int], progress: Progress) -> Iterator[None]:
    # By vendor and outside the tool's cache, because other devices and other users share the card.
    vendor = hardware.pci_ids[0][:4] if hardware.pci_ids else value_sha256(hardware.name)[:8]
    with ExitStack() as held:
        for card in sorted(cards):  # One order for all, so that two tests never wait for each other.
            lock = FileLock(Path(tempfile.gettempdir(), f"vllm-kiln-{vendor}-card-{card}.lock"), mode=0o666)
            try:
                held.enter_context(lock.acquire(blocking=False))
            except Timeout:
                progress.note(f"Waiting for card {card}, which another test is using.")
                held.enter_context(lock.acquire())
        yield
