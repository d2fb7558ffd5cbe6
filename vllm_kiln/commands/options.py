"""The values of each command's flags, and the combinations of them that make no sense."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, IPvAnyAddress, NonNegativeInt, PositiveFloat, PositiveInt

from vllm_kiln._util.tables import Options, PathText, matching
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence.records import Level
from vllm_kiln.proving.placement import SmokeOptions

_ONLY_WITH_PUSH = (
    "candidate",
    "accept_evidence",
    "revision",
    "forward_only",
    "sign_key",
    "sign_keyless",
    "sarif",
)
Text = Annotated[str, Field(pattern=r"\S")]
KubernetesName = Annotated[
    str,
    matching(
        r"([a-z]([a-z0-9-]{0,61}[a-z0-9])?)?",
        "up to 63 lower-case letters, digits and -, with a letter first",
    ),
]


class PlanOptions(Options):
    platform: str | None = None
    rehearse: bool = False
    base_image: PathText = ""
    vllm_source: PathText = ""


class LockOptions(PlanOptions):
    check: bool = False
    upgrade: bool = False
    upgrade_package: tuple[str, ...] = ()


class RenderOptions(PlanOptions):
    engine: Literal["buildkit", "classic"] = "classic"
    locked: bool = False


class LoginOptions(Options):
    username: str = ""
    password: str | Callable[[], str] | None = Field(default=None, repr=False)
    """A function is called only if a login is needed."""


class RegistryOptions(LoginOptions):
    report: Path | None = None

    def model_post_init(self, _: Any) -> None:
        if self.report and self.report.is_dir():
            raise UsageError(f"--report {self.report} is a folder.", "Give the name of a file.")


class PageOptions(Options):
    html: Path | None = None


class AcceptingOptions(Options):
    accept_change: dict[Text, Text] = {}
    """The reason for each change that is intended, by the name of its finding."""


class AgainstOptions(AcceptingOptions):
    against: str = ""
    prompts: PathText = ""


class CompareOptions(AcceptingOptions, LoginOptions, PageOptions):
    device: str = ""
    model: PathText = ""
    prompts: PathText = ""
    no_weights: bool = False
    timeout: PositiveFloat = 1800
    cards: tuple[NonNegativeInt, ...] = ()
    vllm_arguments: tuple[str, ...] = ()


class DiffOptions(RegistryOptions):
    platform: str | None = None


class ReleasesOptions(LoginOptions):
    device: str = ""


class CleanOptions(LoginOptions):
    dry_run: bool = False
    repo: str | None = None
    older_than: Annotated[str, matching(r"(0|\d{1,5}[smhdw])?", "an age such as 30d or 12h")] = ""

    def model_post_init(self, _: Any) -> None:
        if self.repo is None and (self.older_than or self.username):
            raise UsageError("--older-than and --username are about a registry.", "Add --repo REPO.")


class MatrixOptions(RegistryOptions):
    repo: str | None = None


class GateOptions(RegistryOptions):
    sarif: Path | None = None


class ExportOptions(GateOptions):
    platform: str | None = None
    allow_redistribution: bool = False
    accept_evidence: Literal["static", "cpu"] | None = None
    waive: str | None = Field(default=None, pattern=r"\S")


class SigningOptions(RegistryOptions):
    sign_key: PathText | None = None
    sign_keyless: bool = False
    waive: str | None = Field(default=None, pattern=r"\S")


class ReleasingOptions(SigningOptions, GateOptions, AcceptingOptions):
    accept_evidence: Literal["static", "cpu"] | None = None
    revision: PositiveInt | None = None
    forward_only: bool = False


class TrustOptions(RegistryOptions):
    key: PathText | None = None
    identity: str | None = None
    issuer: str | None = None


class ScanOptions(TrustOptions, GateOptions):
    pass


class VerifyOptions(TrustOptions, PageOptions):
    require: Level | None = None


class PromoteOptions(ReleasingOptions, TrustOptions):
    pass


class PublishOptions(ReleasingOptions, ExportOptions):
    candidate: bool = False

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.candidate and (self.accept_evidence or self.revision):
            problem = "--candidate releases nothing, so --accept-evidence and --revision do not apply."
            raise UsageError(problem, "Give those to `promote`.")


class SmokeTestOptions(SmokeOptions, SigningOptions, AgainstOptions, PageOptions):
    device: str = ""
    no_weights: bool = False
    require: Level | None = None
    attach: bool = False


class InputsOptions(PlanOptions):
    locked: bool | None = None
    allow_redistribution: bool = False
    model: PathText = ""

    def model_post_init(self, _: Any) -> None:
        if self.rehearse or self.vllm_source:
            raise UsageError(
                "An archive of inputs is for the device as its file has it.", "Drop that option."
            )


class BuildOptions(PlanOptions, SmokeOptions, PublishOptions, AgainstOptions, PageOptions):
    locked: bool | None = None
    require: Level | None = None
    offline: PathText = ""
    engine: Literal["auto", "buildkit", "classic"] = "auto"
    no_cache: bool = False
    no_smoke: bool = False
    hotfix_of: str = ""
    push: str | None = None
    builder: str = ""
    cache_from: tuple[str, ...] = ()
    cache_to: tuple[str, ...] = ()

    def model_post_init(self, context: Any) -> None:
        if self.no_smoke and self.require in ("cpu", "device"):
            raise UsageError(f"--require {self.require} needs the smoke test.", "Drop it, or --no-smoke.")
        if self.no_smoke and self.run:
            raise UsageError("--run needs the smoke test's server.", "Drop it, or --no-smoke.")
        if self.wants_buildx and self.engine == "classic":
            raise UsageError(
                "--builder, --cache-from and --cache-to need BuildKit.", "Drop --engine classic."
            )
        if self.hotfix_of and (self.base_image or self.rehearse or self.wants_buildx):
            raise UsageError(
                "--from builds on the release itself, with this engine.",
                "Drop --base-image, --rehearse, --builder, --cache-from and --cache-to.",
            )
        if self.offline and (self.rehearse or self.hotfix_of or self.wants_buildx or self.locked is False):
            raise UsageError(
                "--offline builds the archive's device from its lock, with this engine.",
                "Drop --rehearse, --from, --no-locked, --builder, --cache-from and --cache-to.",
            )
        for name in _ONLY_WITH_PUSH:
            if self.push is None and getattr(self, name):
                raise UsageError(f"--{name.replace('_', '-')} is about publishing.", "Add --push REPO.")
        super().model_post_init(context)

    @property
    def wants_buildx(self) -> bool:
        return bool(self.builder or self.cache_from or self.cache_to)


class AddPatchOptions(Options):
    reverse: bool = False
    update: bool = False
    drop: tuple[str, ...] = ()
    target: str = ""
    base_image: Text | None = None
    platform: str | None = None


class UpgradeOptions(SmokeOptions, AgainstOptions):
    vllm: str = "latest"
    dry_run: bool = False
    drop_upstream_patches: bool = False
    platform: str | None = None
    engine: Literal["auto", "buildkit", "classic"] = "auto"
    no_smoke: bool = False
    require: Level | None = None
    report: Path | None = None
    waive: str | None = None


class RunOptions(Options):
    """Which image to run, and on which cards."""

    image: str = ""
    rehearse: bool = False
    cards: tuple[NonNegativeInt, ...] = ()
    build: bool = False
    base_image: PathText = ""
    vllm_source: PathText = ""

    def model_post_init(self, _: Any) -> None:
        if self.build and self.image:
            raise UsageError("--build runs the image that it builds.", "Drop --image.")
        if (self.base_image or self.vllm_source) and not self.build:
            raise UsageError("--base-image and --vllm-source are about building.", "Add --build.")


class ShellOptions(RunOptions):
    user: str = Field(default="", pattern=r"^(\w[\w.:-]*)?$")


class ServeOptions(RunOptions, LoginOptions):
    name: KubernetesName = ""
    namespace: Annotated[
        str, matching(r"([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)?", "the name of a namespace")
    ] = ""
    replicas: int = Field(default=1, ge=0, lt=2**31)
    group: tuple[Annotated[int, Field(ge=0, lt=2**31)], ...] = ()
    host: IPvAnyAddress = Field(default="127.0.0.1", validate_default=True)
    allow_no_key: bool = False
    port: int = Field(default=8000, gt=0, lt=65536)
    timeout: PositiveFloat = 1800
    memory: str = Field(default="", pattern=r"^([1-9]\d{0,6}[MG]i)?$")
    cpus: PositiveFloat = 2
    cache_size: str = Field(default="", pattern=r"^(0|[1-9]\d{0,6}[MG]i)?$")
    vllm_arguments: tuple[str, ...] = ()
