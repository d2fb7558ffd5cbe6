"""What was proved about an image, and the report that contains it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    AwareDatetime,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
)

from vllm_kiln._util.files import write_atomically
from vllm_kiln._util.masking import redact
from vllm_kiln._util.tables import Record, first_problem
from vllm_kiln._util.user_files import as_text
from vllm_kiln._util.version import __version__, with_label
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence.comparisons import Comparison
from vllm_kiln.evidence.scans import Scan
from vllm_kiln.evidence.sources import Source

Level = Literal["none", "static", "cpu", "device"]
LEVELS: tuple[Level, ...] = get_args(Level)
_NOTICEABLE = 50_000


class Check(Record):
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: Annotated[str, AfterValidator(redact)] = ""
    inconclusive: bool = False
    """It failed for a reason that says nothing of the image, such as the test's own deadline."""
    digest: str = ""
    """Of what the check was given: a team's own request and expectation, or the files of `model`."""
    model: str = ""
    """The model whose small files it tested, with no weights."""

    @model_serializer(mode="wrap")
    def _without_empty_marks(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if value or key == "detail"}


def passed(name: str, detail: str) -> Check:
    return Check(name=name, status="passed", detail=detail)


def failed(name: str, detail: str, *, inconclusive: bool = False) -> Check:
    return Check(name=name, status="failed", detail=detail, inconclusive=inconclusive)


def skipped(name: str, reason: str) -> Check:
    return Check(name=name, status="skipped", detail=reason)


def describe_checks(checks: Sequence[Check]) -> str:
    counts = Counter(check.status for check in checks)
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def failures(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check.status == "failed"]


class Answer(Record):
    prompt: str
    text: str


class Witness(Record):
    """What judged one model's answers, and found them right."""

    model: str
    witness: Literal["known-answers", "tokenizer", "transformers"]
    """Only `transformers` is the image's own. The other two come from outside it."""
    dtypes: list[str] = []


class WeightlessModel(Record):
    """A model that was tested from its small files. Its real weights never ran."""

    name: str
    revision: str
    architecture: str = ""
    quantisation: str = ""
    serve_flags: list[str] = []
    real_weights_ran: Literal[False] = False


class Host(Record):
    cpu: str
    architecture: str
    cores: int
    cpu_features: list[str]


class Accelerator(Record):
    name: str
    pci_ids: list[str]
    cards: list[int]
    driver: str


class LayerSize(Record):
    name: str
    size: int
    growth: int | None = None
    """Since this device's last build on this machine, if there was one."""
    changed: list[str] = []


def describe_layers(layers: Sequence[LayerSize]) -> str:
    parts = []
    for layer in layers:
        text = f"{layer.name} {megabytes(layer.size)}"
        if layer.growth and abs(layer.growth) >= _NOTICEABLE:
            text += f" ({megabytes(layer.growth, '+')})"
        parts.append(text)
    return ", ".join(parts)


def megabytes(size: int, sign: str = "") -> str:
    decimals = 1 if abs(size) < 1e7 else 0
    return f"{size / 1e6:{sign}.{decimals}f} MB"


class Waiver(Record):
    """Somebody's decision to release an image although one test of it failed."""

    reason: Annotated[str, AfterValidator(redact)]
    time: AwareDatetime
    tested: AwareDatetime
    model: str
    model_revision: str
    serve_flags: list[str]
    checks: list[Check]


def describe_waivers(waivers: Sequence[Waiver]) -> str:
    parts = []
    for waiver in waivers:
        names = ", ".join(check.name for check in waiver.checks)
        parts.append(f"{names} with {waiver.model}: {waiver.reason}")
    return "; ".join(parts)


class BuildRun(Record):
    """Who built an image, for its provenance."""

    builder: str = "urn:vllm-kiln:builder:local"
    repository: str = ""
    job: str = ""
    programs: dict[str, str] = {}


def now() -> datetime:
    return datetime.now(timezone.utc).replace(microsecond=0)


