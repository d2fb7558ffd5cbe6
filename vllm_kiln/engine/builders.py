"""The ways to run a Dockerfile: BuildKit through a Docker CLI or buildx, the classic builder, and Podman's."""

import io
import json
import os
import re
import shutil
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

from docker.errors import APIError

from vllm_kiln._util.cache import Log
from vllm_kiln._util.processes import run_streaming
from vllm_kiln.engine.archives import as_oci_layout
from vllm_kiln.engine.client import ENGINE_ERRORS, Engine, Image
from vllm_kiln.engine.traits import release_of
from vllm_kiln.engine.transfers import error_in, registry_digests
from vllm_kiln.errors import UnavailableError, last_lines
from vllm_kiln.site.site import Site

STEP_HEADING = re.compile(
    r"^(?:#\d+ \[[^\]]*\d+/\d+\]|Step \d+/\d+ :|(?:\[\d+/\d+\] )?STEP \d+/\d+:) (.*)$", re.MULTILINE
)
# BuildKit closes a failure with a frame that repeats it; the step's own words come before.
_CLOSING_FRAME = re.compile(r"^(#\d+ ERROR[^\n]*).*", re.MULTILINE | re.DOTALL)
_BOOKKEEPING = re.compile(
    r"^(#\d+ (sha256:|DONE|CACHED)| ---> |Removing intermediate).*|^#\d+ ([\d.]+ )?", re.M
)
# Older engines have BuildKit too, but its `RUN --mount` needs a front end that must be pulled.
_FIRST_WITH_MOUNTS = (20, 10)
_FIRST_NEEDING_BUILDX = (23, 0)
_SENT_PARENT = "kiln-parent"


@dataclass(frozen=True)
class BuildJob:
    context: IO[bytes]
    """A tar stream with a Dockerfile in it."""
    parent: Image | None
    """None for a user's own Dockerfile, which names its parents and relies on the engine's cache."""
    tag: str
    platform: str
    network: str
    labels: Mapping[str, str]
    no_cache: bool
    proxies: Mapping[str, str]
    secrets: Mapping[str, bytes] = field(repr=False)
    """By id, for a builder with mounts."""
    dockerfile: str = "Dockerfile"
    target: str = ""
    arguments: Mapping[str, str] = field(default_factory=dict)
    folder: str = ""
    """For BuildKit, in place of `context`. With a folder, the Dockerfile can be outside the context."""


