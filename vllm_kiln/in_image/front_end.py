"""Runs in place of `vllm serve`, with its arguments, and needs no weights. It judges nothing.

It asks vLLM what it makes of the model and the flags, writes that to the file in KILN_FRONT_END, and then becomes
vLLM's render server. Python imports it at every start, so the image's entrypoint has prepared all as for a server.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

_FLAG_MODULES = ("vllm.entrypoints.common.cli_args", "vllm.entrypoints.openai.cli_args")
_PARSER_MODULES = ("vllm.utils.argparse_utils", "vllm.utils")
_PORTABLE = "vllm_kiln_plugin.portable"
_LONGEST_MESSAGE = 600


def first_module(names: tuple[str, ...]) -> Any:
    for name in names[:-1]:
        with suppress(ModuleNotFoundError):
            return import_module(name)
    return import_module(names[-1])


def describe(error: BaseException) -> str:
    import traceback

    traceback.print_exception(error)
    if hasattr(error, "errors"):  # pydantic's own text repeats all the arguments.
        text = "; ".join(problem["msg"].removeprefix("Value error, ") for problem in error.errors())
    else:
        text = f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:_LONGEST_MESSAGE]


def parse(words: list[str]) -> argparse.Namespace:
    def refuse(message: str) -> None:
        raise ValueError(message)

    flags = first_module(_FLAG_MODULES)
    parser = first_module(_PARSER_MODULES).FlexibleArgumentParser()
    # vLLM reads a --config file only where the model follows the name of a command.
    serve = flags.make_arg_parser(parser.add_subparsers().add_parser("serve"))
    if not any(action.dest == "model_tag" for action in serve._actions):
        serve.add_argument("model_tag")
    parser.error = serve.error = refuse
    arguments: argparse.Namespace = parser.parse_args(["serve", *words])
    arguments.model = arguments.model_tag or arguments.model
    flags.validate_parsed_serve_args(arguments)
    return arguments


def what_is_installed() -> dict[str, Any]:
    from importlib.metadata import entry_points, version
    from importlib.util import find_spec

    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.model_executor.models import ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    plugins = [
        entry.name for kind in ("general", "platform") for entry in entry_points(group=f"vllm.{kind}_plugins")
    ]
    allowed = os.environ["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in os.environ else plugins
    has_commands = find_spec("vllm.entrypoints.cli") is not None
    return {
        "transformers": version("transformers"),
        "architectures": sorted(ModelRegistry.get_supported_archs()),
        "quantisations": sorted(QUANTIZATION_METHODS),
        "unloaded_plugins": sorted(set(plugins) - set(allowed)),
        "has_render_server": has_commands and find_spec("vllm.entrypoints.cli.launch") is not None,
    }


@contextmanager
def stage(report: dict[str, Any], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report["errors"][name] = describe(error)


def what_the_files_say(folder: str) -> dict[str, Any]:
    """It is known even where vLLM refuses the model."""
    with open(f"{folder}/config.json", encoding="utf-8") as file:
        config = json.load(file)
    settings = config.get("quantization_config") or {}
    return {
        "model_architectures": [str(name) for name in config.get("architectures") or ()],
        "quantisation": str(settings.get("quant_method") or "").lower(),
    }


def what_the_flags_say(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "tool_parser": arguments.tool_call_parser or "",
        "chooses_tools": bool(arguments.enable_auto_tool_choice),
        "reasoning_parser": getattr(arguments, "reasoning_parser", None) or "",
        "has_other_tokenizer": bool(arguments.tokenizer),
        "has_other_template": bool(arguments.chat_template),
    }


def try_model(words: list[str], report: dict[str, Any]) -> bool:
    """Each stage adds what it has learnt, or its error. Returns whether a render server can be tried."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    with stage(report, "flags"):
        arguments = parse(words)
        report |= what_the_flags_say(arguments)
    if report["errors"]:
        return False
    with stage(report, "model"):
        report |= what_the_files_say(arguments.model)
        model = AsyncEngineArgs.from_cli_args(arguments).create_model_config()
        report["quantisation"] = model.quantization or ""
    if report["errors"]:
        return False
    with stage(report, "architecture"):
        report["model_class"] = import_model_class(model)
    with stage(report, "quantisation"):
        read_quantisation(model)
    with stage(report, "engine"):
        configure_engine(arguments, report)
    return True


def configure_engine(arguments: argparse.Namespace, report: dict[str, Any]) -> None:
    from vllm.engine.arg_utils import AsyncEngineArgs

    note_what_is_declined(report)
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    # Some models have a reasoning parser by default.
    chosen = getattr(getattr(config, "structured_outputs_config", None), "reasoning_parser", "")
    report["reasoning_parser"] = report["reasoning_parser"] or chosen or ""


def note_what_is_declined(report: dict[str, Any]) -> None:
    """The portable kernels stop at a model that they cannot compute. Nothing is computed here, so vLLM may go on."""
    adapters = [module for name, module in sys.modules.items() if name.startswith(f"{_PORTABLE}.adapters.")]
    if not adapters:
        return
    refuse = import_module(f"{_PORTABLE}.adapters.refusals").refuse_unsupported

    def note(*given: Any) -> None:
        try:
            refuse(*given)
        except import_module(f"{_PORTABLE}.errors").UnsupportedError as error:
            report.setdefault("declined", " ".join(str(error).replace("\n- ", " ").split()))

    for adapter in adapters:
        if hasattr(adapter, "refuse_unsupported"):
            adapter.refuse_unsupported = note  # type: ignore[attr-defined]


def import_model_class(model: Any) -> str:
    """vLLM may know a class from a cache. Only an import shows that its code and its packages are whole."""
    from vllm.model_executor.model_loader.utils import get_model_architecture

    return str(get_model_architecture(model)[0].__name__)


def read_quantisation(model: Any) -> None:
    from vllm.model_executor.layers.quantization import get_quantization_config

    settings = getattr(model.hf_config, "quantization_config", None)
    if model.quantization and settings:
        get_quantization_config(model.quantization).from_config(dict(settings))


def serve_renderer(words: list[str]) -> None:
    from vllm.entrypoints.cli.main import main as run_vllm

    sys.argv = ["vllm", "launch", "render", *words]
    run_vllm()


def save(report: dict[str, Any], path: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        json.dump(report, file)


def main(path: str, words: list[str]) -> int:
    os.environ.pop("KILN_LAST_WORDS", None)  # What the portable kernels decline does not end this server.
    report = {**what_is_installed(), "errors": {}}
    is_loaded = try_model(words, report)
    save(report, path)
    if is_loaded and report["has_render_server"]:
        try:
            serve_renderer(words)
        except Exception as error:
            save({**report, "server_error": describe(error)}, path)
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
elif "KILN_FRONT_END" in os.environ and os.environ.get("KILN_SERVER_PID") == str(os.getpid()):
    given = sys.orig_argv[sys.orig_argv.index("serve") + 1 :]
    os.execv(sys.executable, [sys.executable, __file__, os.environ.pop("KILN_FRONT_END"), *given])
