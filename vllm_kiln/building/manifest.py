"""What an image says about itself. Only the keys in use are read, so that other releases' images work too."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from vllm_kiln._util.files import write_atomically
from vllm_kiln._util.plugin import flag_value
from vllm_kiln._util.tables import Record, first_problem
from vllm_kiln.devices.team_checks import TeamCheck
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence.records import top_level
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.site.scan_policy import ScanPolicy

DEVICE_FILE = "/opt/kiln/device.json"
LOCK_FILE = "/opt/kiln/lock.json"


class NotOursError(UsageError):
    """The image has no account of itself."""


class _Model(Record):
    name: str
    revision: str
    folder: str


class _Patch(Record):
    id: str
    file: str
    sha256: str
    fixes: tuple[str, ...] = ()


class _Serve(Record):
    portable: bool = False
    args: tuple[str, ...] = ()
    platform_class: str = ""
    user: Annotated[str, Field(pattern=r"^\d+(:\d+)?$")] = "0"


class _Smoke(Record):
    model: str
    card_model: str = ""
    models: tuple[str, ...] = ()
    run: str = ""
    args: tuple[str, ...] = ()
    forced_imports: tuple[str, ...] = ()
    forced_args: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    logs: tuple[str, ...] = ()
    checks: tuple[TeamCheck, ...] = ()
    skip: tuple[str, ...] = ()
    needs_card: bool = False


class _Compare(Record):
    against: str = ""
    model: str = ""
    prompts: str = ""


class _Rehearsal(Record):
    stand_in: str = ""
    recipe: str = ""
    card: str = ""
    skip_steps: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    cpu_mode: dict[str, str] = {}


class _Publish(Record):
    redistributable: bool = True
    platforms: tuple[str, ...] = ()


class _Vllm(Record):
    version: str = ""
    source: Any = "sdist"


class _Python(Record):
    packages: tuple[str, ...] = ()
    setup_scripts: tuple[str, ...] = ()


class _Step(Record):
    package: str = ""
    source: str = ""
    script: str = ""


def _known_keys(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    return {key: value for key, value in table.items() if value and key in Hardware.model_fields}


class _Spec(Record):
    serve: _Serve
    smoke: _Smoke
    vllm: _Vllm = _Vllm()
    python: _Python = _Python()
    steps: tuple[_Step, ...] = ()
    files: dict[str, str] = {}
    env: dict[str, str] = {}
    template: str = ""
    hardware: Annotated[Hardware, BeforeValidator(_known_keys)] = Hardware()
    rehearsal: _Rehearsal = _Rehearsal()
    compare: _Compare = _Compare()
    scan: ScanPolicy = ScanPolicy()
    publish: _Publish = _Publish()


class Manifest(Record):
    format: Literal[1]
    device: str
    rehearsal: bool = False
    runtime_patches: tuple[str, ...] = ()
    patches: tuple[_Patch, ...] = ()
    vllm_commit: str = ""
    vllm_label: str = ""
    torch: dict[str, str] = {}
    model: _Model | None = None
    configured_args: tuple[str, ...] = ()
    """As flags, what the --config file of `serve.args` says."""
    lent: bool = False
    """The tool did not build the image. This manifest was made from a probe of it."""
    spec: _Spec

    def with_arguments(self, *, serve: Sequence[str], smoke: Sequence[str]) -> "Manifest":
        tables = {
            "serve": self.spec.serve.model_copy(update={"args": tuple(serve)}),
            "smoke": self.spec.smoke.model_copy(update={"args": tuple(smoke)}),
        }
        return self.model_copy(update={"spec": self.spec.model_copy(update=tables)})

    @property
    def default_arguments(self) -> list[str]:
        """All that the image tells vLLM by itself, in rising precedence."""
        has_config = flag_value(self.spec.serve.args, "--config")
        return [*(self.configured_args if has_config else ()), *self.spec.serve.args]

    @property
    def release_facts(self) -> dict[str, Any]:
        """What the evidence repeats, so that a candidate can be promoted without reading its layers."""
        spec = self.spec
        return {
            "vllm_version": spec.vllm.version,
            "vllm_commit": self.vllm_commit,
            "vllm_label": self.vllm_label,
            "torch": self.torch,
            "top_evidence": top_level(has_accelerator=bool(spec.hardware.name), portable=spec.serve.portable),
            "release_platforms": list(spec.publish.platforms),
            "compares_with": spec.compare.against,
        }


def read_manifest(engine: Engine, image: Image) -> Manifest:
    cached = engine.site.cache.folder("manifests") / f"{image.id.removeprefix('sha256:')}.json"
    with suppress(OSError, ValidationError):
        return Manifest.model_validate_json(cached.read_bytes())
    content = read_image_file(engine, image.id, DEVICE_FILE)
    if content is None:
        problem = f"{image.reference} was not built by vllm-kiln: it has no {DEVICE_FILE}."
        raise NotOursError(
            problem, "Name an image that `build` made. Only `smoke` and `diff` take any other."
        )
    try:
        manifest = Manifest.model_validate_json(content)
    except ValidationError as error:
        problem = f"{DEVICE_FILE} in {image.reference} cannot be used: {first_problem(error)}."
        raise UsageError(
            problem, "Use the version of vllm-kiln that built the image, or rebuild it."
        ) from None
    write_atomically(cached, content.decode())
    return manifest
