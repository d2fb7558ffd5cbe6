"""A service as a `docker run` or `podman run` line, a Compose file, or a Kubernetes manifests."""

import shlex
from typing import Any

from vllm_kiln._util.yaml_text import dump, literal, present
from vllm_kiln.engine.launch import Access, run_flags
from vllm_kiln.engine.traits import Traits
from vllm_kiln.errors import UsageError
from vllm_kiln.host.volumes import COMPILE_CACHE_FOLDER
from vllm_kiln.serving.service import API_KEY, Service

_PROBE_SECONDS = 10
_START_SECONDS = 1800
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


def kubernetes_manifests(service: Service, memory: str, cpus: float, cache_size: str) -> str:
    """With no `cache_size`, the compile caches last only as long as the pod."""
    labels = {"app.kubernetes.io/name": service.name}
    metadata = {"name": service.name, "labels": labels}
    deployment = {
        "replicas": 1,
        # A rolling update would wait for cards that the old pod still uses.
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": _pod(service, memory, cpus, bool(cache_size))},
    }
    ports = [{"name": "api", "port": service.request.port, "targetPort": "api"}]
    exposure: dict[str, Any] = {"selector": labels, "ports": ports}
    if _wants_ipv6(service):
        exposure["ipFamilyPolicy"] = "PreferDualStack"
    documents = [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": exposure},
    ]
    if cache_size:
        claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": cache_size}}}
        documents.append(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": claim}
        )
    return dump(*documents)


def _wants_ipv6(service: Service) -> bool:
    return ":" in service.request.host


def _pod(service: Service, memory: str, cpus: float, has_claim: bool) -> dict[str, Any]:
    wiring = service.wiring
    volumes = _pod_volumes(service, has_claim)
    probe = {
        "httpGet": {"path": "/health", "port": "api", "scheme": service.scheme.upper()},
        "periodSeconds": _PROBE_SECONDS,
        "timeoutSeconds": 5,
    }
    # No engine forwards a port to a pod, so the server itself must listen on IPv6.
    listening = ["--host", "::"] if _wants_ipv6(service) else []
    container = {
        "name": "vllm",
        "image": service.request.image,
        "imagePullPolicy": "IfNotPresent",
        "args": list(map(literal, [*service.arguments, *listening])),
        "env": _pod_variables(service),
        "ports": [{"name": "api", "containerPort": service.container_port}],
        "resources": _pod_resources(service, memory, cpus),
        "securityContext": _container_security(service),
        "startupProbe": {**probe, "failureThreshold": _START_SECONDS // _PROBE_SECONDS},
        "readinessProbe": probe,
        "livenessProbe": {**probe, "failureThreshold": 6},
        "volumeMounts": [
            present({"name": f"volume-{index}", "mountPath": target, "readOnly": "hostPath" in source})
            for index, (target, source) in enumerate(volumes.items())
        ],
    }
    scheduler = service.request.device.spec.hardware.kubernetes_scheduler
    return {
        # The variables that name a namespace's Services can collide with vLLM's own, such as VLLM_PORT.
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        **present({"hostIPC": wiring.host_ipc, "schedulerName": scheduler}),
        "securityContext": _pod_security(service, has_claim),
        "containers": [present(container)],
        "volumes": [{"name": f"volume-{index}", **source} for index, source in enumerate(volumes.values())],
    }


def _pod_security(service: Service, has_claim: bool) -> dict[str, Any]:
    groups = [int(group) for group in service.wiring.groups if group.isdecimal()]
    security = present({"seccompProfile": {"type": "RuntimeDefault"}, "supplementalGroups": groups})
    if has_claim:
        # A new volume belongs to root. The policy spares later starts a walk through all of its files.
        uid, _, gid = service.request.device.spec.serve.user.partition(":")
        security |= {"fsGroup": int(gid or uid), "fsGroupChangePolicy": "OnRootMismatch"}
    return security


def _container_security(service: Service) -> dict[str, Any]:
    """As the restricted pod security profile asks, where the device allows."""
    if service.wiring.privileged:
        return {"privileged": True}
    uid = int(service.request.device.spec.serve.user.partition(":")[0])
    is_root = uid == 0
    # Root needs its usual capabilities to open a vendor's files.
    dropped = [] if is_root else ["ALL"]
    capabilities = present({"drop": dropped, "add": list(service.wiring.capabilities)})
    return {
        "allowPrivilegeEscalation": False,
        **present({"runAsNonRoot": not is_root, "capabilities": capabilities}),
    }


def _pod_variables(service: Service) -> list[dict[str, Any]]:
    variables: list[dict[str, Any]] = [
        {"name": name, "value": literal(value)} for name, value in service.environment.items()
    ]
    for name in service.passed_names:
        optional = not (name == API_KEY and service.needs_key)
        reference = {"name": service.name, "key": name, "optional": optional}
        variables.append({"name": name, "valueFrom": {"secretKeyRef": reference}})
    return variables


def _pod_resources(service: Service, memory: str, cpus: float) -> dict[str, Any]:
    device = service.request.device
    cards = service.wiring.cards
    resource = device.spec.hardware.kubernetes_resource
    if cards and not resource:
        raise UsageError(
            f"{device.name} names no Kubernetes resource, so its pod would get no card.",
            f"Set hardware.kubernetes_resource in {device.file} to the name that the device plugin offers.",
        )
    requests = {"cpu": f"{cpus:g}", "memory": memory}
    # On a CPU the limits size the KV cache and the threads. Without them, both would follow the whole node.
    return {"requests": requests, "limits": {resource: len(cards)} if cards else requests}


def _pod_volumes(service: Service, has_claim: bool) -> dict[str, dict[str, Any]]:
    # What is optional may be on this machine and not on the node.
    paths = [path for path in service.request.device.spec.hardware.mounts if not path.startswith("?")]
    volumes: dict[str, dict[str, Any]] = {path: {"hostPath": {"path": path}} for path in paths}
    for target, source in service.mounts.items():
        kind = "File" if source.is_file() else "Directory"
        volumes[target] = {"hostPath": {"path": str(source), "type": kind}}
    volumes |= {target: {"emptyDir": {}} for target in service.volumes}
    if has_claim:
        volumes[COMPILE_CACHE_FOLDER] = {"persistentVolumeClaim": {"claimName": service.name}}
    if size := service.wiring.shared_memory:
        volumes["/dev/shm"] = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{size.upper()}i"}}
    return volumes
