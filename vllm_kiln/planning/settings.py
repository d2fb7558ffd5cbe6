"""What a plan changes in the image's configuration. templates/settings.j2 prints the same as instructions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from vllm_kiln._util.version import with_label
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.schema import DEFAULT_OS, Spec
from vllm_kiln.devices.values import conda_name
from vllm_kiln.devices.variables import HOME, as_plain_text, expanded, plain_references
from vllm_kiln.oci.images import DEFAULT_PATH, Configuration

_NO_USAGE_REPORTS = {"VLLM_NO_USAGE_STATS": "1"}
_NANOSECONDS = 10**9


@dataclass(frozen=True)
class Healthcheck:
    """Its times are in seconds."""

    command: Sequence[str] = ("python", "-m", "vllm_kiln_plugin.healthcheck")
    interval: int = 15
    timeout: int = 10
    start_period: int = 20 * 60


@dataclass(frozen=True)
class Settings:
    """What is empty stays as the image below has it."""

    user: str = ""
    shell: Sequence[str] = ()
    working_folder: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    """As in a merged `[env]`, a value may refer to the variables of the image below."""
    labels: Mapping[str, str] = field(default_factory=dict)
    port: int = 0
    healthcheck: Healthcheck | None = None
    entrypoint: Sequence[str] = ()

    def applied_to(self, below: Configuration) -> Configuration:
        variables = dict(entry.partition("=")[::2] for entry in below.variables)
        variables |= {name: expanded(value, variables) for name, value in self.variables.items()}
        result = below.but(
            user=self.user or below.user,
            shell=list(self.shell or below.shell),
            working_folder=self.working_folder or below.working_folder,
            variables=[f"{name}={value}" for name, value in variables.items()],
            labels={**below.labels, **self.labels},
        )
        if self.port:
            result = result.but(ports={**below.ports, f"{self.port}/tcp": {}})
        if self.healthcheck:
            result = result.but(healthcheck=_as_configuration(self.healthcheck))
        if self.entrypoint:
            result = result.but(entrypoint=list(self.entrypoint), command=[])
        return result


def _as_configuration(check: Healthcheck) -> dict[str, object]:
    return {
        "Test": ["CMD", *check.command],
        "Interval": check.interval * _NANOSECONDS,
        "Timeout": check.timeout * _NANOSECONDS,
        "StartPeriod": check.start_period * _NANOSECONDS,
    }


def own_base_settings() -> Settings:
    return Settings(
        working_folder=HOME, variables={"PATH": f"/opt/conda/bin:{DEFAULT_PATH}", "LANG": "C.UTF-8"}
    )


def vendor_base_settings(script_variables: Mapping[str, str]) -> Settings:
    """Undo what would disturb our commands, and put our `python` launcher first.

    As the image's own variables, those of the base's scripts also reach `docker exec` and any other entrypoint.
    """
    variables = {name: as_plain_text(value) for name, value in sorted(script_variables.items())}
    path = variables.get("PATH", f"${{PATH:-{DEFAULT_PATH}}}")
    variables["PATH"] = f"/opt/kiln/bin:{path}"
    return Settings(
        user="root",
        shell=("/bin/sh", "-c"),
        working_folder=HOME,
        variables=variables,
    )


def server_settings(device: Device) -> Settings:
    spec = device.spec
    has_tini = not spec.base.image and "tini" in map(conda_name, spec.base.conda)
    init = ["tini", "--"] if has_tini else []
    labels = {
        "org.opencontainers.image.title": f"vllm-kiln {device.name}",
        "org.opencontainers.image.description": spec.description,
        "org.opencontainers.image.version": with_label(full_vllm_version(spec), device.vllm_label),
        "io.vllm-kiln.api-key": "all-routes",
        "io.vllm-kiln.rehearsal": "true" if device.rehearsal else "false",
        "io.vllm-kiln.device": device.name,
    }
    return Settings(
        user=spec.serve.user,
        variables={"HOME": HOME, **_NO_USAGE_REPORTS, **image_variables(spec)},
        labels={**labels, **spec.labels},
        port=8000,
        healthcheck=Healthcheck(),
        entrypoint=[*init, "python", "-m", "vllm_kiln_plugin.entrypoint"],
    )


def hotfix_settings(spec: Spec) -> Settings:
    """A release from an older vllm-kiln reports usage. Podman does not tell a release's health check."""
    variables = {name: spec.env.get(name, value) for name, value in _NO_USAGE_REPORTS.items()}
    return Settings(user=spec.serve.user, variables=variables, healthcheck=Healthcheck())


def image_variables(spec: Spec) -> dict[str, str]:
    portable = {"KILN_PORTABLE": "1"} if spec.serve.portable else {}
    return {**portable, **spec.env}


def known_base_variables(spec: Spec) -> Mapping[str, str] | None:
    """The variables below the device's own. None where only a build can tell."""
    if spec.base.image or spec.template or spec.base.os_image != DEFAULT_OS:
        return None
    return own_base_settings().variables


def empty_references(spec: Spec) -> Iterator[str]:
    """A variable that builds on itself may well be the first to set it."""
    below = known_base_variables(spec)
    if below is None:
        return
    for name, value in spec.env.items():
        for other in plain_references(value):
            if other not in below and other != name:
                yield (
                    f"env.{name} refers to ${other}, which is not set before it in the image, and so is empty. "
                    "For a dollar sign, write $$."
                )


def full_vllm_version(spec: Spec) -> str:
    vllm = spec.vllm
    return f"{vllm.version}+{vllm.local_version}" if vllm.local_version else vllm.version
