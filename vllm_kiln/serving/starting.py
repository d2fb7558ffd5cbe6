"""Start a service, and leave it running once it is ready."""

from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln._util.plugin import flag_value
from vllm_kiln.building.manifest import read_manifest
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import Deadline, created
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import SmokeError, UnavailableError, UsageError, last_lines
from vllm_kiln.host.remedies import remedies_for
from vllm_kiln.proving.server import Server, ServerLostError
from vllm_kiln.serving.service import Request, Service
from vllm_kiln.site.site import Site

_CA_BUNDLE = "/etc/kiln-ca.pem"
_KEY_LABEL = "io.vllm-kiln.api-key"


@dataclass(frozen=True)
class Running:
    """A server that is ready."""

    container: str
    model: str
    url: str
    has_key: bool
    engine_host: str = ""
    """The host of a remote engine. `url` is as that host sees it."""


def check_image(engine: Engine, image: Image, request: Request) -> None:
    device = request.device
    platform = engine.platform
    if image.platform != platform:
        problem = f"{request.image} is for {image.platform}, but this engine runs {platform}."
        raise UnavailableError(problem, f"Build it with --platform {platform}.")
    manifest = read_manifest(engine, image)
    built_for = manifest.spec.hardware.name
    wanted = device.spec.hardware.name
    if built_for != wanted:
        rehearse = " --rehearse" if manifest.rehearsal else ""
        raise UsageError(
            f"{request.image} computes on {built_for or 'the CPU'}, but {device.name} on {wanted or 'the CPU'}.",
            f"Serve it with --device {manifest.device}{rehearse}.",
        )
    if request.must_be_closed and _KEY_LABEL not in image.labels:
        raise UsageError(
            f"An older vllm-kiln built {request.image}, so a key leaves routes such as /invocations open.",
            "Rebuild the image. To serve it with only vLLM's own check of the key, add --allow-no-key.",
        )


def stop_earlier(engine: Engine, request: Request) -> None:
    """The server that `serve` started for this device on this port, if there is one."""
    labels = ["io.vllm-kiln.purpose=serve", f"io.vllm-kiln.device={request.device.name}"]
    for container in engine.api.containers(filters={"label": labels}):
        if any(port.get("PublicPort") == request.port for port in container["Ports"] or ()):
            with engine.site.progress.step(f"Stop {container['Names'][0].lstrip('/')}", "serve"):
                engine.api.stop(container["Id"])
                engine.api.remove_container(container["Id"], v=True)


def start(engine: Engine, service: Service, image: Image, timeout: float) -> Running:
    """A server that dies, is late or is interrupted is removed."""
    site = engine.site
    title = f"Start {service.request.model.name} on {image.reference}"
    with site.progress.step(title, "serve"), created(engine, _launch(service, image, site)) as container:
        server = Server(container, Deadline(timeout), flag_value(service.effective, "--api-key") or "")
        try:
            server.start()
        except ServerLostError as error:
            log = site.cache.new_log(service.request.device.name, "serve")
            log.write(container.logs())
            advice = [error.remedy, *remedies_for(f"{error}\n{log.text()}"), f"Log: {log.path}"]
            problem = f"The server did not become ready: {error}. The log ends:\n{last_lines(log.text())}"
            raise SmokeError(problem, "\n".join(dict.fromkeys(filter(None, advice)))) from None
        container.keep = True
        host = engine.traits.host if engine.traits.is_remote else ""
        return Running(container.name, server.model_name, service.url, service.has_key, host)


def _launch(service: Service, image: Image, site: Site) -> Launch:
    request = service.request
    passed = {name: site.environment[name] for name in service.passed_names if site.environment.get(name)}
    environment = {**service.environment, **passed, **service.secrets}
    mounts = service.mounts
    if request.model.hub and site.ca_file:
        mounts[_CA_BUNDLE] = Path(site.ca_file).resolve()
        environment |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), _CA_BUNDLE)
    return replace(service.launch, image_id=image.id, environment=environment, mounts=mounts)