class Evidence(Record):
    """What was shown about one image. It is an entry of a report."""

    format: Literal[1] = 1
    device: str
    image: str = ""
    id: str = ""
    rehearsal: bool = False
    built_by_kiln: bool = True
    findings: list[str] = []
    """What the audit saw, and did not judge, in an image that we did not build."""
    evidence: Level = "none"
    limited_by: str = ""
    """Why the level is no higher, where the device has a higher one."""
    accelerator: Accelerator | None = None
    simulated: list[str] = []
    lent_kernels: bool = False
    """The portable kernels computed in place of the image's own."""
    patches_run: list[str] = []
    patches_skipped: list[str] = []
    """The built-in patches that are for other versions than the image has."""
    patched_files_not_imported: list[str] = []
    """No server process imported these, so the test says nothing about their patches."""
    checks: list[Check] = []
    size: int = 0
    layers: list[LayerSize] = []
    platform: str = ""
    emulated: bool = False
    """The host has another architecture, so no real processor of this platform ran the image."""
    answer: Answer | None = None
    model: str = ""
    model_revision: str = ""
    compared_model: str = ""
    """Where the answers of `model` could not be compared with a reference: the model whose answers were."""
    witnesses: list[Witness] = []
    without_weights: list[WeightlessModel] = []
    serve_flags: list[str] = []
    platform_class: str = ""
    dtype: str = ""
    tensor_parallel_size: int | None = None
    host: Host | None = None
    tool_version: str = __version__
    base_digest: str = ""
    lock: str = ""
    commit: str = ""
    source: Source | None = None
    """From `build`: the commit that was checked out, which puts releases in order."""
    time: AwareDatetime = Field(default_factory=now)
    timings: dict[str, float] = {}
    reused: bool = False
    vllm_version: str = ""
    vllm_commit: str = ""
    """The commit of a vLLM that is no release. For a local tree, it is the `vllm.commit` that the tree is based on."""
    vllm_label: str = ""
    """What follows the version in its tags if its vLLM is no release, such as `g1a2b3c4d5` or `tree`."""
    torch: dict[str, str] = {}
    """The version that its vLLM `asked` for and the `installed` one, where the tool chose it."""
    inputs: str = ""
    """The hash of all that the build was given."""
    run: BuildRun | None = None
    has_provenance: bool = False
    """It was published with one, so `verify` asks for it."""
    scan: Scan | None = None
    comparisons: list[Comparison] = []
    """With other images, such as the last release. One that finds this image worse keeps it a candidate."""
    compares_with: str = ""
    """What `compare.against` of its device file says. A release then needs a comparison."""
    hotfix_of: str = ""
    top_evidence: Level = "device"
    release_platforms: list[str] = []
    accepted: bool = False
    """Somebody released it below its top level, with --accept-evidence."""
    waivers: list[Waiver] = []
    held: str = ""
    """In a report of a run that passed: the earlier failure that still keeps the image from being published."""
    repository: str = ""
    digest: str = ""
    tags: list[str] = []
    left: list[str] = []
    """What the registry did not allow, such as moving an alias. The release is whole without it."""

    @property
    def labelled_vllm(self) -> str:
        return with_label(self.vllm_version, self.vllm_label)

    @property
    def own_commit(self) -> str:
        """That of the device's repository."""
        return self.commit or (self.source.commit if self.source else "")

    def reaches(self, level: Level) -> bool:
        return LEVELS.index(self.evidence) >= LEVELS.index(level)

    def but(self, **changes: Any) -> Evidence:
        return self.model_copy(update=changes)

    def at(
        self, repository: str, digest: str, tags: Sequence[str] = (), left: Sequence[str] = ()
    ) -> Evidence:
        return self.but(repository=repository, digest=digest, tags=list(tags), left=list(left))

    def unpublished(self) -> Evidence:
        return self.at("", "")

    def without_team_texts(self) -> Evidence:
        return self.but(comparisons=[comparison.without_team_texts() for comparison in self.comparisons])

    def unaccepted(self) -> Evidence:
        """An acceptance is given for one repository, and does not follow the image to another."""
        return self.but(accepted=False)

    @model_serializer(mode="wrap")
    def _place_only_if_published(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        absent = () if self.digest else ("repository", "digest", "tags", "left")
        return {key: value for key, value in serialize(self).items() if key not in absent}


def describe_weightless(evidence: Evidence) -> str:
    names = ", ".join(model.name for model in evidence.without_weights)
    return f"the real weights of {names} never ran; only the small files were tested" if names else ""


def describe_emulation(evidence: Evidence) -> str:
    if not evidence.emulated:
        return ""
    host = evidence.host.architecture if evidence.host else "another architecture"
    return f"it ran under an emulator on {host}, and on no real {evidence.platform} processor"


class Report(Record):
    # pydantic's own `schema` attribute is in the way of a field of that name.
    schema_version: Literal[1] = Field(default=1, alias="schema")
    images: list[Evidence]


def level_of(audit: Sequence[Check], smoke: Sequence[Check], served_at: Level = "cpu") -> Level:
    if failures([*audit, *smoke]) or not any(check.status == "passed" for check in audit):
        return "none"
    correct = any(check.name == "correctness" and check.status == "passed" for check in smoke)
    return served_at if correct else "static"


def top_level(*, has_accelerator: bool, portable: bool) -> Level:
    return "device" if has_accelerator and not portable else "cpu"


def not_built(device: str, detail: str, *, rehearsal: bool = False) -> Evidence:
    return Evidence(device=device, rehearsal=rehearsal, checks=[failed("build", detail)])


def write_report(path: Path, report: Report) -> None:
    write_output(path, report.model_dump_json(by_alias=True, indent=2) + "\n", "--report")


def write_output(path: Path, text: str, flag: str) -> None:
    try:
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")  # A pipe or /dev/stdout must not be replaced.
        else:
            write_atomically(path.resolve(), text)
    except OSError as error:
        problem = f"The report {path} cannot be written: {error.strerror}."
        raise UsageError(problem, f"Give {flag} a file in a folder that you can write to.") from None


def read_report(path: Path) -> Report:
    try:
        return Report.model_validate_json(as_text(path.read_bytes(), str(path)))
    except OSError as error:
        raise UsageError(f"The report {path} cannot be read: {error.strerror}.") from None
    except ValidationError as error:
        raise UsageError(
            f"{path} is not a report of schema 1: {first_problem(error)}.",
            "Write it again with --report, or use the version of vllm-kiln that wrote it.",
        ) from None
