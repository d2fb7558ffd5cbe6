"""Target names and signatures. Two signatures agree when their parameters have the same names and kinds."""

from __future__ import annotations

import ast
import inspect
import re
from dataclasses import dataclass
from typing import Any

from .errors import DeclarationError, PatchError

ROLES = ("front-end", "engine-core", "worker")
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


@dataclass(frozen=True)
class Target:
    module: str
    name: str  # Empty for the module itself.
    signature: str | None
    kind: str  # wrap, on_import or needs.

    def __str__(self) -> str:
        return f"{self.module}:{self.name}" if self.name else self.module

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def mismatch(self, found: str) -> str:
        return f"{self} has the signature {found}, but the patch was written for {self.signature}"


def parse_target(text: str, kind: str, signature: str | None = None) -> Target:
    match = re.fullmatch(rf"({_DOTTED})(?::({_DOTTED})(\(.*)?)?", text, re.DOTALL)
    if not match or (kind == "wrap" and not match[2]) or (kind == "on_import" and match[2]):
        form = "package.module" if kind == "on_import" else "package.module:Class.method"
        raise DeclarationError(f"the target {text!r} is not of the form {form}.")
    module, name, signature_in_text = match.groups()
    if signature is None:
        signature = signature_in_text
    if signature is not None:
        signature = _normalize(signature)
    return Target(module, name or "", signature, kind)


def _normalize(signature: str) -> str:
    try:
        function = ast.parse(f"def f{signature}: pass").body[0]
    except (SyntaxError, ValueError):
        function = ast.Pass()
    if not isinstance(function, ast.FunctionDef):
        raise DeclarationError(f"{signature!r} is not a signature such as (self, name, *, strict).")
    return written_signature(function.args)


def written_signature(arguments: ast.arguments) -> str:
    words = [argument.arg for argument in arguments.posonlyargs]
    if words:
        words.append("/")
    words += [argument.arg for argument in arguments.args]
    if arguments.vararg:
        words.append(f"*{arguments.vararg.arg}")
    elif arguments.kwonlyargs:
        words.append("*")
    words += [argument.arg for argument in arguments.kwonlyargs]
    if arguments.kwarg:
        words.append(f"**{arguments.kwarg.arg}")
    return f"({', '.join(words)})"


def function_of(member: Any) -> Any:
    """The function inside a descriptor."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    return member.func if type(member).__name__ == "cached_property" else member


def member_of(owner: Any, name: str) -> Any:
    """The attribute as it is stored, so that a descriptor keeps its kind."""
    return inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)


def locate(target: Target, module: Any) -> tuple[Any, str]:
    """The target's owner and attribute name, once it is known to be there with the declared signature."""
    *path, name = target.name.split(".")
    owner = module
    try:
        for part in path:
            owner = getattr(owner, part)
        # A dataclass's field without a default is no attribute of the class.
        if name not in getattr(owner, "__dataclass_fields__", ()):
            check_signature(target, member_of(owner, name))
    except AttributeError:
        raise PatchError(f"{target} is missing") from None
    return owner, name


def check_signature(target: Target, member: Any) -> None:
    if target.signature is None:
        return
    function = function_of(member)
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise PatchError(target.mismatch("of no Python function")) from None
    bare = [inspect.Parameter(parameter.name, parameter.kind) for parameter in parameters]
    found = str(inspect.Signature(bare))
    if found == target.signature:
        return
    # A decorator, or a vendor's own wrapper, may forward whatever it is given.
    forwarding = re.fullmatch(r"(\(.*?)(?:, )?\*\w+, \*\*\w+\)", found)
    has_other_name = getattr(function, "__name__", "") != target.name.rpartition(".")[2]
    has_other_module = getattr(function, "__module__", "") != target.module
    if forwarding and (has_other_name or has_other_module) and target.signature.startswith(forwarding[1]):
        return
    raise PatchError(target.mismatch(found))
