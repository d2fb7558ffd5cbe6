"""The three kinds of step that a plan has, and the settings that it gives the image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from vllm_kiln._util.files import value_sha256
from vllm_kiln.locking.lock_file import ModelFile
from vllm_kiln.planning.context import Input, identity
from vllm_kiln.planning.download_layout import Download
from vllm_kiln.planning.user_template import Block

EVERYWHERE = ("/",)


@dataclass(frozen=True)
class Command:
    """A program that runs in the image as root. Only the files that it changes are kept."""

    name: str
    command: Sequence[str]
    files: Mapping[str, Input] = field(default_factory=dict, repr=False)
    """What it finds in /inputs."""
    titles: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The names under which the user knows some of those files."""
    downloads_from: str = ""
    downloads: Mapping[str, Download] = field(default_factory=dict, repr=False)
    """What it finds in /kiln-downloads: the part of the lock that `downloads_from` names."""

    reads: Literal["nothing", "python", "everything"] = "everything"
    """What its result depends on, of the image below. `python` is all but the OS, its packages and the model."""
    changes_python: bool = True
    python: Sequence[str] | None = ("python",)
    """The command that starts the image's Python. None if the step itself installs that."""
    watched: Sequence[str] = EVERYWHERE
    """Where it may write, as in_image/tree_changes.py reads it. A search of less than all is faster."""
    bins: int | None = None
    """If set, each large package gets a layer, and the small ones are shared among this many more."""

    needs_network: bool = False
    reads_site: bool = False
    """It is told the site's mirrors, whose addresses may hold passwords."""
    describes_image: bool = False
    """It writes the image's own account of itself: its device and its lock."""


@dataclass(frozen=True)
class Files:
    """A model's files. The tool writes their layer itself, with no engine."""

    name: str
    folder: str
    files: Sequence[ModelFile]
    command = ()
    needs_network = False


@dataclass(frozen=True)
class DockerfileText:
    """A block of the user's template. Only a builder can run it."""

    block: Block
    command = ()
    needs_network = True

    @property
    def name(self) -> str:
        return self.block.name


BuildStep = Command | Files | DockerfileText


def commands_in(steps: Sequence[BuildStep]) -> list[Command]:
    return [step for step in steps if isinstance(step, Command)]


def step_inputs(step: BuildStep) -> dict[str, str]:
    """A hash of each thing that the step is made from, by a name that the user can be shown."""
    if isinstance(step, Files):
        return {f"{step.folder}/{file.name}": file.sha256 for file in step.files}
    if isinstance(step, DockerfileText):
        return {"its instructions": value_sha256(step.block.text)}
    instructions = [step.command, step.python, step.watched, step.bins, step.needs_network]
    inputs = {"its instructions": value_sha256(instructions)}
    for name, content in step.files.items():
        inputs[f"inputs/{step.titles.get(name, name)}"] = value_sha256([name, identity(content)])
    for name, download in step.downloads.items():
        inputs[f"downloads/{name}"] = download.identity
    return inputs
