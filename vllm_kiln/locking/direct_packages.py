"""Turn a package that is named by its place into one file in the cache: its wheel, or an archive of its source."""

import email
import re
import shutil
import sys
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from email.message import Message
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pyproject_hooks import BackendUnavailable, BuildBackendHookCaller
from uv import find_uv_bin

from vllm_kiln._util.cache import is_intact
from vllm_kiln._util.files import file_sha256, is_program, value_sha256
from vllm_kiln._util.masking import remember_password_in
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln._util.user_files import read_text, tomllib
from vllm_kiln.devices.requirements import Direct
from vllm_kiln.devices.values import refuse_links_out
from vllm_kiln.downloads.git import fetch_commit, tree_of
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import ARCHIVE_ERRORS, LockedFile
from vllm_kiln.errors import BuildError, UnavailableError, UsageError, last_lines
from vllm_kiln.locking.extras import extras_adding, with_implied
from vllm_kiln.locking.lock_file import LOCK_NAME, DirectInput, LockedDirect
from vllm_kiln.locking.python_versions import uv_runner
from vllm_kiln.locking.vllm_source import wheel_metadata
from vllm_kiln.site.addresses import without_login

# What a build on the host leaves in a project's folder.
_BUILD_OUTPUT = re.compile(r"build/(lib|bdist)[^/]*/.*|(.*/)?[^/]*\.egg-info/.*")


def direct_input(direct: Direct, device_files: Sequence[Path]) -> DirectInput:
    place = Path(direct.place)
    if not direct.is_local:
        origin = value_sha256(without_login(direct.place))
    elif place.is_dir():
        refuse_links_out(place, files := _files(place), device_files)
        origin = value_sha256({name: [file_sha256(it), is_program(it)] for name, it in files.items()})
    else:
        origin = file_sha256(place)
    return DirectInput(
        origin=origin[:32], package=direct.name, extras=list(direct.extras), marker=direct.marker
    )


def lock_direct(
    direct: Direct, origin: str, packages: Packages, earlier: LockedDirect | None
) -> LockedDirect:
    """As pip does, this runs the project's build backend to learn what it needs. It stays on the `earlier` pin."""
    sha256, commit = store_direct(direct, earlier, packages)
    path, tools = packages.path(sha256), list[str]()
    try:
        if direct.file_name.endswith(".whl"):
            metadata, file = wheel_metadata(path), direct.file_name
        else:
            suffix = ".zip" if zipfile.is_zipfile(path) else ".tar.gz"
            metadata, tools = _ask_the_backend(direct, path, suffix, commit or origin, packages)
            file = f"{canonicalize_name(metadata['Name']).replace('-', '_')}-{Version(metadata['Version'])}{suffix}"
    except (*ARCHIVE_ERRORS, shutil.ReadError, StopIteration):
        raise UsageError(
            f"{direct.place} is no wheel or source archive.",
            "Check the address. A server that wants a login may have sent its login page.",
        ) from None
    name = canonicalize_name(metadata["Name"])
    if direct.name not in ("", name):
        raise UsageError(f"{direct.place} is the package {name}, not {direct.name}.", "Correct the name.")
    return LockedDirect(
        origin=origin,
        commit=commit,
        file=LockedFile(name=name, version=str(Version(metadata["Version"])), file=file, sha256=sha256),
        requires=metadata.get_all("Requires-Dist", []),
        build_requires=tools,
    )


def without_addresses(directs: Sequence[LockedDirect], inputs: Sequence[DirectInput]) -> list[LockedDirect]:
    """A lock holds none, so what a project asks for by address must be one of the device's own entries."""
    listed = {direct.file.name for direct in directs}

    def plain(lines: Iterable[str], asker: str, allowed: set[str], extras: Iterable[str] = ()) -> list[str]:
        requirements = list(map(Requirement, lines))
        asked = with_implied(extras, asker, requirements)
        for it in (it for it in requirements if it.url):
            is_needed = not extras_adding(it) or extras_adding(it) & asked
            if is_needed and canonicalize_name(it.name) not in allowed:
                raise UsageError(
                    f"{asker} asks for {it.name} by its address, which a lock cannot hold.",
                    f'Add "{it.name} @ ADDRESS" to python.packages. A build tool must come from an index.',
                )
        kept = [it for it in requirements if not it.url or canonicalize_name(it.name) in allowed]
        for it in kept:
            it.url = None
        return list(map(str, kept))

    return [
        it.model_copy(
            update={
                "requires": plain(it.requires, it.file.name, listed, wanted.extras),
                "build_requires": plain(it.build_requires, it.file.name, set()),
            }
        )
        for it, wanted in zip(directs, inputs, strict=True)
    ]


