"""Open the archive that `build --offline` names, so that the usual build can run with no network."""

import copy
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln.commands.options import BuildOptions
from vllm_kiln.commands.plan import plan_one
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import UsageError
from vllm_kiln.offline.archive import Listing, unpack_archive
from vllm_kiln.offline.collecting import LOCK, install_inputs
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.plan import Plan
from vllm_kiln.site.site import Site


@dataclass(frozen=True)
class OpenArchive:
    workspace: Workspace
    """One that fetches nothing."""
    plan: Plan
    options: BuildOptions


@contextmanager
def opened_archive(
    workspace: Workspace, selectors: Sequence[str | Plan], options: BuildOptions
) -> Iterator[OpenArchive]:
    """The whole archive is checked first."""
    path = Path(options.offline).expanduser()
    cache = workspace.cache
    settings = replace(
        workspace.site.settings, offline_archive=path.name, may_pull=False, build_network="none"
    )
    site = replace(workspace.site, settings=settings)
    folder = cache.folder("offline") / value_sha256(str(path.resolve()))[:16]
    with FileLock(cache.folder("guards") / folder.name):
        engine = connect(site)
        shutil.rmtree(folder, ignore_errors=True)
        with cache.filling(folder) as unpacked:
            listing = unpack_archive(path, unpacked, site)
        if len(selectors) > 1:
            raise UsageError(
                f"{path} contains one device, {listing.device}.", "Give --device once, or leave it out."
            )
        install_inputs(listing, folder, engine)

        offline = copy.copy(workspace)
        offline.site = site
        offline.images = workspace.images or [folder / name for name in listing.device_folders]
        device = selectors[0] if selectors else listing.device
        completed = _with_archive_defaults(options, listing, folder)
        # A given plan must agree with the user's keywords, but it is not made from the archive's defaults.
        plan = plan_one(offline, device, options if isinstance(device, Plan) else completed)
        _check_lock(plan, folder, site)
        if current_input_hash(plan.inputs, site) == listing.inputs:
            offline.site = replace(site, settings=replace(settings, offline_commit=listing.commit))
        yield OpenArchive(offline, plan, completed)


def _with_archive_defaults(options: BuildOptions, listing: Listing, folder: Path) -> BuildOptions:
    model = listing.test_model
    if model.startswith("models/"):
        model = str(folder / model)
    values = {
        "platform": options.platform or listing.platform,
        "base_image": options.base_image or listing.base_image,
        "model": options.model or model,
        "locked": True,
    }
    return options.model_copy(update=values)


def _check_lock(plan: Plan, folder: Path, site: Site) -> None:
    """Put the archive's lock in place if it belongs in the cache, and refuse a locked file that is not here."""
    locker = plan.locker(site)
    if locker.paths[0].is_relative_to(site.cache.root) and not locker.paths[0].is_relative_to(folder):
        write_atomically(locker.paths[0], (folder / LOCK).read_text(encoding="utf-8"))
    state = locker.state()
    if state.is_fresh and state.lock:
        for file in Packages(site).lacking([*state.lock.conda, *state.lock.python_files]):
            site.refuse_if_offline(file.file)
