"""A team's own Dockerfile: what its build is given, and which images it starts from."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from docker.utils.build import exclude_paths

from vllm_kiln._util.files import SKIPPED_FOLDERS, value_sha256
from vllm_kiln._util.user_files import read_text
from vllm_kiln.devices.schema import Base
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.lock_file import LOCK_NAME
from vllm_kiln.planning.context import hashed_file, identity
from vllm_kiln.planning.user_template import Instruction, InstructionError, read_instructions

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?})")


@dataclass
class _Stage:
    parent: str
    """An image, or an earlier stage."""
    instructions: list[Instruction] = field(default_factory=list)
    copied_from: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TeamDockerfile:
    base: Base
    text: str
    context: Path
    ignored: tuple[str, ...]
    names: tuple[str, ...]
    """What its .dockerignore leaves of the context."""
    identity: str

    @classmethod
    def of(cls, base: Base) -> "TeamDockerfile":
        file = Path(base.dockerfile)
        context, text = Path(base.context or file.parent), read_text(file)
        if not context.is_dir():
            raise UsageError(
                f"base.context: {context} is not a folder.", "Give the one that `docker build` is given."
            )
        ignores = next(filter(Path.is_file, (Path(f"{file}.dockerignore"), context / ".dockerignore")), None)
        lines = read_text(ignores).split("\n") if ignores else []
        patterns = tuple(line.strip() for line in lines if line.strip() and not line.startswith("#"))
        names = tuple(sorted(exclude_paths(str(context), list(patterns), os.path.relpath(file, context))))
        # The tool's own locks, and git's and Python's caches, change although no input does.
        counted = [
            path
            for path in map(Path, names)
            if SKIPPED_FOLDERS.isdisjoint(path.parts) and not LOCK_NAME.fullmatch(path.name)
        ]
        contents = {str(path): _identity(context / path) for path in counted}
        identity = value_sha256([text, contents, base.target, base.build_args])
        return cls(base, text, context, patterns, names, identity)

    @property
    def instructions(self) -> list[Instruction]:
        with suppress(InstructionError):  # The engine says what is wrong, if anything is.
            return read_instructions(self.text)[0]
        return []

    @property
    def parents(self) -> list[str]:
        """The images that the stages in use start from, as far as the text tells."""
        stages = self._stages()
        numbered = {str(number): name for number, name in enumerate(stages)}
        pending = [self._final_stage(stages)] if stages else []
        seen: set[str] = set()
        images = []
        while pending:
            name = pending.pop()
            stage = numbered.get(name, name.lower())
            if stage in stages and stage not in seen:
                seen.add(stage)
                pending += [stages[stage].parent, *stages[stage].copied_from]
            elif stage not in stages and name not in ("", "scratch", self.base.target) and "$" not in name:
                images.append(name)
        return list(dict.fromkeys(images))

    @property
    def origin(self) -> str:
        """The image at the bottom of the result, as far as the text tells."""
        lineage = self._lineage()
        return lineage[0].parent if lineage else ""

    @property
    def final_instructions(self) -> list[Instruction]:
        """Those that make the result on top of `origin`, in order."""
        return [instruction for stage in self._lineage() for instruction in stage.instructions]

    def _lineage(self) -> list[_Stage]:
        stages = self._stages()
        name = self._final_stage(stages)
        lineage: list[_Stage] = []
        while name.lower() in stages:
            lineage.insert(0, stages.pop(name.lower()))
            name = lineage[0].parent
        return lineage

    def _final_stage(self, stages: dict[str, _Stage]) -> str:
        return self.base.target or next(reversed(stages), "")

    def _stages(self) -> dict[str, _Stage]:
        values: dict[str, str] = {}
        stages: dict[str, _Stage] = {}
        stage = _Stage("")
        for instruction in self.instructions:
            words = [_expanded(word, values) for word in instruction.words]
            named = [word for word in words if not word.startswith("--")]
            if instruction.keyword == "ARG" and not stages:
                for name, _, default in (word.partition("=") for word in words):
                    values[name] = self.base.build_args.get(name, default.strip("\"'"))
            elif instruction.keyword == "FROM" and named:
                stage = _Stage(named[0].strip("\"'"))
                stages[named[2].lower() if named[2:] else str(len(stages))] = stage
            else:
                options = " ".join(word for word in words if word.startswith("--"))
                stage.instructions.append(instruction)
                stage.copied_from += re.findall(r"(?:--|[,=])from=([^\s,]+)", options)
        return stages


def _expanded(word: str, values: dict[str, str]) -> str:
    return _VARIABLE.sub(lambda it: values.get(it[1] or it[2]) or it[3] or it[0], word)


def _identity(path: Path) -> str:
    if path.is_symlink():
        return f"a link to {os.readlink(path)}"
    return identity(hashed_file(path)) if path.is_file() else "no file"
