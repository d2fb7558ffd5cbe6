"""The digest that a vendor's base had when a device first used it. A tag can move; this does not."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from vllm_kiln.devices.catalog import Device
from vllm_kiln.errors import UsageError
from vllm_kiln.files import write_atomically
from vllm_kiln.locking.device_locks import lock_paths
from vllm_kiln.locking.lock_file import Frozen
from vllm_kiln.platforms import Platform
from vllm_kiln.user_files import read_text

_Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]


class BasePin(Frozen):
    format: Literal[1] = 1
    image: str
    digest: _Digest
    id: _Digest
    """`docker save` loses the digest, but the image is still known by this."""

    @property
    def reference(self) -> str:
        return f"{repository_of(self.image)}@{self.digest}"


def repository_of(reference: str) -> str:
    folders, slash, last = reference.partition("@")[0].rpartition("/")
    return folders + slash + last.partition(":")[0]


def _pin_paths(device: Device, platform: Platform) -> list[Path]:
    return [path.with_suffix(".base.json") for path in lock_paths(device, platform)]


def read_pin(device: Device, platform: Platform, image: str) -> BasePin | None:
    """The nearest pin of that image in the `extends` chain."""
    for path in filter(Path.exists, _pin_paths(device, platform)):
        try:
            pin = BasePin.model_validate_json(read_text(path))
        except ValidationError:
            raise UsageError(
                f"{path} is damaged, or was written by a newer vllm-kiln.",
                "Restore it from version control, or delete it to pin the base again.",
            ) from None
        if pin.image == image:
            return pin
    return None


def write_pin(device: Device, platform: Platform, pin: BasePin) -> Path:
    path = _pin_paths(device, platform)[0]
    write_atomically(path, pin.model_dump_json(indent=2) + "\n")
    return path
