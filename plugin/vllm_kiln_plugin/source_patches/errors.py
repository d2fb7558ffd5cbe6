"""What can go wrong with a source patch, and the exit code of each kind."""

import json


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


def how_to_remove(ids: list[str]) -> str:
    """For a build, which is not told which device file lists a patch."""
    return (
        "To build without it, delete it from vllm.patches. If a parent device lists it, add this line under "
        f"[vllm]: remove_patches = {json.dumps(ids)}"
    )
