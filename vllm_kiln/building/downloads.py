"""Fetch a lock's files and lay them out for the layers: on the host, or inside a plain `docker build`."""

import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_kiln._util import paths, plugin
from vllm_kiln._util.cache import is_intact, seal
from vllm_kiln._util.files import replacing, source_files
from vllm_kiln._util.masking import redact
from vllm_kiln._util.progress import Progress
from vllm_kiln.building.model_layers import model_files
from vllm_kiln.building.wheel_as_source import write_as_source
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile, Store
from vllm_kiln.errors import BuildError, KilnError, counted
from vllm_kiln.locking.device_locks import LockState
from vllm_kiln.locking.direct_packages import store_direct
from vllm_kiln.locking.extras import check_extras
from vllm_kiln.locking.lock_file import BaseContents, BasePin, Lock, LockInputs
from vllm_kiln.locking.lock_inputs import direct_packages, local_files
from vllm_kiln.locking.locked_model import model_folder
from vllm_kiln.planning.context import Content, changed_meanwhile, under, write_folder
from vllm_kiln.planning.download_layout import Download, download_layout
from vllm_kiln.planning.lock_request import lock_request
from vllm_kiln.planning.plan import Plan, make_plan
from vllm_kiln.planning.steps import BuildStep, Command, Files, commands_in
from vllm_kiln.site.site import Site, open_site


def locked_files(steps: Sequence[BuildStep]) -> list[LockedFile]:
    downloads = (download for step in commands_in(steps) for download in step.downloads.values())
    return [download.locked for download in downloads if download.locked]


def fetch_downloads(plan: Plan, steps: Sequence[BuildStep], packages: Packages) -> None:
    wanted = locked_files(steps)
    _fetch_direct(plan, wanted, packages)
    missing = packages.lacking(wanted)
    # No index has these, so the cache gets them from the device's folder.
    for path in local_files(plan.device):
        for file in [file for file in missing if file.file == path.name]:
            if not (path.is_file() and packages.add(path) == file.sha256):
                raise changed_meanwhile(path)
            missing.remove(file)
    if missing:
        with packages.site.progress.step(f"Download {counted(len(missing), 'package')}", "download"):
            packages.fetch(missing)


def _fetch_direct(plan: Plan, wanted: Sequence[LockedFile], packages: Packages) -> None:
    """The lock has no addresses, so they come from the device's file."""
    if plan.lock is None:
        return
    lacking = [
        locked for locked in plan.lock.direct if locked.file in wanted and packages.lacking([locked.file])
    ]
    if not lacking:
        return
    places = {asked.origin: direct for asked, direct in direct_packages(plan.device)}
    for locked in lacking:
        name = locked.file.name
        direct = places.get(locked.origin)
        with packages.site.progress.step(f"Fetch {name}", "download"):
            if direct is None or store_direct(direct, locked, packages)[0] != locked.file.sha256:
                raise BuildError(
                    f"The files of {name} are not those that were locked.",
                    f"If you trust the change, run `lock --upgrade-package {name}`.",
                )


def model_folder_for(plan: Plan, site: Site) -> Path:
    assert plan.lock is not None
    assert plan.lock.model is not None
    return model_folder(plan.device.spec.serve.model, plan.lock.model, site)


def step_files(plan: Plan, site: Site) -> dict[str, Content]:
    """The steps' own files, as a Dockerfile's context has them."""
    files: dict[str, Content] = {}
    for step in plan.steps:
        if isinstance(step, Command):
            files.update(under(step.name, step.files))
        elif isinstance(step, Files) and step.files:
            files.update(under(step.name, model_files(step, model_folder_for(plan, site))))
    return files


def package_manager_settings(site: Site) -> bytes:
    """For in_image/install_system.py. The addresses may contain passwords."""
    authorities = Path(site.ca_file).read_text(encoding="utf-8") if site.ca_file else ""
    mirrors = {"system": dict(site.settings.system_mirrors), "dnf": site.settings.dnf_mirror}
    return json.dumps({**mirrors, "ca": authorities}).encode()


def link_folder(files: Mapping[str, Content], folder: Path) -> None:
    """Like `write_folder`, but the cache's files are linked and not copied."""
    for name, content in files.items():
        if isinstance(content, Path):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(content, folder / name)
        else:
            write_folder({name: content}, folder)


def laid_out(downloads: Mapping[str, Download], store: Store) -> dict[str, Content]:
    return {name: _content(download, store) for name, download in downloads.items()}


