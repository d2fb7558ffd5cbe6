"""Test an image that we did not build: find its vLLM, and copy the plugin into each of its containers."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version
from pydantic import ValidationError

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.paths import in_image_script
from vllm_kiln.building.bases import added_variables
from vllm_kiln.building.manifest import DEVICE_FILE, Manifest, NotOursError, read_manifest
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.schema import Base, Python, Serve, Spec, Vllm
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.oci.store import LayerStore
from vllm_kiln.planning.base_python import base_environment_script
from vllm_kiln.planning.context import write_folder
from vllm_kiln.planning.document import device_document
from vllm_kiln.planning.plugin_files import plugin_sources, plugin_wheel
from vllm_kiln.proving.layer_changes import stored_record
from vllm_kiln.proving.verdicts import CPU_PLATFORM

INJECTED_HOME = "/opt/kiln-lent"
UNNAMED = "external"
# Those on PATH come first. The rest are where images keep a venv that only their entrypoint turns on.
_TRY_EACH_PYTHON = """
for python in python3 python $(printf %s "$PATH" | sed 's|:|/python3 |g; s|$|/python3|') \\
    /*/bin/python3 /*/*/bin/python3 /*/.venv/bin/python3 /*/*/.venv/bin/python3 /*/*/envs/*/bin/python3; do
    "$python" -c "$1" 2>/dev/null && exit
done
exit 1
"""


@dataclass(frozen=True)
class Injection:
    """The files and variables that a foreign image's container needs for a test. Our own images need none."""

    python: str = "python"
    files: Mapping[str, Path] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    uses_own_entrypoint: bool = False
    """The image's entrypoint is known to start vLLM's server, so the test's server is started through it."""

    def added_to(self, launch: Launch) -> Launch:
        """The files go into the container, which is thrown away. The image never has them."""
        if not self.files:
            return launch
        arguments = list(launch.arguments)
        if not launch.entrypoint:
            arguments = ["-m", "vllm_kiln_plugin.entrypoint", *arguments]
        prepared = replace(
            launch,
            entrypoint=self.python,
            arguments=arguments,
            copies={**launch.copies, **self.files},
            environment={**self.environment, **launch.environment},
        )
        if self.uses_own_entrypoint and not launch.entrypoint:
            return self.through_own_entrypoint(prepared, [self.python, *arguments])
        return prepared

    @staticmethod
    def through_own_entrypoint(launch: Launch, command: Sequence[str]) -> Launch:
        """`command` takes the place of the server that the entrypoint starts, so the arguments need only lead there."""
        environment = {**launch.environment, "KILN_TAKE_OVER": json.dumps(command)}
        return replace(launch, entrypoint="", arguments=["vllm", "serve"], environment=environment)


def manifest_and_injection(
    engine: Engine, image: Image, device: Device | None = None
) -> tuple[Manifest, Injection]:
    """For an image that carries no device, `device` says how to reach its card."""
    stored = stored_record(LayerStore(engine.site.cache), image.layers, DEVICE_FILE)
    with suppress(ValidationError):  # `read_manifest` says what is wrong with it.
        return Manifest.model_validate_json(stored or b""), Injection()
    try:
        return read_manifest(engine, image), Injection()
    except NotOursError:
        facts = _probe(engine, image, device.spec.base if device else Base())
    document = _document(facts, device)
    cache = engine.site.cache
    no_packages = json.dumps({"format": 1, "packages": {}}).encode()
    records = {"device.json": json.dumps(document).encode(), "installed/base.json": no_packages}
    folder = cache.folder("injections") / value_sha256(document)[:16]
    if not folder.exists():
        with cache.filling(folder) as filled:
            write_folder(records, filled)
    variables = added_variables(image, facts["environment"]) | {"KILN_HOME": INJECTED_HOME}
    if document["spec"]["serve"]["portable"]:
        variables["KILN_PORTABLE"] = "1"
    files = {facts["site_packages"]: _unpacked_plugin(cache), INJECTED_HOME: folder}
    return Manifest.model_validate(document), Injection(facts["python"], files, variables)


def _probe(engine: Engine, image: Image, base: Base) -> dict[str, Any]:
    if image.platform != engine.platform:
        problem = f"{image.reference} is for {image.platform}, but this engine runs {engine.platform}."
        raise UnavailableError(problem, "Test it on a machine of its platform.")
    arguments = [base_environment_script(base) + _TRY_EACH_PYTHON, "probe", in_image_script("probe_vllm")]
    with engine.site.progress.step(f"Look for vLLM in {image.reference}", "audit"):
        # Interactive, because vendors set variables in a .bashrc that returns early otherwise.
        for shell, flags in (("bash", "-ic"), ("sh", "-c")):
            output = run_to_end(engine, Launch(image.id, "probe", [flags, *arguments], shell), 300)
            facts = output.printed_json()
            if facts:
                break
        else:
            raise UsageError(
                f"{image.reference} has no vLLM: no Python in it has that package installed.",
                "Name an image that has. If a script must first turn its Python on, set base.venv or "
                "base.env_scripts in a device, and give that with --device.",
            )
    if tuple(map(int, facts["python_version"])) < (3, 10):
        problem = f"The vLLM in {image.reference} runs on Python {'.'.join(facts['python_version'])}."
        raise UsageError(problem, "The test needs Python 3.10 or newer.")
    return dict(facts)


def _document(facts: Mapping[str, Any], device: Device | None) -> dict[str, Any]:
    try:
        version = Version(facts["vllm"]).public
    except InvalidVersion:
        raise UsageError(
            f"The image's vLLM has no valid version: {facts['vllm']!r}.", "Install it again."
        ) from None
    spec = device.spec if device else Spec(serve=Serve(portable=True, platform_class=CPU_PLATFORM))
    hardware = spec.hardware if device else Hardware(driver_libraries=_known_driver_libraries())
    tables = {
        "vllm": Vllm(version=version, source="base"),
        "python": Python(protected=["*"]),  # The audit follows the libraries of protected packages.
        "hardware": hardware,
        "serve": spec.serve.model_copy(update={"model": "", "start_scripts": [], "user": facts["user"]}),
        "smoke": spec.smoke,
        "rehearsal": spec.rehearsal,
    }
    stand_in = Device(
        device.name if device else UNNAMED, Spec().model_copy(update=tables), (), (), frozenset()
    )
    return device_document(stand_in) | {"lent": True}


def _known_driver_libraries() -> list[str]:
    """Nothing says which card the image is for, so it may leave any vendor's driver to the host."""
    devices = Catalog().select(["all"])
    return sorted({name for device in devices for name in device.spec.hardware.driver_libraries})


def _unpacked_plugin(cache: Cache) -> Path:
    sources = plugin_sources()
    hook = {
        "vllm_kiln_take_over.py": in_image_script("take_over_server").encode(),
        "vllm_kiln_take_over.pth": b"import vllm_kiln_take_over\n",
    }
    contents = {name: content.hex() for name, content in (sources | hook).items()}
    folder = cache.folder("injections") / value_sha256(contents)[:16]
    if not folder.exists():
        with cache.filling(folder) as filled, zipfile.ZipFile(io.BytesIO(plugin_wheel(sources))) as wheel:
            wheel.extractall(filled)
            write_folder(hook, filled)
    return folder
