"""Find out whether the entrypoint of an image that we did not build leads to vLLM's server."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln._util.plugin import serve_flags
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.evidence.records import Check, failed, passed, skipped
from vllm_kiln.proving.injecting import Injection
from vllm_kiln.proving.setup import SmokeSetup

CHECK = "entrypoint"
_SECONDS = 60
_REACHED = "the entrypoint reached the server"
_PRINT_SERVER_COMMAND = "import os; print(); print(os.environ['KILN_SERVER_COMMAND'])"
# A test chooses the model, and how the server is reached.
_CHOSEN_BY_THE_TEST = ("model", "revision", "host", "port", "uds", "api-key", "hf-token")
# It prints the first of its arguments that cannot be run: the file is missing, or the program in its first line is.
_FIND_MISSING = r"""
for name; do
    file=$(command -v "$name") || file=$name
    [ -f "$file" ] || { echo "$name"; exit; }
    [ "$(head -c 2 "$file")" = '#!' ] || continue
    set -- $(head -n 1 "$file" | cut -c 3-)
    [ "${1##*/}" != env ] || [ "$2" = -S ] || shift
    command -v "$1" >/dev/null || { echo "$1, which $name needs,"; exit; }
done
"""


def check_entrypoint(engine: Engine, image: Image, setup: SmokeSetup) -> Check:
    """Run it as the server would be run, up to the moment at which it starts vLLM."""
    words = list(image.config.get("Entrypoint") or ())
    if not words:
        return skipped(CHECK, "the image has no entrypoint")
    if CHECK in setup.manifest.spec.smoke.skip:
        return skipped(CHECK, "the device lists it in smoke.skip")
    shown = shlex.join(redact_arguments(words))
    injection = setup.injection
    announcing = [injection.python, "-c", f"print({_REACHED!r})"]
    probe = injection.through_own_entrypoint(replace(setup.server_launch(), purpose="entrypoint"), announcing)
    output = run_to_end(engine, probe, _SECONDS)
    if _REACHED in output.stdout:
        return passed(CHECK, f"the server was started through {shown}")
    if not output.started:
        return failed(CHECK, f"{shown} cannot be run: {output.stderr[-300:]}")
    search = Launch(image.id, "entrypoint", ["-c", _FIND_MISSING, "sh", *_programs(words)], "sh")
    missing = run_to_end(engine, search, _SECONDS).stdout.rstrip("\n")
    if missing:
        return failed(CHECK, f"{shown} cannot be run: {missing!r} is not in the image")
    return skipped(CHECK, f"{shown} did not start vLLM's server here ({output.last_words()})")


def own_flags(engine: Engine, image: Image, injection: Injection) -> list[str] | None:
    """Those that `docker run IMAGE` gives vLLM's server. None if it does not get that far."""
    if not (image.config.get("Entrypoint") or image.config.get("Cmd")):
        return None
    prepared = injection.added_to(Launch(image.id, "entrypoint", ()))
    probe = injection.through_own_entrypoint(prepared, [injection.python, "-c", _PRINT_SERVER_COMMAND])
    words = run_to_end(engine, replace(probe, arguments=()), _SECONDS).printed_json()
    if not isinstance(words, list):
        return None
    # Python's own options, such as -m, come before the program's name.
    program = next(
        place for place, word in enumerate(words) if word == "serve" or "vllm.entrypoints." in word
    )
    flags: list[str] = []
    for option in serve_flags.split(words[program + 1 :]).options:
        if option.name not in _CHOSEN_BY_THE_TEST and not option.name.startswith("ssl-"):
            flags += option.words
    return flags


def _programs(words: Sequence[str]) -> list[str]:
    """The program, and the one that it hands over to, as in `tini -- X`, `sh -c "X ..."` or `python X.py`."""
    program, *arguments = words
    handed_over = [word for word in arguments if not word.startswith("-")][:1]
    if "-c" in arguments and program.endswith("sh"):
        start_of_script = " ".join(handed_over).split()[:2]
        handed_over = [word for word in start_of_script if "/" in word and "=" not in word]
    elif "--" not in arguments:
        handed_over = [word for word in handed_over if word.endswith((".sh", ".py"))]
    return [program, *handed_over]
