"""Make the OS image from Debian's locked packages. That needs no registry, no root, and nothing on the host."""

import io
import posixpath
import re
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from vllm_kiln._util.files import file_sha256, value_sha256
from vllm_kiln._util.paths import IN_IMAGE_SCRIPTS
from vllm_kiln._util.platforms import Platform
from vllm_kiln.downloads.store import LockedFile, Store
from vllm_kiln.engine.client import OUR_LABEL, Engine, Image
from vllm_kiln.engine.containers import Deadline, created
from vllm_kiln.engine.launch import Launch
from vllm_kiln.engine.loading import load_image
from vllm_kiln.errors import BuildError, KilnError, UnavailableError, last_lines
from vllm_kiln.host.remedies import host_remedy
from vllm_kiln.oci.images import DEFAULT_PATH, Configuration, OciImage
from vllm_kiln.oci.layers import Layer
from vllm_kiln.oci.store import LayerStore, StepResult
from vllm_kiln.oci.tars import FILE_TIME, Entry, as_file, file_entries, read_entries

PACKAGES = ("apt=?essential", "apt=?priority(required)", "apt=apt", "apt=ca-certificates")
"""What Debian's own image has, and the public CAs."""
_SCRIPT = IN_IMAGE_SCRIPTS / "install_os.sh"
# What an engine puts into each container.
_ADDED_BY_ENGINES = re.compile(
    r"\.dockerenv|(dev|proc|sys)/.+|etc/(hostname|hosts|mtab|resolv\.conf)|run/\.containerenv"
)
_AR_START = 8
_AR_HEADER = 60
_SECONDS = 3600


def debian_key(files: Sequence[LockedFile]) -> str:
    """Its key in the layer store."""
    return value_sha256([file_sha256(_SCRIPT), *(file.sha256 for file in files)])


def find_debian(engine: Engine, files: Sequence[LockedFile], platform: Platform) -> Image | None:
    """The image, if the engine or the layer store has it."""
    store = LayerStore(engine.site.cache)
    result = store.result(debian_key(files))
    if result and store.is_intact(result.layers[0]):
        return _loaded(engine, result.layers[0], platform)
    return None


def make_debian(engine: Engine, files: Sequence[LockedFile], platform: Platform) -> Image:
    """The packages must have been downloaded."""
    store = LayerStore(engine.site.cache)
    with engine.site.progress.step(f"Install Debian from {len(files)} locked packages", "base"):
        unpacked = store.add(_unpacked(files, Store(engine.site)), "Debian's unpacked packages")
        layer = _installed(engine, unpacked, platform)
        store.remember(debian_key(files), StepResult(layers=[layer]))
        return _loaded(engine, layer, platform)


def _unpacked(files: Sequence[LockedFile], downloads: Store) -> Iterator[Entry]:
    """A system in which dpkg can run, with the packages themselves for it to install."""
    packages = {f"inputs/{posixpath.basename(file.file)}": downloads.path(file.sha256) for file in files}
    yield from file_entries({f"inputs/{_SCRIPT.name}": _SCRIPT, **packages})
    seen = {"."}
    for package in packages.values():
        for header, content in read_entries(io.BytesIO(_data_of(package.read_bytes()))):
            name = posixpath.normpath(header.name)
            if name not in seen:
                seen.add(name)
                yield header, content


def _installed(engine: Engine, unpacked: Layer, platform: Platform) -> Layer:
    site = engine.site
    variables = {"SOURCE_DATE_EPOCH": str(FILE_TIME)}  # For the dates in /etc/shadow.
    with engine.temporary("tag", tag := f"vllm-kiln/layer:unpacked-{uuid.uuid4().hex}"):
        image = load_image(engine, _image_of(unpacked, platform), tag)
        arguments = [f"/inputs/{_SCRIPT.name}"]
        launch = Launch(image.id, "os", arguments, "/bin/sh", variables, platform=str(platform))
        with created(engine, launch) as container:
            output = container.start()
            if container.wait(Deadline(_SECONDS)) != 0:
                output += container.logs()
                log = site.cache.new_log("os", "install")
                log.write(output)
                raise _failure(output, log.path)
            exported = read_entries(as_file(engine.api.export(container.name)))
            entries = (entry for entry in exported if not _ADDED_BY_ENGINES.fullmatch(entry[0].name))
            return LayerStore(site.cache).add(entries, "Debian's locked packages")


def _failure(output: str, log: Path) -> KilnError:
    problem = f"Debian could not be installed:\n{last_lines(output, 8)}"
    remedy = host_remedy(output)
    return UnavailableError(problem, remedy) if remedy else BuildError(problem, f"Log: {log}")


def _data_of(package: bytes) -> bytes:
    """A .deb is an `ar` archive, whose third member holds the files."""
    start = _AR_START
    for _ in range(3):
        size = int(package[start + 48 : start + 58])
        member = package[start + _AR_HEADER : start + _AR_HEADER + size]
        start += _AR_HEADER + size + size % 2
    return member


def _image_of(layer: Layer, platform: Platform) -> OciImage:
    configuration = Configuration().but(
        variables=[f"PATH={DEFAULT_PATH}"], command=["bash"], labels={OUR_LABEL: "os"}
    )
    return OciImage(platform.architecture, configuration, (layer,))


def _loaded(engine: Engine, layer: Layer, platform: Platform) -> Image:
    image = _image_of(layer, platform)
    return load_image(engine, image, f"vllm-kiln/os:debian-{image.digest[7:19]}")
