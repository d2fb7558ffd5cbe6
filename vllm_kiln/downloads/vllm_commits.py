"""vLLM's own wheel of each commit, and the repository that those commits are in.

The index keeps a commit's wheels in `COMMIT/`, under the full id. `COMMIT/vllm/metadata.json` lists those of the
default variant, and `nightly/vllm/metadata.json` is a copy of the newest such list. Neither gives hashes or dates.
"""

import re
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from pydantic import Field, TypeAdapter, ValidationError

from vllm_kiln._util.cache import is_intact
from vllm_kiln._util.tables import Record
from vllm_kiln.downloads.git import commits_starting_with, fetch_commit, tree_of
from vllm_kiln.downloads.indexes import OfferedFile
from vllm_kiln.downloads.store import LockedFile, Store
from vllm_kiln.errors import UnavailableError, UsageError, first_few
from vllm_kiln.site.site import Site

NIGHTLY = "nightly"
_PUBLIC_INDEX = "https://wheels.vllm.ai"
_PUBLIC_REPOSITORY = "https://github.com/vllm-project/vllm"
_FULL_ID = r"[0-9a-f]{40}"
_LONGEST_LIST = 1 << 20
_CHECK_THE_MIRROR = "Check mirrors.vllm_wheels in kiln.toml (docs/reference/settings.md)."


class CommitWheel(LockedFile):
    """It comes from vLLM's index of commits, and from no Python index."""

    commit: Annotated[str, Field(pattern=f"^{_FULL_ID}$")]


@dataclass(frozen=True)
class BuiltCommit:
    """A commit that vLLM has built."""

    id: str
    version: str
    """That of its wheels, without the label after `+`."""
    wheels: list[OfferedFile]


class _Listed(Record):
    filename: Annotated[str, Field(pattern=r"^\w[\w.+!-]*$")]
    path: str = ""


def wheel_address(commit: str, file: str, site: Site) -> str:
    """The index's storage reads a bare `+` as a space."""
    return f"{_index(site)}/{commit}/{quote(file)}"


def built_commit(commit: str, store: Store) -> BuiltCommit:
    """`commit` is an id, or the start of one."""
    site = store.site
    commit = _full_id(commit, site)
    listed = _listed(commit, store)
    if not listed:
        raise UsageError(
            f"{_index(site)} has no wheel of the commit {commit}.",
            "vLLM builds the commits of its main branch, some hours after each is merged. Wait, or choose an "
            "earlier one. For a pull request that is not merged, use `patches add`.",
        )
    wheels = [_offer(commit, entry.filename, site) for entry in listed]
    return BuiltCommit(commit, wheels[0].version.partition("+")[0], wheels)


def newest_commit(store: Store) -> BuiltCommit:
    for entry in _listed(NIGHTLY, store):
        folder = re.search(f"/({_FULL_ID})/", entry.path)
        if folder:
            return built_commit(folder[1], store)
    raise UnavailableError(f"{_index(store.site)} names no nightly build of vLLM.", _CHECK_THE_MIRROR)


def source_of_commit(commit: str, site: Site) -> Path:
    if not is_intact(tree_of(commit, site)):
        with site.progress.step(f"Fetch the source of vLLM's commit {commit[:12]}", "download"):
            try:
                fetch_commit(_repository(site), commit, "vllm", site)
            except UnavailableError as error:
                raise UnavailableError(
                    error.problem, "Name a mirror as mirrors.vllm_git in kiln.toml."
                ) from None
    return tree_of(commit, site)


def _full_id(commit: str, site: Site) -> str:
    """The index knows only full ids, so a short one is looked up in the repository."""
    if re.fullmatch(_FULL_ID, commit):
        return commit
    repository = _repository(site)
    try:
        with site.progress.step(f"Find vLLM's commit {commit}", "download"):
            found = commits_starting_with(repository, commit, site)
    except UnavailableError as error:
        raise UnavailableError(
            f"The short commit id {commit} cannot be looked up. {error.problem}",
            "Write all 40 characters of the id, or name a mirror as mirrors.vllm_git in kiln.toml.",
        ) from None
    if not found:
        raise UsageError(f"No branch of {repository} has the commit {commit}.", "Correct the id.")
    if len(found) > 1:
        raise UsageError(
            f"Several commits of vLLM start with {commit}: {first_few(found, 3)}.", "Write more of the id."
        )
    return found[0]


def _listed(folder: str, store: Store) -> list[_Listed]:
    address = f"{_index(store.site)}/{folder}/vllm/metadata.json"
    with store.get(address, tolerated=(HTTPStatus.NOT_FOUND,)) as response:
        if not response.ok:
            return []
        content = response.raw.read(_LONGEST_LIST, decode_content=True)
    try:
        return TypeAdapter(list[_Listed]).validate_json(content)
    except ValidationError:
        raise UnavailableError(f"{address} is not a list of wheels.", _CHECK_THE_MIRROR) from None


def _offer(commit: str, file: str, site: Site) -> OfferedFile:
    try:
        _, version, _, _ = parse_wheel_filename(file)
    except InvalidWheelFilename:
        raise UnavailableError(
            f"{_index(site)} lists {file}, which is no wheel.", _CHECK_THE_MIRROR
        ) from None
    built_from = re.match(r"g([0-9a-f]{7,})", version.local or "")
    if built_from and not commit.startswith(built_from[1]):
        raise UnavailableError(
            f"{_index(site)} lists {file} for the commit {commit}, but it was built from another.",
            _CHECK_THE_MIRROR,
        )
    return OfferedFile(file, str(version), wheel_address(commit, file, site))


def _index(site: Site) -> str:
    return site.settings.vllm_wheels.rstrip("/") or _PUBLIC_INDEX


def _repository(site: Site) -> str:
    return site.settings.vllm_git or _PUBLIC_REPOSITORY
