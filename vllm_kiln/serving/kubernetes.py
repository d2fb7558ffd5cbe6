"""A service as a Kubernetes Deployment and Service. The vendor's device plugin picks the cards and nodes."""

from __future__ import annotations

from typing import Any

from vllm_kiln.errors import UsageError
from vllm_kiln.serving.service import API_KEY, Service
from vllm_kiln.serving.yaml_text import dump, literal, present

_PROBE_SECONDS = 10
_START_SECONDS = 1800


def manifests(service: Service) -> str:
    labels = {"app.kubernetes.io/name": service.name}
    metadata = {"name": service.name, "labels": labels}
    deployment = {
        "replicas": 1,
        # A rolling update would wait for cards that the old pod still holds.
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": _pod(service)},
    }
    ports = [{"name": "api", "port": service.request.port, "targetPort": "api"}]
    families = _wants_ipv6(service) and "PreferDualStack"
    return dump(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": metadata,
            "spec": present({"selector": labels, "ports": ports, "ipFamilyPolicy": families}),
        },
    )


def _wants_ipv6(service: Service) -> bool:
    return ":" in service.request.host


def _pod(service: Service) -> dict[str, Any]:
    wiring, volumes = service.wiring, _volumes(service)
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
        "env": _variables(service),
        "ports": [{"name": "api", "containerPort": service.container_port}],
        "resources": _resources(service),
        "securityContext": {"privileged": True} if wiring.privileged else {"allowPrivilegeEscalation": False},
        "startupProbe": {**probe, "failureThreshold": _START_SECONDS // _PROBE_SECONDS},
        "readinessProbe": probe,
        "livenessProbe": {**probe, "failureThreshold": 6},
        "volumeMounts": [
            present({"name": f"volume-{index}", "mountPath": target, "readOnly": "hostPath" in source})
            for index, (target, source) in enumerate(volumes.items())
        ],
    }
    groups = [int(group) for group in wiring.groups if group.isdecimal()]
    return {
        # The variables that name a namespace's Services can collide with vLLM's own, such as VLLM_PORT.
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        **present({"hostIPC": wiring.host_ipc, "securityContext": present({"supplementalGroups": groups})}),
        "containers": [present(container)],
        "volumes": [{"name": f"volume-{index}", **source} for index, source in enumerate(volumes.values())],
    }


def _variables(service: Service) -> list[dict[str, Any]]:
    variables: list[dict[str, Any]] = [
        {"name": name, "value": literal(value)} for name, value in service.environment.items()
    ]
    for name in service.passed_names:
        optional = not (name == API_KEY and service.needs_key)
        reference = {"name": service.name, "key": name, "optional": optional}
        variables.append({"name": name, "valueFrom": {"secretKeyRef": reference}})
    return variables


def _resources(service: Service) -> dict[str, Any]:
    device, cards = service.request.device, service.wiring.cards
    resource = device.spec.hardware.kubernetes_resource
    if cards and not resource:
        raise UsageError(
            f"{device.name} names no Kubernetes resource, so its pod would get no card.",
            f"Set hardware.kubernetes_resource in {device.file} to the name that the device plugin offers.",
        )
    return {"limits": {resource: len(cards)}} if cards else {}


def _volumes(service: Service) -> dict[str, dict[str, Any]]:
    # What is optional may be on this machine and not on the node.
    paths = [path for path in service.request.device.spec.hardware.mounts if not path.startswith("?")]
    volumes: dict[str, dict[str, Any]] = {path: {"hostPath": {"path": path}} for path in paths}
    for target, source in service.mounts.items():
        kind = "File" if source.is_file() else "Directory"
        volumes[target] = {"hostPath": {"path": str(source), "type": kind}}
    volumes |= {target: {"emptyDir": {}} for target in service.volumes}
    if size := service.wiring.shared_memory:
        volumes["/dev/shm"] = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{size.upper()}i"}}
    return volumes
