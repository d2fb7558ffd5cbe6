"""What each step of a device had in its last build here, so that a rebuild can say what changed."""

from collections.abc import Mapping
from contextlib import suppress

from pydantic import ValidationError

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.files import write_atomically
from vllm_kiln._util.tables import Record
from vllm_kiln.planning.plan import Plan


class _Note(Record):
    inputs: dict[str, str]
    size: int


class LastStep:
    def __init__(self, cache: Cache, plan: Plan, name: str) -> None:
        folder = cache.folder("last-steps", plan.device.repository)
        self._path = folder / f"{plan.platform.architecture}-{name}.json"
        self._note: _Note | None = None
        with suppress(OSError, ValidationError):
            self._note = _Note.model_validate_json(self._path.read_bytes())

    def changed_inputs(self, inputs: Mapping[str, str]) -> list[str]:
        differing = inputs.items() ^ self._note.inputs.items() if self._note else set()
        return sorted({path.rpartition("/")[2] for path, _ in differing})

    def growth(self, size: int) -> int | None:
        return size - self._note.size if self._note else None

    def remember(self, inputs: Mapping[str, str], size: int) -> None:
        note = _Note(inputs=dict(inputs), size=size)
        if note != self._note:
            write_atomically(self._path, note.model_dump_json())
