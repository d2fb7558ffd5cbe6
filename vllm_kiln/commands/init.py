"""The files that `init` writes: a device, its lock, the schema for editors, and the team's own pipeline."""

import json
import os
import re
import shlex
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import tomlkit

from vllm_kiln._util import paths
from vllm_kiln._util.files import write_atomically
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln._util.user_files import read_text, user_path
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.devices.catalog import FILE_NAME, IMAGE_NAME, Catalog
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.explaining import json_schema
from vllm_kiln.errors import UsageError, one_of
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.planning.dockerfile import render_template
from vllm_kiln.site.addresses import without_login
from vllm_kiln.site.settings import kiln_toml_in_use
from vllm_kiln.site.site import Site

SCHEMA = "device.schema.json"
_SCRIPTS = (".ci/upgrade", ".ci/propose-upgrades", ".ci/install-scanners")
_GITHUB = (
    ".ci/kiln",
    ".ci/make-room",
    ".github/workflows/images.yml",
    ".github/workflows/device.yml",
    ".github/workflows/upgrade.yml",
)
_GITLAB = ".gitlab-ci.yml"
_GITLAB_BESIDE = ".ci/kiln.gitlab-ci.yml"
_RUNNERS = ".ci/runners.yml"
_LONGEST_NAME = 64


def init(workspace: Workspace, name: str, extends: str | None, service: str | None) -> list[Path]:
    if not IMAGE_NAME.fullmatch(name) or len(name) > _LONGEST_NAME or name == "all":
        problem = f"{name!r} cannot be a device's name."
        raise UsageError(problem, f"Use up to {_LONGEST_NAME} small letters and digits, joined by - or _.")
    folder = workspace.images[-1].expanduser() if workspace.images else Path("my-images")
    if user_path(folder) == paths.BUILT_IN_DEVICES:
        raise UsageError(f"{folder} contains the built-in devices.", "Give --images another folder.")
    catalog = Catalog([path for path in (*workspace.images, folder) if path.is_dir()])
    for other in folder.glob("*/device.toml"):
        if catalog.is_same_name(other.parent.name, name):
            raise UsageError(f"{other} exists, so nothing was written.", "Choose another name.")
    if service:
        one_of(service, ("github", "gitlab"), "CI service")
    parent = catalog.one("cpu" if extends is None else extends)
    written = _write_files(name, folder, parent, service, workspace.site)
    if parent.spec.base.image or parent.spec.base.dockerfile:
        workspace.progress.note(
            f"Run `lock --device {name}` and commit the result. CI builds only what is pinned."
        )
    return written


def _write_files(name: str, folder: Path, parent: Device, service: str | None, site: Site) -> list[Path]:
    """Return the files that were written. None is, unless all can be."""
    file = folder / name / FILE_NAME
    command = f"{site.command} {shlex.join(['build', '--images', str(folder), '--device', name])}"
    values = {"schema": SCHEMA, "parent": parent.name, "version": parent.spec.vllm.version}
    files = {file: render_template("device.toml.j2", command=" ".join(command.split()), **values)}
    if service:
        files |= _pipeline(service, name, folder, site)
    for path, text in files.items():
        is_same_already = path != file and path.is_file() and read_text(path) == text
        if os.path.lexists(path) and not is_same_already:
            raise UsageError(
                f"{path} exists, so nothing was written.", "Choose another name, or move that file away."
            )
    files[folder / SCHEMA] = json.dumps(json_schema(), indent=1) + "\n"
    files |= _kiln_toml_with_folder(folder, site)
    for path, text in files.items():
        write_atomically(path.resolve(), text)
        if text.startswith("#!"):
            path.chmod(0o755)
    return [*files, *_first_lock(name, folder, parent, site)]


def _first_lock(name: str, folder: Path, parent: Device, site: Site) -> list[Path]:
    """A device that only CI ever builds would get no lock, and so move with each newer vllm-kiln."""
    folders = [own.parent for own in reversed(parent.users_folders)]
    device = Catalog([*folders, folder]).one(name)
    locker = Locker(device, parse_platform("amd64"), site)
    if locker.keep_release(locker.state()):
        return [folder / name / locker.paths[0].name]
    return []


