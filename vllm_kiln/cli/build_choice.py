"""From `build`'s options to the kind of build: layer by layer, whole on a buildx builder, or a hotfix."""

from __future__ import annotations

import argparse
from dataclasses import replace

import docker

from vllm_kiln.bases import probed_base
from vllm_kiln.building import ImageBuild
from vllm_kiln.building_whole import WholeBuild
from vllm_kiln.cli import registry_access
from vllm_kiln.cli.planning import is_locked
from vllm_kiln.engine.buildx import find_buildx
from vllm_kiln.engine.client import Image
from vllm_kiln.engine.pulling import local_image, pull_image
from vllm_kiln.errors import PublishError, UnavailableError
from vllm_kiln.hotfix import hotfix_build, read_release
from vllm_kiln.locking.device_locks import current_lock
from vllm_kiln.progress import Progress
from vllm_kiln.publishing.fetching import fetch_published
from vllm_kiln.registry.references import names_a_registry, parse_image
from vllm_kiln.rendering.plan import Plan
from vllm_kiln.site.settings import Site


def wants_buildx(arguments: argparse.Namespace) -> bool:
    return bool(arguments.builder or arguments.cache_from or arguments.cache_to)


def chosen_build(
    plan: Plan, arguments: argparse.Namespace, client: docker.DockerClient, site: Site, progress: Progress
) -> ImageBuild:
    locked = is_locked(arguments, plan.device)
    if arguments.release:
        released = read_release(client, _release_image(plan, arguments, client, site, progress))
        hotfix = hotfix_build(plan, released, client, site, progress, locked=locked)
        return replace(hotfix, engine=arguments.engine, no_cache=arguments.no_cache)
    buildx = find_buildx(arguments.builder) if wants_buildx(arguments) else None
    base = probed_base(
        client, plan, site, progress, arguments.engine, locked=locked, no_cache=arguments.no_cache
    )
    contents = base.contents if base else None
    lock = current_lock(plan.device, plan.platform, site, progress, locked=locked, vendor_base=contents)
    common = (plan, lock, client, site, progress, arguments.engine, arguments.no_cache, base)
    if buildx is None:
        return ImageBuild(*common)
    return WholeBuild(
        *common, buildx=buildx, cache_from=tuple(arguments.cache_from), cache_to=tuple(arguments.cache_to)
    )


def _release_image(
    plan: Plan, arguments: argparse.Namespace, client: docker.DockerClient, site: Site, progress: Progress
) -> Image:
    name, platform = arguments.release, str(plan.platform)
    local = local_image(client, name, site)
    if not names_a_registry(name) or not site.may_pull:
        return local or pull_image(client, name, platform, site, progress)
    reference = parse_image(name)
    try:
        repository = registry_access.open_repository(reference, arguments, site)
        return fetch_published(client, repository, reference, site, progress, platform)[1]
    except PublishError as error:
        raise UnavailableError(error.problem, error.remedy) from None
