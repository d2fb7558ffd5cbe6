"""The Jinja environment in which Dockerfiles are printed, with the filters that keep a user's text as text."""

import json
import re
import shlex
from collections.abc import Iterable
from functools import cache

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vllm_kiln._util import paths
from vllm_kiln.devices import variables


def _single_line(value: object) -> str:
    text = str(value)
    if found := re.search(r"[\n\r\0]", text):
        what = "a NUL character" if found[0] == "\0" else "a line break"
        raise jinja2.TemplateRuntimeError(f"{text!r} contains {what}, which a Dockerfile cannot carry")
    return text


def dockerfile_string(value: object) -> str:
    """Quote a value for ENV or LABEL."""
    return '"' + re.sub(r'(["$\\])', r"\\\1", _single_line(value)) + '"'


def variable_value(value: str) -> str:
    """Quote a value for ENV, and keep its references to other variables."""
    return variables.quoted(_single_line(value))


def label_name(name: str) -> str:
    return name if re.fullmatch(r"[\w.-]+", name) else dockerfile_string(name)


def shell_word(value: object) -> str:
    """Quote a value for a RUN line."""
    return shlex.quote(_single_line(value))


def exec_form(*groups: Iterable[object]) -> str:
    """Write a command as JSON, which no shell reads."""
    return json.dumps([str(word) for words in groups for word in words])


@cache
def environment() -> jinja2.Environment:
    jinja = ImmutableSandboxedEnvironment(
        loader=jinja2.FileSystemLoader([paths.TEMPLATES, paths.DATA]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    for function in (dockerfile_string, exec_form, label_name, shell_word, variable_value):
        jinja.filters[function.__name__] = function
    return jinja


def render_template(name: str, /, **values: object) -> str:
    return environment().get_template(name).render(values)
