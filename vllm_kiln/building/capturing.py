"""Run a container, and store the files that in_image/capture_changes.py sends from it as layers."""

import shlex
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

from vllm_kiln._util.cache import Log
from vllm_kiln._util.files import value_sha256
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import Container, Deadline, created
from vllm_kiln.engine.launch import Launch
from vllm_kiln.oci.layers import Layer
from vllm_kiln.oci.store import LayerStore
from vllm_kiln.oci.tars import Entry, as_file, read_entries
from vllm_kiln.planning.context import identity, write_folder
from vllm_kiln.planning.plugin_files import scripts

SCRATCH = "/scratch"
_FOLDER = "/kiln-capture"
_END_MARK = "/end"
_SECONDS_TO_END = 120


@cache
def capture_identity() -> str:
    """These scripts decide what is in a layer, so they are an input of every step."""
    return value_sha256({name: identity(script) for name, script in scripts("capture_changes.py").items()})


def capture_call(python: Sequence[str], verb: str, *arguments: str) -> str:
    """One call of the script, for the container's shell."""
    # Only `before` looks for packages. The others start faster without them.
    options = ["-B"] if verb == "before" else ["-B", "-I", "-S"]
    return shlex.join([*python, *options, f"{_FOLDER}/capture_changes.py", verb, *arguments])


def capturing_launch(image: Image, calls: Sequence[str], folder: Path) -> Launch:
    """A container that runs those shell commands in order. `folder` is an empty one for it to mount."""
    write_folder(scripts("capture_changes.py"), folder)
    # Only descriptor 3 leads to the tool's stream. All that the programs print goes to the log.
    script = f"exec 3>&1 1>&2; {' && '.join(calls)}"
    return Launch(
        image.id,
        "build",
        ["-c", script],
        entrypoint="/bin/sh",
        mounts={_FOLDER: folder},
        user="0",
        platform=image.platform,
        memory_folders=[SCRATCH],
        streams_output=True,
        copies_hidden_files=True,
    )


@dataclass(frozen=True)
class Captured:
    layers: list[Layer]
    failure: str
    """Empty if the container succeeded and all of its changes arrived."""


def capture(engine: Engine, launch: Launch, step: str, log: Log) -> Captured:
    store = LayerStore(engine.site.cache)
    layers = []
    is_whole = False
    with created(engine, launch) as container, log.lines() as write_to_log:
        output = container.stream(write_to_log)
        try:
            for mark, entries in _marked_parts(read_entries(as_file(output))):
                if mark == _END_MARK:
                    is_whole = True
                else:
                    layers.append(store.add(entries, ": ".join([step, *mark.split("/")[2:]])))
        except tarfile.ReadError:  # The stream is empty or cut short, and the container's end says why.
            pass
        for _ in output:  # Its last lines belong in the log.
            pass
        if failure := failure_of(container):
            return Captured([], failure)
    return Captured(layers, "" if is_whole else "the engine sent only a part of its files")


def failure_of(container: Container) -> str:
    """Wait for a container whose output has ended. Empty if it succeeded."""
    exit_code = container.wait(Deadline(_SECONDS_TO_END))
    if exit_code == 0:
        return ""
    return "it ran out of memory" if container.ran_out_of_memory() else f"it ended with exit code {exit_code}"


def _marked_parts(entries: Iterator[Entry]) -> Iterator[tuple[str, Iterator[Entry]]]:
    """Each mark, with the entries that follow it."""
    mark = ""

    def current_mark(entry: Entry) -> str:
        nonlocal mark
        if entry[0].name.startswith("/"):
            mark = entry[0].name.rstrip("/")
        return mark

    for name, part in groupby(entries, current_mark):
        yield name, (entry for entry in part if not entry[0].name.startswith("/"))
