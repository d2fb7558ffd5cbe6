"""Start a service, and leave it running once it is ready."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import docker

from vllm_kiln.engine.client import Image
from vllm_kiln.engine.containers import Deadline, Launch, Published, created
from vllm_kiln.errors import SmokeError, last_lines
from vllm_kiln.progress import Progress, StepLog
from vllm_kiln.remedies import remedies_for
from vllm_kiln.serving.service import Service
from vllm_kiln.smoke.server import Server, ServerLostError
from vllm_kiln.vllm_flags import flag_value

_CA_BUNDLE = "/etc/kiln-ca.pem"


@dataclass(frozen=True)
class Running:
    container: str
    model: str


def start(
    client: docker.DockerClient, service: Service, image: Image, timeout: float, progress: Progress
) -> Running:
    """A server that dies, is late or is interrupted is removed."""
    title = f"Start {service.request.model.name} on {image.reference}"
    with progress.step(title, "serve"), created(client, _launch(service, image)) as container:
        server = Server(
            container, Deadline(timeout), flag_value(service.effective, "--api-key") or "", progress
        )
        try:
            server.start()
        except ServerLostError as error:
            log = StepLog(service.request.device.name, "serve", progress)
            log.write(container.logs())
            advice = [*remedies_for(f"{error}\n{log.text()}"), f"Log: {log.path}"]
            problem = f"The server did not become ready: {error}. The log ends:\n{last_lines(log.text())}"
            raise SmokeError(problem, "\n".join(advice)) from None
        container.keep = True
        return Running(container.name, server.model_name)


def _launch(service: Service, image: Image) -> Launch:
    request = service.request
    passed = {name: os.environ[name] for name in service.passed_names if os.environ.get(name)}
    environment, mounts = {**service.environment, **passed, **service.secrets}, service.mounts
    if request.model.hub and os.path.isfile(bundle := os.environ.get("SSL_CERT_FILE", "")):
        mounts[_CA_BUNDLE] = Path(bundle).resolve()
        environment |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), _CA_BUNDLE)
    return Launch(
        image.id,
        "serve",
        service.arguments,
        environment=environment,
        read_only_mounts=mounts,
        wiring=service.wiring,
        volumes=service.volumes,
        published=Published(request.host, request.port, service.container_port),
    )
