"""Run a team's own test program against the live server, and judge how it ended.

The command runs on this host, so it comes only from `--run` or from a device file here. An image has only its hash.
"""

import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vllm_kiln._util.cache import Log
from vllm_kiln._util.masking import redact, redact_arguments
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.engine.containers import Deadline
from vllm_kiln.errors import UsageError, last_lines
from vllm_kiln.evidence.records import Check, failed, passed
from vllm_kiln.planning.document import command_digest
from vllm_kiln.proving.relay import Relay
from vllm_kiln.site.site import Site

TEAM_RUN = "team-run"
DEFAULT_SECONDS = 3600
_CANNOT_BE_RUN = (126, 127)
_GRACE_SECONDS = 5
_PAUSE_SECONDS = 0.2
_KEPT_BYTES = 1 << 16
# A job that attaches evidence has these, and a test needs none of them.
_FOR_PUBLISHING = ("KILN_PASSWORD", "COSIGN_", "SIGSTORE_ID_TOKEN", "ACTIONS_ID_TOKEN_")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

FindDevice = Callable[[str], Device | None]


@dataclass(frozen=True)
class TeamProgram:
    name: str
    command: str
    folder: Path
    site: Site = field(repr=False)

    @property
    def digest(self) -> str:
        return command_digest(self.command)


@dataclass(frozen=True)
class Outcome:
    check: Check
    remedy: str = ""
    """It has the program's last lines, which may be confidential and so stay out of the evidence."""


def team_programs(manifest: Manifest, typed: str, find_device: FindDevice, site: Site) -> list[TeamProgram]:
    """A typed command adds to the device's, so no flag weakens the gate."""
    programs = []
    required = manifest.spec.smoke.run
    if required:
        device = find_device(manifest.device)
        if device and device.spec.smoke.run and not _is_from_an_archive(device, site):
            programs.append(TeamProgram(TEAM_RUN, device.spec.smoke.run, _folder_of_command(device), site))
        elif command_digest(typed) != required:
            raise UsageError(
                f"The device {manifest.device} is tested by a program of its own (smoke.run), and no device file on "
                "this machine has that command. A command is never taken from an image or an archive.",
                "Name the folder that has the device file with --images, or give the same command with --run.",
            )
    if typed:
        programs.append(TeamProgram(f"{TEAM_RUN} (--run)" if programs else TEAM_RUN, typed, Path.cwd(), site))
    for program in programs:
        redact_arguments(program.command.split())  # Its secrets are masked from now on.
    return programs


def _is_from_an_archive(device: Device, site: Site) -> bool:
    """`build --offline` unpacks into the cache a device file that was written on another machine."""
    return any(file.resolve().is_relative_to(site.cache.root.resolve()) for file in device.chain)


def _folder_of_command(device: Device) -> Path:
    """An inherited command runs beside the file that has it."""
    files = (file for file in device.files if read_spec(file)[0].smoke.run)
    return next(files, device.file).parent


def run_team_program(
    program: TeamProgram, relay: Relay, variables: Mapping[str, str], seconds: float, log: Log
) -> Outcome:
    exit_code, output = _run(program, _environment(program.site, relay, variables), Deadline(seconds), log)
    check = _judge(program, exit_code, relay, seconds).model_copy(update={"digest": program.digest})
    if check.status == "passed":
        return Outcome(check)
    lines = [f"The output of {check.name} ends:", last_lines(output)] if output.strip() else []
    lines.append(f"Its whole output: {log.path}")
    if exit_code is None:
        lines.append("If the program was only slow, raise --timeout.")
    return Outcome(check, "\n".join(lines))


def _judge(program: TeamProgram, exit_code: int | None, relay: Relay, seconds: float) -> Check:
    """Only a program that asked the server and ended by itself says anything about the image."""
    command = f"`{redact(program.command)}`"
    if exit_code is None:
        doubt = f"was stopped after {seconds:g} s"
    elif exit_code in _CANNOT_BE_RUN:
        doubt = f"could not be run: the shell gave exit code {exit_code}"
    elif not relay.has_carried_a_request:
        doubt = f"ended with exit code {exit_code}, and sent no request to OPENAI_BASE_URL"
    elif exit_code == 0:
        return passed(program.name, f"{command} ended with exit code 0")
    elif exit_code < 0:
        doubt = f"was ended by signal {-exit_code}"
    elif relay.breakdown:  # If the server has died, the next check says so.
        doubt = f"lost its connection to the server: {relay.breakdown.splitlines()[-1]}"
    else:
        return failed(program.name, f"{command} ended with exit code {exit_code}")
    return failed(program.name, f"{command} {doubt}", inconclusive=True)


def _environment(site: Site, relay: Relay, variables: Mapping[str, str]) -> dict[str, str]:
    environment = {
        name: value for name, value in site.environment.items() if not name.startswith(_FOR_PUBLISHING)
    }
    direct = environment.get("no_proxy") or environment.get("NO_PROXY")
    if direct != "*":
        environment["no_proxy"] = ",".join(filter(None, (direct, "127.0.0.1")))
        environment["NO_PROXY"] = environment["no_proxy"]
    return {
        **environment,
        **variables,
        "PYTHONUNBUFFERED": "1",
        "KILN_SERVER_URL": relay.url,
        "OPENAI_BASE_URL": f"{relay.url}/v1",
        "OPENAI_API_BASE": f"{relay.url}/v1",  # Some clients read this older name first.
    }


def _run(
    program: TeamProgram, environment: Mapping[str, str], deadline: Deadline, log: Log
) -> tuple[int | None, str]:
    """Return its exit code, which is None if the time ran out, and the masked end of its output."""
    ending = b""
    with (
        log.lines() as write_to_log,
        subprocess.Popen(
            ["/bin/sh", "-c", program.command],
            cwd=program.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
    ):
        assert process.stdout is not None
        pipe = process.stdout.fileno()
        shown_at = 0.0

        def read_output(seconds: float) -> bool:
            nonlocal ending
            piece = os.read(pipe, _KEPT_BYTES) if select.select([pipe], [], [], seconds)[0] else b""
            piece = piece.replace(b"\r", b"\n")  # A progress bar redraws its line.
            if piece:
                write_to_log(piece)
                ending = (ending + piece)[-_KEPT_BYTES:]
            return bool(piece)

        try:
            # What it started in the background may keep the pipe open, so the end of the output means nothing.
            while process.poll() is None and deadline.remaining:
                if not read_output(_PAUSE_SECONDS):
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(0.01)
                if time.monotonic() - shown_at >= 1:
                    shown_at = time.monotonic()
                    program.site.progress.activity(
                        f"running {program.name}: {_last_whole_line(ending)}".strip(": ")
                    )
            exit_code = process.poll()
        finally:
            _end_group(process)
        rest = Deadline(1)
        while read_output(0) and rest.remaining:
            pass
    return exit_code, _readable(ending)


def _readable(output: bytes) -> str:
    return redact(_COLOUR.sub("", output.decode(errors="replace")))


def _last_whole_line(output: bytes) -> str:
    """An unfinished line may end inside a secret, which could then not be masked."""
    whole_lines = output.rpartition(b"\n")[0].strip()
    return _readable(whole_lines.rpartition(b"\n")[2])[:100]


def _end_group(process: subprocess.Popen[bytes]) -> None:
    grace = Deadline(_GRACE_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        try:
            os.killpg(process.pid, signal.SIGTERM)
            while grace.remaining:
                process.poll()
                os.killpg(process.pid, 0)  # This raises once the group is empty.
                time.sleep(0.02)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
