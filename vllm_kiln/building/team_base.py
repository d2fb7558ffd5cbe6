"""Build a team's own Dockerfile, so that its image can be the base."""

import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from vllm_kiln._util.cache import Log
from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.masking import remember_secret
from vllm_kiln.building.builder_features import newer_builder_remedy, refuse_missing_features
from vllm_kiln.engine.builders import Builder, BuildJob, BuildKit, last_step, run_job
from vllm_kiln.engine.client import OUR_LABEL, Engine, Image
from vllm_kiln.engine.network import network_settings, no_route_remedy
from vllm_kiln.engine.transfers import named, pull_image
from vllm_kiln.errors import BuildError, KilnError, UnavailableError, last_lines
from vllm_kiln.host.remedies import NO_ROUTE
from vllm_kiln.oci.tars import file_entries, tar_stream
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.stages import Parent
from vllm_kiln.planning.team_context import TeamContext
from vllm_kiln.planning.team_dockerfile import TeamDockerfile
from vllm_kiln.site.site import Site

_SENT_DOCKERFILE = ".kiln.Dockerfile"
_IGNORE_FILES = (".dockerignore", ".containerignore")


@dataclass(frozen=True)
class _Secret:
    name: str
    kind: str
    """Either `env` or `src`."""
    place: str

    @classmethod
    def of(cls, entry: str) -> "_Secret":
        name, _, origin = entry.removeprefix("id=").partition(",")
        kind, _, place = origin.partition("=")
        return cls(name, kind, place)

    def is_there(self, site: Site) -> bool:
        return bool(site.environment.get(self.place)) if self.kind == "env" else os.path.isfile(self.place)

    def read(self, site: Site) -> bytes:
        if not self.is_there(site):
            raise UnavailableError(
                f"base.secrets: {self.name} cannot be read: {self.why_absent}.",
                "Supply it, or remove the entry. If the build can do without it, write required=false "
                "in each --mount of it.",
            )
        is_variable = self.kind == "env"
        content = os.fsencode(site.environment[self.place]) if is_variable else Path(self.place).read_bytes()
        text = content.decode(errors="replace")
        for secret in (text.strip(), *re.findall(r"(?i)(?:password|token|secret)\W+(\S+)", text)):
            remember_secret(secret)
        return content

    @property
    def why_absent(self) -> str:
        if self.kind == "env":
            return f"the variable {self.place} is not set"
        return f"there is no file {self.place}"


@dataclass(frozen=True)
class _Request:
    """One run of the builder."""

    text: str
    context: TeamContext
    tag: str
    platform: str
    no_cache: bool = False
    target: str = ""
    arguments: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, bytes] = field(default_factory=dict, repr=False)


def build_team_base(
    builder: Builder,
    plan: Plan,
    source: TeamDockerfile,
    *,
    no_cache: bool,
    pinned: Mapping[str, Image] | None = None,
) -> Image:
    """`pinned` has the images for some of `source.parents`. The others are found by their names."""
    engine = builder.engine
    platform = str(plan.platform)
    parents = {
        parent: _image_of(builder, plan, source, parent, pinned or {}) for parent in source.stages.parents
    }
    absent = _absent_optional_secrets(source, engine.site)
    key = value_sha256([source.identity, [image.id for image in parents.values()], platform, absent])
    tag = f"vllm-kiln/layer:dockerfile-{key[:12]}"
    image = None if no_cache else engine.find(tag)
    if image is None:
        request = _Request(source.text, source.context, tag, platform, no_cache, source.base.target)
        image = _build_dockerfile(builder, plan, source, request, parents, absent)
    engine.tag(image.id, plan.base_image)  # The name that a rendered Dockerfile starts from.
    if image.platform != platform:
        problem = f"{source.base.dockerfile} gives an image for {image.platform}, not for {platform}."
        raise BuildError(problem, f"Correct its FROM, or give --platform {image.platform}.")
    return image