@dataclass(frozen=True)
class BuildKit:
    engine: Engine
    command: tuple[str, ...]
    name: str = "BuildKit"
    has_mounts: bool = True
    exports_cache: bool = False
    sees_engine: bool = True

    def name_of(self, parent: Image) -> str:
        if self.sees_engine:
            return parent.reference
        names = registry_digests(self.engine, parent) if self.engine.site.settings.may_pull else []
        return names[0] if names else _SENT_PARENT

    def build(self, job: BuildJob, log: Log) -> bool:
        """Return whether the build succeeded. The tag is set only if it did."""
        options = self._options(job)
        site = self.engine.site
        environment = {**site.environment, "DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
        with site.cache.scratch() as folder:
            for name, content in job.secrets.items():
                (folder / f"secret-{name}").write_bytes(content)
                options.append(f"--secret=id={name},src={folder}/secret-{name}")
            command = [*self.command, "--progress=plain", *options, job.folder or "-"]
            return run_streaming(command, log.write, stdin=job.context, environment=environment) == 0

    def _options(self, job: BuildJob) -> list[str]:
        options = [f"--tag={job.tag}", f"--platform={job.platform}", f"--network={job.network}"]
        options += [f"--label={name}={value}" for name, value in job.labels.items()]
        if job.no_cache:
            options.append("--no-cache")
        options.append(f"--file={job.dockerfile}")
        if job.target:
            options.append(f"--target={job.target}")
        options += [f"--build-arg={name}={value}" for name, value in job.arguments.items()]
        # By name only, so that `ps` shows no proxy's password.
        options += [f"--build-arg={name}" for name in job.proxies]
        if job.network == "host" and not self.sees_engine:
            options.append("--allow=network.host")
        if job.parent and self.name_of(job.parent) == _SENT_PARENT:
            options.append(f"--build-context={_SENT_PARENT}={as_oci_layout(self.engine, job.parent)}")
        return options


@dataclass(frozen=True)
class ClassicBuilder:
    engine: Engine
    name: str = "the classic builder"
    has_mounts: bool = False
    exports_cache = False

    def name_of(self, parent: Image) -> str:
        return parent.reference

    def build(self, job: BuildJob, log: Log) -> bool:
        layers: list[str] = []
        succeeded = False
        try:
            for event in send_build(self.engine.api, job.context, self._query(job)):
                output = event.get("stream") or ""
                if not output and error_in(event):
                    output = f"{error_in(event)}\n"
                log.write(re.sub(r"\x1b\[[0-9;]*m", "", output))
                layers += re.findall(r"^ ---> ([0-9a-f]{12})$", output, re.MULTILINE)
                if output.startswith("Successfully built"):
                    succeeded = True
        except APIError as error:
            # A Dockerfile that does not parse is refused before any event is sent.
            if "parse error" not in str(error.explanation):
                raise
            log.write(f"{error.explanation}\n")
        finally:
            if layers:
                self._remove_unnamed(layers)
        return succeeded

    def _query(self, job: BuildJob) -> dict[str, object]:
        query: dict[str, object] = {
            "t": job.tag,
            # The builder's cache stays off for our own Dockerfiles, so that no two builds share a leftover.
            "nocache": job.no_cache or job.parent is not None,
            "rm": True,
            "forcerm": True,
            "networkmode": job.network,
            "labels": json.dumps(dict(job.labels)),
            "buildargs": json.dumps({**job.proxies, **job.arguments}),
            "dockerfile": job.dockerfile,
        }
        if job.target:
            query["target"] = job.target
        return query | self._own_options(job)

    def _remove_unnamed(self, short_ids: list[str]) -> None:
        """Thrown-away stages stay as unnamed images, each as large as its downloads."""
        api = self.engine.api
        with suppress(*ENGINE_ERRORS):
            for image_id in api.images(quiet=True, filters={"dangling": True}):
                if image_id.removeprefix("sha256:")[:12] in short_ids:
                    api.remove_image(image_id)

    def _own_options(self, job: BuildJob) -> dict[str, object]:
        return {}


@dataclass(frozen=True)
class Buildah(ClassicBuilder):
    """Podman's builder takes the classic one's request, and has mounts."""

    name: str = "Buildah"
    has_mounts: bool = True

    def name_of(self, parent: Image) -> str:
        return parent.id.removeprefix("sha256:")

    def _own_options(self, job: BuildJob) -> dict[str, object]:
        # Podman ignores the name in `networkmode`, and would use the host's network.
        path = "" if job.network in ("none", "default", "host") else job.network
        options: dict[str, object] = {
            "networkmode": "NetworkDisabled" if job.network == "none" else "NetworkEnabled",
            "nsoptions": json.dumps([{"Name": "network", "Host": job.network == "host", "Path": path}]),
            "platform": job.platform,
            "pullpolicy": "never",
            "layers": job.parent is None,
        }
        if job.secrets and self.has_mounts:  # Podman moves the files out of the context before it builds.
            with tarfile.open(fileobj=job.context, mode="a") as context:
                for name, content in job.secrets.items():
                    entry = tarfile.TarInfo(f"kiln-secret-{name}")
                    entry.size = len(content)
                    entry.mode = 0o600
                    context.addfile(entry, io.BytesIO(content))
            job.context.seek(0)
            options["secrets"] = json.dumps([f"id={name},src=kiln-secret-{name}" for name in job.secrets])
        return options


Builder = BuildKit | ClassicBuilder


def run_job(builder: Builder, job: BuildJob, device: str, step: str) -> tuple[Image | None, Log]:
    """The image if it was built, and the builder's log."""
    log = builder.engine.site.cache.new_log(device, step)
    job.context.seek(0)
    image = builder.engine.find(job.tag) if builder.build(job, log) else None
    return image, log


def send_build(api: Any, context: IO[bytes], query: Mapping[str, object]) -> Iterator[dict[str, Any]]:
    """The SDK's own call has none of Podman's options, and fails on any broken credential helper."""
    headers = {"Content-Type": "application/x-tar"}
    response = api._post(
        api._url("/build"), data=context, params=query, headers=headers, stream=True, timeout=None
    )
    api._raise_for_status(response)
    yield from api._stream_helper(response, decode=True)


def last_step(log: str) -> tuple[str, str]:
    """The instruction at which a build ended, and what it printed, without the builder's own lines."""
    *earlier, output = STEP_HEADING.split(_CLOSING_FRAME.sub(r"\1", log))
    instruction = earlier[-1] if earlier else ""
    return instruction, _BOOKKEEPING.sub("", output)


def asked_builder(engine: Engine, wanted: str) -> Builder | None:
    """The one that `--engine` names. With none, the tool makes the layers itself."""
    return None if wanted == "auto" else choose_builder(engine, wanted)


def choose_builder(engine: Engine, wanted: str) -> Builder:
    site = engine.site
    traits = engine.traits
    if traits.is_podman and wanted != "buildkit":
        return Buildah(engine, has_mounts=wanted != "classic")
    if wanted != "classic" and not traits.is_podman and release_of(traits.version) >= _FIRST_WITH_MOUNTS:
        for program in _programs("docker", site):
            # This command fails if the engine no longer speaks this client's API.
            exit_code, version = site.run(
                [program, "version", "--format={{.Client.Version}} {{.Client.Context}}"]
            )
            if exit_code:
                continue
            if site.run([program, "buildx", "version"])[0] == 0:
                # By name: the builder in use may be another, which could not see the earlier layers.
                return BuildKit(engine, (program, "buildx", "build", f"--builder={version.split()[-1]}"))
            if _FIRST_WITH_MOUNTS <= release_of(version) < _FIRST_NEEDING_BUILDX:
                return BuildKit(engine, (program, "build"))
    if wanted == "buildkit":
        raise UnavailableError(
            "BuildKit needs Docker 20.10 or newer, and a `docker` command that offers it.",
            "Leave --engine out on Podman, whose own builder has the same mounts."
            if traits.is_podman
            else "Install the docker-buildx plugin, or use --engine classic, which gives the same files.",
        )
    return ClassicBuilder(engine)


def buildx_builder(engine: Engine, name: str, cache_from: Sequence[str], cache_to: Sequence[str]) -> BuildKit:
    """The builder may be on another machine. With no name, it is the one that buildx would use."""
    site = engine.site
    programs = [[path, "buildx"] for path in _programs("docker", site)]
    programs += [[path] for path in _programs("docker-buildx", site)]
    program = next((words for words in programs if site.run([*words, "version"])[0] == 0), None)
    if program is None:
        problem = "--builder, --cache-from and --cache-to need buildx."
        raise UnavailableError(problem, "Install the docker-buildx plugin.")
    choice = [f"--builder={name}"] if name else []
    exit_code, output = site.run([*program, "inspect", *choice])
    found = re.search(r"^Name:\s+(\S+)\s+Driver:\s+(\S+)", output, re.MULTILINE)
    if exit_code or not found:
        raise UnavailableError(
            f"buildx cannot use the builder {name or 'in use'}:\n{last_lines(output, 3)}",
            "`docker buildx ls` shows the builders, and `docker buildx create` adds one.",
        )
    caches = [f"--cache-from={cache}" for cache in cache_from]
    caches += [f"--cache-to={cache}" for cache in cache_to]
    return BuildKit(
        engine,
        (*program, "build", f"--builder={found[1]}", "--load", *caches),
        f"the builder {found[1]}",
        exports_cache=bool(cache_to),
        sees_engine=found[2] == "docker",
    )


def _programs(name: str, site: Site) -> Iterator[str]:
    found = (shutil.which(name, path=folder) for folder in os.get_exec_path(site.environment))
    yield from dict.fromkeys(filter(None, found))
