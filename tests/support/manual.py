"""The manual's code blocks, and a shell that runs them as a reader does."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass

from support.devices import CHECKOUT, docker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w+)\n((?:.*\n)*?)```$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    is_excused: bool

    @property
    def file(self):
        """A block that starts with a path in a comment is a file that the reader saves."""
        named = re.match(r"# ([\w/-]+\.\w+)\n", self.text)
        return named[1] if named and self.language != "sh" else None


def blocks_of(page):
    return [
        Block(language, text, bool(excuse)) for excuse, language, text in _BLOCK.findall(page.read_text())
    ]


def steps_of(page):
    """What a reader of the page does, as shell code."""
    for block in blocks_of(page):
        if block.file:
            yield f"mkdir -p $(dirname {block.file})\ncat > {block.file} <<'END'\n{block.text}END\n"
        elif block.language == "sh" and not block.is_excused:
            yield block.text


def replaced(steps, substitutions):
    pattern = re.compile("|".join(map(re.escape, substitutions)))
    return [pattern.sub(lambda found: substitutions[found[0]], step) for step in steps]


def run_steps(steps, folder, **variables):
    """Run them in one shell. Return a function that gives the standard output of the one step with some text."""
    tools = folder / "bin"
    project = folder / "project"
    tools.mkdir()
    project.mkdir()
    command = tools / "vllm-kiln"
    command.write_text(
        f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(CHECKOUT))} exec "{sys.executable}" -m vllm_kiln "$@"\n'
    )
    command.chmod(0o755)
    (tools / ".curlrc").write_text('noproxy = "127.0.0.1"\n')
    outputs = [folder / f"step-{number}.out" for number in range(len(steps))]
    script = "".join(
        f"{{\n{step}}} >{shlex.quote(str(output))}\n" for step, output in zip(steps, outputs, strict=True)
    )
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-euxo", "pipefail", "-c", script],
        cwd=project,
        env={**os.environ, "PATH": path, "CURL_HOME": str(tools), **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    printed = [output.read_text() for output in outputs if output.exists()]
    assert result.returncode == 0, "".join([*printed, result.stderr])

    def output_of(text):
        (found,) = (output for step, output in zip(steps, printed, strict=True) if text in step)
        return found

    return output_of


def containers_of(device):
    return docker("ps", "--all", "--quiet", f"--filter=label=io.vllm-kiln.device={device}").split()


def remove_all_of(device):
    for container in containers_of(device):
        docker("rm", "--force", container)
    docker("volume", "rm", f"kiln-{device}-cache-10001", check=False)
    for image in set(docker("images", "--quiet", f"--filter=label=io.vllm-kiln.device={device}").split()):
        docker("rmi", "--force", image, check=False)