def _content(download: Download, store: Store) -> Content:
    locked = download.locked
    if locked is None:
        return download.text.encode()
    if download.as_source is not None:
        archive = store.site.cache.folder("programs") / f"{locked.name}-{download.identity[:16]}.tar.gz"
        if not is_intact(archive):
            with replacing(archive) as written:
                write_as_source(store.path(locked.sha256), download.as_source, written)
            seal(archive)
        return archive
    if download.is_program:
        return _program(locked, store)
    return store.path(locked.sha256)


def _program(package: LockedFile, store: Store) -> Path:
    """Unpack an installer here, since a bare OS image can open neither wheels nor conda packages."""
    program = store.site.cache.folder("programs") / f"{package.name}-{package.sha256[:16]}"
    if not is_intact(program):
        archive = store.named_path(package.sha256, package.file)
        with store.site.cache.scratch() as unpacked, replacing(program) as written:
            if archive.suffix == ".whl":
                shutil.unpack_archive(archive, unpacked, "zip")
            else:
                from rattler.package_streaming import extract

                extract(archive, unpacked)
            next(path for path in unpacked.rglob(package.name) if path.is_file()).replace(written)
            written.chmod(0o755)
        seal(program)
    return program


def standalone_context(
    plan: Plan, state: LockState, site: Site, *, mounts: bool = False
) -> dict[str, Content]:
    """All that plain `docker build` needs. Its `downloads` stage runs this module, so the tool goes along."""
    # It starts from an image that the builder pulls, and installs system packages by their names.
    followed = state.lock.model_copy(update={"system": None}) if state.lock else None
    if followed and state.is_fresh and not state.inputs.adds_nothing:
        plan = make_plan(plan.inputs, followed)
    dockerfile = plan.printed(mounts=mounts, pins=_pins(plan, state, site))
    files: dict[str, Content] = {"Dockerfile": dockerfile.encode(), **step_files(plan, site)}
    packages = Packages(site)
    own = [direct.file for direct in plan.lock.direct] if plan.lock else []
    _fetch_direct(plan, own, packages)
    files |= {f"downloader/local/{file.file}": packages.path(file.sha256) for file in own}
    if plan.downloads_packages:
        files |= under("downloader", _downloader(plan, state.inputs, followed))
    return files


def _pins(plan: Plan, state: LockState, site: Site) -> list[BasePin]:
    pins = list(lock_request(plan.inputs, site).pins.stored().values())
    if state.lock and state.lock.system and state.lock.system.os_pin:
        pins.append(state.lock.system.os_pin)
    return pins


def _downloader(plan: Plan, inputs: LockInputs, lock: Lock | None) -> dict[str, Content]:
    """The tool itself, and what `download_all` is to fetch."""
    request = {
        "inputs": inputs.model_dump(mode="json"),
        "lock": lock.model_dump(mode="json") if lock else None,
    }
    files: dict[str, Content] = {
        "request.json": json.dumps(request, indent=1).encode(),
        "requirements.txt": paths.REQUIREMENTS,
    }
    for name, content in source_files(paths.PACKAGE).items():
        if not name.startswith("data/"):
            files[f"vllm_kiln/{name}"] = content
    for module in ("__init__", *plugin.__all__):
        files[f"plugin/vllm_kiln_plugin/{module}.py"] = paths.PLUGIN / "vllm_kiln_plugin" / f"{module}.py"
    for path in local_files(plan.device):
        files[f"local/{path.name}"] = path
    return files


def download_all(request_folder: Path, target: Path) -> None:
    from vllm_kiln.locking.resolving import Resolver

    request = json.loads((request_folder / "request.json").read_text())
    inputs = LockInputs.model_validate(request["inputs"])
    lock = Lock.model_validate(request["lock"]) if request["lock"] else None
    packages = Packages(open_site(os.environ, Progress()))
    for file in request_folder.glob("local/*"):
        packages.add(file)
    base = None
    if not inputs.conda:
        probed = json.loads(Path("/base.json").read_text().splitlines()[-1])
        base = BaseContents(**{name: probed[name] for name in BaseContents.model_fields})
    state = LockState(inputs, target, lock, base)
    if not state.is_fresh or lock is None:
        lock = Resolver(inputs, state.previous, frozenset(), packages, base).resolve()
        check_extras(lock, packages)
    for folder, downloads in download_layout(lock).items():
        write_downloads(downloads, target / folder, packages)


def write_downloads(downloads: Mapping[str, Download], folder: Path, packages: Packages) -> None:
    packages.fetch([download.locked for download in downloads.values() if download.locked])
    write_folder(laid_out(downloads, packages), folder)


if __name__ == "__main__":
    try:
        download_all(Path(sys.argv[1]), Path(sys.argv[2]))
    except KilnError as error:
        sys.exit(redact(str(error)))
