"""The ways to run a Dockerfile: BuildKit through a Docker CLI, a builder of buildx, and the classic builder."""

import json
import os
import re
import shutil
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from vllm_kiln._util.cache import Log
from vllm_kiln._util.files import file_sha256
from vllm_kiln._util.processes import run_streaming
from vllm_kiln.engine.client import ENGINE_ERRORS, Engine, Image
from vllm_kiln.errors import UnavailableError, last_lines
from vllm_kiln.registry.repository import OCI_INDEX, OCI_MANIFEST, OciManifest
from vllm_kiln.site.site import Site

STEP_HEADING = re.compile(r"^(?:#\d+ \[[^\]]*\d+/\d+\]|Step \d+/\d+ :) (.*)$", re.MULTILINE)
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
    parent: Image
    tag: str
    platform: str
    network: str
    labels: Mapping[str, str]
    no_cache: bool
    proxies: Mapping[str, str]
    secret: bytes
    """For a builder with mounts, which offers it as `site`."""


@dataclass(frozen=True)
class BuildKit:
    engine: Engine
    command: tuple[str, ...]
    name: str = "BuildKit"
    has_mounts: bool = True
    has_own_cache: bool = False
    """It is given all layers in one run, and decides by itself what to reuse."""
    exports_cache: bool = False
    sees_engine: bool = True

    def name_of(self, parent: Image) -> str:
        if self.sees_engine:
            return parent.reference
        can_pull = parent.repo_digests and self.engine.site.settings.may_pull
        return parent.repo_digests[0] if can_pull else _SENT_PARENT

    def build(self, job: BuildJob, log: Log) -> bool:
        """Return whether the build succeeded. The tag is set only if it did."""
        options = [f"--{name}={getattr(job, name)}" for name in ("tag", "platform", "network")]
        options += [f"--label={name}={value}" for name, value in job.labels.items()]
        options += ["--no-cache"] if job.no_cache else []
        # By name only, so that `ps` shows no proxy's password.
        options += [f"--build-arg={name}" for name in job.proxies]
        if self.name_of(job.parent) == _SENT_PARENT:
            options.append(f"--build-context={_SENT_PARENT}={as_oci_layout(self.engine, job.parent)}")
        site = self.engine.site
        environment = {**site.environment, "DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
        environment.pop("BUILDX_BUILDER", None)  # Another builder could not see the earlier layers.
        with site.cache.scratch() as folder:
            (folder / "site").write_bytes(job.secret)
            options += [f"--secret=id=site,src={folder / 'site'}"] if job.secret else []
            command = [*self.command, "--progress=plain", *options, "-"]
            return run_streaming(command, log.write, stdin=job.context, environment=environment) == 0


@dataclass(frozen=True)
class ClassicBuilder:
    engine: Engine
    name: str = "the classic builder"
    has_mounts = has_own_cache = exports_cache = False

    def name_of(self, parent: Image) -> str:
        return parent.reference

    def build(self, job: BuildJob, log: Log) -> bool:
        api, made, succeeded = self.engine.api, list[str](), False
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
            # Thrown-away stages stay as unnamed images, each as large as its downloads.
            with suppress(*ENGINE_ERRORS):
                for image_id in api.images(quiet=True, filters={"dangling": True}):
                    if image_id.removeprefix("sha256:")[:12] in made:
                        api.remove_image(image_id)
        return succeeded


Builder = BuildKit | ClassicBuilder


def last_step(log: str) -> tuple[str, str]:
    """The instruction at which a build ended, and what it printed, without the builder's own lines."""
    *earlier, output = STEP_HEADING.split(_CLOSING_FRAME.sub(r"\1", log))
    return earlier[-1] if earlier else "", _BOOKKEEPING.sub("", output)


def choose_builder(engine: Engine, wanted: str) -> Builder:
    if wanted != "classic" and _release(engine.api.version()["Version"]) >= _FIRST_WITH_MOUNTS:
        for program in _programs("docker", engine.site):
            exit_code, version = engine.site.run([program, "--version"])
            if exit_code or not version.startswith("Docker"):
                continue
            needs_no_buildx = _FIRST_WITH_MOUNTS <= _release(version) < _FIRST_NEEDING_BUILDX
            if needs_no_buildx or engine.site.run([program, "buildx", "version"])[0] == 0:
                return BuildKit(engine, (program, "build"))
    if wanted == "buildkit":
        raise UnavailableError(
            "BuildKit needs Docker 20.10 or newer, and a `docker` command that offers it.",
            "Install the docker-buildx plugin, or use --engine classic, which builds the same image.",
        )
    return ClassicBuilder(engine)


def buildx_builder(engine: Engine, name: str, cache_from: Sequence[str], cache_to: Sequence[str]) -> BuildKit:
    """It may be on another machine. With no name, it is the one that buildx would use."""
    site = engine.site
    programs = [[path, "buildx"] for path in _programs("docker", site)]
    programs += [[path] for path in _programs("docker-buildx", site)]
    program = next((each for each in programs if site.run([*each, "version"])[0] == 0), None)
    if program is None:
        problem = "--builder, --cache-from and --cache-to need buildx."
        raise UnavailableError(problem, "Install the docker-buildx plugin.")
    exit_code, output = site.run([*program, "inspect", *([f"--builder={name}"] if name else [])])
    found = re.search(r"^Name:\s+(\S+)\s+Driver:\s+(\S+)", output, re.MULTILINE)
    if exit_code or not found:
        raise UnavailableError(
            f"buildx cannot use the builder {name or 'in use'}:\n{last_lines(output, 3)}",
            "`docker buildx ls` shows the builders, and `docker buildx create` adds one.",
        )
    caches = [*(f"--cache-from={it}" for it in cache_from), *(f"--cache-to={it}" for it in cache_to)]
    return BuildKit(
        engine,
        (*program, "build", f"--builder={found[1]}", "--load", *caches),
        f"the builder {found[1]}",
        has_own_cache=True,
        exports_cache=bool(cache_to),
        sees_engine=found[2] == "docker",
    )


def _programs(name: str, site: Site) -> Iterator[str]:
    found = (shutil.which(name, path=folder) for folder in os.get_exec_path(site.environment))
    yield from dict.fromkeys(filter(None, found))


def _release(text: str) -> tuple[int, ...]:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else ()


def as_oci_layout(engine: Engine, image: Image) -> str:
    """Write an image that no registry has where a builder can be sent it, and return it as a build context."""
    cache = engine.site.cache
    layout = cache.folder("layouts") / image.id.removeprefix("sha256:")
    if not layout.exists():
        with cache.scratch() as scratch, cache.filling(layout) as folder:
            with (scratch / "saved.tar").open("wb") as file:
                file.writelines(engine.api.get_image(image.id))
            _write_layout(scratch / "saved.tar", folder)
    (manifest,) = json.loads((layout / "index.json").read_bytes())["manifests"]
    return f"oci-layout://{layout}@{manifest['digest']}"


def _write_layout(archive: Path, layout: Path) -> None:
    blobs = layout / "blobs/sha256"
    blobs.mkdir(parents=True)
    with tarfile.open(archive) as saved:

        def store(member: str, media_type: str) -> dict[str, object]:
            with (blobs / "new").open("wb") as target:
                shutil.copyfileobj(cast(IO[bytes], saved.extractfile(member)), target)
            blob = (blobs / "new").rename(blobs / file_sha256(blobs / "new"))
            with blob.open("rb") as start:
                media_type += "+gzip" if start.read(2) == b"\x1f\x8b" else ""
            return {"mediaType": media_type, "digest": f"sha256:{blob.name}", "size": blob.stat().st_size}

        (listing,) = json.load(cast(IO[bytes], saved.extractfile("manifest.json")))
        manifest = OciManifest.of(
            OCI_MANIFEST,
            config=store(listing["Config"], "application/vnd.oci.image.config.v1+json"),
            layers=[store(layer, "application/vnd.oci.image.layer.v1.tar") for layer in listing["Layers"]],
        )
    (blobs / manifest.digest.removeprefix("sha256:")).write_bytes(manifest.content)
    (layout / "index.json").write_bytes(OciManifest.of(OCI_INDEX, manifests=[manifest.descriptor]).content)
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
