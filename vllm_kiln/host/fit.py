"""Find out, before anything starts, whether this host can run a device."""

import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from vllm_kiln.errors import UnavailableError
from vllm_kiln.host import wiring
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.host.machine import Machine
from vllm_kiln.host.remedies import GPU_HOOK_REMEDY

GPU_HOOKS = ("/usr/bin/nvidia-container-runtime-hook", "/usr/bin/nvidia-ctk", "/usr/local/bin/nvidia-ctk")
_LOAD_DRIVER = "Install the vendor's driver on the host, and load its kernel module."


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Literal["ok", "warning", "missing"]
    detail: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.detail} {self.remedy}".strip()


def blockers(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.status == "missing"]


def refusal(subject: str, findings: Sequence[Finding]) -> UnavailableError:
    found = blockers(findings)
    lines = [f"{subject} cannot run on this host:"]
    lines += [f"  {finding.detail}" for finding in found]
    remedies = dict.fromkeys(finding.remedy for finding in found)
    return UnavailableError("\n".join(lines), "\n".join(remedies))


def examine(
    hardware: Hardware,
    cards: Sequence[int],
    machine: Machine,
    user: str,
    others_here: Callable[[], list[str]],
) -> list[Finding]:
    """`others_here` names the devices that fit this host, for a remedy."""
    findings = list(_check_cpu(hardware, machine))
    if hardware.has_cards:
        chip = _check_chip(hardware, machine, others_here)
        findings.append(chip)
        if chip.status == "missing":  # Nodes and a driver for a card that is not there would only be noise.
            return findings
        findings += [_check_cards(hardware, cards, machine), *_check_driver(hardware, machine)]
    present = [card for card in cards if card in machine.cards(hardware)]
    return [*findings, *_check_paths(hardware, present, machine, user)]


def _check_cpu(hardware: Hardware, machine: Machine) -> Iterator[Finding]:
    flags = machine.cpu_flags()
    has = f"{machine.cpu_name()} has {', '.join(machine.cpu_features()) or 'no vector extensions'}"
    lacking = [flag for flag in hardware.cpu_flags if flag not in flags]
    if hardware.cpu_vendor and hardware.cpu_vendor != machine.cpu_vendor():
        lacking.insert(0, f"a processor by {hardware.cpu_vendor}")
    if lacking:
        remedy = "Use a host with those instructions, or --device cpu, which needs none."
        yield Finding("cpu", "missing", f"The image needs {', '.join(lacking)}; {has}.", remedy)
    else:
        yield Finding("cpu", "ok", f"{has}.")


def _check_chip(hardware: Hardware, machine: Machine, others_here: Callable[[], list[str]]) -> Finding:
    if chips := machine.chips(hardware):
        return Finding("chip", "ok", f"{len(chips)} x {hardware.name} (PCI {_listed(chips)}).")
    vendors = {pattern[:4] for pattern in hardware.pci_ids}
    others = [found for found in machine.pci_ids() if found[:4] in vendors]
    if not others and machine.cards(hardware):
        remedy = "If it is another chip generation, use that one's device."
        return Finding(
            "chip", "warning", f"No PCI id confirms that the accelerator is a {hardware.name}.", remedy
        )
    wanted = f"{hardware.name} (PCI {_listed(hardware.pci_ids)})" if vendors else hardware.name
    has = f"another chip of that vendor (PCI {_listed(others)})" if others else "none"
    remedy = "Use a host with that accelerator, or --device cpu."
    if fitting := others_here():
        remedy = f"This host's accelerator fits --device {' or '.join(fitting)}."
    elif others:
        remedy += " If that chip runs this image, add its id to hardware.pci_ids."
    return Finding("chip", "missing", f"The image is for {wanted}; this host has {has}.", remedy)


def _check_cards(hardware: Hardware, cards: Sequence[int], machine: Machine) -> Finding:
    present = machine.cards(hardware)
    numbers = ",".join(map(str, present))
    absent = [card for card in cards if card not in present]
    if not absent:
        return Finding("cards", "ok", f"--cards can name {numbers}.")
    nodes = wiring.node_entries(hardware.model_copy(update={"nodes": []}), absent)
    named = _listed([node for node in nodes if not node.startswith("?")])
    detail = f"There is no card {','.join(map(str, absent))}"
    if named:
        detail += f" ({named})"
    if not present:
        return Finding("cards", "missing", f"{detail}, nor any other card's node.", _LOAD_DRIVER)
    remedy = f"Choose among --cards {numbers}, with no more workers than cards."
    return Finding("cards", "missing", f"{detail}; this host has {numbers}.", remedy)


def _check_driver(hardware: Hardware, machine: Machine) -> Iterator[Finding]:
    version = machine.driver_version(hardware)
    oldest = hardware.oldest_driver
    if version and _version_numbers(version) < _version_numbers(oldest):
        detail = f"The host's driver is {version}; the image needs {oldest} or newer."
        yield Finding("driver", "missing", detail, "Upgrade the driver, or build an image for the older one.")
    elif version:
        yield Finding("driver", "ok", f"Version {version}.")
    elif hardware.driver_version_file:
        detail = f"{hardware.driver_version_file} gives no driver version."
        # Where the engine makes the nodes, nothing else shows that the driver is absent.
        first_card = [node.replace("{n}", "0") for node in hardware.card_nodes]
        absent = hardware.gpus and not any(map(machine.has, first_card))
        yield Finding("driver", "missing" if absent else "warning", detail, _LOAD_DRIVER)
    if hardware.gpus and not any(map(machine.has, GPU_HOOKS)):
        yield Finding("driver", "warning", "The container toolkit was not found.", GPU_HOOK_REMEDY)


def _check_paths(hardware: Hardware, cards: Sequence[int], machine: Machine, user: str) -> Iterator[Finding]:
    nodes = wiring.paths_to_pass(wiring.node_entries(hardware, cards), machine)
    mounts = wiring.paths_to_pass(hardware.mounts, machine)
    for key, flag, paths in (("nodes", "--device", nodes), ("mounts", "--mount", mounts)):
        absent = [path for path in paths if not machine.has(path)]
        if absent:
            detail = f"The container needs {_listed(absent)} (docker's {flag}), which this host lacks."
            yield Finding(key, "missing", detail, f"{_LOAD_DRIVER} For another layout, set hardware.{key}.")
        elif paths:
            yield Finding(key, "ok", f"{_listed(paths)}.")
    for node, status in wiring.restricted_nodes(nodes, machine, user):
        if wiring.group_may_use(status):
            detail = f"{node} is open only to group {status.st_gid}, and the image runs as {user}."
            remedy = f"`serve` and `smoke` pass --group-add {status.st_gid}; a command of your own must too."
            yield Finding("nodes", "warning", detail, remedy)
        else:
            mode = f"{stat.S_IMODE(status.st_mode):o}"
            detail = f"{node} has mode {mode} and owner {status.st_uid}; the image runs as {user}."
            remedy = f'Open it to its group (`chmod g+rw {node}`), or run as root (serve.user = "0:0").'
            yield Finding("nodes", "missing", detail, remedy)


def _listed(words: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(words))


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
