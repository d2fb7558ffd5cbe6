"""The flags of `vllm serve` that a release has, read from its source as text, and a device's mistakes in them."""

import ast
import difflib
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from vllm_kiln._util.plugin import serve_flags
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.devices.serve_arguments import FILE_FLAGS
from vllm_kiln.devices.values import patch_files

_ENGINE_FLAGS = "engine/arg_utils.py"
_SERVER_FLAGS = "entrypoints/**/cli_args.py"
_PARSER = "utils/argparse_utils.py"
# Every release has these. The older ones declare --config among the flags of their other commands.
_ALWAYS = {"config", "help"}
# How alike a known flag must be, from 0 to 1, to show that another is a typing mistake and no new flag.
_ALIKE = 0.85

Option = serve_flags.Option


def declared_flags(package: Path) -> set[str] | None:
    """Their names. None if that vLLM does not declare its flags where they are looked for."""
    names = set(_ALWAYS)
    for pattern in (_ENGINE_FLAGS, _SERVER_FLAGS):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python would print some about the code that is read.
                modules = [ast.parse(file.read_bytes()) for file in package.glob(pattern)]
        except (SyntaxError, ValueError):
            return None
        found = [name for module in modules for name in _names_in(module)]
        if not found:
            return None
        names |= {name.replace("_", "-").removeprefix("no-") for name in found}
    parser = package / _PARSER
    if parser.is_file() and b"EnableDisableAction" in parser.read_bytes():
        names |= set(map(serve_flags.opposite, names))
    return names


def _names_in(module: ast.Module) -> Iterator[str]:
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
            words = (str(word.value) for word in node.args if isinstance(word, ast.Constant))
            yield from (word[2:] for word in words if word.startswith("--"))
        elif isinstance(node, ast.ClassDef) and node.name.endswith("Args") and "Engine" not in node.name:
            # Each field of the server's settings is a flag. The engine's have fields that are none.
            yield from (ast.unparse(field.target) for field in node.body if isinstance(field, ast.AnnAssign))


def users_options(device: Device) -> list[tuple[str, Option]]:
    """Each flag that the user's files give the device, after the file and key that give it."""
    found = []
    for file in device.users_files:
        written = read_spec(file)[0]
        for table in ("serve", "smoke"):
            kept = serve_flags.split(getattr(device.spec, table).args).options
            for option in serve_flags.split(getattr(written, table).args).options:
                if option in kept:
                    found.append((f"{file}: {table}.args", option))
    if device.users_files:
        config = serve_flags.split(device.spec.serve.args).value("config")
        found += [(str(config), option) for option in serve_flags.split(device.configured_arguments).options]
    return found


def mistake_in_form(option: Option) -> str:
    if option.is_joined:
        return f'{option.flag} and its value are one entry. Write ["{option.flag}", "VALUE"].'
    if option.name in FILE_FLAGS and (option.value or "").startswith(("./", "../")):
        return (
            f"{option.flag} names {option.value}, which the image will not find. "
            "Copy it into the image under [files], and give its path there."
        )
    return ""


def mistake_in_name(option: Option, declared: Collection[str], device: Device) -> str:
    """vLLM also takes the start of a flag, if no other starts so."""
    name = option.name
    known = {*declared, *(Option((flag,)).name for flag in device.spec.serve.extra_flags)}
    longer = sorted(flag for flag in known if flag.startswith(name))
    is_short = not option.flag.startswith("--") and not name.startswith("-")
    if name in known or len(longer) == 1 or is_short or _is_in_a_patch(name, device):
        return ""
    typed = name.lstrip("-").lower()
    if _may_gain_flags(device) and not difflib.get_close_matches(typed, known, cutoff=_ALIKE):
        return ""
    nearest = difflib.get_close_matches(typed, longer or known, n=1, cutoff=0 if longer else 0.5)
    hint = f" Did you mean --{nearest[0]}?" if nearest else ""
    return f"vLLM {device.spec.vllm.version} has no flag {option.flag}.{hint}"


def _is_in_a_patch(name: str, device: Device) -> bool:
    spellings = (name.encode(), name.replace("-", "_").encode())
    files = (file for entry in device.own_patches for file in patch_files(entry))
    return any(spelling in file.read_bytes() for file in files for spelling in spellings)


def _may_gain_flags(device: Device) -> bool:
    """A vendor's vLLM or any plugin may have flags that the public release lacks."""
    spec = device.spec
    return bool(spec.base.image or spec.steps or spec.template or device.adds_packages)
