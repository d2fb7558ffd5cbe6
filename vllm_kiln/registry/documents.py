"""The JSON that a registry sends, checked as it is read. Only the keys in use are named."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from vllm_kiln._util.tables import first_problem
from vllm_kiln.errors import PublishError


class Document(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, alias_generator=to_camel)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: Any) -> Any:
        """Registries are written in Go, whose empty list is null."""
        return {key: it for key, it in value.items() if it is not None} if isinstance(value, dict) else value


class Platform(Document):
    model_config = ConfigDict(extra="allow")

    os: str = ""
    architecture: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(Document):
    model_config = ConfigDict(extra="allow")  # Others' entries in a list that we rewrite must lose nothing.

    digest: Annotated[str, Field(pattern=r"^[a-z0-9]+:[0-9a-f]{32,128}$")]
    size: Annotated[int, Field(ge=0)]
    artifact_type: str = ""
    platform: Platform = Platform()


class Contents(Document):
    """Of a manifest or an index."""

    config: Descriptor | None = None
    layers: list[Descriptor] = Field(default_factory=list)
    manifests: list[Descriptor] = Field(default_factory=list)
    subject: Descriptor | None = None
    artifact_type: str = ""
    annotations: dict[str, str] = Field(default_factory=dict)


class TagList(Document):
    tags: list[str] = Field(default_factory=list)


class _Settings(Document):
    labels: dict[str, str] = Field(default_factory=dict, alias="Labels")


class ImageConfig(Platform):
    config: _Settings = _Settings()


AnyDocument = TypeVar("AnyDocument", bound=Document)


def parse(kind: type[AnyDocument], content: bytes, what: str) -> AnyDocument:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        raise PublishError(
            f"{what} is malformed: {first_problem(error)}.",
            "Check that the address is a registry's. If it is, tell whoever runs it.",
        ) from None
