"""What can go wrong with a source patch, and the exit code of each kind."""


class PatchError(Exception):
    """A patch file, plan or record is malformed."""

    exit_code = 2


class MisfitError(PatchError):
    """A sound patch does not fit the package."""

    exit_code = 4
    status = "conflict"


class MissingError(MisfitError):
    """The file or package that a patch changes is not there."""

    status = "missing"
