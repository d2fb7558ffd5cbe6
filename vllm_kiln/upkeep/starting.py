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
from vllm_kiln.devices.catalog import FILE_NAME, Catalog, Device
from vllm_kiln.devices.explaining import json_schema
from vllm_kiln.errors import UsageError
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
    *(f".github/workflows/{it}.yml" for it in ("images", "device", "upgrade")),
)
_GITLAB, _GITLAB_BESIDE, _RUNNERS = ".gitlab-ci.yml", ".ci/kiln.gitlab-ci.yml", ".ci/runners.yml"


def start_device(name: str, folder: Path, parent: Device, service: str | None, site: Site) -> list[Path]:
    """Return the files that were written. None is, unless all can be."""
    file = folder / name / FILE_NAME
    command = f"{site.command} {shlex.join(['--images', str(folder), '--device', name])}"
    values = {"schema": SCHEMA, "parent": parent.name, "version": parent.spec.vllm.version}
    files = {file: render_template("device.toml.j2", command=" ".join(command.split()), **values)}
    files |= _pipeline(service, name, folder, site) if service else {}
    for path in (path for path in files if os.path.lexists(path)):
        if path == file or not path.is_file() or read_text(path) != files[path]:
            raise UsageError(
                f"{path} exists, so nothing was written.", "Choose another name, or move that file away."
            )
    files[folder / SCHEMA] = json.dumps(json_schema(), indent=1) + "\n"
    files |= _naming_the_folder(folder, site)
    for path, text in files.items():
        write_atomically(path.resolve(), text)
        if text.startswith("#!"):
            path.chmod(0o755)
    return [*files, *_first_lock(name, folder, parent, site)]


def _first_lock(name: str, folder: Path, parent: Device, site: Site) -> list[Path]:
    """A device that only CI ever builds would get no lock, and so move with each newer vllm-kiln."""
    folders = [file.parent.parent for file in reversed(parent.users_files)]
    device = Catalog([*folders, folder]).one(name)
    locker = Locker(device, parse_platform("amd64"), site)
    if locker.keep_release(locker.state()):
        return [folder / name / locker.paths[0].name]
    return []


def _naming_the_folder(folder: Path, site: Site) -> dict[Path, str]:
    """Only in the team's own project: not in the tool's checkout, and not for a folder outside this one."""
    here, in_use = Path("kiln.toml"), kiln_toml_in_use(site.environment, Path.cwd())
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
    above = user_path(folder).parents
    around = Path.cwd() if user_path(folder).is_relative_to(Path.cwd()) else above[0]
    top = next((it for it in (user_path(folder), *above) if os.path.lexists(it / ".git")), around)
    images = user_path(folder).relative_to(top).as_posix()
    texts = {".ci/vllm-kiln": render_template("ci-tool.sh.j2", package=_own_package(), images=f"./{images}")}
    texts |= {path: _shipped(path) for path in (*_SCRIPTS, *(_GITHUB if service == "github" else ()))}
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
    named = {path: text.replace("KILN_DEVICES:-cpu", f"KILN_DEVICES:-{name}") for path, text in texts.items()}
    return {
        Path(os.path.relpath(top / path)): text.replace("KILN_DEVICES: cpu", f'KILN_DEVICES: "{name}"')
        for path, text in named.items()
    }


def _shipped(path: str) -> str:
    return (paths.DATA / path).read_text(encoding="utf-8")


def _own_package() -> str:
    """Where pip got this very tool, if a runner can get it there too. A name alone could be a stranger's."""
    with suppress(metadata.PackageNotFoundError):
        origin = json.loads(metadata.distribution("vllm-kiln").read_text("direct_url.json") or "{}")
        if paths.INSTALLED and origin.get("url", "").startswith("http"):
            commit, address = origin.get("vcs_info", {}).get("commit_id"), without_login(origin["url"])
            return f"git+{address}@{commit}" if commit else address
    return ""
