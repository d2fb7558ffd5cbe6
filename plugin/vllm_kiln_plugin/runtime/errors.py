"""What can go wrong with a runtime patch, and the exit code of each kind."""


class PatchError(Exception):
    """A set does not fit what is installed, or could not be applied."""

    exit_code = 4


class DeclarationError(PatchError):
    """A patch file is absent or malformed."""

    exit_code = 2


class NotNeeded(Exception):
    """Raise this with the reason while a set is being applied: it is rolled back and reported `not-needed`."""


def describe(error: BaseException) -> str:
    if isinstance(error, PatchError):
        return str(error)
    return f"{type(error).__name__}: {error}"
