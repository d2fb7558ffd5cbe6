"""Render a device's Dockerfile, and cut it into the sections that are built one by one."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import cache

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vllm_kiln import paths

SKELETON = "Dockerfile.j2"
# No Dockerfile can hold this character, so no text of a user's can pass for a heading.
SECTION_START = "\0"


def _single_line(value: object) -> str:
    text = str(value)
    if "\n" in text or "\r" in text:
        raise jinja2.TemplateRuntimeError(f"{text!r} holds a line break, which a Dockerfile cannot carry")
    if SECTION_START in text:
        raise jinja2.TemplateRuntimeError(f"{text!r} holds a NUL character, which a Dockerfile cannot carry")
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
def environment() -> jinja2.Environment:
    jinja = ImmutableSandboxedEnvironment(
        loader=jinja2.FileSystemLoader([paths.TEMPLATES, paths.DATA]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters.update(dockerfile_string=dockerfile_string, shell_word=shell_word, exec_form=exec_form)
    jinja.globals.update(
        section=lambda name: f"{SECTION_START}{name}{SECTION_START}",
        whole_instructions=lambda block, caller: "",  # Only a user's template fills a block.
    )
    return jinja


def render_template(name: str, values: Mapping[str, object]) -> str:
    return environment().get_template(name).render(values)


def split_sections(rendered: str) -> tuple[str, dict[str, str]]:
    """Return the whole Dockerfile, and the text under each heading."""
    head, *parts = rendered.split(SECTION_START)
    names, texts = parts[::2], parts[1::2]
    whole = head + "".join(f"# === {name} ==={text}" for name, text in zip(names, texts, strict=True))
    return whole, dict(zip(names, texts, strict=True))
