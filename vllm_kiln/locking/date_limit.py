"""Name the packages of a lock that are exceptions to its date limit."""

from vllm_kiln.downloads.packages import Packages, in_parallel
from vllm_kiln.locking.lock_file import Lock

UNDATED = "undated"


def date_exceptions(lock: Lock, sources: Packages) -> dict[str, str]:
    """The upload date of each file that is too late. A file whose index gives no date may be, so it is named too."""
    if lock.released_before is None:
        return {}
    limited = {*lock.python, *lock.steps, *lock.vllm_build}
    files = [file for file in lock.index_files if file in limited]
    exceptions = {}
    for file, uploaded in zip(files, in_parallel(sources.upload_date, files), strict=True):
        if uploaded is None:
            exceptions[file.name] = UNDATED
        elif uploaded >= lock.released_before:
            exceptions[file.name] = uploaded.isoformat()
    return dict(sorted(exceptions.items()))
