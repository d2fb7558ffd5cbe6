"""The keywords of `Kiln`'s methods, and the combinations of them that make no sense."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, IPvAnyAddress, NonNegativeInt, PositiveFloat, PositiveInt

from vllm_kiln._util.tables import Options, PathText
from vllm_kiln.devices.catalog import Device
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence.records import Evidence, Level, Report, write_output, write_report
from vllm_kiln.proving.placement import SmokeOptions
from vllm_kiln.publishing.releases import ReleaseOptions
from vllm_kiln.publishing.signing import Signer, Verifier
from vllm_kiln.registry.access import Login
from vllm_kiln.registry.references import Reference
from vllm_kiln.registry.repository import Repository
from vllm_kiln.scanning.documents import sarif
from vllm_kiln.scanning.gate import refusal
from vllm_kiln.site.site import Site

_ONLY_WITH_PUSH = (
    "candidate",
    "accept_evidence",
    "revision",
    "forward_only",
    "sign_key",
    "sign_keyless",
    "sarif",
)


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


class RegistryOptions(Options):
    report: Path | None = None
    username: str = ""
    password: str | Callable[[], str] | None = Field(default=None, repr=False)
    """A function is called only if a login is needed."""

    def model_post_init(self, _: Any) -> None:
        if self.report and self.report.is_dir():
            raise UsageError(f"--report {self.report} is a folder.", "Give the name of a file.")

    def login(self) -> Login | None:
        if bool(self.username) != (self.password is not None):
            raise UsageError(
                "--username and --password-stdin go together.", "Give both, or use `docker login`."
            )
        password = self.password() if callable(self.password) else self.password
        return Login(self.username, password) if password else None

    def repository(self, reference: Reference, site: Site) -> Repository:
        return Repository(reference, site, self.login())

    def save_report(self, images: Sequence[Evidence]) -> None:
        if self.report:
            write_report(self.report, Report(images=list(images)))


class DiffOptions(RegistryOptions):
    platform: str | None = None


class MatrixOptions(RegistryOptions):
    repo: str | None = None


class _Gating(RegistryOptions):
    sarif: Path | None = None

    def pass_gate(self, images: Sequence[Evidence]) -> None:
        """Write the scans out, and raise if one of them stops a release."""
        if self.sarif:
            if not any(it.scan for it in images):
                raise UsageError(
                    "--sarif needs a scan, and no policy is set.", "Set scan.fail_on (docs/how-to/scan.md)."
                )
            write_output(self.sarif, sarif(images), "--sarif")
        for image in images:
            if image.scan and image.scan.blocking:
                self.save_report(images)
                error = refusal(f"{image.device} for {image.platform}", image.scan.blocking)
                error.evidence = image
                raise error


class ExportOptions(_Gating):
    allow_redistribution: bool = False
    accept_evidence: Literal["static", "cpu"] | None = None
    waive: str | None = Field(default=None, pattern=r"\S")


class _Signing(RegistryOptions):
    sign_key: PathText | None = None
    sign_keyless: bool = False
    waive: str | None = Field(default=None, pattern=r"\S")

    def signer(self, site: Site) -> Signer | None:
        if self.sign_key == "":  # An unset variable must not turn signing off.
            raise UsageError("--sign-key is empty.", "Give a file, env://VARIABLE or a KMS address.")
        return Signer(site, self.sign_key or "") if self.sign_key or self.sign_keyless else None


class _Releasing(_Signing, _Gating):
    accept_evidence: Literal["static", "cpu"] | None = None
    revision: PositiveInt | None = None
    forward_only: bool = False

    def release_options(self, site: Site) -> ReleaseOptions:
        signer, may_go_back = self.signer(site), not self.forward_only
        return ReleaseOptions(self.accept_evidence, self.revision, signer, may_go_back, self.waive)


class _Trusting(RegistryOptions):
    key: PathText | None = None
    identity: str | None = None
    issuer: str | None = None

    def verifier(self, site: Site) -> Verifier | None:
        given = (self.key, self.identity, self.issuer)
        if "" in given or bool(self.identity) != bool(self.issuer):
            raise UsageError(
                "To check signatures, give --key, or both --identity and --issuer; none may be empty."
            )
        return Verifier(site, *(value or "" for value in given)) if any(given) else None


class ScanOptions(_Trusting, _Gating):
    pass


class VerifyOptions(_Trusting):
    require: Level | None = None


class PromoteOptions(_Releasing, _Trusting):
    pass


class PublishOptions(_Releasing, ExportOptions):
    candidate: bool = False

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.candidate and (self.accept_evidence or self.revision):
            problem = "--candidate releases nothing, so --accept-evidence and --revision do not apply."
            raise UsageError(problem, "Give those to `promote`.")


class SmokeTestOptions(SmokeOptions, _Signing):
    device: str = ""
    require: Level | None = None
    attach: bool = False


class _Locking(PlanOptions):
    locked: bool | None = None

    def is_locked(self, device: Device, site: Site) -> bool:
        in_ci = site.environment.get("CI", "").lower() not in ("", "0", "false", "no")
        return in_ci and not device.overridden if self.locked is None else self.locked


class InputsOptions(_Locking):
    allow_redistribution: bool = False
    model: PathText = ""

    def model_post_init(self, _: Any) -> None:
        if self.rehearse or self.vllm_source:
            raise UsageError(
                "An archive of inputs is for the device as its file has it.", "Drop that option."
            )


class BuildOptions(_Locking, SmokeOptions, PublishOptions):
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
        for name in (name for name in _ONLY_WITH_PUSH if self.push is None and getattr(self, name)):
            raise UsageError(f"--{name.replace('_', '-')} is about publishing.", "Add --push REPO.")
        super().model_post_init(context)

    @property
    def wants_buildx(self) -> bool:
        return bool(self.builder or self.cache_from or self.cache_to)


class UpgradeOptions(SmokeOptions):
    vllm: str = "latest"
    dry_run: bool = False
    platform: str | None = None
    engine: Literal["auto", "buildkit", "classic"] = "auto"
    no_smoke: bool = False
    require: Level | None = None
    report: Path | None = None
    waive: str | None = None

    def build_options(self) -> BuildOptions:
        """A smoke test that this host has to skip must not pass for a proof of the new release."""
        require = self.require or ("static" if self.no_smoke else "cpu")
        return BuildOptions.of(
            self.model_dump(exclude={"vllm", "dry_run"}) | {"require": require, "locked": True}
        )


class ServeOptions(Options):
    image: str = ""
    rehearse: bool = False
    cards: tuple[NonNegativeInt, ...] = ()
    host: IPvAnyAddress = Field(default="127.0.0.1", validate_default=True)
    allow_no_key: bool = False
    port: int = Field(default=8000, gt=0, lt=65536)
    timeout: PositiveFloat = 1800
    memory: str = Field(default="", pattern=r"^([1-9]\d{0,6}[MG]i)?$")
    cpus: PositiveFloat = 2
    vllm_arguments: tuple[str, ...] = ()
