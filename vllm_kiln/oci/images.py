"""An image as a value: its platform, how it runs, and its layers. A change gives a new value."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property
from typing import Any

from pydantic import ConfigDict, Field

from vllm_kiln.oci.layers import Layer
from vllm_kiln.oci.manifests import Document, digest_of
from vllm_kiln.oci.tars import FILE_TIME

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MOST_LAYERS = 125
"""Docker cannot run an image that has more."""


class Configuration(Document):
    """How a container of the image runs. The aliases are the keys of `docker inspect` and of the OCI format."""

    model_config = ConfigDict(populate_by_name=True)

    user: str = Field(default="", alias="User")
    variables: list[str] = Field(default=[], alias="Env")
    working_folder: str = Field(default="", alias="WorkingDir")
    entrypoint: list[str] = Field(default=[], alias="Entrypoint")
    command: list[str] = Field(default=[], alias="Cmd")
    shell: list[str] = Field(default=[], alias="Shell")
    labels: dict[str, str] = Field(default={}, alias="Labels")
    ports: dict[str, dict[str, Any]] = Field(default={}, alias="ExposedPorts")
    volumes: dict[str, dict[str, Any]] = Field(default={}, alias="Volumes")
    healthcheck: dict[str, Any] = Field(default={}, alias="Healthcheck")
    stop_signal: str = Field(default="", alias="StopSignal")

    def but(self, **changes: object) -> "Configuration":
        return self.model_copy(update=changes)


@dataclass(frozen=True)
class OciImage:
    architecture: str
    configuration: Configuration
    layers: tuple[Layer, ...] = ()
    created: int = FILE_TIME

    @property
    def diff_ids(self) -> list[str]:
        return [layer.diff_id for layer in self.layers]

    def with_layers(self, layers: Sequence[Layer]) -> "OciImage":
        return replace(self, layers=(*self.layers, *layers))

    def with_configuration(self, configuration: Configuration) -> "OciImage":
        return replace(self, configuration=configuration)

    @cached_property
    def document(self) -> bytes:
        """The image's configuration file. Engines list a base's history differently, so it is not carried over."""
        created = timestamp(self.created)
        document = {
            "os": "linux",
            "architecture": self.architecture,
            "created": created,
            "config": self.configuration.model_dump(by_alias=True, exclude_defaults=True),
            "history": [{"created": created, "created_by": layer.title} for layer in self.layers],
            "rootfs": {"type": "layers", "diff_ids": self.diff_ids},
        }
        return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()

    @property
    def digest(self) -> str:
        """The same on every engine."""
        return digest_of(self.document)


def timestamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
