"""The archive of a build's inputs: a tar file whose first member lists every other, with its hash."""

import gzip
import hashlib
import io
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationError

from vllm_kiln._util.files import file_sha256, is_plain_path, is_program
from vllm_kiln._util.tables import Record, first_problem
from vllm_kiln.errors import UsageError, first_few
from vllm_kiln.oci.tars import Entry, Readable, blocks_of, file_header, read_entries, tar_stream
from vllm_kiln.site.site import Site

LISTING = "vllm-kiln-inputs.json"
_LONGEST_LISTING = 64 << 20
_REMEDY = "Copy the archive again, or write it again with `export --inputs`. Nothing was built."


def _require_plain_path(name: str) -> str:
    if not is_plain_path(name):
        raise ValueError(f"{name!r} reaches outside the archive")
    return name


_Member = Annotated[str, AfterValidator(_require_plain_path)]


class ArchivedModel(Record):
    name: str
    revision: str
    folder: _Member


class Listing(Record):
    format: Literal[1] = 1
    device: str
    platform: str
    inputs: str = ""
    """The hash of the build's inputs, and the commit that had them."""
    commit: tuple[str, int] | None = None
    device_folders: list[_Member] = []
    base_image: str = ""
    images: list[str] = []
    """The tags in images.tar."""
    vllm_commit: Annotated[str, Field(pattern=r"^[0-9a-f]*$")] = ""
    test_model: str = ""
    models: dict[str, ArchivedModel] = {}
    """By the name under which a build asks for each."""
    files: dict[_Member, str] = {}


def write_archive(listing: Listing, files: Mapping[str, Path], target: Path, site: Site) -> None:
    is_gzip = target.name.endswith((".gz", ".tgz"))
    with site.progress.step(f"Write {target}", "export"):
        hashes = {name: file_sha256(path) for name, path in files.items()}
        listing = listing.model_copy(update={"files": hashes})
        with (
            site.cache.replacing(target) as unfinished,
            unfinished.open("wb") as file,
            gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0)
            if is_gzip
            else nullcontext(file) as output,
        ):
            for block in tar_stream(_archive_entries(listing, files, site)):
                output.write(block)


def _archive_entries(listing: Listing, files: Mapping[str, Path], site: Site) -> Iterator[Entry]:
    text = listing.model_dump_json(indent=1).encode()
    yield file_header(LISTING, len(text)), io.BytesIO(text)
    total = sum(path.stat().st_size for path in files.values())
    done = 0
    for name, path in files.items():
        mode = 0o755 if is_program(path) else 0o644
        header = file_header(name, path.stat().st_size, mode)
        with path.open("rb") as content:
            yield header, content
        done += header.size
        site.progress.moved(done, done / (total or 1))


def unpack_archive(path: Path, folder: Path, site: Site) -> Listing:
    """Unpack and check the archive. Its members may come in any order, as they do after `tar` has packed it again."""
    if not path.is_file():
        raise UsageError(
            f"--offline {path}: there is no such file.", "Give the archive that `export --inputs` wrote."
        )
    found: dict[str, str] = {}
    name = "its start"
    fault = ""
    with site.progress.step(f"Read {path}", "verify"), path.open("rb") as file:
        try:
            for header, content in read_entries(file):
                if content is None:
                    continue
                name = posixpath.normpath(header.name)
                if not is_plain_path(name):
                    raise UsageError(f"{path} contains {header.name!r}, which reaches outside it.", _REMEDY)
                found[name] = _unpack(content, header.mode, folder / name)
                site.progress.moved(file.tell(), file.tell() / path.stat().st_size)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            fault = f" It cannot be read from {name} on: {error}."
        listing_file = folder / LISTING if LISTING in found else None
        listing = _read_listing(listing_file, path, fault)
        del found[LISTING]
        differences = _describe_differences(listing.files, found)
        if differences:
            raise UsageError(f"{path} is not as it was written. {differences}{fault}", _REMEDY)
    return listing


def _describe_differences(listed: Mapping[str, str], found: Mapping[str, str]) -> str:
    """Both have each file's hash by its name."""
    problems = {
        "are damaged": [name for name in listed if name in found and found[name] != listed[name]],
        "are missing": [name for name in listed if name not in found],
        "do not belong in it": [name for name in found if name not in listed],
    }
    sentences = [f"These files {what}: {first_few(names, 5)}." for what, names in problems.items() if names]
    return " ".join(sentences)


def _unpack(content: Readable, mode: int, target: Path) -> str:
    digest = hashlib.sha256()
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as copy:
        for block in blocks_of(content):
            digest.update(block)
            copy.write(block)
    target.chmod(0o755 if mode & 0o100 else 0o644)
    return digest.hexdigest()


def _read_listing(file: Path | None, archive: Path, fault: str) -> Listing:
    if file is None or file.stat().st_size > _LONGEST_LISTING:
        raise UsageError(
            f"{archive} has no {LISTING}, so it is damaged or is no archive of inputs.{fault}",
            "`export --inputs` writes one. Plain `export` writes an image, which `docker load` takes.",
        )
    try:
        return Listing.model_validate_json(file.read_bytes())
    except ValidationError as error:
        if any(problem["loc"] == ("format",) for problem in error.errors()):
            raise UsageError(
                f"{archive} was written by a newer vllm-kiln.", "Use the one in its tool/ folder."
            ) from None
        raise UsageError(f"{LISTING} in {archive} is damaged: {first_problem(error)}.", _REMEDY) from None
