"""A team's own Dockerfile: what its build is given, and which images it starts from."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.platforms import Platform, parse_platform
from vllm_kiln._util.user_files import read_text
from vllm_kiln.devices.schema import Base
from vllm_kiln.devices.values import IMAGE_CONTEXT
from vllm_kiln.errors import UsageError
from vllm_kiln.planning.dockerignore import Dockerignore
from vllm_kiln.planning.instructions import Instruction, InstructionError
from vllm_kiln.planning.stages import Stages, carried_by, mounts_of
from vllm_kiln.planning.team_context import TeamContext


@dataclass(frozen=True)
class TeamDockerfile:
    base: Base
    text: str
    stages: Stages
    context: TeamContext
    named_folders: Mapping[str, TeamContext]
    named_images: Mapping[str, str]

    @classmethod
    def of(cls, base: Base, platform: Platform | None = None) -> "TeamDockerfile":
        file = Path(base.dockerfile)
        text = read_text(file)
        named = {name: place for name, place in base.contexts.items() if place}
        try:
            stages = Stages(text, base, platform or parse_platform(None), named)
        except InstructionError as error:
            raise UsageError(
                f"{file}: {error}.", "See Your own Dockerfile in docs/reference/device-file.md."
            ) from None
        folder = _existing_folder(base.context or file.parent, "base.context")
        ignore = Dockerignore.read(Path(f"{file}.dockerignore"), folder / ".dockerignore")
        context = TeamContext.read(folder, ignore, list(_sources(stages, "")))
        folders = {}
        images = {}
        for name, place in named.items():
            if place.startswith(IMAGE_CONTEXT):
                images[name] = place.removeprefix(IMAGE_CONTEXT)
            else:
                folders[name] = _named_context(name, place, stages)
        return cls(base, text, stages, context, folders, images)

    @property
    def identity(self) -> str:
        """It covers all that the builder is given, except the parents and the secrets."""
        folders = {name: context.identity for name, context in self.named_folders.items()}
        options = [self.base.target, self.base.build_args, self.named_images]
        return value_sha256([self.text, self.context.identity, folders, options])

    @property
    def parents(self) -> list[str]:
        """The images that the stages in use need."""
        names = [parent.name for parent in self.stages.parents if parent.name not in self.named_folders]
        return list(dict.fromkeys(map(self.image_name, names)))

    def image_name(self, name: str) -> str:
        """The image that a name in the Dockerfile stands for."""
        return self.named_images.get(name, name)

    def platform_of(self, image: str) -> str:
        """The platform for which one of `parents` is needed. If there are two, it is the later stage's."""
        platforms = {self.image_name(parent.name): parent.platform for parent in self.stages.parents}
        return platforms[image]

    @property
    def origin(self) -> str:
        """The image at the bottom of the result."""
        return self.image_name(self.stages.lineage[0].parent.name)

    @property
    def final_instructions(self) -> list[Instruction]:
        """Those that make the result on top of `origin`, in order."""
        return [instruction for stage in self.stages.lineage for instruction in stage.instructions]

    def is_optional_secret(self, name: str) -> bool:
        """Whether every mount of it says `required=false`. Docker's default says nothing of what the team meant."""
        answers = set()
        for instruction in self.stages.instructions:
            for mount in mounts_of(instruction):
                if mount.get("type") == "secret" and _secret_id(mount) == name:
                    answers.add(mount.get("required", "").lower() in ("false", "f", "0"))
        return answers == {True}


def _secret_id(mount: Mapping[str, str]) -> str:
    target = mount.get("target") or mount.get("dst") or mount.get("destination", "")
    return mount.get("source") or mount.get("src") or mount.get("id") or posixpath.basename(target)


def _existing_folder(place: str | Path, key: str) -> Path:
    if not Path(place).is_dir():
        raise UsageError(f"{key}: {place} is not a folder.", "Give the one that `docker build` is given.")
    return Path(place)


def _named_context(name: str, place: str, stages: Stages) -> TeamContext:
    folder = _existing_folder(place, f"base.contexts.{name}")
    sources = list(_sources(stages, name))
    if any(stage.parent.name == name for stage in stages.used):
        sources.append(".")
    return TeamContext.read(folder, Dockerignore.read(folder / ".dockerignore"), sources)


def _sources(stages: Stages, context: str) -> Iterator[str]:
    """What the stages in use copy or mount from a named context, or with no name from the main one."""
    for instruction in stages.instructions:
        if instruction.keyword == "ONBUILD":
            instruction = carried_by(instruction)
        for mount in mounts_of(instruction):
            if mount.get("type", "bind") == "bind" and mount.get("from", "") == context:
                yield mount.get("source") or mount.get("src") or "."
        if instruction.keyword in ("COPY", "ADD") and _copies_from(instruction) == context:
            for source in instruction.arguments[:-1]:
                yield re.sub("[\"']", "", source)


def _copies_from(instruction: Instruction) -> str:
    for flag in instruction.flags:
        if flag.startswith("--from="):
            return flag.removeprefix("--from=").strip("\"'")
    return ""
