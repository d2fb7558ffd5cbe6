"""Who runs this build, as the CI service's own variables say."""

from collections.abc import Mapping

from vllm_kiln.evidence.records import BuildRun
from vllm_kiln.site.addresses import without_login


def this_run(environment: Mapping[str, str], programs: dict[str, str]) -> BuildRun:
    def value(name: str) -> str:
        return environment.get(name, "")

    if value("GITHUB_WORKFLOW_REF"):
        server = without_login(value("GITHUB_SERVER_URL"))
        repository = f"{server}/{value('GITHUB_REPOSITORY')}"
        builder = f"{server}/{value('GITHUB_WORKFLOW_REF')}"
        job = f"{repository}/actions/runs/{value('GITHUB_RUN_ID')}/attempts/{value('GITHUB_RUN_ATTEMPT')}"
    elif value("CI_PROJECT_URL"):
        repository, job = without_login(value("CI_PROJECT_URL")), without_login(value("CI_JOB_URL"))
        builder = f"{repository}/-/runners/{value('CI_RUNNER_ID')}"
    else:
        return BuildRun(programs=programs)
    return BuildRun(builder=builder, repository=repository, job=job, programs=programs)
