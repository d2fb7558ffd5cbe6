"""The keys of `device.toml`. One model describes both a single file and the result of `extends`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from vllm_kiln.devices import values
from vllm_kiln.devices.values import (
    CondaSpec,
    ExistingPath,
    ImageReference,
    Line,
    PackagePattern,
    PackageRequirement,
    PatchEntry,
    ServeArguments,
    Variables,
    VersionText,
    matching,
)


@dataclass(frozen=True)
class Adds:
    """Marks a list that adds to the parent's. An entry replaces an inherited one with the same `identity`."""

    identity: Callable[[str], str] = str
    removed_by: str = ""


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


class Base(Table):
    os_image: ImageReference = "debian:trixie-slim"
    conda: Annotated[list[CondaSpec], Adds(values.conda_name)] = []


class Vllm(Table):
    version: VersionText = ""
    source: Literal["sdist"] = "sdist"
    local_version: Annotated[str, matching(r"[a-z0-9.]*", "a local version label such as cpu")] = ""
    build_packages: Annotated[list[PackageRequirement], Adds(values.package_name)] = []
    build_env: Variables = {}
    patches: Annotated[list[PatchEntry], Adds(values.patch_id, "remove_patches")] = []
    remove_patches: list[Line] = []


class Python(Table):
    packages: Annotated[list[PackageRequirement], Adds(values.package_name, "remove_packages")] = []
    remove_packages: list[PackagePattern] = []
    exclude: Annotated[list[PackagePattern], Adds()] = []
    forbidden: Annotated[list[PackagePattern], Adds()] = []
    protected: Annotated[list[PackagePattern], Adds()] = []
    released_before: date | None = None


class Serve(Table):
    portable: bool = False
    args: ServeArguments = []
    kv_cache_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    platform_class: Line = ""
    user: Annotated[str, matching(r"\d+(:\d+)?", 'a numeric user such as "10001:10001"')] = "10001:10001"


class Smoke(Table):
    model: Line = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
    args: ServeArguments = []


def _path_left_alone(variables: dict[str, str]) -> dict[str, str]:
    if "PATH" in variables:
        raise ValueError(
            "PATH cannot be set here: values are plain text, and the image's python must stay on it."
        )
    return variables


class Spec(Table):
    format: Literal[1] = 1
    extends: Line = ""
    description: Annotated[str, AfterValidator(lambda text: " ".join(text.split()))] = ""
    template: ExistingPath = ""
    base: Base = Base()
    vllm: Vllm = Vllm()
    python: Python = Python()
    env: Annotated[Variables, AfterValidator(_path_left_alone)] = {}
    serve: Serve = Serve()
    smoke: Smoke = Smoke()