def find_parent(engine: Engine, source: TeamDockerfile, name: str, platform: str = "") -> Image:
    """The builder itself would know neither the site's mirror nor KILN_PULL."""
    platform = platform or source.platform_of(name)
    try:
        image = engine.local(name, platform)
        may_replace = image is not None and bool(image.repo_digests) and engine.site.settings.may_pull
        if image is None or (may_replace and image.platform != platform):
            image = pull_image(engine, name, platform)
    except UnavailableError as error:
        raise explain_missing_parent(source, name, error) from None
    return image


def explain_missing_parent(source: TeamDockerfile, name: str, error: UnavailableError) -> UnavailableError:
    remedy = error.remedy
    if re.fullmatch(r"[\w.-]+", name):
        remedy += (
            "\nIf it is a named context, which BuildKit is given with `docker build --build-context`, write "
            f'contexts.{name} = "FOLDER" or "docker-image://IMAGE" under [base]. Any builder can then build it.'
        )
    return UnavailableError(f"{source.base.dockerfile} needs {name}. {error.problem}", remedy)


def _image_of(
    builder: Builder, plan: Plan, source: TeamDockerfile, parent: Parent, pinned: Mapping[str, Image]
) -> Image:
    if parent.name in source.named_folders:
        return _folder_as_image(builder, plan, source.named_folders[parent.name], parent.platform)
    name = source.image_name(parent.name)
    image = pinned.get(name)
    if image is None or parent.platform != source.platform_of(name):
        image = find_parent(builder.engine, source, name, parent.platform)
    if image.platform != parent.platform:  # BuildKit would ask a registry for the other platform.
        raise BuildError(
            f"{source.base.dockerfile} needs {name} for {parent.platform}, but it is for {image.platform}.",
            f"Correct its FROM, or give --platform {image.platform}.",
        )
    if not builder.engine.site.settings.may_pull:
        _refuse_pulling_triggers(builder.engine, name, image)
    return image


def _refuse_pulling_triggers(engine: Engine, name: str, image: Image) -> None:
    """The ONBUILD lines of a parent run in this build, and are not in the text that the tool can rewrite."""
    for trigger in image.config.get("OnBuild") or ():
        for other in re.findall(r"from=([^\s,]*[:/][^\s,]*)", trigger):
            if engine.find(other) is None:
                raise UnavailableError(
                    f"An ONBUILD line of {name} needs {other}, which is not on this engine, and KILN_PULL=never.",
                    "Load or pull it yourself.",
                )


def _folder_as_image(builder: Builder, plan: Plan, context: TeamContext, platform: str) -> Image:
    """Every builder can copy from an image, and only some know named contexts."""
    tag = f"vllm-kiln/layer:context-{value_sha256([context.identity, platform])[:12]}"
    image = builder.engine.find(tag)
    if image:
        return image
    with builder.engine.site.progress.step(f"Send {context.folder.name} to {builder.name}", "build"):
        request = _Request("FROM scratch\nCOPY . /\n", context, tag, platform)
        return _run_builder(builder, plan, request, context.folder)


def _absent_optional_secrets(source: TeamDockerfile, site: Site) -> list[str]:
    absent = []
    for secret in map(_Secret.of, source.base.secrets):
        if source.is_optional_secret(secret.name) and not secret.is_there(site):
            site.progress.note(f"The base is built without its optional {secret.name}: {secret.why_absent}.")
            absent.append(secret.name)
    return absent


def _build_dockerfile(
    builder: Builder,
    plan: Plan,
    source: TeamDockerfile,
    request: _Request,
    parents: Mapping[Parent, Image],
    absent_secrets: list[str],
) -> Image:
    site = builder.engine.site
    file = Path(source.base.dockerfile)
    if source.base.secrets and not builder.has_mounts:
        raise UnavailableError(
            "base.secrets needs BuildKit or Podman.",
            "Install the docker-buildx plugin, and leave --engine out.",
        )
    refuse_missing_features(builder, source)
    secrets = {}
    for secret in map(_Secret.of, source.base.secrets):
        if secret.name not in absent_secrets:
            secrets[secret.name] = secret.read(site)
    arguments = dict(source.base.build_args)
    if not builder.has_mounts:  # The classic builder has no automatic arguments.
        arguments.update(source.stages.automatic_arguments)
    # A `# syntax=` line, or this argument, makes BuildKit pull another front end.
    may_pull = site.settings.may_pull
    if not may_pull:
        arguments.pop("BUILDKIT_SYNTAX", None)
    # A builder's own cache does not notice whether a secret was there.
    marker = f"KILN_ABSENT_SECRETS={value_sha256(absent_secrets)[:12]}" if absent_secrets else ""
    with (
        site.progress.step(f"Build {file.name} with {builder.name}", "build"),
        _private_names(builder, parents) as names,
    ):
        text = source.stages.text_for_builder(names, keeps_syntax=may_pull, marker=marker)
        request = replace(request, text=text, arguments=arguments, secrets=secrets)
        return _run_builder(builder, plan, request, file)


