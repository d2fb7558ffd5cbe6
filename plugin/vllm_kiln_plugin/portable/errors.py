"""What the portable kernels raise instead of computing a wrong answer."""


class UnsupportedError(ValueError):
    """A model, a setting or a vLLM version needs something that the portable kernels lack."""
