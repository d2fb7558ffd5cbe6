"""Build a team's own Dockerfile, so that its image can be the base."""

import os
import re
from pathlib import Path

from docker.utils.build import create_archive

from vllm_kiln._util.cache import Log
from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.masking import remember_secret
from vllm_kiln._util.remedies import NO_ROUTE
from vllm_kiln.engine.builders import Builder, BuildJob, BuildKit, last_step, run_job
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.network import network_settings, no_route_remedy
from vllm_kiln.engine.transfers import pull_image
from vllm_kiln.errors import BuildError, KilnError, UnavailableError, last_lines
from vllm_kiln.planning.context import changed_meanwhile
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.team_dockerfile import TeamDockerfile
from vllm_kiln.site.site import Site


def build_team_base(builder: Builder, plan: Plan, source: TeamDockerfile, *, no_cache: bool) -> Image:
    engine, platform = builder.engine, str(plan.platform)
    parents = [_parent(engine, name, source, platform).id for name in source.parents]
    tag = f"vllm-kiln/layer:dockerfile-{value_sha256([source.identity, parents, platform])[:12]}"
    image = (None if no_cache else engine.find(tag)) or _build(builder, plan, source, tag, no_cache)
    engine.tag(image.id, plan.base_image)  # The name that a rendered Dockerfile starts from.
    if image.platform != platform:
        problem = f"{source.base.dockerfile} gives an image for {image.platform}, not for {platform}."
        raise BuildError(problem, f"Correct its FROM, or give --platform {image.platform}.")
    return image


def _parent(engine: Engine, name: str, source: TeamDockerfile, platform: str) -> Image:
    """The builder itself would know neither the site's mirror nor KILN_PULL."""
    try:
        image = engine.local(name, platform) or pull_image(engine, name, platform)
    except UnavailableError as error:
        raise UnavailableError(
            f"{source.base.dockerfile} needs {name}. {error.problem}", error.remedy
        ) from None
    if image.reference != name and "@" not in name:
        engine.tag(image.id, name if ":" in name.rpartition("/")[2] else f"{name}:latest")
    return image


def _build(builder: Builder, plan: Plan, source: TeamDockerfile, tag: str, no_cache: bool) -> Image:
    site, base, file = builder.engine.site, source.base, Path(source.base.dockerfile)
    if base.secrets and not builder.has_mounts:
        raise UnavailableError(
            "base.secrets needs BuildKit or Podman.",
            "Install the docker-buildx plugin, and leave --engine out.",
        )
    secrets = dict(_read_secret(entry, site) for entry in base.secrets)
    # That line makes BuildKit pull another front end. Its own has the same features.
    text = source.text if site.settings.may_pull else re.sub(r"(?im)^#\s*syntax\s*=.*", "#", source.text)
    with (
        site.progress.step(f"Build {file.name} with {builder.name}", "build"),
        site.cache.scratch() as scratch,
        (scratch / "context.tar").open("w+b") as context,
    ):
        if reads_folder := isinstance(builder, BuildKit):
            name = str(scratch / "Dockerfile")
            Path(name).write_text(text, encoding="utf-8")
            Path(f"{name}.dockerignore").write_text("\n".join(source.ignored), encoding="utf-8")
        else:
            is_inside = file.is_relative_to(source.context)
            name = str(file.relative_to(source.context)) if is_inside else "Dockerfile.kiln"
            create_archive(str(source.context), source.names, context, extra_files=[(name, text)])
        network, proxies = network_settings(site)
        job = BuildJob(
            context,
            parent=None,
            tag=tag,
            platform=str(plan.platform),
            network=network,
            labels={"io.vllm-kiln.layer": "dockerfile"},
            no_cache=no_cache,
            proxies=proxies,
            secrets=secrets,
            dockerfile=name,
            target=base.target,
            arguments=base.build_args,
            folder=str(source.context) if reads_folder else "",
        )
        image, log = run_job(builder, job, plan.device.name, "dockerfile")
        if image is None:
            raise _failure(file, log, network)
        if TeamDockerfile.of(base).identity != source.identity:
            builder.engine.untag(tag)
            raise changed_meanwhile(source.context)
    return image


def _failure(file: Path, log: Log, network: str) -> KilnError:
    instruction, output = last_step(log.text())
    place = f" at `{instruction[:200]}`" if instruction else ""
    problem = f"{file} failed{place}:\n{last_lines(output or log.text())}"
    if network != "none" and NO_ROUTE.search(log.text()):
        return UnavailableError(problem, f"{no_route_remedy(network)}\nLog: {log.path}")
    return BuildError(
        problem, f"Log: {log.path}\nIts arguments and secrets come from base.build_args and base.secrets."
    )


def _read_secret(entry: str, site: Site) -> tuple[str, bytes]:
    name, (kind, _, where) = entry[3:].partition(",")[0], entry.partition(",")[2].partition("=")
    if kind == "env" and site.environment.get(where):
        content = os.fsencode(site.environment[where])
    elif kind == "src" and os.path.isfile(where):
        content = Path(where).read_bytes()
    else:
        lacking = f"the variable {where} is not set" if kind == "env" else f"there is no file {where}"
        raise UnavailableError(
            f"base.secrets: {name} cannot be read: {lacking}.", "Supply it, or remove the entry."
        )
    text = content.decode(errors="replace")
    for secret in (text.strip(), *re.findall(r"(?i)(?:password|token|secret)\W+(\S+)", text)):
        remember_secret(secret)
    return name, content
