"""The time that a Python file has in an image.

Python trusts bytecode that records the time and size of its source. With one fixed time for all files, an edit that
keeps the size would go unseen. So a source's time is made from its content.
"""

import zlib

LATEST_TIME = 1_500_000_000
"""The tool's layer writer moves any later time back to this."""
_EARLIEST_TIME = 1_000_000_000


def time_of_source(path: str) -> int:
    with open(path, "rb") as file:
        return _EARLIEST_TIME + zlib.crc32(file.read()) % (LATEST_TIME - _EARLIEST_TIME)
