"""Read the value of a flag, or say what is wrong with it."""

import argparse
import ipaddress
import math
import re
from contextlib import suppress


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def cards(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,4}(, ?[0-9]{1,4})*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers, such as 0,1")
    numbers = tuple(map(int, text.split(",")))
    if len(set(numbers)) < len(numbers):
        raise argparse.ArgumentTypeError(f"{text!r} names an accelerator twice")
    return numbers


def port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def address(text: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text.strip("[]")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an IP address, such as 0.0.0.0") from None


def reason(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("say why the failure does not matter")
    return " ".join(text.split())


def accepted_change(text: str) -> tuple[str, str]:
    name, _, reason = text.partition("=")
    if not (name.strip() and reason.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} must be a finding's name, then = and your reason")
    return name.strip(), " ".join(reason.split())


def revision(text: str) -> int:
    number = text.removeprefix("r")
    if not (number.isascii() and number.isdecimal() and 0 < int(number) < 10**9):
        raise argparse.ArgumentTypeError(f"{text!r} is not a revision such as 3")
    return int(number)
