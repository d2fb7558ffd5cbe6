"""Make the OS image from Debian's locked packages. That needs no registry, no root, and nothing on the host."""

import io
import posixpath
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path

from vllm_kiln._util.files import file_sha256, value_sha256
from vllm_kiln._util.paths import IN_IMAGE_SCRIPTS
from vllm_kiln._util.platforms import Platform
from vllm_kiln._util.remedies import host_remedy
from vllm_kiln.building.sealing import timestamp
from vllm_kiln.downloads.store import Store
from vllm_kiln.engine.assembling import FILE_TIME, load_assembled, write_timeless
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import Deadline, created
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import BuildError, UnavailableError, last_lines
from vllm_kiln.locking.lock_file import SystemFile

PACKAGES = ("apt=?essential", "apt=?priority(required)", "apt=apt", "apt=ca-certificates")
"""What Debian's own image has, and the public CAs."""
_SCRIPT = IN_IMAGE_SCRIPTS / "install_os.sh"
# What an engine puts into each container.
_THE_ENGINES = re.compile(
    r"\.dockerenv|(dev|proc|sys)/.+|etc/(hostname|hosts|mtab|resolv\.conf)|run/\.containerenv"
)
_AR_START, _AR_HEADER = 8, 60


def debian_tag(files: Sequence[SystemFile]) -> str:
    return f"vllm-kiln/os:debian-{value_sha256([file_sha256(_SCRIPT), *(it.sha256 for it in files)])[:12]}"


def make_debian(engine: Engine, files: Sequence[SystemFile], platform: Platform) -> Image:
    """The store must have the files."""
    site, tag = engine.site, debian_tag(files)
    with (
        site.progress.step(f"Install Debian from {len(files)} locked packages", "base"),
        site.cache.scratch() as folder,
        engine.temporary("tag", unpacked := f"vllm-kiln/layer:{folder.name}"),
    ):
        _unpack(files, Store(site), folder / "unpacked")
        image = _load(engine, folder / "unpacked", platform, unpacked)
        variables = {"SOURCE_DATE_EPOCH": str(FILE_TIME)}  # For the dates in /etc/shadow.
        launch = Launch(
            image.id, "os", [f"/inputs/{_SCRIPT.name}"], "/bin/sh", variables, platform=str(platform)
        )
        with created(engine, launch) as container:
            reason = container.start()
            if container.wait(Deadline(3600)) != 0:
                (log := site.cache.new_log("os", "install")).write(output := reason + container.logs())
                problem, remedy = (
                    f"Debian could not be installed:\n{last_lines(output, 8)}",
                    host_remedy(output),
                )
                raise (UnavailableError if remedy else BuildError)(problem, remedy or f"Log: {log.path}")
            with (folder / "installed").open("wb") as exported:
                exported.writelines(engine.api.export(container.name))
        write_timeless(folder / "installed", folder / "layer", leaves_out=_THE_ENGINES.fullmatch)
        return _load(engine, folder / "layer", platform, tag)


def _unpack(files: Sequence[SystemFile], store: Store, target: Path) -> None:
    """Write a layer in which dpkg can run, with the packages themselves for it to install."""
    seen = {"."}
    with tarfile.open(target, "w") as layer:
        layer.add(_SCRIPT, f"inputs/{_SCRIPT.name}", filter=_as_root)
        for file in files:
            layer.add(store.path(file.sha256), f"inputs/{posixpath.basename(file.file)}", filter=_as_root)
            with tarfile.open(fileobj=io.BytesIO(_data_of(store.path(file.sha256).read_bytes()))) as data:
                for member in data:
                    if (name := posixpath.normpath(member.name)) not in seen:
                        seen.add(name)
                        layer.addfile(member, data.extractfile(member) if member.isfile() else None)


def _as_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    return entry


def _data_of(package: bytes) -> bytes:
    """A .deb is an `ar` archive, whose third member holds the files."""
    start = _AR_START
    for _ in range(3):
        size = int(package[start + 48 : start + 58])
        member = package[start + _AR_HEADER : start + _AR_HEADER + size]
        start += _AR_HEADER + size + size % 2
    return member


def _load(engine: Engine, layer: Path, platform: Platform, tag: str) -> Image:
    config = {
        "os": "linux",
        "architecture": platform.architecture,
        "created": timestamp(FILE_TIME),
        "config": {
            "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
            "Cmd": ["bash"],
            "Labels": {"io.vllm-kiln.layer": "os"},
        },
        "history": [{"created": timestamp(FILE_TIME), "created_by": "vllm-kiln: Debian's locked packages"}],
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{file_sha256(layer)}"]},
    }
    return load_assembled(engine, config, [], [layer], tag)[0]
