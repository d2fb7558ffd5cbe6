"""Say what CI must build, and on which runners."""

from collections.abc import Sequence

from vllm_kiln.ci.gitlab import child_pipeline
from vllm_kiln.ci.matrix import Entry, hashes_at, is_released, matrix_entry
from vllm_kiln.commands.credentials import open_repository
from vllm_kiln.commands.options import MatrixOptions
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.errors import UsageError, one_of
from vllm_kiln.registry.references import parse_repository


def matrix(
    workspace: Workspace, selectors: Sequence[str], since: str | None, service: str, options: MatrixOptions
) -> list[Entry]:
    one_of(service, ("github", "gitlab"), "format")
    if options.repo is not None and since:
        raise UsageError("--repo and --since each say what to compare with.", "Drop one.")
    devices = workspace.devices(selectors)
    site = workspace.site
    entries = [matrix_entry(device, service, site) for device in devices]
    if options.repo is None:
        earlier = hashes_at(since or "", workspace.images, site)
        return [entry for entry in entries if any(build.inputs not in earlier for build in entry.builds)]
    repository = open_repository(parse_repository(options.repo), options, site)
    # Some registries refuse a repository that is still to be made.
    tags = repository.tags(may_be_hidden=True)
    pairs = zip(devices, entries, strict=True)
    return [entry for device, entry in pairs if not is_released(device, entry, repository, tags, site)]


def gitlab_pipeline(
    workspace: Workspace, selectors: Sequence[str], since: str | None, options: MatrixOptions
) -> str:
    entries = matrix(workspace, selectors, since, "gitlab", options)
    program, _, script = workspace.site.command.partition(" ")
    command = ["python3", script] if script else [program]
    return child_pipeline(entries, command, [str(folder) for folder in workspace.images])
