"""Who runs this build, as the CI service's own variables say, and on which commit."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from vllm_kiln.evidence.records import BuildRun
from vllm_kiln.evidence.sources import Source
from vllm_kiln.site.addresses import without_login
from vllm_kiln.site.site import Site


def this_source(folder: Path, site: Site) -> Source | None:
    """None if the folder is in no git repository."""
    if not shutil.which("git"):
        return None
    exit_code, output = site.run(["git", "rev-list", "--timestamp", "HEAD", "--"], folder)
    commits = re.findall(r"(?m)^(\d+) ([0-9a-f]{40,64})$", output)
    if exit_code or not commits:
        return None
    latest = max(int(seconds) for seconds, _ in commits)
    return Source(commit=commits[0][1], time=latest, depth=len(commits))


def this_run(environment: Mapping[str, str], programs: dict[str, str]) -> BuildRun:
    def value(name: str) -> str:
        return environment.get(name, "")

    if value("GITHUB_WORKFLOW_REF"):
        server = without_login(value("GITHUB_SERVER_URL"))
        repository = f"{server}/{value('GITHUB_REPOSITORY')}"
        builder = f"{server}/{value('GITHUB_WORKFLOW_REF')}"
        job = f"{repository}/actions/runs/{value('GITHUB_RUN_ID')}/attempts/{value('GITHUB_RUN_ATTEMPT')}"
    elif value("CI_PROJECT_URL"):
        repository = without_login(value("CI_PROJECT_URL"))
        job = without_login(value("CI_JOB_URL"))
        builder = f"{repository}/-/runners/{value('CI_RUNNER_ID')}"
    else:
        return BuildRun(programs=programs)
    return BuildRun(builder=builder, repository=repository, job=job, programs=programs)
