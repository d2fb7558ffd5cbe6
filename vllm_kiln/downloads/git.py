"""Fetch one commit of a git repository into the cache."""

import shutil
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from vllm_kiln._util.cache import is_intact, seal
from vllm_kiln.errors import UnavailableError, UsageError, last_lines
from vllm_kiln.site.addresses import login_in, without_login
from vllm_kiln.site.site import Site

_ALL_BRANCHES = "+refs/heads/*:refs/remotes/all/*"


def tree_of(commit: str, site: Site) -> Path:
    return site.cache.path("vllm-sources") / commit / "tree"


def fetch_commit(address: str, wanted: str, package: str, site: Site) -> str:
    """Return the commit that `wanted` names. Its files are then at `tree_of` it, with their submodules."""
    site.refuse_if_offline(f"{package} at {wanted}")
    address, variables = _for_git(address, site)
    with site.cache.scratch() as scratch:
        clone = scratch / "tree"
        clone.mkdir()

        def git(*words: str) -> tuple[int, str]:
            return site.run(["git", *words], clone, **variables)

        def succeeds(*words: str) -> bool:
            exit_code, _ = git(*words)
            return exit_code == 0

        def fetch(*words: str) -> None:
            exit_code, output = git(*words)
            if exit_code:
                raise _not_fetched(address, output)

        git("init", "--quiet")
        git("remote", "add", "--", "origin", address)
        if succeeds("fetch", "--quiet", "--depth=1", "--", "origin", wanted):
            wanted = "FETCH_HEAD"
        else:  # Some servers hand out no single commit, and none an abbreviated one.
            fetch("fetch", "--quiet", "--tags", "--", "origin", _ALL_BRANCHES)
            if succeeds("rev-parse", "--verify", "--quiet", f"refs/remotes/all/{wanted}"):
                wanted = f"refs/remotes/all/{wanted}"
        if not succeeds("checkout", "--quiet", "--detach", wanted):
            raise UsageError(
                f"{address} has no {wanted}.", f"Correct the ref, or run `lock --upgrade-package {package}`."
            )
        if (clone / ".gitmodules").exists():
            fetch("submodule", "--quiet", "update", "--init", "--recursive")
        commit = git("rev-parse", "HEAD")[1].strip()
        _move_into_cache(clone, commit, site)
    return commit


def commits_starting_with(address: str, start: str, site: Site) -> list[str]:
    """The full ids, among the commits of all branches and tags. Where the server allows it, no file is fetched."""
    site.refuse_if_offline(f"the commit {start}")
    address, variables = _for_git(address, site)
    with site.cache.scratch() as scratch:
        clone = ["git", "clone", "--quiet", "--bare", "--filter=tree:0", "--", address, "history"]
        exit_code, output = site.run(clone, scratch, **variables)
        if exit_code:
            raise _not_fetched(address, output)
        _, commits = site.run(["git", "--git-dir=history", "rev-list", "--all"], scratch)
    return [commit for commit in commits.split() if commit.startswith(start)]


def _for_git(address: str, site: Site) -> tuple[str, dict[str, str]]:
    """The address without its login, and the variables to run git with."""
    if not shutil.which("git"):
        raise UnavailableError(
            "A git source needs git.", "Install git, or name a folder or an archive instead."
        )
    variables = {"GIT_TERMINAL_PROMPT": "0"}
    if address.startswith("http") and login_in(address):
        return without_login(address), variables | _login_variables(address, site)
    return address, variables


def _not_fetched(address: str, output: str) -> UnavailableError:
    problem = f"{address} cannot be fetched:\n{last_lines(output, 4)}"
    return UnavailableError(problem, "Check the URL and git's own login.")


def _login_variables(address: str, site: Site) -> dict[str, str]:
    """Give git the address's login in variables, where `ps` does not show it."""
    private = urlsplit(address)
    public = urlsplit(without_login(address))
    number = int(site.environment.get("GIT_CONFIG_COUNT") or 0)
    return {
        f"GIT_CONFIG_KEY_{number}": f"url.{private.scheme}://{private.netloc}/.insteadOf",
        f"GIT_CONFIG_VALUE_{number}": f"{public.scheme}://{public.netloc}/",
        "GIT_CONFIG_COUNT": str(number + 1),
    }


def _move_into_cache(clone: Path, commit: str, site: Site) -> None:
    shutil.rmtree(clone / ".git")
    copy = site.cache.folder("vllm-sources", commit) / "tree"
    with FileLock(site.cache.folder("guards") / commit):
        if not is_intact(copy):
            shutil.rmtree(copy, ignore_errors=True)
            seal(clone.replace(copy))
