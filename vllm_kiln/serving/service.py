"""One description of a serving container, from which it is started and every printed form is made."""

import ipaddress
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln._util.masking import MASK, redact_arguments
from vllm_kiln._util.plugin import flag_value, serve_flags, worker_count
from vllm_kiln.devices.device import Device
from vllm_kiln.engine.launch import Launch, Port
from vllm_kiln.errors import UsageError
from vllm_kiln.host.machine import Machine
from vllm_kiln.host.volumes import (
    COMPILE_CACHE_FOLDER,
    MODELS_FOLDER,
    compile_cache_volume,
    models_volume,
    service_name,
)
from vllm_kiln.host.wiring import Wiring, choose_cards, container_port, parallel_arguments, wire
from vllm_kiln.serving.arguments import Arguments
from vllm_kiln.serving.model_source import ModelSource
from vllm_kiln.site.settings import NO_PROXY_VARIABLES, PROXY_VARIABLES
from vllm_kiln.site.site import XET_SWITCH

API_KEY = "VLLM_API_KEY"
_NO_USAGE_STATS = "VLLM_NO_USAGE_STATS"
_COPIED_SWITCHES = (_NO_USAGE_STATS, "DO_NOT_TRACK", "HF_HUB_OFFLINE", XET_SWITCH)
# These may contain passwords, so their values are passed at the start and never printed.
_HUB_NETWORK_VARIABLES = ("HF_ENDPOINT", *PROXY_VARIABLES, *NO_PROXY_VARIABLES)
_IMAGE_REFERENCE = re.compile(r"\w[\w./:@-]*", re.ASCII)


@dataclass(frozen=True)
class Request:
    device: Device
    image: str
    model: ModelSource
    cards: tuple[int, ...]
    host: str
    port: int
    arguments: Arguments
    allow_no_key: bool
    form: str | None
    """The form in which it is printed, or None if it is started."""
    name: str = ""

    @property
    def is_on_the_network(self) -> bool:
        """Whether other machines can connect. Every pod of a cluster can connect to a pod."""
        return self.form == "k8s" or not ipaddress.ip_address(self.host).is_loopback

    @property
    def must_be_closed(self) -> bool:
        return self.is_on_the_network and not self.allow_no_key


@dataclass(frozen=True)
class Service:
    request: Request
    name: str
    arguments: tuple[str, ...]
    wiring: Wiring
    environment: Mapping[str, str]
    passed_names: tuple[str, ...]
    """Variables whose values come from whoever starts the container, and are never written down."""
    needs_key: bool
    """Whether VLLM_API_KEY must have a value at the start."""
    volumes: Mapping[str, str]
    """Each cache's path in the container, and its volume."""
    container_port: int

    @property
    def secrets(self) -> Mapping[str, str]:
        """The values of those `passed_names` that were given as flags."""
        return self.request.arguments.secrets

    @property
    def effective(self) -> Sequence[str]:
        return self.request.arguments.effective

    @property
    def files(self) -> Mapping[str, Path]:
        return self.request.arguments.files

    @property
    def mounts(self) -> dict[str, Path]:
        return {**self.request.model.mounts, **self.files}

    @property
    def launch(self) -> Launch:
        """Without the variables whose values are passed at the start."""
        request = self.request
        return Launch(
            request.image,
            "serve",
            self.arguments,
            environment=self.environment,
            mounts=self.mounts,
            wiring=self.wiring,
            volumes=self.volumes,
            published=Port(request.host, request.port, self.container_port),
        )

    @property
    def has_key(self) -> bool:
        return self.needs_key or bool(flag_value(self.effective, "--api-key"))

    def cautions(self) -> Iterator[str]:
        """For whoever starts it, or runs its printed form."""
        model = self.request.model
        form = self.request.form
        config = self.request.arguments.unread_config
        if model.caution:
            yield model.caution
        if form and self.secrets:
            place = f"Put it in the Secret {self.name}" if form == "k8s" else "Export it before you run this"
            yield f"The value for {' and '.join(self.secrets)} is not printed. {place}."
        if form and any(MASK in word for word in self.arguments):
            yield f"A secret in the flags is printed as {MASK}. Put its value back before you run this."
        if form and model.hub == "modelscope":
            yield 'The image must contain ModelScope\'s client: add "modelscope" to python.packages.'
        if config and self.request.device.spec.hardware.has_cards and not self.request.cards:
            yield f"{config} is not on this machine. If it asks for several cards, give --cards."
        if form and form != "k8s" and self.needs_key and API_KEY not in self.secrets:
            yield f"The server starts only with an API key. Export {API_KEY} before you run this."
        if self.request.is_on_the_network and not self.has_key:
            yield f"Unless it gets {API_KEY}, anyone who reaches the server can use it."

    @property
    def published(self) -> str:
        return _with_port(self.request.host, self.request.port)

    @property
    def scheme(self) -> str:
        return "https" if flag_value(self.effective, "--ssl-certfile") else "http"

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.request.host, self.request.host)
        return f"{self.scheme}://{_with_port(host, self.request.port)}"


