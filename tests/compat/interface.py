"""What a program can rely on, as one fact a line. The tool is asked as a program would ask it.

To record a release, run this with that release's checkout and its `plugin` on PYTHONPATH:

    python tests/compat/interface.py tests/compat/COMMIT > tests/compat/COMMIT/interface.txt
"""

import io
import json
import os
import re
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from python_interface import python_facts

from vllm_kiln.cli.main import main
from vllm_kiln.upgrading.report import Upgrade

# IMAGES and SAMPLES stand for the samples' folders. No engine is at hand, and port 9 has no registry.
COMMANDS = """
--version
--device cpu --dry-run
--images IMAGES --device team --locked --dry-run
--device MLU-370,cpu --device zen --dry-run --no-smoke
--device vacc --rehearse --dry-run
lock --images IMAGES --device team --check
lock --images IMAGES --device every-key --check
patches list --device cpu
serve --device cpu --model org/name --print docker -- --max-model-len 512
serve --device mlu370 --model org/name --print k8s
matrix --format gitlab
verify SAMPLES/export.tar.gz --require cpu
verify SAMPLES/export.tar.gz --require device
verify SAMPLES/kiln.toml
verify absent.tar
--device absent
--device cpu --absent
--device cpu --push 127.0.0.1:9/Team
--device mlu370 --rehearse --push 127.0.0.1:9/team
--device cpu
smoke --image vllm-kiln/cpu
patches check --images IMAGES --device misfit
init mine --images OUT/mine --extends cpu
init all --images OUT/mine
show --schema
show --device absent
diff cpu cuda
clean --dry-run
serve --device cpu --model org/name --print compose
serve --device cpu --model org/name --print podman
upgrade --device absent
publish --device cpu --repo 127.0.0.1:9/team
export --device cpu --out OUT/cpu.tar
export --device cpu --inputs --out OUT/inputs.tar
scan
"""
JSON_COMMANDS = {
    "list": "list --json",
    "patches list": "patches list --json",
    "patches check": "patches check --images IMAGES --device in-tree --json",
    "matrix": "matrix",
    "show": "show --images IMAGES --device every-key --json",
    "diff": "diff --images IMAGES cpu team --platform linux/amd64 --json",
}


def facts(samples):
    def ask(command):
        places = {"IMAGES": samples / "images", "SAMPLES": samples, "OUT": out}
        return _run(*(re.sub("|".join(places), lambda it: str(places[it[0]]), w) for w in command.split()))

    with tempfile.TemporaryDirectory() as out:
        yield from _options()
        yield from (f"exit {ask(command)[0]}: {command}" for command in COMMANDS.strip().splitlines())
        for name, command in JSON_COMMANDS.items():
            yield from _keys(f"json {name}: ", json.loads(ask(command)[1]))
        ask("verify SAMPLES/export.tar.gz --report OUT/report.json")
        yield from _keys("json report: ", json.loads(Path(out, "report.json").read_text()))
        ask("render --images IMAGES --device team,every-key,cpu --out OUT")
        yield from _rendered(Path(out))
    yield from (f"json upgrade: {key}" for key in _upgrade_keys())
    yield from python_facts()


def _run(*words):
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
        try:
            return main(words), printed.getvalue()
        except SystemExit as stop:
            return stop.code, printed.getvalue()


def _options(*verb):
    text, name = _run(*verb, "--help")[1], " ".join(verb)
    usage, _, rest = text.partition("\n\n")
    for flags, value in re.findall(r"^  (--[\w-]+(?:, --[\w-]+)*)(?: (\S+))?(?:  |$)", rest, re.MULTILINE):
        for flag in flags.split(", "):
            choices = value.strip("{}").split(",") if value.startswith("{") else ["VALUE" * bool(value)]
            yield from (" ".join(f"option {name} {flag} {choice}".split()) for choice in choices)
            if flag in "".join(re.findall(r"\[.*?]", usage, re.DOTALL)):
                yield " ".join(f"optional {name} {flag}".split())
    for word in re.findall(r"^  ([a-z]+)  +[A-Z]", rest, re.MULTILINE):
        yield " ".join(["verb", *verb, word])
        yield from _options(*verb, word)


def _keys(path, value):
    if value is not None:
        yield f"{path} is {type(value).__name__}"
    if isinstance(value, dict):
        for key, item in value.items():
            is_a_name = path.endswith((".versions", ".timings"))
            yield from _keys(f"{path}.{'*' if is_a_name else key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)


def _upgrade_keys():
    """An upgrade needs a package index, so its keys are read from the report's class."""
    return Upgrade.model_json_schema(mode="serialization")["properties"]


def _rendered(folder):
    for line in (folder / "team/Dockerfile").read_text().splitlines():
        if "from-a-block" in line:
            yield f"block: {line}"
    for line in (folder / "cpu/Dockerfile").read_text().splitlines():
        if line.startswith(("ENTRYPOINT ", "HEALTHCHECK ", "EXPOSE ", "CMD ", "USER 1")):
            yield f"image: {line}"


if __name__ == "__main__":
    os.environ["DOCKER_HOST"] = "unix:///absent.sock"
    print("\n".join(sorted(set(facts(Path(sys.argv[1]).absolute())))))
