"""Have a builder build a plan's whole Dockerfile, as `--engine` and `--builder` ask."""

import tempfile
from collections.abc import Mapping

from filelock import FileLock

from vllm_kiln._util.files import value_sha256
from vllm_kiln.building.downloads import fetch_downloads, laid_out, package_manager_settings, step_files
from vllm_kiln.building.failures import builder_failure
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.engine.builders import Builder, BuildJob, run_job
from vllm_kiln.engine.client import Image
from vllm_kiln.engine.network import network_settings
from vllm_kiln.planning.context import Content, under, write_tar
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.steps import commands_in, step_inputs


def build_dockerfile(
    builder: Builder, plan: Plan, root: Image, labels: Mapping[str, str], tag_prefix: str, *, no_cache: bool
) -> Image:
    site = builder.engine.site
    dockerfile = plan.printed(mounts=builder.has_mounts, parent=builder.name_of(root))
    key = value_sha256([root.id, dockerfile, labels, list(map(step_inputs, plan.steps))])[:12]
    tag = f"{tag_prefix}-{key}"
    with FileLock(site.cache.folder("guards") / key):
        found = None if no_cache or builder.exports_cache else builder.engine.find(tag)
        if found:
            return found
        files, secrets = _context(builder, plan)
        needs_network = any(step.needs_network for step in plan.steps)
        network, proxies = network_settings(site) if needs_network else ("none", {})
        with (
            site.progress.step(f"Build the Dockerfile with {builder.name}", "build"),
            tempfile.TemporaryFile(dir=site.cache.folder("scratch")) as context,
        ):
            write_tar({"Dockerfile": dockerfile.encode(), **files}, context)
            job = BuildJob(
                context, root, tag, str(plan.platform), network, labels, no_cache, proxies, secrets
            )
            image, log = run_job(builder, job, plan.device.name, "whole")
            if image is None:
                raise builder_failure(plan.steps, job, log, builder.engine)
    return image


def _context(builder: Builder, plan: Plan) -> tuple[dict[str, Content], dict[str, bytes]]:
    """The files, and the secrets."""
    site = builder.engine.site
    packages = Packages(site)
    fetch_downloads(plan, plan.steps, packages)
    files = step_files(plan, site)
    secrets = {}
    for step in commands_in(plan.steps):
        files.update(under(f"downloads/{step.downloads_from}", laid_out(step.downloads, packages)))
        if step.reads_site and builder.has_mounts:
            secrets["site"] = package_manager_settings(site)
        elif step.reads_site:  # Only a stage that is thrown away sees it.
            files[f"{step.name}/site.json"] = package_manager_settings(site)
    return files, secrets
