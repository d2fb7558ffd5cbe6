"""A user's template: check it, render it into the Dockerfile, and say which of its instructions do nothing."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jinja2
from jinja2 import nodes

from vllm_kiln.errors import UsageError, suggestion
from vllm_kiln.rendering.dockerfile import SECTION_START, SKELETON, environment, render_template
from vllm_kiln.rendering.instructions import Instruction, read_instructions
from vllm_kiln.user_files import read_text

_DEFINITIONS = (nodes.Block, nodes.Macro, nodes.Import, nodes.FromImport, nodes.Assign, nodes.AssignBlock)
_LABELS_OF_A_BUILD = (
    "io.vllm-kiln.",
    *(f"org.opencontainers.image.{name}" for name in ("created", "revision", "base.")),
)
_INSTEAD = {
    "ENTRYPOINT": "To start something else, use `docker run --entrypoint`.",
    "CMD": "Put default flags in serve.args.",
    "USER": "Set serve.user, and end the block as root, which the later steps need.",
}


class UserTemplate:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._known = list(environment().get_template(SKELETON).blocks)
        self._instructions: dict[str, list[Instruction]] = {}
        self._block_lines: dict[str, int] = {}
        source = read_text(path)
        try:
            self._template = self._compiled(environment().parse(source, filename=str(path)))
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise self._explained(error) from None

    def render(self, values: Mapping[str, object]) -> str:
        try:
            return self._template.render({**values, "whole_instructions": self._whole_instructions})
        except UsageError:
            raise
        except Exception as error:  # A template is a program, and can fail as any Python can.
            raise self._explained(error) from None

    def notices(self, values: Mapping[str, object]) -> list[str]:
        """Of the last rendering."""
        ours, _ = read_instructions(render_template("runtime.j2", values))
        found = (
            f"Warning: {self._path}: in the block {block}, {finding}"
            for block, instructions in self._instructions.items()
            for finding in _without_effect(instructions, ours)
        )
        return list(dict.fromkeys(found))

    def _compiled(self, tree: nodes.Template) -> jinja2.Template:
        blocks = f"The blocks are {', '.join(self._known)}."
        for block in tree.find_all(nodes.Block):
            self._block_lines[block.name] = block.lineno
            if block.name not in self._known:
                problem = f"there is no block {block.name!r}.{suggestion(block.name, self._known)}"
                raise self._error(block.lineno, problem, blocks)
        for line, text in _outside_blocks(tree.body):
            raise self._error(
                line,
                f"{text} is outside any block, where it would do nothing.",
                f"Put it between {{% block NAME %}} and {{% endblock %}}. {blocks}",
            )
        body = [node for node in tree.body if not isinstance(node, nodes.Extends | nodes.Output)]
        tree.body = [nodes.Extends(nodes.Const(SKELETON), lineno=1), *body]
        tree.set_environment(environment())
        code = environment().compile(tree, filename=str(self._path))
        return jinja2.Template.from_code(environment(), code, environment().make_globals(None))

    def _whole_instructions(self, block: str, caller: jinja2.runtime.Macro) -> str:
        text = caller()
        try:
            if SECTION_START in text:
                raise ValueError("it holds a NUL character, or includes the whole Dockerfile")
            self._instructions[block], text = read_instructions(text)
        except ValueError as error:
            raise self._error(self._block_lines.get(block), f"in the block {block}, {error}.") from None
        return text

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
        return UsageError(f"{where}: {problem}", remedy or "See Templates in docs/device-file.md.")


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
            if node.template != nodes.Const(SKELETON, environment=environment()):
                yield node.lineno, f"extending anything but {SKELETON}"
        elif not isinstance(node, _DEFINITIONS):
            tag = "{{ ... }}" if isinstance(node, nodes.Expr) else f"{{% {type(node).__name__.lower()} %}}"
            yield node.lineno, tag


def _without_effect(theirs: Sequence[Instruction], ours: Sequence[Instruction]) -> Iterator[str]:
    for instruction in theirs:
        keyword = instruction.keyword
        if keyword in ("ENV", "LABEL"):
            taken = {name for own in ours if own.keyword == keyword for name in own.names}
            for name in instruction.names:
                if name in taken or (keyword == "LABEL" and name.startswith(_LABELS_OF_A_BUILD)):
                    yield _overridden(f"{keyword} {name}", "Set it under [env]." * (keyword == "ENV"))
        elif keyword in ("ENTRYPOINT", "CMD", "HEALTHCHECK"):
            yield _overridden(keyword, _INSTEAD.get(keyword, ""))
        elif keyword == "FROM":
            yield "FROM starts another stage, so the image may lose what comes before or after it."
    # To be another user for a few commands, and root again afterwards, is sound.
    switches = [it for it in theirs if it.keyword in ("USER", "RUN")]
    users = [" ".join(it.words).partition(":")[0] for it in switches if it.keyword == "USER"]
    if users and (users[-1] not in ("root", "0") or (len(users) == 1 and switches[-1].keyword == "USER")):
        yield _overridden("USER", _INSTEAD["USER"])


def _overridden(what: str, instead: str) -> str:
    return f"{what} has no effect on the finished image, because vllm-kiln sets it later. {instead}".rstrip()
