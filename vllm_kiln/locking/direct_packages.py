"""Turn a package that is named by its place into one file in the cache: its wheel, or an archive of its source."""

import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from vllm_kiln._util.cache import is_intact
from vllm_kiln._util.files import file_sha256, is_program, value_sha256
from vllm_kiln._util.masking import remember_password_in
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln.devices.requirements import Direct
from vllm_kiln.devices.values import refuse_links_out
from vllm_kiln.downloads.git import fetch_commit, tree_of
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import ARCHIVE_ERRORS, LockedFile
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.locking.extras import extras_adding, with_implied
from vllm_kiln.locking.lock_file import LOCK_NAME, DirectInput, LockedDirect
from vllm_kiln.locking.source_reader import SourceArchive, SourceReader
from vllm_kiln.locking.vllm_source import wheel_metadata
from vllm_kiln.site.addresses import without_login

# What a build on the host leaves in a project's folder.
_BUILD_OUTPUT = re.compile(r"build/(lib|bdist)[^/]*/.*|(.*/)?[^/]*\.egg-info/.*")


def direct_input(direct: Direct, device_files: Sequence[Path]) -> DirectInput:
    place = Path(direct.place)
    if not direct.is_local:
        origin = value_sha256(without_login(direct.place))
    elif place.is_dir():
        files = _files(place)
        refuse_links_out(place, files, device_files)
        origin = value_sha256({name: [file_sha256(path), is_program(path)] for name, path in files.items()})
    else:
        origin = file_sha256(place)
    return DirectInput(
        origin=origin[:32], package=direct.name, extras=list(direct.extras), marker=direct.marker
    )


def lock_direct(
    direct: Direct, origin: str, reader: SourceReader, python: str, earlier: LockedDirect | None
) -> LockedDirect:
    """Learn what the package needs with that version of Python. It stays on the `earlier` pin."""
    packages = reader.sources
    sha256, commit = store_direct(direct, earlier, packages)
    path = packages.path(sha256)
    tools: list[str] = []
    try:
        if direct.file_name.endswith(".whl"):
            metadata = wheel_metadata(path)
            file = direct.file_name
        else:
            suffix = ".zip" if zipfile.is_zipfile(path) else ".tar.gz"
            archive = SourceArchive(
                f"python.packages: {direct.place}", sha256, _fallback_version(direct, commit or origin)
            )
            metadata, tools = reader.read(archive, python, with_tools=True)
            stem = canonicalize_name(metadata["Name"]).replace("-", "_")
            file = f"{stem}-{Version(metadata['Version'])}{suffix}"
    except (*ARCHIVE_ERRORS, shutil.ReadError, StopIteration):
        raise UsageError(
            f"{direct.place} is no wheel or source archive.",
            "Check the URL. A server that wants a login may have sent its login page.",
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
    """A lock records no address, so what a project asks for by address must be one of the device's own entries."""
    listed = {direct.file.name for direct in directs}
    cleaned = []
    for direct, wanted in zip(directs, inputs, strict=True):
        name = direct.file.name
        changes = {
            "requires": _plain_requirements(direct.requires, name, listed, wanted.extras),
            "build_requires": _plain_requirements(direct.build_requires, name, listed=set(), extras=()),
        }
        cleaned.append(direct.model_copy(update=changes))
    return cleaned


def _plain_requirements(
    lines: Iterable[str], asker: str, listed: set[str], extras: Iterable[str]
) -> list[str]:
    """A `listed` package loses its address. Any other with an address is refused, or dropped if it is not needed."""
    requirements = list(map(Requirement, lines))
    asked_extras = with_implied(extras, asker, requirements)
    plain = []
    for requirement in requirements:
        if not requirement.url or canonicalize_name(requirement.name) in listed:
            requirement.url = None
            plain.append(str(requirement))
            continue
        its_extras = extras_adding(requirement)
        if not its_extras or its_extras & asked_extras:
            raise UsageError(
                f"{asker} asks for {requirement.name} by its URL, which a lock cannot contain.",
                f'Add "{requirement.name} @ URL" to python.packages. A build tool must come from an index.',
            )
    return plain


def store_direct(direct: Direct, locked: LockedDirect | None, packages: Packages) -> tuple[str, str]:
    """Return the file's hash, and for git the commit."""
    if direct.is_local:
        place = Path(direct.place)
        if place.is_dir():
            return _store_zip(_files(place), packages), ""
        return packages.add(place), ""
    address = _with_variables(direct.place.partition("#")[0], packages.site.environment)
    if address.startswith("git+"):
        return _store_from_git(direct, address, locked, packages)
    sha256 = locked.file.sha256 if locked else direct.options.get("sha256")
    return packages.download(address, sha256), ""


def _store_from_git(
    direct: Direct, address: str, locked: LockedDirect | None, packages: Packages
) -> tuple[str, str]:
    site = packages.site
    repository, ref = _repository_and_ref(address)
    commit = locked.commit if locked else ""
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
    if not at:
        return f"{parts.scheme}://{parts.netloc}{parts.path}", ""
    return f"{parts.scheme}://{parts.netloc}{path}", ref


def _with_variables(address: str, environment: Mapping[str, str]) -> str:
    """`${NAME}` keeps a login out of the file, as it does for pip."""
    for name in re.findall(r"\$\{(\w+)}", address):
        if not environment.get(name):
            raise UnavailableError(
                f"A URL in python.packages needs ${{{name}}}.", f"Set the variable {name}."
            )
        address = address.replace(f"${{{name}}}", environment[name])
    if not address.startswith("git+ssh:"):
        remember_password_in(address)
    return address


def _files(project: Path) -> dict[str, Path]:
    files = {}
    for name, path in list_tree(project).files.items():
        if not LOCK_NAME.fullmatch(path.name) and not _BUILD_OUTPUT.fullmatch(name):
            files[name] = path
    return files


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


def _fallback_version(direct: Direct, pin: str) -> str:
    with suppress(InvalidVersion):
        ref = _repository_and_ref(direct.place.partition("#")[0])[1]
        if direct.place.startswith("git+") and "." in ref:
            return str(Version(ref))
    return f"0+g{pin[:9]}"
