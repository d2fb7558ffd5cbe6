"""Where a device's files leave open which image is meant: stop, and name the line that settles it."""

import re
import shlex
from collections.abc import Sequence

from vllm_kiln.devices.device import Device
from vllm_kiln.devices.request_keys import describe_ignored, keys_of_release
from vllm_kiln.errors import UsageError, first_few
from vllm_kiln.planning.team_dockerfile import TeamDockerfile

# Names that need no pull of many gigabytes to be understood. The probe of the base decides about all others.
_ACCELERATOR_IMAGE = re.compile(
    r"(^|/)(nvidia|rocm|ascend|habanalabs)/|(^|/)vllm/vllm-openai(-rocm|-xpu)?([:@]|$)|[:_-](cuda|cu|rocm)[_-]?\d"
)
_ONLY_STARTS_VLLM = re.compile(
    r"(\S*/)?(vllm serve|(tini -- )?python[\d.]* -m "
    r"(vllm\.entrypoints\.openai\.api_server|vllm_kiln_plugin\.entrypoint))"
)
_SHELLS = ("bash", "sh", "/bin/bash", "/bin/sh")


def refuse_open_choices(device: Device, base_image: str, dockerfile: TeamDockerfile | None) -> None:
    """Refuse the open choices that show without an engine."""
    origin = dockerfile.origin if dockerfile else base_image
    if inherits_portable_mode(device) and _ACCELERATOR_IMAGE.search(origin):
        raise portable_on_accelerator(device, [f"it starts from {origin}"])
    if dockerfile:
        _refuse_lost_command(device, dockerfile)
    _refuse_ignored_request_keys(device)


def inherits_portable_mode(device: Device) -> bool:
    """Whether portable mode is on for a base of the user's, although nobody chose it for that base."""
    return device.spec.serve.portable and device.leaves_open("serve.portable")


def portable_on_accelerator(device: Device, signs: Sequence[str]) -> UsageError:
    return UsageError(
        f"{device.file}: the base {_base_name(device)} was made for an accelerator: {first_few(signs, 3)}. "
        "But this device has serve.portable = true, so the image would compute on the CPU, even on a node "
        "that has the accelerator.",
        'To use the accelerator, extend its device, as in extends = "cuda" (`list` shows them). '
        f"To compute on the CPU, write portable = true under [serve] {_where(device)}.",
    )


def refuse_replacing_vllm(device: Device, version_in_base: str) -> None:
    vllm = device.spec.vllm
    if vllm.source == "base" or not device.leaves_open("vllm.source"):
        return
    replacing = "repeat the [vllm.source] table" if vllm.tree else f'write source = "{vllm.source}"'
    raise UsageError(
        f"{device.file}: the base {_base_name(device)} has vLLM {version_in_base}. This device would replace it "
        f"with a new {vllm.version}, and any patch in it would be lost.",
        f'To keep it, write source = "base" and version = "{version_in_base.partition("+")[0]}" under [vllm] '
        f"{_where(device)}. To replace it, {replacing} there.",
    )


def says_how_to_start(device: Device) -> bool:
    return not (device.leaves_open("serve.args") and device.leaves_open("serve.start_scripts"))


def needs_no_carrying_over(command: Sequence[str]) -> bool:
    """It is empty, a shell, or vLLM with no arguments, so the tool's entrypoint loses nothing of it."""
    text = " ".join(command)
    return not text or text in _SHELLS or bool(_ONLY_STARTS_VLLM.fullmatch(text))


def _refuse_lost_command(device: Device, dockerfile: TeamDockerfile) -> None:
    if says_how_to_start(device):
        return
    last = {instruction.keyword: instruction for instruction in dockerfile.final_instructions}
    command = []
    for keyword in ("ENTRYPOINT", "CMD"):
        if keyword in last:
            command += last[keyword].flags + last[keyword].arguments
    if not needs_no_carrying_over(command):
        raise UsageError(
            f"{dockerfile.base.dockerfile}: its ENTRYPOINT and CMD would not run: {shlex.join(command)[:200]}",
            f"Under [serve] in {device.file}, put their flags in args, and their set-up in start_scripts. "
            "If the image needs neither, write start_scripts = [] there.",
        )


def _refuse_ignored_request_keys(device: Device) -> None:
    """Only for a release as published. Any other vLLM is asked in the smoke test."""
    spec = device.spec
    may_be_changed = spec.steps or spec.template or spec.files or (device.own_patches and not device.built_in)
    if spec.vllm.source not in ("sdist", "wheel") or spec.vllm.commit or may_be_changed:
        return
    problems = []
    for check in spec.smoke.checks:
        known = keys_of_release(check.route, spec.vllm.version)
        for key in check.vllm_keys:
            if known and key not in known:
                ignored = describe_ignored(key, known, f"vLLM {spec.vllm.version}")
                problems.append(f"{device.file}: the check {check.name!r}: {ignored}")
    if problems:
        raise UsageError("\n".join(problems))


def _base_name(device: Device) -> str:
    return device.spec.base.dockerfile or device.spec.base.image


def _where(device: Device) -> str:
    return f"in a device that extends {device.name}" if device.built_in else "in that file"
