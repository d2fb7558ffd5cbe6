"""The names under which a server and its caches are known to an engine or a cluster."""

import re

MODELS_FOLDER = "/home/kiln/.cache/huggingface"
COMPILE_CACHE_FOLDER = "/home/kiln/.cache/vllm"
"""The entrypoint puts every compiler's cache in here."""


def service_name(repository: str) -> str:
    """A name that both Compose and Kubernetes accept."""
    name = repository.removeprefix("vllm-")
    return re.sub(r"[^a-z0-9]+", "-", name)[:50].rstrip("-")


def models_volume(user: str) -> str:
    return f"kiln-models-{_uid(user)}"


def compile_cache_volume(repository: str, user: str) -> str:
    return f"{service_name(repository)}-cache-{_uid(user)}"


def _uid(user: str) -> str:
    """A cache that root has filled is closed to other users, so each has its own."""
    return user.partition(":")[0]
