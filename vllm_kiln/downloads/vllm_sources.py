"""Bring a vLLM that is named by an address onto this machine, at the content that the lock pins."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from vllm_kiln.devices.schema import VllmTree
from vllm_kiln.downloads.seals import is_intact, seal
from vllm_kiln.errors import UnavailableError, UsageError, last_lines
from vllm_kiln.files import file_sha256, replacing
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.paths import cache_folder
from vllm_kiln.processes import run_captured
from vllm_kiln.progress import Progress
from vllm_kiln.site.settings import Site


def fetch_tree(tree: VllmTree, pin: str, site: Site, progress: Progress) -> tuple[Path, str]:
    """Return the local copy and its pin: a file's SHA-256 or a git commit. An empty `pin` takes what is there."""
    name = "tree" if tree.git else unquote(Path(urlsplit(tree.url).path).name) or "vllm.tar.gz"
    if not (pin and _is_cached(pin, name)):
        with progress.step(f"Fetch vLLM from {tree.git or tree.url}", "download"):
            pin = _clone(tree, pin) if tree.git else _download(tree.url, name, pin, site)
    return _copy(pin, name), pin


def _copy(pin: str, name: str) -> Path:
    return cache_folder("vllm-sources", pin) / Path(name).name


def _is_cached(pin: str, name: str) -> bool:
    copy = _copy(pin, name)
    return file_sha256(copy) == pin if copy.is_file() else is_intact(copy)


def _download(address: str, name: str, pin: str, site: Site) -> str:
    from vllm_kiln.downloads import store

    pin = store.download(store.open_session(site), address, pin or None)
    if not _is_cached(pin, name):
        with replacing(_copy(pin, name)) as partial:
            os.link(store.stored_path(pin), partial)
    return pin


def _clone(tree: VllmTree, pin: str) -> str:
    if not shutil.which("git"):
        raise UnavailableError(
            "A git source needs git.", "Install git, or name a folder or an archive instead."
        )
    with scratch_folder() as scratch:
        clone = scratch / "tree"
        clone.mkdir()

        def git(*words: str) -> tuple[int, str]:
            return run_captured(
                ["git", *words], folder=clone, environment={**os.environ, "GIT_TERMINAL_PROMPT": "0"}
            )

        git("init", "--quiet")
        wanted = pin or tree.ref or "HEAD"
        if git("fetch", "--quiet", "--depth=1", "--", tree.git, wanted)[0] == 0:
            wanted = "FETCH_HEAD"
        # Some servers hand out no single commit, and none an abbreviated one.
        elif (
            fetched := git("fetch", "--quiet", "--tags", "--", tree.git, "+refs/heads/*:refs/remotes/all/*")
        )[0]:
            raise UnavailableError(
                f"{tree.git} cannot be fetched:\n{last_lines(fetched[1], 4)}",
                "Check the address and git's own login.",
            )
        if git("checkout", "--quiet", "--detach", wanted)[0]:
            raise UsageError(
                f"{tree.git} has no {wanted}.", "Correct `ref`, or run `lock --upgrade-package vllm`."
            )
        commit = git("rev-parse", "HEAD")[1].strip()
        shutil.rmtree(clone / ".git")
        copy = _copy(commit, "tree")
        with FileLock(cache_folder("guards") / commit):
            if not is_intact(copy):
                shutil.rmtree(copy, ignore_errors=True)
                seal(clone.replace(copy))
    return commit