@contextmanager
def _private_names(builder: Builder, parents: Mapping[Parent, Image]) -> Iterator[dict[Parent, str]]:
    """Name each parent for this build alone, so that a tag which moves meanwhile changes nothing."""
    names = {}
    with ExitStack() as stack:
        for parent, image in parents.items():
            tag = f"vllm-kiln/layer:parent-{uuid.uuid4().hex[:12]}"
            stack.enter_context(named(builder.engine, image, tag))
            names[parent] = builder.name_of(replace(image, reference=tag))
        yield names


def _run_builder(builder: Builder, plan: Plan, request: _Request, origin: Path) -> Image:
    site = builder.engine.site
    network, proxies = network_settings(site)
    with site.cache.scratch() as scratch, (scratch / "context.tar").open("w+b") as archive:
        if isinstance(builder, BuildKit):
            dockerfile, folder = _write_folder(request, scratch)
        else:
            archive.writelines(_as_tar(request))
            dockerfile = _SENT_DOCKERFILE
            folder = ""
        job = BuildJob(
            archive,
            parent=None,
            tag=request.tag,
            platform=request.platform,
            network=network,
            labels={OUR_LABEL: "dockerfile"},
            no_cache=request.no_cache,
            proxies=proxies,
            secrets=request.secrets,
            dockerfile=dockerfile,
            target=request.target,
            arguments=request.arguments,
            folder=folder,
        )
        image, log = run_job(builder, job, plan.device.name, "dockerfile")
    if image is None:
        raise _failure(origin, log, network)
    return image


def _write_folder(request: _Request, scratch: Path) -> tuple[str, str]:
    """Return the Dockerfile and the context's folder. From a tar file, `COPY .` would take our Dockerfile too."""
    # BuildKit remembers a folder by its name, and then compares only the sizes and times of its files.
    folder = scratch / f"context-{request.context.identity[:24]}"
    request.context.copy_to(folder)
    dockerfile = scratch / "Dockerfile"
    dockerfile.write_text(request.text, encoding="utf-8")
    # This takes the place of the context's own .dockerignore, which has been applied.
    Path(f"{dockerfile}.dockerignore").write_text(f"{_SENT_DOCKERFILE}\n", encoding="utf-8")
    return str(dockerfile), str(folder)


def _as_tar(request: _Request) -> Iterator[bytes]:
    """The team's .dockerignore has been applied. Ours keeps only itself and our Dockerfile from `COPY .`."""
    ours = {
        _SENT_DOCKERFILE: request.text.encode(),
        ".dockerignore": f".dockerignore\n{_SENT_DOCKERFILE}\n".encode(),
    }
    theirs = (entry for entry in request.context.tar_entries() if entry[0].name not in _IGNORE_FILES)
    return tar_stream(chain(theirs, file_entries(ours)))


def _failure(file: Path, log: Log, network: str) -> KilnError:
    instruction, output = last_step(log.text())
    place = f" at `{instruction[:200]}`" if instruction else ""
    problem = f"{file} failed{place}:\n{last_lines(output or log.text())}"
    if network != "none" and NO_ROUTE.search(log.text()):
        return UnavailableError(problem, f"{no_route_remedy(network)}\nLog: {log.path}")
    if remedy := newer_builder_remedy(log.text()):
        return UnavailableError(problem, f"{remedy}\nLog: {log.path}")
    return BuildError(
        problem, f"Log: {log.path}\nIts arguments and secrets come from base.build_args and base.secrets."
    )
