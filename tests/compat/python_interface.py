"""What a Python program can rely on, as one fact a line: docs/reference/python-api.md and the plugin's `runtime`."""

import ast
import dataclasses
import inspect
import typing

import vllm_kiln
from vllm_kiln import Kiln, api
from vllm_kiln_plugin import runtime

# The attributes that the manual shows, of a method's result and of a class. `*` stands for the keys of its JSON.
RESULTS = {
    "check_patches": "format device versions patches portable error",
    "clean": "images files file_bytes",
    "diff": "*",
    "doctor": "topic status detail remedy",
    "export_patches": "file changed",
    "lock": "path lock",
    "patches": "id kind file reason remove_when upstream versions targets packages processes devices",
    "serve": "url model container",
    "show": "key value file",
    "states": "state evidence image",
    "try_upgrade": "* error markdown",
    "upgrade": "* error markdown",
}
VALUES = {
    "Device": "name file spec",
    "Event": "kind text phase size fraction seconds",
    "Evidence": "*",
    "Image": "reference id size platform labels",
    "Lock": "python conda vllm digest",
    "Plan": "device dockerfile layers",
    "Release": "status location tags held_back left images",
}


def python_facts():
    yield from _exports()
    yield from _methods()
    yield from _runtime()


def _exports():
    for name in vllm_kiln.__all__:
        value = getattr(vllm_kiln, name)
        yield f"python exports {name}"
        if issubclass(value, vllm_kiln.KilnError):
            error = value("a problem", "a remedy")
            yield f"python {name} has exit code {error.exit_code}, {error.problem} and {error.remedy}"
        yield from (
            f"python {name} has {attribute}" for attribute in _attributes(value, VALUES.get(name, ""))
        )


def _methods():
    yield from _parameters("python Kiln", Kiln)
    for name, method in inspect.getmembers(Kiln, inspect.isfunction):
        if name.startswith("_"):
            continue
        yield from _parameters(f"python Kiln.{name}", method)
        for result in _classes_in(typing.get_type_hints(method, localns=_names_in_annotations())["return"]):
            if result.__name__ in vllm_kiln.__all__:
                yield f"python Kiln.{name} returns {result.__name__}"
            else:
                attributes = _attributes(result, RESULTS.get(name, ""))
                yield from (f"python Kiln.{name} gives {attribute}" for attribute in attributes)


def _names_in_annotations():
    """`api` imports most of its types only for a type checker."""
    module = ast.parse(inspect.getsource(api))
    (block,) = [node for node in module.body if isinstance(node, ast.If)]
    names = {}
    exec(ast.unparse(block.body), names)
    return names


def _classes_in(annotation):
    if typing.get_args(annotation):
        return [found for part in typing.get_args(annotation) for found in _classes_in(part)]
    return [annotation]


def _attributes(kind, shown):
    """Those of the names in `shown` that the class really has."""
    fields = list(getattr(kind, "model_fields", ()))
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
    present = [name for name in shown.split() if name in fields or hasattr(kind, name)]
    return present + fields if "*" in shown else present


def _runtime():
    for name in runtime.__all__:
        value = getattr(runtime, name)
        members = {f"{name}.{key}": member for key, member in vars(value).items() if not key.startswith("_")}
        for path, member in {name: value, **members}.items():
            yield f"runtime {path}"
            if callable(member) and not (inspect.isclass(member) and issubclass(member, Exception)):
                yield from _parameters(f"runtime {path}", member)


def _parameters(subject, function):
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind == parameter.VAR_KEYWORD:
            continue
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            yield f"{subject} takes {name} in place {place}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"{subject} takes {name}"
        if parameter.default is not parameter.empty:
            yield f"{subject} can do without {name}"
