"""Find the release that `build --from` names, and plan what is to be added to it."""

from dataclasses import replace

from vllm_kiln.building.hotfix import hotfix_plan, read_release
from vllm_kiln.commands.credentials import open_repository
from vllm_kiln.commands.options import BuildOptions
from vllm_kiln.commands.plan import is_locked
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.transfers import pull_image
from vllm_kiln.errors import PublishError, UnavailableError
from vllm_kiln.planning.plan import Plan
from vllm_kiln.publishing.published import fetch_published
from vllm_kiln.registry.references import names_a_registry, parse_image


def plan_on_release(engine: Engine, plan: Plan, options: BuildOptions) -> tuple[Plan, Image]:
    """Return the hotfix's plan, and the image to build it on."""
    site = engine.site
    released = read_release(engine, _fetch_release(engine, str(plan.platform), options))
    hotfix = hotfix_plan(plan, released, site, locked=is_locked(options.locked, plan.device, site))
    # BuildKit would look a name with a digest up in its registry.
    name = engine.tag(released.image.id, f"vllm-kiln/layer:released-{released.image.id[7:19]}")
    return hotfix, replace(released.image, reference=name)


def _fetch_release(engine: Engine, platform: str, options: BuildOptions) -> Image:
    name = options.hotfix_of
    if not names_a_registry(name) or not engine.site.settings.may_pull:
        return engine.local(name) or pull_image(engine, name, platform)
    reference = parse_image(name)
    try:
        repository = open_repository(reference, options, engine.site)
        _, image = fetch_published(engine, repository, reference, platform)
    except PublishError as error:
        raise UnavailableError(error.problem, error.remedy) from None
    return image
