"""Say which builder a team's Dockerfile needs, before an older one fails with a message about something else."""

import re

from vllm_kiln.engine.builders import Builder, BuildKit
from vllm_kiln.engine.traits import release_of
from vllm_kiln.errors import UnavailableError
from vllm_kiln.planning.stages import flags_of
from vllm_kiln.planning.team_dockerfile import TeamDockerfile

_FIRST_DOCKER_WITH_HERE_DOCUMENTS = (23, 0)
_FIRST_PODMAN_WITH_HERE_DOCUMENTS = (4, 8)
_UNKNOWN_SYNTAX = re.compile(r"(?i)parse error.*unknown flag|requires BuildKit|unsupported modifier")
_NEWER_BUILDER = (
    "Build it on Docker 23 or newer with the docker-buildx plugin, or on Podman 4.8 or newer, and leave --engine out. "
    "BuildKit in Docker 20.10 can do it only with `# syntax=docker/dockerfile:1` as the first line, "
    "which it must pull, so not under KILN_PULL=never."
)


def refuse_missing_features(builder: Builder, source: TeamDockerfile) -> None:
    for instruction in source.stages.instructions:
        has_mount = any(flag.startswith("--mount") for flag in flags_of(instruction))
        if instruction.has_here_document and not _has_here_documents(builder, source):
            feature = "a here-document"
            remedy = f"{_NEWER_BUILDER}\nOr move the text to a script, and COPY that."
        elif has_mount and not builder.has_mounts:
            feature = "--mount"
            remedy = "It needs BuildKit or Podman. Install the docker-buildx plugin, and leave --engine out."
        else:
            continue
        raise UnavailableError(
            f"{source.base.dockerfile}, line {instruction.lines.start + 1}: `{instruction.text[:80]}` has "
            f"{feature}, which {builder.name} of {builder.engine.traits.product} lacks.",
            remedy,
        )


def newer_builder_remedy(log: str) -> str:
    """Empty unless the log shows that the builder did not know a flag or a form."""
    if _UNKNOWN_SYNTAX.search(log):
        return f"This builder does not know that syntax. If it is spelled right: {_NEWER_BUILDER}"
    return ""


def _has_here_documents(builder: Builder, source: TeamDockerfile) -> bool:
    engine = builder.engine
    release = release_of(engine.traits.version)
    if engine.traits.is_podman:
        return release >= _FIRST_PODMAN_WITH_HERE_DOCUMENTS
    if not isinstance(builder, BuildKit):
        return False
    pulls_front_end = "syntax" in source.stages.directives and engine.site.settings.may_pull
    return pulls_front_end or release >= _FIRST_DOCKER_WITH_HERE_DOCUMENTS
