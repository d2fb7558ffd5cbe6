"""A user's template: check it, render its blocks, and refuse instructions that the image would not keep."""

import re
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from jinja2 import nodes

from vllm_kiln._util.user_files import read_text
from vllm_kiln.errors import UsageError, suggestion
from vllm_kiln.planning.dockerfile import environment
from vllm_kiln.planning.instructions import Instruction, InstructionError, read_instructions

_PARENT = "blocks.j2"
_DOCUMENTED_PARENT = "Dockerfile.j2"
_ADDRESS = re.compile(r"://|^git@")
_DEFINITIONS = (nodes.Block, nodes.Macro, nodes.Import, nodes.FromImport, nodes.Assign, nodes.AssignBlock)
_OUR_LABELS = re.compile(
    r"io\.vllm-kiln\..*|org\.opencontainers\.image\.(title|description|version|created|revision|base\..*)"
)
_INSTEAD = {
    "ENTRYPOINT": "Remove it, and list your script in serve.start_scripts.",
    "CMD": "Remove it, and put default flags in serve.args.",
    "HEALTHCHECK": "Remove it. To use another one, give `docker run --health-cmd`.",
    "USER": "Set serve.user, and end the block as root, which the later steps need.",
}


@dataclass(frozen=True)
class Block:
    name: str
    text: str
    file: Path
    line: int
    source: Sequence[str]
    """The template's lines, from the block's first on."""

    def line_of(self, instruction: str) -> int:
        """Where the template has this instruction of the block, told by the text before any value. Otherwise 0."""
        wanted = " ".join(instruction.split())
        best_line = 0
        best_length = 0
        for number, line in enumerate(self.source, self.line):
            without_tags = re.sub(r"\{%.*?%\}", "", line)
            before_values = re.split(r"\{\{|[\\$]", without_tags)[0]
            start = " ".join(before_values.split())
            if len(start) > best_length and wanted.startswith(start):
                best_line = number
                best_length = len(start)
        return best_line


@dataclass(frozen=True)
class FinalSettings:
    """What the tool sets after the last block."""

    variables: Collection[str]
    labels: Collection[str]
    user: str


class UserTemplate:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._known = list(environment().get_template(_PARENT).blocks)
        self._instructions: dict[str, list[Instruction]] = {}
        self._block_lines: dict[str, int] = {}
        self._source = read_text(path)
        try:
            self._template = self._compiled(environment().parse(self._source, filename=str(path)))
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise self._explained(error) from None

    def render(self, values: Mapping[str, object]) -> list[Block]:
        """The blocks that contain any instruction."""
        blocks = []

        def keep_block(name: str, caller: jinja2.runtime.Macro) -> str:
            line = self._block_lines.get(name, 0)
            try:
                self._instructions[name], text = read_instructions(caller())
            except InstructionError as error:
                raise self._error(line, f"in the block {name}, {error}.") from None
            if self._instructions[name]:
                end = min((start for start in self._block_lines.values() if start > line), default=None)
                blocks.append(Block(name, text, self._path, line, self._source.split("\n")[line - 1 : end]))
            return ""

        try:
            self._template.render({**values, "keep_block": keep_block})
        except UsageError:
            raise
        except Exception as error:  # A template is a program, and can fail as any Python can.
            raise self._explained(error) from None
        return blocks

    def refuse_overridden(self, settings: FinalSettings) -> None:
        """Call it after `render`."""
        problems = []
        arguments: set[str] = set()
        for block, instructions in self._instructions.items():
            line = self._block_lines.get(block, 0)
            is_last = block == self._known[-1]
            findings = [
                *_without_effect(instructions, settings),
                *_lost_user(instructions, settings.user if is_last else ""),
                *_lost_arguments(instructions, arguments),
            ]
            problems += [f"{self._path}, line {line}: in the block {block}, {text}" for text in findings]
            arguments |= _names_set_by(instructions, "ARG")
            arguments -= _names_set_by(instructions, "ENV")
        if problems:
            raise UsageError(
                "\n".join(dict.fromkeys(problems)), "See Templates in docs/reference/device-file.md."
            )

    def _compiled(self, tree: nodes.Template) -> jinja2.Template:
        blocks = f"The blocks are {', '.join(self._known)}."
        for block in tree.find_all(nodes.Block):
            self._block_lines[block.name] = block.lineno
            included = [node.template for node in block.find_all(nodes.Include)]
            if _constant(_DOCUMENTED_PARENT) in included:
                raise self._error(block.lineno, f"the block {block.name} includes the whole Dockerfile.")
            if block.name not in self._known:
                problem = f"there is no block {block.name!r}.{suggestion(block.name, self._known)}"
                raise self._error(block.lineno, problem, blocks)
        stray = next(_outside_blocks(tree.body), None)
        if stray:
            line, text = stray
            raise self._error(
                line,
                f"{text} is outside any block, where it would do nothing.",
                f"Put it between {{% block NAME %}} and {{% endblock %}}. {blocks}",
            )
        body = [node for node in tree.body if not isinstance(node, nodes.Extends | nodes.Output)]
        tree.body = [nodes.Extends(nodes.Const(_PARENT), lineno=1), *body]
        tree.set_environment(environment())
        code = environment().compile(tree, filename=str(self._path))
        return jinja2.Template.from_code(environment(), code, environment().make_globals(None))

    def _explained(self, error: Exception) -> UsageError:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self._path)]
        if isinstance(error, jinja2.TemplateSyntaxError):
            return self._error(error.lineno, str(error.message))
        if isinstance(error, RecursionError):
            problem = "a block or macro calls itself without end, or is nested too deeply."
        elif isinstance(error, jinja2.TemplateNotFound):
            problem = f"{error.name} cannot be loaded. A template is one file, and can include no other."
        else:
            problem = str(error) or type(error).__name__
        return self._error(lines[-1] if lines else None, problem)

    def _error(self, line: int | None, problem: str, remedy: str = "") -> UsageError:
        where = f"{self._path}, line {line}" if line else self._path
        return UsageError(f"{where}: {problem}", remedy or "See Templates in docs/reference/device-file.md.")


