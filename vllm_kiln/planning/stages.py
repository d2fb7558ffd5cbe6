"""The stages of a Dockerfile: which of them a build uses, and which images they need."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from vllm_kiln._util.platforms import Platform, parse_platform
from vllm_kiln.devices.schema import Base
from vllm_kiln.errors import UsageError, suggestion
from vllm_kiln.planning.expansion import expand, quote
from vllm_kiln.planning.instructions import (
    BACKSLASH,
    Instruction,
    InstructionError,
    read_directives,
    read_instructions,
)

_FROM_OPTION = re.compile(r"""(?:^--|(?<=[,="']))from=([^,]+)""", re.IGNORECASE)


@dataclass(frozen=True)
class Parent:
    """An image or a named context that a stage starts from, copies from or mounts."""

    name: str
    platform: str


@dataclass(eq=False)
class Stage:
    start: Instruction
    name: str
    parent: Parent
    earlier: "Stage | None"
    """The stage that its FROM names, if it names one."""
    instructions: list[Instruction] = field(default_factory=list)
    sources: list["Source"] = field(default_factory=list)


@dataclass(frozen=True)
class Source:
    """A `--from` of COPY, or a `from` of a mount."""

    instruction: Instruction
    written: str
    name: str


class Stages:
    def __init__(self, text: str, base: Base, platform: Platform, contexts: Collection[str]) -> None:
        self.directives = read_directives(text)
        self._escape = self.directives.get("escape", BACKSLASH)
        self._text = text
        self._base = base
        self._platform = platform
        self._contexts = contexts
        self._global_arguments: list[Instruction] = []
        self._all: list[Stage] = []
        instructions = read_instructions(text, self._escape)[0]
        self.automatic_arguments = _automatic_arguments(base, platform, instructions)
        self._values = dict(self.automatic_arguments)
        for instruction in instructions:
            self._add(instruction)
        self.final = self._find_final()
        self.used = self._find_used()

    @property
    def parents(self) -> list[Parent]:
        parents = []
        for stage in self.used:
            if stage.earlier is None:
                parents.append(stage.parent)
            for source in stage.sources:
                if self._stage_of(source) is None:
                    parents.append(Parent(source.name, str(self._platform)))
        return [parent for parent in dict.fromkeys(parents) if parent.name != "scratch"]

    @property
    def lineage(self) -> list[Stage]:
        """The stages whose layers are in the result, from the bottom up."""
        lineage = [self.final]
        while lineage[0].earlier:
            lineage.insert(0, lineage[0].earlier)
        return lineage

    @property
    def instructions(self) -> list[Instruction]:
        """Those of the stages in use."""
        return [instruction for stage in self.used for instruction in stage.instructions]

    def text_for_builder(self, images: Mapping[Parent, str], *, keeps_syntax: bool, marker: str = "") -> str:
        """The Dockerfile with no choice left: it names only `images`, and its unused stages are empty.

        So no builder can take or pull another parent. A `marker` becomes a part of the cache key of each RUN.
        """
        lines = self._text.split("\n")
        if "syntax" in self.directives and not keeps_syntax:
            kept = [f"# {name}={value}" for name, value in self.directives.items() if name != "syntax"]
            lines[: len(self.directives)] = [*kept, ""]
        for instruction in self._global_arguments:
            _replace_lines(lines, instruction, self._resolved_arguments(instruction))
        for number, stage in enumerate(self._all):
            alias = f" AS {stage.name}" if stage.name else ""
            if stage not in self.used or stage.name in self._contexts:
                end = len(lines) if stage is self._all[-1] else self._all[number + 1].start.lines.start
                for line in range(stage.start.lines.start, end):
                    lines[line] = ""
            if stage not in self.used:  # The classic builder would build every stage above the target.
                _replace_lines(lines, stage.start, f"FROM scratch{alias}")
                continue
            start = f"FROM {stage.parent.name}{alias}"
            if stage.earlier is None and stage.parent in images:
                start = f"FROM --platform={stage.parent.platform} {images[stage.parent]}{alias}"
            if marker:
                start += f"\nARG {marker}"
            _replace_lines(lines, stage.start, start)
            for instruction in stage.instructions:
                _replace_sources(lines, instruction, self._renamed_sources(stage, instruction, images))
        return "\n".join(lines)

    def _renamed_sources(
        self, stage: Stage, instruction: Instruction, images: Mapping[Parent, str]
    ) -> dict[str, str]:
        renamed = {}
        for source in stage.sources:
            if source.instruction is instruction:
                parent = Parent(source.name, str(self._platform))
                is_stage = self._stage_of(source) is not None
                renamed[source.written] = source.name if is_stage else images.get(parent, source.name)
        return renamed

    def _resolved_arguments(self, instruction: Instruction) -> str:
        words = ["ARG"]
        for word in instruction.words:
            name = word.partition("=")[0]
            value = self._values.get(name)
            # A value with a line break can come only from a build argument, which the builder is given too.
            is_printable = value is not None and "\n" not in value
            words.append(f"{name}={quote(value or '', self._escape)}" if is_printable else name)
        return " ".join(words)

    def _add(self, instruction: Instruction) -> None:
        if instruction.keyword == "FROM":
            self._all.append(self._new_stage(instruction))
        elif self._all:
            stage = self._all[-1]
            stage.instructions.append(instruction)
            for flag in flags_of(instruction):
                for written in _from_values(flag):
                    stage.sources.append(Source(instruction, written, self._source_name(stage, written)))
        elif instruction.keyword == "ARG":
            self._global_arguments.append(instruction)
            self._declare(instruction, self._values)
        else:
            raise InstructionError(f"{instruction.text[:80]!r} comes before the first FROM")

    def _declare(self, argument: Instruction, values: dict[str, str]) -> None:
        for word in argument.words:
            name, equals, default = word.partition("=")
            if name in self._base.build_args:
                values[name] = self._base.build_args[name]
            elif equals:
                values[name] = expand(default, values, self._escape)

    def _source_name(self, stage: Stage, written: str) -> str:
        """BuildKit takes no variable here, but Podman takes the arguments that the stage can see."""
        values = dict(self._values)
        if "$" in written:
            for instruction in stage.instructions:
                if instruction.keyword == "ARG":
                    self._declare(instruction, values)
        name = expand(written, values, self._escape)
        if not name:
            raise InstructionError(f"from={written} is empty. Give its value in base.build_args")
        return name

    def _new_stage(self, start: Instruction) -> Stage:
        words = start.arguments
        has_alias = len(words) == 3 and words[1].upper() == "AS"
        if len(words) != 1 and not has_alias:
            raise InstructionError(f"{start.text[:80]!r} is not `FROM IMAGE` or `FROM IMAGE AS NAME`")
        platform = str(self._platform)
        for flag in start.flags:
            if flag.startswith("--platform="):
                written = flag.removeprefix("--platform=")
                platform = _plain_platform(expand(written, self._values, self._escape)) or platform
        image = expand(words[0], self._values, self._escape)
        name = words[2].lower() if has_alias else ""
        if name in self._contexts:  # A named context takes the place of a stage.
            image = name
        earlier = self._stage_named(image)
        if earlier:
            image = earlier.name
        return Stage(start, name, Parent(image, platform), earlier)

    def _stage_named(self, name: str) -> Stage | None:
        if not name or name in self._contexts:
            return None
        return next((stage for stage in reversed(self._all) if stage.name == name.lower()), None)

    def _stage_of(self, source: Source) -> Stage | None:
        if source.name.isdecimal() and int(source.name) < len(self._all):
            return self._all[int(source.name)]
        return self._stage_named(source.name)

    def _find_final(self) -> Stage:
        if not self._all:
            raise InstructionError("it has no FROM")
        target = self._base.target
        if not target:
            return self._all[-1]
        for stage in reversed(self._all):
            if stage.name == target.lower():
                return stage
        names = [stage.name for stage in self._all if stage.name]
        raise InstructionError(
            f"base.target is {target}, but it has no such stage.{suggestion(target, names)}".removesuffix(".")
        )

    def _find_used(self) -> list[Stage]:
        reached: set[Stage] = set()
        pending = [self.final]
        while pending:
            stage = pending.pop()
            if stage in reached:
                continue
            reached.add(stage)
            if not re.fullmatch(r"\S*[^\s:@/]", stage.parent.name):
                raise InstructionError(
                    f"`{stage.start.text[:80]}` gives {stage.parent.name!r}, which is no image. "
                    "Give its arguments in base.build_args"
                )
            if stage.name in self._contexts:
                stage.instructions.clear()
                stage.sources.clear()
            needed = [stage.earlier, *map(self._stage_of, stage.sources)]
            pending += filter(None, needed)
        return [stage for stage in self._all if stage in reached]


def flags_of(instruction: Instruction) -> list[str]:
    """For ONBUILD, those of the instruction that it carries."""
    if instruction.keyword == "ONBUILD":
        return carried_by(instruction).flags
    return instruction.flags


def mounts_of(instruction: Instruction) -> list[dict[str, str]]:
    """The options of each --mount, with their variables as they are written."""
    mounts = []
    for flag in flags_of(instruction):
        if flag.startswith("--mount="):
            options = {}
            for option in re.sub("[\"']", "", flag.removeprefix("--mount=")).split(","):
                name, _, value = option.partition("=")
                options[name.lower()] = value
            mounts.append(options)
    return mounts


def carried_by(onbuild: Instruction) -> Instruction:
    keyword, *words = onbuild.words or [""]
    return Instruction(keyword.upper(), words, onbuild.text, onbuild.lines, onbuild.has_here_document)


def _from_values(flag: str) -> list[str]:
    if not flag.startswith(("--from=", "--mount=")):
        return []
    values = []
    for value in _FROM_OPTION.findall(flag):
        # The closing quote of `--mount="...,from=NAME"` is no part of the name.
        if value[-1] in "\"'" and value.count(value[-1]) % 2:
            value = value[:-1]
        values.append(value)
    return values


def _replace_lines(lines: list[str], instruction: Instruction, text: str) -> None:
    """The text goes on the instruction's last line, where a here-document may follow. Line numbers stay."""
    for number in instruction.lines:
        lines[number] = ""
    lines[instruction.lines[-1]] = text


def _replace_sources(lines: list[str], instruction: Instruction, renamed: Mapping[str, str]) -> None:
    text = instruction.text
    for flag in flags_of(instruction):
        for written in _from_values(flag):
            new_flag = re.sub(f"(?i)from={re.escape(written)}", f"from={renamed[written]}", flag)
            text = text.replace(flag, new_flag, 1)
    if text != instruction.text:
        _replace_lines(lines, instruction, text)


def _plain_platform(text: str) -> str:
    """Such as `linux/arm64` for `linux/arm64/v8` or `aarch64`."""
    with suppress(UsageError):
        return str(parse_platform(text)) if text else ""
    return text


def _automatic_arguments(base: Base, target: Platform, instructions: list[Instruction]) -> dict[str, str]:
    values = {}
    for prefix, platform in (("BUILD", parse_platform(None)), ("TARGET", target)):
        values[f"{prefix}PLATFORM"] = str(platform)
        values[f"{prefix}OS"] = "linux"
        values[f"{prefix}OSVERSION"] = ""
        values[f"{prefix}ARCH"] = platform.architecture
        values[f"{prefix}VARIANT"] = ""
    starts = [instruction.arguments for instruction in instructions if instruction.keyword == "FROM"]
    last_name = starts[-1][2].lower() if starts and len(starts[-1]) == 3 else "default"
    values["TARGETSTAGE"] = base.target or last_name
    return {name: base.build_args.get(name, value) for name, value in values.items()}
