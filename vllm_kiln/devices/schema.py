"""The keys of `device.toml`. One model describes both a single file and the result of `extends`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from vllm_kiln.devices import values
from vllm_kiln.devices.values import (
    CondaSpec,
    ExistingPath,
    HostPath,
    ImagePath,
    ImageReference,
    Line,
    PackagePattern,
    PackageRequirement,
    PatchEntry,
    ServeArguments,
    Variables,
    VersionRange,
    VersionText,
    matching,
)
from vllm_kiln.errors import UsageError
from vllm_kiln.platforms import PLATFORMS, parse_platform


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
    image: ImageReference = ""
    arm64_image: values.OptionalImage = ""
    pull: bool = True
    obtain: Line = ""
    venv: ImagePath = ""
    env_scripts: list[ImagePath] = []
    keep_headers: bool = False
    requires: dict[PackagePattern, VersionRange] = {}
    python: Annotated[str, matching(r"(3\.\d+(\.\d+)?)?", 'a Python version such as "3.12"')] = ""
    glibc: Annotated[str, matching(r"(2\.\d+)?", 'a glibc version such as "2.35"')] = ""


class VllmTree(Table):
    """vLLM from somewhere other than the index: a folder, archive or wheel, a download, or a git ref."""

    path: ExistingPath = ""
    url: Annotated[Line, matching(r"https?://\S+", "an http(s) address"), AfterValidator(values.address)] = ""
    git: Annotated[Line, matching(r"[\w/.~]\S*", "a git address")] = ""
    ref: Annotated[str, matching(r"\w[\w./+-]*", "a branch, tag or commit")] = ""

    @model_validator(mode="after")
    def _has_one_origin(self) -> VllmTree:
        if sum(map(bool, (self.path, self.url, self.git))) != 1 or (self.ref and not self.git):
            raise ValueError("give exactly one of path, url and git; ref goes with git.")
        return self


def _source(value: Any, info: ValidationInfo) -> Any:
    """Choose the union's member here, so that a mistake gets one message instead of one for each member."""
    if isinstance(value, dict):
        return VllmTree.model_validate(value, context=info.context)
    if value not in ("base", "wheel", "sdist") and not isinstance(value, VllmTree):
        raise ValueError('must be "base", "wheel", "sdist", or a table such as { path = "../vllm" }.')
    return value


class Vllm(Table):
    version: VersionText = ""
    source: Annotated[Literal["base", "wheel", "sdist"] | VllmTree, BeforeValidator(_source)] = "sdist"
    base_versions: list[VersionText] = []
    local_version: Annotated[str, matching(r"[a-z0-9.]*", "a local version label such as cpu")] = ""
    build_packages: Annotated[list[PackageRequirement], Adds(values.package_name)] = []
    build_env: Variables = {}
    patches: Annotated[
        list[PatchEntry], AfterValidator(values.with_distinct_names), Adds(values.patch_id, "remove_patches")
    ] = []
    remove_patches: list[Line] = []

    @property
    def tree(self) -> VllmTree | None:
        return self.source if isinstance(self.source, VllmTree) else None


class Kernels(Table):
    """vLLM's own CPU kernels, compiled from its source."""

    instruction_sets: list[Literal["avx2", "avx512", "amx"]] = []
    patches: list[ExistingPath] = []


Conflict = Annotated[str, matching(r"[\w.-]+ needs [\w.*-]+", 'a conflict such as "vllm-ascend needs torch"')]


class Python(Table):
    packages: Annotated[list[PackageRequirement], Adds(values.package_name, "remove_packages")] = []
    remove_packages: list[PackagePattern] = []
    exclude: Annotated[list[PackagePattern], Adds()] = []
    forbidden: Annotated[list[PackagePattern], Adds()] = []
    protected: Annotated[list[PackagePattern], Adds()] = []
    released_before: date | None = None
    conflicts: Annotated[list[Conflict], Adds()] = []


FilePattern = Annotated[
    str,
    matching(r"!?[^/!\s\\][^\n\\]*(?<!/)", 'a pattern of files in site-packages, such as "numba/tests/*"'),
]


class Trim(Table):
    """What the dependencies layer leaves out."""

    drop: Annotated[list[FilePattern], Adds()] = []
    skip_bytecode: Annotated[list[FilePattern], Adds()] = []
    strip_symbols: bool = False


SystemPackage = Annotated[str, matching(r"[a-zA-Z0-9][\w.+:=~-]*", "the name of a system package")]