def _constant(text: str) -> nodes.Const:
    return nodes.Const(text, environment=environment())


def _outside_blocks(body: Sequence[nodes.Node]) -> Iterator[tuple[int, str]]:
    """What Jinja would drop without a word. It fills a block whatever `if` or `for` is around it."""
    for node in body:
        if isinstance(node, nodes.TemplateData):
            for number, line in enumerate(map(str.strip, node.data.split("\n")), node.lineno):
                if line and not line.startswith("#"):
                    yield number, repr(line[:80])
        elif isinstance(node, nodes.Output):
            yield from _outside_blocks(node.nodes)
        elif isinstance(node, nodes.If) and not node.find(nodes.Block):
            yield from _outside_blocks([*node.body, *node.elif_, *node.else_])
        elif isinstance(node, nodes.Extends):
            if node.template != _constant(_DOCUMENTED_PARENT):
                yield node.lineno, f"extending anything but {_DOCUMENTED_PARENT}"
        elif not isinstance(node, _DEFINITIONS):
            tag = "{{ ... }}" if isinstance(node, nodes.Expr) else f"{{% {type(node).__name__.lower()} %}}"
            yield node.lineno, tag


def _without_effect(theirs: Sequence[Instruction], settings: FinalSettings) -> Iterator[str]:
    for instruction in theirs:
        keyword = instruction.keyword
        if keyword == "ENV":
            for name in instruction.names:
                if name in settings.variables:
                    yield _overridden(f"ENV {name}", "Set it under [env], or on the RUN line that needs it.")
        elif keyword == "LABEL":
            for name in instruction.names:
                if name in settings.labels or _OUR_LABELS.fullmatch(name):
                    yield _overridden(f"LABEL {name}", "Remove it. Your own labels belong under [labels].")
        elif keyword in ("ENTRYPOINT", "CMD", "HEALTHCHECK"):
            yield _overridden(keyword, _INSTEAD[keyword])
        elif keyword in ("COPY", "ADD") and _reads_context(instruction):
            yield f"{keyword} cannot find your files, which are not in the build context. List them under [files]."
        elif keyword == "FROM":
            yield "FROM starts another stage, which loses the earlier layers. Use base.dockerfile for stages."
        elif keyword == "ONBUILD":
            yield "ONBUILD would run in the next layer, and not in images made from this one. Remove it."


def _reads_context(instruction: Instruction) -> bool:
    if any(word.startswith(("--from", "<<")) for word in instruction.words):
        return False
    return not any(_ADDRESS.search(word) for word in instruction.words)


def _lost_user(theirs: Sequence[Instruction], final_user: str) -> Iterator[str]:
    """To be another user for a few commands, and root again afterwards, is sound."""
    switches = [instruction for instruction in theirs if instruction.keyword in ("USER", "RUN")]
    users = [" ".join(switch.words) for switch in switches if switch.keyword == "USER"]
    if not users or users[-1] in (final_user, final_user.partition(":")[0]):
        return
    ends_as_root = users[-1].partition(":")[0] in ("root", "0")
    is_for_the_server = len(users) == 1 and switches[-1].keyword == "USER"
    if is_for_the_server or not ends_as_root:
        yield _overridden("USER", _INSTEAD["USER"])


def _lost_arguments(theirs: Sequence[Instruction], earlier: set[str]) -> Iterator[str]:
    """Each block is built by itself, so an ARG of an earlier block would be empty in it."""
    text = " ".join(word for instruction in theirs for word in instruction.words)
    used = set(re.findall(r"\$\{?(\w+)", text))
    assigned = set(re.findall(r"(\w+)=", text)) | _names_set_by(theirs, "ENV")
    for name in sorted((earlier & used) - assigned):
        yield f"${name} would be empty, because an ARG ends with its block. Repeat the ARG, with its value."


def _names_set_by(theirs: Sequence[Instruction], keyword: str) -> set[str]:
    return {name for instruction in theirs if instruction.keyword == keyword for name in instruction.names}


def _overridden(what: str, instead: str) -> str:
    return f"{what} has no effect on the finished image, because vllm-kiln sets it later. {instead}"
