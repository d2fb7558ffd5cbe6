"""The image's entrypoint: `vllm serve` with the device's defaults. It imports neither torch nor vLLM."""

from ..portable.errors import DECLINED


class StartError(Exception):
    """The server cannot start. The message gives the cause and the remedy."""

    exit_code = 3


class UsageError(StartError):
    exit_code = 2


class DeclinedError(StartError):
    """The portable kernels cannot serve this."""

    exit_code = DECLINED
