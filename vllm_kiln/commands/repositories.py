"""Look after a repository: list its releases, and delete its old candidates."""

from datetime import timedelta

from vllm_kiln.commands.credentials import open_repository
from vllm_kiln.commands.options import CleanOptions, ReleasesOptions
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.evidence.records import now
from vllm_kiln.publishing.listing import Listed, list_releases
from vllm_kiln.publishing.pruning import Pruned, Pruning
from vllm_kiln.registry.references import parse_repository

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_USUAL_AGE = "30d"


def releases(workspace: Workspace, repo: str, options: ReleasesOptions) -> list[Listed]:
    repository = open_repository(parse_repository(repo), options, workspace.site)
    return list_releases(repository, options.device.lower())


def prune(workspace: Workspace, repo: str, options: CleanOptions) -> Pruned:
    repository = open_repository(parse_repository(repo), options, workspace.site)
    age = options.older_than or _USUAL_AGE
    seconds = 0 if age == "0" else int(age[:-1]) * _SECONDS[age[-1]]
    # A record's time has whole seconds, and one of this very second is as old as 0.
    tested_before = now() - timedelta(seconds=seconds - 1)
    with workspace.progress.step(
        f"Look for candidates in {repository.name} that are older than {age}", "clean"
    ):
        return Pruning(repository, tested_before).run(dry_run=options.dry_run)