def plan_service(request: Request, machine: Machine, environment: Mapping[str, str]) -> Service:
    spec = request.device.spec
    model = request.model
    given = request.arguments.given
    effective = request.arguments.effective
    secrets = request.arguments.secrets
    _refuse_conflicts(request)
    cards = choose_cards(spec.hardware, request.cards, effective, machine)
    added = _model_flags(model, effective)
    # Older images report usage unless they are told not to.
    variables = {_NO_USAGE_STATS: spec.env.get(_NO_USAGE_STATS, "1")}
    variables |= {name: environment[name] for name in _COPIED_SWITCHES if environment.get(name)}
    needs_key = _needs_key(request, effective, secrets.get(API_KEY) or environment.get(API_KEY))
    if needs_key or request.must_be_closed:
        variables[serve_flags.KEY_REQUIRED] = "1"
    if model.hub == "modelscope":
        variables |= {"VLLM_USE_MODELSCOPE": "true", "MODELSCOPE_CACHE": f"{MODELS_FOLDER}/modelscope"}
    network = [name for name in _HUB_NETWORK_VARIABLES if model.hub and environment.get(name)]
    volumes = {MODELS_FOLDER: models_volume(spec.serve.user)} if model.hub else {}
    volumes[COMPILE_CACHE_FOLDER] = compile_cache_volume(request.device.repository, spec.serve.user)
    shown = redact_arguments(list(given)) if request.form else given
    return Service(
        request=request,
        name=request.name or service_name(request.device.repository),
        arguments=(*model.arguments, *added, *parallel_arguments(cards, effective), *shown),
        wiring=wire(spec.hardware, cards, machine, spec.serve.user, worker_count(effective)),
        environment=variables,
        passed_names=(*serve_flags.SECRET_VARIABLES.values(), *network),
        needs_key=needs_key,
        volumes=volumes,
        container_port=container_port(effective),
    )


def _model_flags(model: ModelSource, effective: Sequence[str]) -> list[str]:
    """The flags that give the model's name and revision, where nothing else gives them."""
    defaults = {
        "--served-model-name": "" if model.hub or model.is_own else model.name,
        "--revision": model.revision,
        "--tokenizer-revision": "" if flag_value(effective, "--tokenizer") else model.revision,
    }
    return [
        f"{flag}={value}" for flag, value in defaults.items() if value and not flag_value(effective, flag)
    ]


def _needs_key(request: Request, effective: Sequence[str], key: str | None) -> bool:
    """A printed form asks for the key when it is run, so it can be printed without one."""
    if key:
        return True
    if not request.must_be_closed or flag_value(effective, "--api-key"):
        return False
    if not request.form:
        raise UsageError(
            f"With --host {request.host} and no API key, anyone on the network could use the server.",
            f"Export {API_KEY}. If the image sets its own key, or you want an open server, add --allow-no-key.",
        )
    return True


def _refuse_conflicts(request: Request) -> None:
    configured = request.arguments.configured
    if not _IMAGE_REFERENCE.fullmatch(request.image):
        raise UsageError(f"{request.image!r} is not an image reference.", "Give --image NAME[:TAG].")
    if request.cards and not request.device.spec.hardware.has_cards:
        raise UsageError(f"{request.device.repository} computes on the CPU.", "Leave --cards out.")
    for flag in ("--host", "--port", "--uds", "--model"):
        if flag_value(request.arguments.given, flag) is not None:
            raise UsageError(
                f"{flag} after `--` would make the server differ from what is published.",
                "Use serve's own --host, --port and --model, before `--`.",
            )
    if flag_value(configured, "--host") not in (None, "0.0.0.0", "::") or flag_value(configured, "--uds"):
        raise UsageError(
            "With the `host` or `uds` in the --config file, the published port would not reach the server.",
            "Remove it, and use serve's own --host, before `--`.",
        )


def _with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
