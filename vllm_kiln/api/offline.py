"""Write a build's inputs into one archive, and build from it with no network."""

import copy
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln.api.options import BuildOptions, InputsOptions
from vllm_kiln.api.planning import AnyPath
from vllm_kiln.api.publishing import Publishing, archive_path
from vllm_kiln.building.bases import system_of
from vllm_kiln.building.labels import commit_of
from vllm_kiln.building.preparing import prepare, resolve_for_build
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.locking.pins import MissingBaseError, loaded_tag
from vllm_kiln.offline.archive import Listing, unpack_archive, write_archive
from vllm_kiln.offline.gathering import LOCK, Gathering, spread
from vllm_kiln.offline.sources import source_members
from vllm_kiln.planning.context import write_folder
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.plan import Plan
from vllm_kiln.publishing.gate import check_licence

Self = TypeVar("Self", bound="Offline")


class Offline(Publishing):
    def export_inputs(self, device: str, *, out: AnyPath, **options: Any) -> Path:
        """Write all that `build(offline=...)` needs to build and test that device, this tool included."""
        with self._explaining(), self._cache.scratch() as folder:
            chosen, target, site = InputsOptions.of(options), archive_path(out), self._site
            engine = connect(site)
            plan = self._plan(
                device, chosen.model_copy(update={"platform": chosen.platform or engine.platform})
            )
            found, locked = plan.device, chosen.is_locked(plan.device, site)
            check_licence(found.name, found.spec.publish.redistributable or chosen.allow_redistribution)
            try:
                resolved = resolve_for_build(engine, plan, locked=locked)
            except MissingBaseError as error:
                raise UnavailableError(error.problem, found.spec.base.obtain or error.remedy) from None
            prepared = prepare(engine, resolved, locked=locked, may_renew=False)
            base = resolved.base
            root = prepared.root
            whole = prepared.plan
            lock = whole.lock
            assert lock is not None
            sources, device_folders = source_members(found, folder / "rewritten")
            self._check_sources(found.name, sources, device_folders, folder)

            tags = []
            if not (lock.system and lock.system.os_packages):
                name = site.settings.original_reference(root.reference) if base else found.spec.base.os_image
                tags.append(engine.tag(root.id, _as_tag(name, root.id)))

            system_of(engine, plan.inputs, base).fetch_os(lock)
            gathering = Gathering(engine, whole, folder)
            gathering.add_tool()
            gathering.add_packages()
            gathering.add_models(chosen.model)
            gathering.add_images(tags)
            gathering.add_fetching_steps(root)
            vllm_commit = gathering.add_vllm_source()
            is_folder = os.path.isdir(os.path.expanduser(chosen.model))
            listing = Listing(
                device=found.name,
                platform=str(plan.platform),
                inputs=current_input_hash(plan.inputs, site),
                commit=commit_of(found, site),
                device_folders=device_folders,
                base_image=tags[0] if base else "",
                images=tags,
                vllm_commit=vllm_commit,
                test_model=next(it for it in gathering.models if it.startswith("models/"))
                if is_folder
                else chosen.model,
                models=gathering.models,
            )
            write_archive(listing, gathering.files | sources, target, site)
            return target

    def _check_sources(
        self, name: str, sources: dict[str, Path], device_folders: Sequence[str], folder: Path
    ) -> None:
        """Read the device from those files alone, as the other site will."""
        for member, path in sources.items():
            (folder / member).parent.mkdir(parents=True, exist_ok=True)
            (folder / member).symlink_to(path) if path.stat().st_size > 1 << 20 else write_folder(
                {member: path}, folder
            )
        try:
            Catalog([folder / it for it in device_folders]).one(name)
        except UsageError as error:
            raise UsageError(
                f"{name} uses a file that cannot go into the archive:\n{error.problem.replace(f'{folder}/', '')}",
                "Move it into the device's folder, and name it by a relative path.",
            ) from None

    @contextmanager
    def _from_archive(
        self: Self, selectors: Sequence[str | Plan], options: BuildOptions
    ) -> Iterator[tuple[Self, Plan, BuildOptions]]:
        """A `Kiln` that fetches nothing, what it is to build, and how. The whole archive is checked first."""
        path, other = Path(options.offline).expanduser(), copy.copy(self)
        settings = replace(
            self._site.settings, offline_archive=path.name, may_pull=False, build_network="none"
        )
        other._site = site = replace(self._site, settings=settings)
        folder = self._cache.folder("offline") / value_sha256(str(path.resolve()))[:16]
        with self._cache.held(), FileLock(self._cache.folder("guards") / folder.name):
            engine = connect(site)
            shutil.rmtree(folder, ignore_errors=True)
            with self._cache.filling(folder) as unpacked:
                listing = unpack_archive(path, unpacked, site)
            if len(selectors) > 1:
                raise UsageError(
                    f"{path} holds one device, {listing.device}.", "Give --device once, or leave it out."
                )
            other._images = self._images or [folder / it for it in listing.device_folders]
            model = (
                str(folder / listing.test_model)
                if listing.test_model.startswith("models/")
                else listing.test_model
            )
            given = {"platform": listing.platform, "base_image": listing.base_image, "model": model}
            given = {name: getattr(options, name) or it for name, it in given.items()}
            options = options.model_copy(update={**given, "locked": True})
            spread(listing, folder, engine)
            plan = other._plan(selectors[0] if selectors else listing.device, options)
            locker = plan.locker(site)
            if locker.paths[0].is_relative_to(self._cache.root / "locks"):  # It is beside no device file.
                write_atomically(locker.paths[0], (folder / LOCK).read_text(encoding="utf-8"))
            if (state := locker.state()).is_fresh and state.lock:
                for file in Packages(site).lacking([*state.lock.conda, *state.lock.python_files]):
                    site.refuse_if_offline(file.file)
            if current_input_hash(plan.inputs, site) == listing.inputs:
                other._site = replace(site, settings=replace(settings, offline_commit=listing.commit))
            yield other, plan, options


def _as_tag(name: str, image_id: str) -> str:
    """`docker save` keeps no digest."""
    if "@" in name:
        return loaded_tag(image_id)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"
