"""The two ways to run a Dockerfile: BuildKit through a Docker CLI, and the engine's classic builder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, Protocol

import docker

from vllm_kiln.engine.client import ENGINE_ERRORS
from vllm_kiln.errors import UnavailableError
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.processes import run_captured, run_streaming
from vllm_kiln.progress import StepLog

# Older engines have BuildKit too, but its `RUN --mount` needs a front end that must be pulled.
_FIRST_WITH_MOUNTS = (20, 10)
_FIRST_NEEDING_BUILDX = (23, 0)


@dataclass(frozen=True)
class BuildJob:
    context: IO[bytes]
    """A tar stream with a Dockerfile in it."""
    tag: str
    platform: str
    network: str
    labels: Mapping[str, str]
    no_cache: bool
    proxies: Mapping[str, str] = field(default_factory=dict)
    secret: bytes = b""
    """For a builder with mounts, which offers it as `site`."""


class Builder(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def has_mounts(self) -> bool: ...

    def build(self, job: BuildJob, log: StepLog) -> bool:
        """Return whether the build succeeded. The tag is set only if it did."""


@dataclass(frozen=True)
class BuildKit:
    command: tuple[str, ...]
    name: str = "BuildKit"
    has_mounts: bool = True

    def build(self, job: BuildJob, log: StepLog) -> bool:
        options = [
            "--progress=plain",
            f"--tag={job.tag}",
            f"--platform={job.platform}",
            f"--network={job.network}",
        ]
        options += [f"--label={name}={value}" for name, value in job.labels.items()]
        options += ["--no-cache"] if job.no_cache else []
        environment = {**os.environ, "DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
        environment.pop("BUILDX_BUILDER", None)  # Another builder could not see the layers beneath.
        # By name only, so that `ps` shows no proxy's password.
        options += [f"--build-arg={name}" for name in job.proxies]
        environment.update(job.proxies)
        with scratch_folder() as folder:
            (folder / "site").write_bytes(job.secret)
            options += [f"--secret=id=site,src={folder / 'site'}"] if job.secret else []
            command = [*self.command, *options, "-"]
            return run_streaming(command, log.write, stdin=job.context, environment=environment) == 0


@dataclass(frozen=True)
class ClassicBuilder:
    client: docker.DockerClient
    name: str = "the classic builder"
    has_mounts: bool = False

    def build(self, job: BuildJob, log: StepLog) -> bool:
        made: list[str] = []
        succeeded = False
        api: Any = self.client.api
        # The SDK would ask every credential helper, and fail on a broken one. These builds pull nothing.
        api._set_auth_headers = lambda headers: None
        try:
            # Its cache stays off: layers are reused by their tags, and no two builds then share a leftover.
            for event in api.build(
                fileobj=job.context,
                custom_context=True,
                tag=job.tag,
                labels=dict(job.labels),
                network_mode=job.network,
                buildargs=dict(job.proxies),
                nocache=True,
                forcerm=True,
                rm=True,
                decode=True,
            ):
                output = event.get("stream") or (f"{event['error']}\n" if "error" in event else "")
                log.write(re.sub(r"\x1b\[[0-9;]*m", "", output))
                made += re.findall(r"^ ---> ([0-9a-f]{12})$", output, re.MULTILINE)
                succeeded = succeeded or output.startswith("Successfully built")
        finally:
            self._remove_leftovers(made)
        return succeeded

    def _remove_leftovers(self, made: list[str]) -> None:
        """Thrown-away stages stay as unnamed images, each as large as its downloads."""
        with suppress(*ENGINE_ERRORS):
            for image_id in self.client.api.images(quiet=True, filters={"dangling": True}):
                if str(image_id).removeprefix("sha256:")[:12] in made:
                    self.client.api.remove_image(image_id)


def choose_builder(client: docker.DockerClient, wanted: str) -> Builder:
    if wanted != "classic" and _release(client.version()["Version"]) >= _FIRST_WITH_MOUNTS:
        for command in _buildkit_commands():
            return BuildKit(command)
    if wanted == "buildkit":
        raise UnavailableError(
            "BuildKit needs Docker 20.10 or newer, and a `docker` command that offers it.",
            "Install the docker-buildx plugin, or use --engine classic, which builds the same image.",
        )
    return ClassicBuilder(client)


def _buildkit_commands() -> Iterator[tuple[str, ...]]:
    for program in programs_on_path("docker"):
        exit_code, version = run_captured([program, "--version"])
        if exit_code or not version.startswith("Docker"):
            continue
        has_buildx = run_captured([program, "buildx", "version"])[0] == 0
        if has_buildx or _FIRST_WITH_MOUNTS <= _release(version) < _FIRST_NEEDING_BUILDX:
            yield program, "build"


def programs_on_path(name: str) -> list[str]:
    candidates = (os.path.join(folder, name) for folder in os.get_exec_path())
    return list(
        dict.fromkeys(path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK))
    )


def _release(text: str) -> tuple[int, ...]:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else ()