def _kiln_toml_with_folder(folder: Path, site: Site) -> dict[Path, str]:
    """Only in the team's own project: not in the tool's checkout, and not for a folder outside this one."""
    here = Path("kiln.toml")
    in_use = kiln_toml_in_use(site.environment, Path.cwd())
    is_elsewhere = Path.cwd() == paths.DATA or not user_path(folder).is_relative_to(Path.cwd())
    if is_elsewhere or user_path(folder) in map(Path, site.settings.images):
        return {}
    # A new file here would hide the mirrors of the one in use.
    if site.settings.images or (in_use and user_path(in_use) != user_path(here)):
        site.progress.note(f"To leave --images out, add {folder} to `images` in {in_use}.")
        return {}
    line = tomlkit.dumps({"images": os.path.relpath(folder)})
    return {here: line + (read_text(here) if in_use else "")}


def _pipeline(service: str, name: str, folder: Path, site: Site) -> dict[Path, str]:
    """The project's own pipelines, which reach the tool through one script."""
    top = _project_folder(user_path(folder))
    images = user_path(folder).relative_to(top).as_posix()
    texts = {".ci/vllm-kiln": render_template("ci-tool.sh.j2", package=_own_package(), images=f"./{images}")}
    texts |= {path: _shipped(path) for path in _SCRIPTS}
    if service == "github":
        texts |= {path: _shipped(path) for path in _GITHUB}
    if service == "gitlab":
        jobs = re.sub(r"(?m)\A#.*\n|^tests:\n(  .*\n)+\n", "", _shipped("examples/gitlab/gitlab-ci.yml"))
        has_own = (top / _GITLAB).exists() and ".ci/vllm-kiln" not in read_text(top / _GITLAB)
        texts[_GITLAB_BESIDE if has_own else _GITLAB] = jobs.replace("examples/gitlab/runners.yml", _RUNNERS)
        texts[_RUNNERS] = _shipped("examples/gitlab/runners.yml")
        if has_own:
            site.progress.note(
                f"Include {_GITLAB_BESIDE} from your {_GITLAB}, with the stages test, select and images."
            )
    if (top / ".ci/vllm-kiln").exists() and all((top / path).exists() for path in texts):
        site.progress.note(f"The pipeline is there already. To build {name} too, add it to KILN_DEVICES.")
        return {}
    if not _own_package():
        site.progress.note(
            "Say in .ci/vllm-kiln, or in the CI variable KILN_PACKAGE, where the jobs get vllm-kiln."
        )
    files = {}
    for path, text in texts.items():
        text = text.replace("KILN_DEVICES:-cpu", f"KILN_DEVICES:-{name}")
        text = text.replace("KILN_DEVICES: cpu", f'KILN_DEVICES: "{name}"')
        files[Path(os.path.relpath(top / path))] = text
    return files


def _project_folder(folder: Path) -> Path:
    """The top of the git repository that `folder` is in. With none, the current folder or the one above it."""
    for candidate in (folder, *folder.parents):
        if os.path.lexists(candidate / ".git"):
            return candidate
    return Path.cwd() if folder.is_relative_to(Path.cwd()) else folder.parent


def _shipped(path: str) -> str:
    return (paths.DATA / path).read_text(encoding="utf-8")


def _own_package() -> str:
    """Where pip got this very tool, if a runner can get it there too. A name alone could be a stranger's."""
    with suppress(metadata.PackageNotFoundError):
        origin = json.loads(metadata.distribution("vllm-kiln").read_text("direct_url.json") or "{}")
        if paths.INSTALLED and origin.get("url", "").startswith("http"):
            commit = origin.get("vcs_info", {}).get("commit_id")
            address = without_login(origin["url"])
            return f"git+{address}@{commit}" if commit else address
    return ""