class System(Table):
    packages: Annotated[list[SystemPackage], Adds()] = []
    apt: Annotated[list[SystemPackage], Adds()] = []
    dnf: Annotated[list[SystemPackage], Adds()] = []


class Step(Table):
    """One install after vLLM's, in the order given."""

    package: PackageRequirement = ""
    source: ExistingPath = ""
    script: ExistingPath = ""
    env: Variables = {}
    no_deps: bool = False

    @model_validator(mode="after")
    def _does_one_thing(self) -> Step:
        if sum(map(bool, (self.package, self.source, self.script))) != 1:
            raise ValueError("give exactly one of package (a requirement or a wheel), source and script.")
        return self


class Hardware(Table):
    """How a container reaches the accelerator. In `card_nodes`, `{n}` is a card's number; a leading `?` is optional."""

    name: Line = ""
    pci_ids: list[
        Annotated[str, matching(r"[0-9a-f]{4}(:[0-9a-f*?]{1,4}){1,2}", "VENDOR:DEVICE[:SUBDEVICE]")]
    ] = []
    card_nodes: list[HostPath] = []
    nodes: list[HostPath] = []
    mounts: list[HostPath] = []
    groups: list[Line] = []
    visible_variable: Annotated[str, matching(r"\w*", "a variable name")] = ""
    gpus: bool = False
    privileged: bool = False
    host_ipc: bool = False
    shared_memory: Annotated[str, matching(r"(\d+[kmg])?", 'a size such as "16g"')] = ""
    locks_memory: bool = False
    kubernetes_resource: Line = ""
    driver_version_file: ImagePath = ""
    oldest_driver: Annotated[str, matching(r"[\d.]*", "a driver version")] = ""
    driver_libraries: list[Line] = []
    cpu_flags: list[Line] = []
    cpu_vendor: Line = ""
    """Set where the processor itself is the accelerator, and there is no card."""
    compiles_at_run_time: bool = False

    @property
    def has_cards(self) -> bool:
        return bool(self.name) and not self.cpu_vendor


class Rehearsal(Table):
    stand_in: Line = ""
    recipe: Line = ""
    card: Line = ""
    skip_steps: list[PackagePattern] = []
    args: ServeArguments = []


class Serve(Table):
    portable: bool = False
    args: ServeArguments = []
    kv_cache_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    platform_class: Line = ""
    user: Annotated[str, matching(r"\d+(:\d+)?", 'a numeric user such as "10001:10001"')] = "10001:10001"


class Smoke(Table):
    model: Line = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
    args: ServeArguments = []
    card_model: Line = ""
    forced_imports: list[Annotated[str, matching(r"[\w.]+", "a module's name")]] = []
    forced_args: ServeArguments = []
    operators: list[Annotated[str, matching(r"\w+::\w+", 'an operator such as "_C::rms_norm"')]] = []
    logs: list[ImagePath] = []


def _platform(text: str) -> str:
    try:
        return str(parse_platform(text or "nothing"))
    except UsageError:
        raise ValueError(f"must be {' or '.join(map(str, PLATFORMS))}.") from None


class Publish(Table):
    redistributable: bool = True
    platforms: list[Annotated[str, AfterValidator(_platform)]] = []


class Ci(Table):
    """Runner labels. In each, `{arch}` is amd64 or arm64."""

    runner: list[Line] = []
    card_runner: list[Line] = []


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
    size_budget: Annotated[str, matching(r"(\d+(\.\d+)? ?[MG]B)?", 'a size such as "2.1 GB"')] = ""
    template: ExistingPath = ""
    base: Base = Base()
    vllm: Vllm = Vllm()
    kernels: Kernels = Kernels()
    python: Python = Python()
    trim: Trim = Trim()
    system: System = System()
    steps: list[Step] = []
    hardware: Hardware = Hardware()
    rehearsal: Rehearsal = Rehearsal()
    env: Annotated[Variables, AfterValidator(_path_left_alone)] = {}
    serve: Serve = Serve()
    smoke: Smoke = Smoke()
    publish: Publish = Publish()
    ci: Ci = Ci()

    @property
    def compiles_kernels(self) -> bool:
        """A wheel, or a base, brings its own."""
        tree = self.vllm.tree
        has_source = self.vllm.source == "sdist" or (tree is not None and not tree.path.endswith(".whl"))
        return bool(self.kernels.instruction_sets) and has_source
