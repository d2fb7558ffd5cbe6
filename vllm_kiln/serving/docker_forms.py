"""A service as a `docker run` line, and as a Compose file."""

from __future__ import annotations

import csv
import io
import shlex

from vllm_kiln.serving.service import API_KEY, Service
from vllm_kiln.serving.yaml_text import dump, literal, present


def run_command(service: Service) -> str:
    wiring = service.wiring
    variables = [f"{name}={value}" for name, value in {**service.environment, **wiring.environment}.items()]
    repeated = {
        "-p": [f"{service.published}:{service.container_port}"],
        "--device": wiring.nodes,
        "--gpus": [_fields(f"device={','.join(wiring.gpus)}")] if wiring.gpus else [],
        "--group-add": wiring.groups,
        "--shm-size": [wiring.shared_memory] if wiring.shared_memory else [],
        "--ulimit": ["memlock=-1:-1"] if wiring.locks_memory else [],
        "--mount": [
            _fields("type=bind", f"source={source}", f"target={target}", "readonly")
            for target, source in _binds(service).items()
        ],
        "-v": [f"{volume}:{target}" for target, volume in service.volumes.items()],
        "-e": [*variables, *service.passed_names],
    }
    words = [
        "docker",
        "run",
        "--rm",
        *["--privileged"] * wiring.privileged,
        *["--ipc=host"] * wiring.host_ipc,
    ]
    words += [word for flag, values in repeated.items() for value in values for word in (flag, value)]
    return shlex.join([*words, service.request.image, *service.arguments]) + "\n"


def compose_file(service: Service) -> str:
    wiring = service.wiring
    variables = {
        name: literal(value) for name, value in {**service.environment, **wiring.environment}.items()
    }
    # Without the key, the server would start and be open to all.
    required = {API_KEY: f"${{{API_KEY}:?export the API key}}"} if service.needs_key else {}
    binds = [
        {"type": "bind", "source": literal(source), "target": literal(target), "read_only": True}
        for target, source in _binds(service).items()
    ]
    gpus = [{"driver": "nvidia", "device_ids": list(wiring.gpus), "capabilities": ["gpu"]}]
    container = {
        "image": service.request.image,
        "command": list(map(literal, service.arguments)),
        "restart": "unless-stopped",
        "ports": [f"{service.published}:{service.container_port}"],
        "environment": {**variables, **dict.fromkeys(service.passed_names), **required},
        "volumes": [*binds, *(f"{volume}:{target}" for target, volume in service.volumes.items())],
        "devices": [literal(f"{node}:{node}") for node in wiring.nodes],
        "deploy": wiring.gpus and {"resources": {"reservations": {"devices": gpus}}},
        "group_add": list(map(literal, wiring.groups)),
        "shm_size": wiring.shared_memory,
        "ipc": wiring.host_ipc and "host",
        "privileged": wiring.privileged,
        "ulimits": wiring.locks_memory and {"memlock": {"soft": -1, "hard": -1}},
    }
    volumes = {volume: {"name": volume} for volume in service.volumes.values()}
    return dump({"services": {service.name: present(container)}, "volumes": volumes})


def _binds(service: Service) -> dict[str, object]:
    return {**{path: path for path in service.wiring.mounts}, **service.mounts}


def _fields(*fields: str) -> str:
    """Docker reads the values of --mount and --gpus as a line of CSV."""
    line = io.StringIO()
    csv.writer(line).writerow(fields)
    return line.getvalue().removesuffix("\r\n")