def store_direct(direct: Direct, locked: LockedDirect | None, packages: Packages) -> tuple[str, str]:
    """Return the file's hash, and for git the commit."""
    site, place = packages.site, Path(direct.place)
    if direct.is_local:
        return _store_zip(_files(place), packages) if place.is_dir() else packages.add(place), ""
    address = _with_variables(direct.place.partition("#")[0], site.environment)
    if not address.startswith("git+"):
        return packages.download(address, locked.file.sha256 if locked else direct.options.get("sha256")), ""
    (repository, ref), commit = _repository_and_ref(address), locked.commit if locked else ""
    if not (commit and is_intact(tree_of(commit, site))):
        name = locked.file.name if locked else direct.name or "NAME"
        commit = fetch_commit(repository, commit or ref or "HEAD", name, site)
    top = tree_of(commit, site).resolve()
    project = (top / direct.options.get("subdirectory", "")).resolve()
    if not (project.is_dir() and project.is_relative_to(top)):
        raise UsageError(f"{direct.place}: the repository has no such subdirectory.", "Correct it.")
    return _store_zip(list_tree(project, fetched=True).files, packages), commit


def _repository_and_ref(address: str) -> tuple[str, str]:
    parts = urlsplit(address.removeprefix("git+"))
    path, at, ref = parts.path.rpartition("@")
    return f"{parts.scheme}://{parts.netloc}{path if at else ref}", ref if at else ""


def _with_variables(address: str, environment: Mapping[str, str]) -> str:
    """`${NAME}` keeps a login out of the file, as it does for pip."""
    for name in re.findall(r"\$\{(\w+)}", address):
        if not environment.get(name):
            raise UnavailableError(
                f"An address in python.packages needs ${{{name}}}.", f"Set the variable {name}."
            )
        address = address.replace(f"${{{name}}}", environment[name])
    if not address.startswith("git+ssh:"):
        remember_password_in(address)
    return address


def _files(project: Path) -> dict[str, Path]:
    files = list_tree(project).files.items()
    return {
        name: it for name, it in files if not (LOCK_NAME.fullmatch(it.name) or _BUILD_OUTPUT.fullmatch(name))
    }


def _store_zip(files: Mapping[str, Path], packages: Packages) -> str:
    """With no compression, time or owner, so that the same files give the same hash on any machine."""
    with packages.site.cache.scratch() as scratch:
        with zipfile.ZipFile(scratch / "source.zip", "w") as archive:
            for name, path in files.items():
                entry = zipfile.ZipInfo(f"source/{name}", (2001, 1, 1, 0, 0, 0))
                entry.external_attr = (0o100755 if is_program(path) else 0o100644) << 16
                entry.file_size = path.stat().st_size
                with path.open("rb") as source, archive.open(entry, "w") as target:
                    shutil.copyfileobj(source, target)
        return packages.add(scratch / "source.zip")


def _ask_the_backend(
    direct: Direct, archive: Path, suffix: str, pin: str, packages: Packages
) -> tuple[Message, list[str]]:
    """The project's metadata, and the tools that build it."""
    site = packages.site
    site.progress.activity(f"reading {direct.file_name}")
    with site.cache.scratch() as scratch, uv_runner(packages, scratch) as run:
        python, uv = (
            str(scratch / "venv/bin/python"),
            [find_uv_bin(), "--no-config", "--quiet", "--color=never"],
        )
        project = _unpacked(archive, suffix, scratch / "unpacked")
        # Without its repository, a project that asks git for its version must be told one.
        variables = (
            {}
            if (project / "PKG-INFO").exists()
            else {"SETUPTOOLS_SCM_PRETEND_VERSION": _version(direct, pin)}
        )

        def succeed(exit_code: int, output: str) -> None:
            if exit_code:
                raise BuildError(
                    f"python.packages: {direct.place} cannot say what it needs:\n{last_lines(output, 12)}",
                    "Make `pip install` of it work on this machine. Or build its wheel, and list that file.",
                )

        def call_hook(
            cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
        ) -> None:
            succeed(*site.run(cmd, Path(cwd or project), **variables, **(extra_environ or {})))

        def installed(tools: Sequence[str]) -> list[str]:
            if tools:
                succeed(*run([*uv, "pip", "install", f"--python={python}", "--", *tools]))
            return list(tools)

        succeed(*run([*uv, "venv", "--no-project", f"--python={sys.executable}", str(scratch / "venv")]))
        try:
            settings = project / "pyproject.toml"
            system = tomllib.loads(read_text(settings)).get("build-system", {}) if settings.exists() else {}
            backend = system.get("build-backend", "setuptools.build_meta:__legacy__")
            hooks = BuildBackendHookCaller(
                str(project), backend, system.get("backend-path"), call_hook, python
            )
            tools = installed(system.get("requires", ["setuptools"]))
            tools += installed(hooks.get_requires_for_build_wheel())
            text = (scratch / hooks.prepare_metadata_for_build_wheel(str(scratch)) / "METADATA").read_bytes()
        except (ValueError, BackendUnavailable) as error:
            raise UsageError(
                f"{direct.place}: its pyproject.toml cannot be used: {error}", "Correct it."
            ) from None
    return email.message_from_bytes(text), sorted(set(tools))


def _unpacked(archive: Path, suffix: str, folder: Path) -> Path:
    if suffix == ".zip":
        shutil.unpack_archive(archive, folder, "zip")
    else:
        shutil.unpack_archive(archive, folder, "tar", filter="data")
    entries = list(folder.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def _version(direct: Direct, pin: str) -> str:
    with suppress(InvalidVersion):
        ref = _repository_and_ref(direct.place.partition("#")[0])[1]
        if direct.place.startswith("git+") and "." in ref:
            return str(Version(ref))
    return f"0+g{pin[:9]}"
