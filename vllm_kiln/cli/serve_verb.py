from __future__ import annotations

import argparse
import json
import os
import shlex
from dataclasses import replace

import docker

from vllm_kiln.cli.main import program_name
from vllm_kiln.cli.terminal import Terminal, printable
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.rehearsal import as_rehearsal
from vllm_kiln.engine.client import Image, connect, engine_platform
from vllm_kiln.engine.pulling import local_image, pull_image
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.host.fit import blockers, examine, refusal
from vllm_kiln.host.machine import Machine
from vllm_kiln.image_manifest import read_manifest
from vllm_kiln.serving import docker_forms, kubernetes
from vllm_kiln.serving.model_source import downloaded, model_source
from vllm_kiln.serving.service import Request, Service, one_device, plan_service
from vllm_kiln.serving.starting import Running, start
from vllm_kiln.site.settings import Site, activate_site

_FORMS = {
    "docker": docker_forms.run_command,
    "compose": docker_forms.compose_file,
    "k8s": kubernetes.manifests,
}


def run(arguments: argparse.Namespace) -> int:
    site, terminal, machine, catalog = activate_site(), Terminal(), Machine(), Catalog(arguments.images)
    device = one_device(catalog, arguments.device)
    device = as_rehearsal(device, catalog) if arguments.rehearse else device
    spec = device.spec
    model = model_source(
        arguments.model, spec.serve, arguments.vllm_arguments, elsewhere=bool(arguments.print)
    )
    image = arguments.image or f"{device.repository}:latest"
    request = Request(
        device, image, model, arguments.cards, arguments.host, arguments.port, arguments.vllm_arguments
    )
    service = plan_service(request, machine, os.environ)
    findings = examine(spec.hardware, service.wiring.cards, machine, spec.serve.user, catalog)
    if blockers(findings) and not arguments.print:
        raise refusal(device.name, findings)
    notes = [str(finding) for finding in findings if finding.status != "ok" and arguments.print != "k8s"]
    for note in [*notes, *_cautions(service, arguments.print)]:
        terminal.note(f"note: {note}")
    if arguments.print:
        print(_FORMS[arguments.print](service), end="")
        return 0
    client = connect()
    found = _image(client, request, arguments, site, terminal)
    request = replace(request, model=downloaded(model, spec.serve.user, terminal))
    service = plan_service(request, machine, os.environ)
    print(printable(_instructions(service, start(client, service, found, arguments.timeout, terminal))))
    return 0


def _cautions(service: Service, form: str | None) -> list[str]:
    cautions = [service.request.model.caution] if service.request.model.caution else []
    if form and service.secrets:
        names = " and ".join(service.secrets)
        place = f"Put it in the Secret {service.name}" if form == "k8s" else "Export it before you run this"
        cautions.append(f"The value for {names} is not printed. {place}.")
    if form and service.request.model.hub == "modelscope":
        cautions.append('The image must hold ModelScope\'s client: add "modelscope" to python.packages.')
    if form == "k8s" and service.request.model.mounts:
        cautions.append("The model is a hostPath: every node that may run the pod needs it at that path.")
    if form == "k8s" and service.config_mount:
        cautions.append(
            "The --config file is a hostPath: every node that may run the pod needs it at that path."
        )
    if form != "k8s" and service.is_public and not service.has_key:
        cautions.append(f"Anyone who reaches {service.published} can use the server. Set VLLM_API_KEY.")
    return cautions


def _image(
    client: docker.DockerClient,
    request: Request,
    arguments: argparse.Namespace,
    site: Site,
    terminal: Terminal,
) -> Image:
    device, platform = request.device, engine_platform(client)
    image = local_image(client, request.image, site)
    if not image and not arguments.image:
        words = [word for folder in arguments.images for word in ("--images", str(folder))]
        words += ["--device", device.name, *["--rehearse"] * device.rehearsal]
        raise UnavailableError(
            f"{request.image} is not on this engine.",
            f"Build it with `{program_name()} {shlex.join(words)}`, or name another with --image.",
        )
    image = image or pull_image(client, request.image, platform, site, terminal)
    if image.platform != platform:
        raise UnavailableError(
            f"{request.image} is for {image.platform}, but this engine runs {platform}.",
            f"Build it with --platform {platform}.",
        )
    manifest = read_manifest(client, image)
    built_for, wanted = manifest.spec.hardware.name, device.spec.hardware.name
    if built_for != wanted:
        raise UsageError(
            f"{request.image} computes on {built_for or 'the CPU'}, but {device.name} on {wanted or 'the CPU'}.",
            f"Serve it with --device {manifest.device}{' --rehearse' * manifest.rehearsal}.",
        )
    return image


def _instructions(service: Service, running: Running) -> str:
    body = json.dumps({"model": running.model, "messages": [{"role": "user", "content": "Hello"}]})
    key = ' -H "Authorization: Bearer $VLLM_API_KEY"' if service.has_key else ""
    address = shlex.quote(f"{service.url}/v1/chat/completions")
    return "\n".join(
        [
            f"{running.model} is ready at {service.url}/v1",
            f"  Ask it   curl {address} -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}",
            f"  Its log  docker logs --follow {running.container}",
            f"  Stop it  docker stop {running.container} && docker rm {running.container}",
        ]
    )
