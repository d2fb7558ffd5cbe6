"""The options of `serve` and `doctor`."""

from __future__ import annotations

import argparse
import ipaddress
import re


def serve_options(verb: argparse.ArgumentParser) -> None:
    verb.epilog = "Arguments after `--` go to `vllm serve`."
    add = verb.add_argument
    add("--device", metavar="D", required=True, help="the device to serve on")
    add("--model", metavar="M", required=True, help="ORG/NAME[@REVISION], modelscope://ORG/NAME or a folder")
    add("--image", metavar="REF", help="the image to run (default: the device's latest)")
    add("--rehearse", action="store_true", help="serve from the device's rehearsal, on the CPU")
    add("--cards", metavar="0,1", type=card_numbers, default=(), help="the cards to use (default: the first)")
    add("--port", metavar="N", type=_port, default=8000, help="the host's port (default: 8000)")
    add("--host", metavar="IP", type=_address, default="127.0.0.1", help="its address (default: 127.0.0.1)")
    add("--print", choices=("docker", "compose", "k8s"), help="print this form, and start nothing")
    verb.set_defaults(vllm_arguments=())


def doctor_options(verb: argparse.ArgumentParser) -> None:
    """Check the engine, disk, mirrors, cards and driver"""
    verb.add_argument("--device", metavar="D", help="the device to check for (default: the one that fits)")


def card_numbers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,4}(, ?[0-9]{1,4})*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of card numbers, such as 0,1")
    cards = tuple(map(int, text.split(",")))
    if len(set(cards)) < len(cards):
        raise argparse.ArgumentTypeError(f"{text!r} names a card twice")
    return cards


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text.strip("[]")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an IP address, such as 0.0.0.0") from None
