"""The machine that the engine runs on. If that is not this one, a container looks at it."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from docker.errors import APIError

from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import Container, created, run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import UnavailableError
from vllm_kiln.host.fit import GPU_HOOKS
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.host.machine import GROUP_FILE, PCI_SLOTS, READ_FILES, Machine, this_machine

_LOOK = r"""
printf '%s %s %s %s\n' "$(uname -m)" "$(grep -c ^processor /proc/cpuinfo)" $(stat -f -c '%a %S' /)
IFS='
'
for path in $KILN_PATHS; do stat -L -c 'S %f %u %g %n' "$path" || stat -c 'S %f %u %g %n' "$path"; done
for path in $KILN_FILES; do [ -f "$path" ] && grep -aHZ '' "$path" | head -n 200 | tr '\0' '\t' | sed 's|^|T |'; done
true
"""
_NOBODY = "65534:65534"
_HOST = "/host"
# Numbered nodes can be found only by listing /dev. Other programs keep their data in these parts of it.
_SHARED_MEMORY = ("/dev/shm", "/dev/mqueue", "/dev/hugepages")
_EMPTY_VOLUME = ""  # A volume without a name is new, and goes with its container.


@dataclass(frozen=True)
class RemoteMachine(Machine):
    """The engine's host, as one container saw it."""

    statuses: Mapping[str, os.stat_result] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    free_bytes: int = 0
    """On the disk that holds the engine's images."""
    present: Sequence[str] = ()
    """Paths that exist, and that no container has seen."""

    def has(self, name: str) -> bool:
        return name in self.present or super().has(name)

    def status(self, name: str) -> os.stat_result | None:
        return self.statuses.get(name.rstrip("/"))

    def glob(self, pattern: str) -> list[str]:
        names = (name for name in self.statuses if name.count("/") == pattern.count("/"))
        return sorted(name for name in names if fnmatchcase(name, pattern))

    def read(self, name: str) -> str:
        return self.texts.get(name, "").strip()


def visible_machine(engine: Engine, *hardware: Hardware) -> Machine | None:
    """None if it is remote, and has no image of ours yet to look with."""
    if _is_this_one(engine):
        return this_machine(engine.site.environment)
    image = engine.any_own_image()
    return machine_of(engine, image, *hardware) if image else None


def _is_this_one(engine: Engine) -> bool:
    return bool(engine.site.environment.get("KILN_HOST_ROOT")) or not engine.traits.is_remote


def machine_of(engine: Engine, image: Image, *hardware: Hardware) -> Machine:
    """`image` does the looking only if the engine has none of ours. It gets no network and no privilege."""
    if _is_this_one(engine):
        return this_machine(engine.site.environment)
    image = engine.any_own_image() or image
    nodes = _node_patterns(hardware)
    version_files = [accelerator.driver_version_file for accelerator in hardware]
    files = [*READ_FILES, *filter(None, version_files)]
    if not any(accelerator.groups for accelerator in hardware):
        files.remove(GROUP_FILE)
    output = run_to_end(engine, _look(engine, image, [PCI_SLOTS, *nodes], files), 120)
    first = re.match(r"(\w+) (\d+) (\d+) (\d+)\n", output.stdout)
    if output.exit_code != 0 or not first:
        raise UnavailableError(
            f"{image.reference} could not look at the engine's host, {engine.traits.host}: {output.last_words()}",
            "That needs `sh`, `stat` and `grep` in the image. Or run this command on that host.",
        )
    statuses = {
        name.removeprefix(_HOST): os.stat_result((int(mode, 16), 0, 0, 0, int(user), int(group), 0, 0, 0, 0))
        for mode, user, group, name in re.findall(r"^S (\w+) (\d+) (\d+) (.*)$", output.stdout, re.MULTILINE)
    }
    texts: dict[str, str] = {}
    for path, line in re.findall(r"^T ([^\t\n]*)\t(.*\n)", output.stdout, re.MULTILINE):
        name = path.removeprefix(_HOST)
        texts[name] = texts.get(name, "") + line
    present = _on_the_host(engine, image, _driver_paths(hardware))
    architecture, cores, blocks, block_size = first.groups()
    free_bytes = int(blocks) * int(block_size)
    return RemoteMachine(Path("/"), architecture, int(cores), statuses, texts, free_bytes, present)


def _node_patterns(hardware: Sequence[Hardware]) -> list[str]:
    entries = [entry for accelerator in hardware for entry in (*accelerator.card_nodes, *accelerator.nodes)]
    nodes = [entry.removeprefix("?").replace("{n}", "*").rstrip("/") for entry in entries]
    return [*nodes, *(f"{node}/*" for node in nodes)]


def _driver_paths(hardware: Sequence[Hardware]) -> list[str]:
    """The paths of which the tool asks only whether they exist."""
    paths = [entry.removeprefix("?") for accelerator in hardware for entry in accelerator.mounts]
    if any(accelerator.gpus for accelerator in hardware):
        paths += GPU_HOOKS
    return paths


def _look(engine: Engine, image: Image, listed: list[str], read: list[str]) -> Launch:
    """The container that reports the status of what matches `listed`, and the text of what matches `read`."""
    needed = {_fixed_part(pattern) for pattern in (*listed, *read)} - {"/"}
    outermost = [path for path in sorted(needed) if needed.isdisjoint(map(str, Path(path).parents))]
    sources = _on_the_host(engine, image, outermost)
    hidden = _on_the_host(engine, image, _SHARED_MEMORY if "/dev" in sources else ())
    return Launch(
        image.id,
        "look",
        ["-c", _LOOK],
        entrypoint="sh",
        environment={
            "KILN_PATHS": "\n".join(map(_inside, dict.fromkeys(listed))),
            "KILN_FILES": "\n".join(map(_inside, dict.fromkeys(read))),
        },
        host_mounts={_inside(path): Path(path) for path in sources},
        volumes={_inside(path): _EMPTY_VOLUME for path in hidden},
        user=_NOBODY,
    )


def _fixed_part(pattern: str) -> str:
    """The file itself, or the folder that must be listed to match the pattern."""
    before, star, _ = pattern.partition("*")
    return posixpath.dirname(before) if star else pattern


def _inside(path: str) -> str:
    """The entries of /sys are links to other parts of it, so they must stay in their place."""
    return path if path.startswith("/sys/") else f"{_HOST}{path}"


def _on_the_host(engine: Engine, image: Image, paths: Iterable[str]) -> list[str]:
    """The paths that exist. The engine itself answers: no container is started, so no image sees them."""
    if engine.traits.is_podman:  # Its API makes a folder on the host for each mount that is missing.
        with created(engine, _probe(image, "/")) as container:
            return [path for path in paths if _engine_finds(engine, container, f"{_HOST}{path}")]
    found = []
    for path in dict.fromkeys(paths):
        with suppress(APIError), created(engine, _probe(image, path)):  # Docker refuses a missing mount.
            found.append(path)
    return found


def _probe(image: Image, path: str) -> Launch:
    return Launch(image.id, "probe", (), entrypoint="never-started", host_mounts={_HOST: Path(path)})


def _engine_finds(engine: Engine, container: Container, path: str) -> bool:
    address = f"{engine.api.base_url}/containers/{container.name}/archive"
    return bool(engine.api.head(address, params={"path": path}, timeout=engine.api.timeout).ok)
