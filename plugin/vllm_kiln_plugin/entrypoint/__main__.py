"""Check what can be known at once, then run `vllm serve` under a supervisor."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from .. import fips, last_words, manifest, serve_flags
from . import StartError, access, caches, home, launch, patches, preflight, scripts, state, supervisor
from .limits import read_limits

USAGE = """\
usage: docker run -p 127.0.0.1:8000:8000 IMAGE MODEL [vllm serve options]

MODEL is a Hugging Face name, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a mounted folder.
Before you publish the port to other machines, set a key with -e VLLM_API_KEY.
--help lists vLLM's options. For a shell, use docker run -it --entrypoint bash IMAGE.
"""


def _vllm_command() -> list[str]:
    """vLLM's own command. The `vllm` that comes first on PATH is ours, and leads back here."""
    beside = Path(sys.executable).parent
    folders = [beside.with_name("libexec"), beside, *map(Path, os.get_exec_path())]
    ours = manifest.home() / "bin"
    search_path = ":".join(str(folder) for folder in folders if folder != ours)
    script = shutil.which("vllm", path=search_path)
    if script is None:
        raise StartError(f"no vllm command is beside {sys.executable} or on PATH. Rebuild the image.")
    with open(script, "rb") as file:
        first_line = file.readline(300)
    if first_line.startswith(b"#!") and b"python" in first_line:
        # The script may name the Python that this venv was made from, which has vLLM but not our plugin.
        return [sys.executable, script]
    return [script]


def _as_vllm_arguments(arguments: list[str]) -> list[str]:
    """`MODEL`, `serve MODEL` and `vllm serve MODEL` mean the same, unless a model's folder has such a name."""
    if arguments[:2] == ["vllm", "serve"]:
        return arguments[1:]
    if arguments[0] in ("vllm", "serve") and not os.path.exists(f"{arguments[0]}/config.json"):
        return arguments[1:] if arguments[0] == "vllm" else arguments
    return ["serve", *arguments]


def _serve(arguments: list[str]) -> None:
    limits = read_limits(Path("/"))
    is_back_from_scripts = bool(os.environ.pop(scripts.DONE, ""))
    if not is_back_from_scripts:
        folder = manifest.state_folder(os.environ)
        reports = os.path.join(folder, "processes")
        supervisor.fork_server(
            reports, last_words.expect(folder), limits.memory_events, limits.memory_limit_in_words
        )
    spec = manifest.spec(manifest.home())
    names = spec["serve"].get("start_scripts")
    if names and not is_back_from_scripts:
        scripts.source_then_serve([manifest.home() / "start" / name for name in names], arguments)
    plan = launch.plan(arguments, os.environ, spec, limits, manifest.own_model(manifest.home()))
    vllm = _vllm_command()
    for warning in (*fips.warnings(), *home.misplaced_cache(plan.environment)):
        _say(warning)
    access.check(plan)
    preflight.check(plan)
    plan.notes += patches.confirm(plan.environment, manifest.home())
    environment = {**plan.environment, **home.settle(plan.environment)}
    is_root_chosen = bool(plan.environment.get(caches.ROOT))
    plan.notes += caches.place(environment, manifest.home(), is_root_chosen=is_root_chosen)
    environment |= state.start(plan.command, environment)
    for note in plan.notes:
        _say(note)
    os.execve(vllm[0], [*vllm, "serve", *plan.command.words()], environment)


def _say(text: object) -> None:
    print(f"vllm-kiln: {text}", file=sys.stderr, flush=True)


def _has_default_model() -> bool:
    if manifest.own_model(manifest.home()):
        return True
    return bool(serve_flags.parse_over([], manifest.spec(manifest.home())["serve"]["args"]).model)


def main(arguments: list[str]) -> int:
    try:
        if not arguments and not _has_default_model():
            sys.stderr.write(USAGE)
            return 2
        words = _as_vllm_arguments(arguments or ["serve"])
        if words[:1] == ["serve"] and not serve_flags.split(words).has("help"):
            _serve(words[1:])
        else:
            vllm = _vllm_command()
            os.execve(vllm[0], [*vllm, *words], os.environ)
    except (StartError, serve_flags.FlagError, manifest.ManifestError, OSError) as error:
        _say(error)
        return getattr(error, "exit_code", StartError.exit_code)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
