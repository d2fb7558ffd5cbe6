from __future__ import annotations

import argparse
import os
import shlex

import docker

from vllm_kiln.cli import outcomes, registry_access
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.engine.client import connect
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence import ImageEvidence
from vllm_kiln.publishing.archive import export
from vllm_kiln.publishing.fetching import fetch_published
from vllm_kiln.publishing.gate import admitted, redistribution_error
from vllm_kiln.publishing.last_builds import last_built
from vllm_kiln.publishing.published import read_published
from vllm_kiln.registry.references import parse_image
from vllm_kiln.serving.service import one_device
from vllm_kiln.site.settings import activate_site

_Subject = tuple[ImageEvidence, list[ImageEvidence]]
"""The image's evidence, and the records that are attached to it in a registry."""


def run(arguments: argparse.Namespace) -> int:
    target = arguments.out.expanduser()
    if target.exists() and not target.is_file():
        raise UsageError(
            f"--out {target} is not a regular file.", "Give a name that ends in .tar or .tar.gz."
        )
    client, terminal = connect(), Terminal()
    claim, attached = (_published if arguments.image else _built)(client, arguments, terminal)
    proved = admitted(client, claim, redistributes=arguments.allow_redistribution, attached=attached)
    name, file = export(client, proved, target, terminal), shlex.quote(str(target.name))
    rows = {
        "Archive": f"{target}, {os.path.getsize(target) / 1e9:.2f} GB",
        "Use it": f"docker load --input {file} && tar -xf {file} run.sh && ./run.sh MODEL_FOLDER",
    }
    print(outcomes.published_summary("exported", proved.evidence.model_copy(update={"image": name}), rows))
    return 0


def _built(client: docker.DockerClient, arguments: argparse.Namespace, terminal: Terminal) -> _Subject:
    device = one_device(Catalog(arguments.images), arguments.device)
    if not device.spec.publish.redistributable and not arguments.allow_redistribution:
        raise redistribution_error(device.name)
    return last_built(client, device, activate_site(), terminal), []


def _published(client: docker.DockerClient, arguments: argparse.Namespace, terminal: Terminal) -> _Subject:
    reference, site = parse_image(arguments.image), activate_site()
    repository = registry_access.open_repository(reference, arguments, site)
    manifest, image = fetch_published(client, repository, reference, site, terminal)
    published, here = read_published(repository, manifest), {"id": image.id, "image": image.reference}
    attached = [record.model_copy(update=here) for record in published.trusted.values()]
    return published.evidence.model_copy(update=here), attached
