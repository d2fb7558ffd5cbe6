"""Finds, before vLLM is imported, what would stop it much later. Only a certain failure is refused."""

from __future__ import annotations

import os
import re
import shutil
import socket
from collections.abc import Iterator
from contextlib import suppress

from .. import portable
from ..model_check import is_gguf, model_fault
from ..runtime import guards
from . import DeclinedError, StartError, UsageError
from .launch import MIB, Launch

SHARED_MEMORY = "/dev/shm"
ZONES = "/usr/share/zoneinfo"
# Each queue between workers is ten chunks of 24 MiB. Older releases do not check, and crash once one fills.
_QUEUE_BYTES = 240 * MIB
_CHECKS_ITS_QUEUES = (0, 32)
_FILE_FLAGS = ("chat-template", "ssl-certfile", "ssl-keyfile", "tokenizer")


def check(launch: Launch) -> None:
    """Refuse the launch, or correct it and add to its notes."""
    _check_model(launch)
    launch.notes += _check_shared_memory(launch)
    launch.notes += _check_files(launch)
    launch.notes += _drop_service_links(launch)
    launch.notes += _fall_back_to_ipv4(launch)
    launch.notes += _check_time_zone(launch)


def _check_model(launch: Launch) -> None:
    model = launch.command.model
    environment = launch.environment
    if not model or environment.get("VLLM_MODEL_REDIRECT_PATH"):
        return
    if re.match(r"(vllm|serve)\s|\S+\s+-", model) and not os.path.lexists(model):
        raise UsageError(
            f"{model.split()[0]} and what follows it are one argument, with spaces inside. "
            'Split them into separate arguments, as in ["MODEL", "--max-model-len", "512"].'
        )
    is_portable = environment.get(portable.SWITCH) == "1"
    if fault := model_fault(model, launch.command, portable=is_portable):
        kind = DeclinedError if is_portable and is_gguf(model) else UsageError
        raise kind(f"The model cannot be loaded. {fault.problem} {fault.remedy}")


def _check_shared_memory(launch: Launch) -> Iterator[str]:
    command = launch.command
    if command.workers_per_replica == 1 or not os.path.isdir(SHARED_MEMORY):
        return
    free = shutil.disk_usage(SHARED_MEMORY).free
    if free >= _QUEUE_BYTES:
        return
    problem = (
        f"{command.workers_per_replica} workers need more shared memory than the {free // MIB} MiB of space in "
        f"{SHARED_MEMORY}. Add --shm-size 4g to docker run, or in Kubernetes mount an emptyDir with "
        "`medium: Memory` there."
    )
    executor = command.value("distributed-executor-backend")
    has_queues = executor in (None, "mp") and not command.loads_elsewhere and not command.has("nnodes")
    # A vendor's platform may drive several cards from one process.
    is_vllms_own = launch.environment.get(portable.SWITCH) == "1" or not guards.vendor_platforms()
    if has_queues and is_vllms_own and launch.release >= _CHECKS_ITS_QUEUES:
        raise StartError(problem)
    yield f"WARNING: {problem}"


def _check_files(launch: Launch) -> Iterator[str]:
    for name in _FILE_FLAGS:
        path = launch.command.value(name) or ""
        if re.fullmatch(r"/[^{\n]*", path) and not os.access(path, os.R_OK):
            yield f"WARNING: --{name} names {path}, which is not mounted, or closed to user {os.getuid()}."


def _drop_service_links(launch: Launch) -> Iterator[str]:
    for name, value in list(launch.environment.items()):
        if re.fullmatch(r"VLLM_(\w+_)?PORT", name) and value.startswith(("tcp://", "udp://", "sctp://")):
            del launch.environment[name]
            yield f"Ignoring {name}={value}: Kubernetes sets it for a Service, but vLLM would expect a number."


def _fall_back_to_ipv4(launch: Launch) -> Iterator[str]:
    if launch.command.value("host") != "::":
        return
    with suppress(OSError), socket.socket(socket.AF_INET6):
        return
    launch.command = launch.command.overridden("host", "0.0.0.0")
    yield "This kernel has no IPv6, so the server listens on 0.0.0.0 in place of ::."


def _check_time_zone(launch: Launch) -> Iterator[str]:
    zone = launch.environment.get("TZ", "").removeprefix(":")
    # The C library needs no file for UTC, or for a rule such as JST-9.
    if zone in ("", "UTC", "GMT", "Etc/UTC") or re.match(r"([A-Za-z]{3,}|<.*>)[+-]?\d", zone):
        return
    zones = launch.environment.get("TZDIR") or ZONES
    if not os.path.isfile(os.path.join(zones, zone)):
        launch.environment["TZ"] = "UTC"
        remedy = "Check its spelling" if os.path.isdir(zones) else 'Add "tzdata" to system.packages'
        yield f"WARNING: TZ={zone} is not in {zones}, so times are in UTC. {remedy}."
