"""Render a device's Dockerfile, and cut it into the sections that are built one by one."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vllm_kiln import paths
from vllm_kiln.errors import UsageError
from vllm_kiln.toml_files import read_text

_SECTION_HEADING = re.compile(r"^# === ([\w-]+) ===$", re.MULTILINE)


def _single_line(value: object) -> str:
    text = str(value)
    if "\n" in text or "\r" in text:
        raise jinja2.TemplateRuntimeError(f"{text!r} holds a line break, which a Dockerfile cannot carry")
    return text


def dockerfile_string(value: object) -> str:
    """Quote a value for ENV or LABEL."""
    return '"' + re.sub(r'(["$\\])', r"\\\1", _single_line(value)) + '"'


def shell_word(value: object) -> str:
    """Quote a value for a RUN line."""
    return shlex.quote(_single_line(value))


def exec_form(words: Iterable[object]) -> str:
    """Write a command as JSON, which no shell reads."""
    return json.dumps([str(word) for word in words])


@cache
def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        loader=jinja2.FileSystemLoader([paths.TEMPLATES, paths.DATA]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        dockerfile_string=dockerfile_string, shell_word=shell_word, exec_form=exec_form
    )
    return environment


def render_template(name: str, values: Mapping[str, object]) -> str:
    return _environment().get_template(name).render(values)


def render_dockerfile(values: Mapping[str, object], user_template: str) -> str:
    skeleton = _environment().get_template("Dockerfile.j2")
    if not user_template:
        return skeleton.render(values)
    source = read_text(Path(user_template))
    if not re.search(r"\{%-?\s*extends\b", source):
        source = '{% extends "Dockerfile.j2" %}' + source
    try:
        template = _environment().from_string(source)
        for name in template.blocks.keys() - skeleton.blocks.keys():
            raise jinja2.TemplateError(
                f"there is no block {name!r}; the blocks are {', '.join(skeleton.blocks)}"
            )
        return template.render(values)
    except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise UsageError(
            f"{user_template}{line}: {error}", "See `template` in docs/device-file.md."
        ) from None


def split_sections(dockerfile: str) -> dict[str, str]:
    _, *parts = _SECTION_HEADING.split(dockerfile)
    return dict(zip(parts[::2], parts[1::2], strict=True))
