"""A service as a `docker run` or `podman run` line, or a Compose file."""

import shlex

from vllm_kiln._util.yaml_text import dump, literal, present
from vllm_kiln.engine.launch import Access, run_flags
from vllm_kiln.engine.traits import Traits
from vllm_kiln.serving.service import API_KEY, Service

# A shell and Compose both stop at this if the variable is empty or not set.
_KEY_OR_STOP = f"${{{API_KEY}:?export the API key}}"


def run_command(service: Service, traits: Traits) -> str:
    variables = {**service.environment, **service.wiring.environment}
    words = ["podman" if traits.is_podman else "docker", "run", "--rm"]
    words += ["-p", f"{service.published}:{service.container_port}", *run_flags(service.launch, traits)]
    for name, value in variables.items():
        words += ["-e", f"{name}={value}"]
    for name in service.passed_names:
        words += ["-e", name]
    line = shlex.join([*words, service.request.image, *service.arguments]) + "\n"
    if service.needs_key and service.request.must_be_closed:
        # The entrypoint of an older image would start without the key.
        return f'{API_KEY}="{_KEY_OR_STOP}" {line}'
    return line


def compose_file(service: Service, traits: Traits) -> str:
    wiring = service.wiring
    access = Access.of(service.launch, traits)
    variables = {
        name: literal(value) for name, value in {**service.environment, **wiring.environment}.items()
    }
    # Without the key, the server would start and be open to all.
    required = {API_KEY: _KEY_OR_STOP} if service.needs_key else {}
    binds = [
        {"type": "bind", "source": literal(source), "target": literal(target), "read_only": True}
        for target, source in access.binds.items()
    ]
    named = (f"{volume}:{target}" for target, volume in service.volumes.items())
    gpus = [{"driver": "nvidia", "device_ids": list(wiring.gpus), "capabilities": ["gpu"]}]
    container = {
        "image": service.request.image,
        "command": list(map(literal, service.arguments)),
        "restart": "unless-stopped",
        "ports": [f"{service.published}:{service.container_port}"],
        "environment": {**variables, **dict.fromkeys(service.passed_names), **required},
        "volumes": [*binds, *map(literal, access.relabelled), *named],
        "security_opt": ["label=disable"] if access.is_unconfined else None,
        "devices": [literal(f"{node}:{node}") for node in wiring.nodes],
        "deploy": {"resources": {"reservations": {"devices": gpus}}} if wiring.gpus else None,
        "group_add": list(map(literal, wiring.groups)),
        "shm_size": wiring.shared_memory,
        "ipc": "host" if wiring.host_ipc else None,
        "privileged": wiring.privileged,
        "runtime": wiring.runtime,
        "cap_add": list(wiring.capabilities),
        "ulimits": {"memlock": {"soft": -1, "hard": -1}} if wiring.locks_memory else None,
    }
    volumes = {volume: {"name": volume} for volume in service.volumes.values()}
    return dump({"services": {service.name: present(container)}, "volumes": volumes})
