"""Compile Python files, so that a read-only image starts as fast as a warm one.

Usage: compile_bytecode.py FOLDER PATTERN_TO_SKIP...
       compile_bytecode.py --files FILE...
"""

import compileall
import os
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from py_compile import PycInvalidationMode

from source_times import time_of_source

_BATCH = 200
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory(root: Path = Path("/")) -> int:
    fields = dict(line.split(":") for line in (root / "proc/meminfo").read_text().splitlines())
    limits = [path.read_text().strip() for name in _MEMORY_LIMITS if (path := root / name[1:]).exists()]
    return min(
        int(fields["MemAvailable"].split()[0]) * 1024,
        *(int(limit) for limit in limits if limit.isdigit()),
        1 << 62,
    )


def job_count(bytes_per_job: int, cores: int, memory: int) -> int:
    return max(1, min(cores, memory // bytes_per_job))


def jobs_here(bytes_per_job: int) -> int:
    return job_count(bytes_per_job, len(os.sched_getaffinity(0)), available_memory())


def matches(path: str, patterns: Sequence[str]) -> bool:
    """Patterns start in site-packages. The last that fits decides, and one that begins with `!` says no."""
    name = path.rpartition("-packages/")[2]
    fitting = (pattern for pattern in reversed(patterns) if fnmatchcase(name, pattern.removeprefix("!")))
    return not next(fitting, "!").startswith("!")


def _compile(path: str) -> None:
    if not os.path.isfile(path):
        return
    moment = time_of_source(path)
    os.utime(path, (moment, moment))
    # Packages ship templates and files for other Pythons; one that does not compile is never imported.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compileall.compile_file(path, force=True, quiet=2, invalidation_mode=PycInvalidationMode.TIMESTAMP)


def compile_files(paths: Iterable[str], skipped: Sequence[str] = ()) -> list[str]:
    """Return the sources that a pattern left out."""
    sources = {path for path in paths if path.endswith(".py")}
    wanted = {path for path in sources if not matches(path, skipped)}
    print(f"Compiling {len(wanted)} Python files", flush=True)
    command = [sys.executable, "-B", "-S", __file__, "--files"]
    # Python 3.10 writes a set in the order of its hashes. No other variable may change the bytecode.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    variables["PYTHONHASHSEED"] = "0"
    with ThreadPoolExecutor(jobs_here(300_000_000)) as pool:
        started = [
            pool.submit(subprocess.check_call, [*command, *batch], env=variables)
            for batch in _batches(wanted)
        ]
    for process in started:
        process.result()
    return sorted(sources - wanted)


def _batches(paths: Iterable[str]) -> Iterator[list[str]]:
    """What a process has compiled shows in the bytes of its next file. So no batch has files of two packages."""
    for _, group in groupby(sorted(paths), _top_level_package):
        files = list(group)
        for start in range(0, len(files), _BATCH):
            yield files[start : start + _BATCH]


def _top_level_package(path: str) -> str:
    """Empty for the standard library."""
    return path.partition("-packages/")[2].partition("/")[0]


if __name__ == "__main__" and sys.argv[1] == "--files":
    for file in sys.argv[2:]:
        _compile(file)
elif __name__ == "__main__":
    walked = os.walk(os.path.abspath(sys.argv[1]))
    compile_files((os.path.join(folder, name) for folder, _, names in walked for name in names), sys.argv[2:])
