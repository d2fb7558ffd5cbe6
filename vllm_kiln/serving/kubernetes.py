"""A service as Kubernetes manifests."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.plugin import serve_flags
from vllm_kiln._util.user_files import read_text
from vllm_kiln._util.yaml_text import dump, literal, present
from vllm_kiln.devices.secrets import secrets_in_config, secrets_in_script
from vllm_kiln.devices.variables import expanded, parse
from vllm_kiln.errors import UsageError
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.host.volumes import COMPILE_CACHE_FOLDER
from vllm_kiln.serving.pinning import PinnedImage
from vllm_kiln.serving.service import API_KEY, Service

_PROBE_SECONDS = 10
_START_SECONDS = 1800
# A flag or a variable may have $(NAME) for one of these. The cluster then fills it in.
_POD_FIELDS = {
    "POD_IP": "status.podIP",
    "POD_NAME": "metadata.name",
    "POD_NAMESPACE": "metadata.namespace",
    "NODE_NAME": "spec.nodeName",
    "HOST_IP": "status.hostIP",
}
_REFERENCE = re.compile(r"\$\((\w+)\)")
_POD_REFERENCE = re.compile(rf"\$\(({'|'.join(_POD_FIELDS)})\)")
# Any other file, such as a key for TLS, is never printed.
_PRINTED_FILES = (".jinja", ".jinja2", ".j2", ".json", ".py", ".tmpl", ".txt", ".yaml", ".yml")
_CONFIG_MAP_BYTES = 200_000  # `kubectl apply` repeats the whole object in an annotation of up to 256 KiB.


@dataclass(frozen=True)
class Workload:
    """A service with all that only a cluster needs to know."""

    service: Service
    image: PinnedImage
    namespace: str
    replicas: int
    memory: str
    cpus: float
    cache_size: str
    """With none, the compile caches last only as long as the pod."""
    groups: Sequence[int]

    def manifests(self) -> str:
        documents = [self._deployment(), self._service()]
        if self.cache_size:
            documents.append(self._claim())
        if self._config_map:
            data = {_key_of(target): text for target, text in self._config_map.items()}
            documents.append(
                {"apiVersion": "v1", "kind": "ConfigMap", "metadata": self._metadata, "data": data}
            )
        return dump(*documents)

    def cautions(self) -> Iterator[str]:
        service = self.service
        if self.image.caution:
            yield self.image.caution
        on_nodes = ["the model"] if service.request.model.mounts else []
        on_nodes += [str(file) for target, file in service.files.items() if target not in self._config_map]
        for what in on_nodes:
            yield f"A hostPath gives {what}: every node needs it at that path, and the restricted profile refuses it."
        if service.needs_key:
            where = f" --namespace {self.namespace}" if self.namespace else ""
            yield (
                f'The pod starts only with an API key: printf %s "${API_KEY}" | '
                f"kubectl create secret generic {service.name}{where} --from-file={API_KEY}=/dev/stdin"
            )
        if self.cache_size:
            access = "serves one node" if self.replicas <= 1 else "must offer ReadWriteMany"
            yield (
                f"A claim of {self.cache_size} keeps the compile caches. It needs a default StorageClass, "
                f"and {access}. To do without it, add --cache-size 0."
            )
        if self._hardware.nodes and service.wiring.cards and self._uid and not self.groups:
            yield (
                f"The pod runs as user {self._uid}, who may not be allowed to open {self._hardware.nodes[0]}. "
                "Give --group with the number of the group that owns it on the nodes, such as `render`."
            )
        for name in sorted(set(_REFERENCE.findall(" ".join(service.arguments))) - _POD_FIELDS.keys()):
            yield f"$({name}) stays text. The cluster fills in only {', '.join(_POD_FIELDS)}."

    @property
    def _hardware(self) -> Hardware:
        return self.service.request.device.spec.hardware

    @property
    def _uid(self) -> int:
        return int(self.service.request.device.spec.serve.user.partition(":")[0])

    @property
    def _labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": self.service.name}

    @property
    def _metadata(self) -> dict[str, Any]:
        return present({"name": self.service.name, "namespace": self.namespace, "labels": self._labels})

    @property
    def _wants_ipv6(self) -> bool:
        return ":" in self.service.request.host

    @cached_property
    def _config_map(self) -> dict[str, str]:
        """The text of the small files that the flags name, by their paths in the pod."""
        texts = {}
        room = _CONFIG_MAP_BYTES
        for target, file in self.service.files.items():
            if _may_be_printed(file, room):
                texts[target] = read_text(file)
                room -= file.stat().st_size
        return texts

    def _deployment(self) -> dict[str, Any]:
        # A pod beyond the replicas would wait for cards that the old ones still use.
        one_at_a_time = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
        pod_metadata: dict[str, Any] = {"labels": self._labels}
        if self._config_map:  # A pod restarts only if its template changes.
            pod_metadata["annotations"] = {"vllm-kiln.io/files": value_sha256(self._config_map)[:16]}
        spec = {
            "replicas": self.replicas,
            "strategy": one_at_a_time if self.replicas > 1 else {"type": "Recreate"},
            "selector": {"matchLabels": self._labels},
            "template": {"metadata": pod_metadata, "spec": self._pod()},
        }
        return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": self._metadata, "spec": spec}

    def _service(self) -> dict[str, Any]:
        ports = [{"name": "api", "port": self.service.request.port, "targetPort": "api"}]
        spec: dict[str, Any] = {"selector": self._labels, "ports": ports}
        if self._wants_ipv6:
            spec["ipFamilyPolicy"] = "PreferDualStack"
        return {"apiVersion": "v1", "kind": "Service", "metadata": self._metadata, "spec": spec}

    def _claim(self) -> dict[str, Any]:
        access = "ReadWriteMany" if self.replicas > 1 else "ReadWriteOnce"
        spec = {"accessModes": [access], "resources": {"requests": {"storage": self.cache_size}}}
        return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": self._metadata, "spec": spec}

    def _pod(self) -> dict[str, Any]:
        sources = self._volumes().values()
        return {
            # The variables that name a namespace's Services can collide with vLLM's own, such as VLLM_PORT.
            "enableServiceLinks": False,
            "automountServiceAccountToken": False,
            **present({"hostIPC": self.service.wiring.host_ipc}),
            **present({"schedulerName": self._hardware.kubernetes_scheduler}),
            "securityContext": self._pod_security(),
            "containers": [present(self._container())],
            "volumes": [{"name": f"volume-{index}", **source} for index, source in enumerate(sources)],
        }

    def _container(self) -> dict[str, Any]:
        probe = {
            "httpGet": {"path": "/health", "port": "api", "scheme": self.service.scheme.upper()},
            "periodSeconds": _PROBE_SECONDS,
            "timeoutSeconds": 5,
        }
        mounts = []
        for index, (target, source) in enumerate(self._volumes().items()):
            mount = {"name": f"volume-{index}", "mountPath": target, "readOnly": "hostPath" in source}
            if "configMap" in source:
                mount["subPath"] = _key_of(target)
            mounts.append(present(mount))
        return {
            "name": "vllm",
            "image": self.image.reference,
            "imagePullPolicy": "Always" if self.image.may_move else "IfNotPresent",
            "args": list(map(_with_pod_fields, self._arguments())),
            "env": self._variables(),
            "ports": [{"name": "api", "containerPort": self.service.container_port}],
            "resources": self._resources(),
            "securityContext": self._container_security(),
            "startupProbe": {**probe, "failureThreshold": _START_SECONDS // _PROBE_SECONDS},
            "readinessProbe": probe,
            "livenessProbe": {**probe, "failureThreshold": 6},
            "volumeMounts": mounts,
        }

    def _arguments(self) -> list[str]:
        """The cluster fills in only the pod's own flags, so they repeat those of the image that need it."""
        given = serve_flags.split(self.service.arguments)
        words = list(self.service.arguments)
        for option in serve_flags.split(self.service.request.device.spec.serve.args).options:
            if _POD_REFERENCE.search(" ".join(option.words)) and not given.has(option.name):
                words += option.words
        # No engine forwards a port to a pod, so the server itself must listen on IPv6.
        return [*words, "--host", "::"] if self._wants_ipv6 else words

    def _variables(self) -> list[dict[str, Any]]:
        service = self.service
        values = {}
        for name, value in service.request.device.spec.env.items():
            is_whole = all(isinstance(part, str) for part in parse(value))
            if is_whole and _POD_REFERENCE.search(value):
                values[name] = expanded(value, {})
        used = _POD_REFERENCE.findall(" ".join([*self._arguments(), *values.values()]))
        variables: list[dict[str, Any]] = [
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": _POD_FIELDS[name]}}}
            for name in sorted(set(used))
        ]
        for name, value in {**values, **service.environment}.items():
            if name not in used:
                variables.append({"name": name, "value": _with_pod_fields(value)})
        for name in service.passed_names:
            optional = not (name == API_KEY and service.needs_key)
            reference = {"name": service.name, "key": name, "optional": optional}
            variables.append({"name": name, "valueFrom": {"secretKeyRef": reference}})
        return variables

    def _pod_security(self) -> dict[str, Any]:
        security = present(
            {"seccompProfile": {"type": "RuntimeDefault"}, "supplementalGroups": list(self.groups)}
        )
        if self.cache_size:
            # A new volume belongs to root. The policy spares later starts a walk through all of its files.
            uid, _, gid = self.service.request.device.spec.serve.user.partition(":")
            security |= {"fsGroup": int(gid or uid), "fsGroupChangePolicy": "OnRootMismatch"}
        return security

    def _container_security(self) -> dict[str, Any]:
        """As the restricted pod security profile asks, where the device allows."""
        wiring = self.service.wiring
        # With privileges a pod would see every card of its node, and not only those that the device plugin gives it.
        if wiring.privileged and not wiring.cards:
            return {"privileged": True}
        is_root = self._uid == 0
        # Root needs its usual capabilities to open a vendor's files.
        dropped = [] if is_root else ["ALL"]
        capabilities = present({"drop": dropped, "add": list(wiring.capabilities)})
        return {
            "allowPrivilegeEscalation": False,
            **present({"runAsNonRoot": not is_root, "capabilities": capabilities}),
        }

    def _resources(self) -> dict[str, Any]:
        device = self.service.request.device
        cards = self.service.wiring.cards
        resource = self._hardware.kubernetes_resource
        if cards and not resource:
            raise UsageError(
                f"{device.name} names no Kubernetes resource, so its pod would get no accelerator.",
                f"Set hardware.kubernetes_resource in {device.file} to the name that the device plugin offers.",
            )
        requests = {"cpu": f"{self.cpus:g}", "memory": self.memory}
        # On a CPU the limits size the KV cache and the threads. Without them, both would follow the whole node.
        return {"requests": requests, "limits": {resource: len(cards)} if cards else requests}

    def _volumes(self) -> dict[str, dict[str, Any]]:
        service = self.service
        # What is optional may be on this machine and not on the node. What is in /dev is the device plugin's to give.
        paths = [path for path in self._hardware.mounts if not path.startswith(("?", "/dev/"))]
        volumes: dict[str, dict[str, Any]] = {path: {"hostPath": {"path": path}} for path in paths}
        for target, source in service.mounts.items():
            kind = "File" if source.is_file() else "Directory"
            volumes[target] = {"hostPath": {"path": str(source), "type": kind}}
        volumes |= {target: {"configMap": {"name": service.name}} for target in self._config_map}
        volumes |= {target: {"emptyDir": {}} for target in service.volumes}
        if self.cache_size:
            volumes[COMPILE_CACHE_FOLDER] = {"persistentVolumeClaim": {"claimName": service.name}}
        if size := service.wiring.shared_memory:
            volumes["/dev/shm"] = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{size.upper()}i"}}
        return volumes


def _with_pod_fields(text: str) -> str:
    """Every other dollar sign stays text."""
    pieces = _POD_REFERENCE.split(text)
    return "".join(f"$({piece})" if place % 2 else literal(piece) for place, piece in enumerate(pieces))


def _key_of(target: str) -> str:
    return re.sub(r"[^\w.-]", "-", Path(target).name, flags=re.ASCII)


def _may_be_printed(file: Path, room: int) -> bool:
    if not (file.is_file() and file.suffix in _PRINTED_FILES and file.stat().st_size <= room):
        return False
    has_private_key = b"PRIVATE KEY" in file.read_bytes()
    return not (has_private_key or any(secrets_in_config(file)) or any(secrets_in_script(file)))
