"""What the portable kernels raise instead of computing a wrong answer."""

from __future__ import annotations

import os
import sys
from types import TracebackType

from .. import last_words

NATIVE = "the cpu-native device"
CARD = "an accelerator's device, such as cuda"
DECLINED = 69
"""EX_UNAVAILABLE: the exit code of a server that needs something that the portable kernels lack."""


# Not a ValueError, which pydantic would wrap in an error of its own as it checks vLLM's configuration.
class UnsupportedError(RuntimeError):
    """A model, a setting or a vLLM version needs something that the portable kernels lack."""


def refusal(problems: list[str]) -> UnsupportedError:
    """Decline to start the server. Each problem names a feature, and then what to do."""
    heading = "The portable CPU kernels do not support:"
    is_supervised = last_words.leave(DECLINED, " ".join([heading, *problems]))
    refused = UnsupportedError("\n- ".join([heading, *problems]))
    _omit_traceback(refused, prints_message=not is_supervised)
    return refused


def no_adapter(version: str, nearest: str, differences: list[str]) -> UnsupportedError:
    cause = (
        f"The portable kernels have no adapter for vLLM {version}. "
        "Use another vLLM, a newer vllm-kiln, or an image with native kernels."
    )
    last_words.leave(DECLINED, cause)
    heading = f"{cause} It differs from what the nearest adapter, {nearest}, relies on:"
    return UnsupportedError("\n- ".join([heading, *differences]))


def _omit_traceback(refused: UnsupportedError, *, prints_message: bool) -> None:
    """If nothing catches `refused`, the program ends with its message alone."""
    usual = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if error is not refused:
            usual(kind, error, traceback)
            return
        sys.stdout.flush()
        if prints_message:
            # Not through sys.stderr, where vLLM puts the process's name before each line.
            os.write(2, f"vllm-kiln: {error}\n".encode())
        if not hasattr(sys, "ps1"):  # An interactive Python carries on.
            sys.exit(DECLINED)

    sys.excepthook = report
