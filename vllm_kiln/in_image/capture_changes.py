"""Send what a step changed in this container to the tool, as one tar stream on file descriptor 3.

In the stream, an entry named `/layer/NAME` starts each layer, and one named `/end` shows that nothing was lost.

Usage: capture_changes.py before SNAPSHOT WATCHED...
       capture_changes.py after SNAPSHOT BINS
       capture_changes.py all BINS WATCHED...

BINS is the number of layers for small packages, or `none` to keep all changes in one layer. `all` is for a step that
starts with no Python: whatever is in the watched folders counts as new.
"""

import json
import os
import sys

# Python's -I leaves the script's own folder out of the search path.
sys.path.insert(0, os.path.dirname(__file__))

from tree_changes import Snapshot, changed_paths, removed_paths, snapshot, watched_patterns

_STREAM = 3


def record_before(file: str, *watched: str) -> None:
    patterns = watched_patterns(watched)
    with open(file, "w") as record:
        record.write(json.dumps([patterns, snapshot(patterns)]))


def send_after(file: str, bins: str) -> None:
    with open(file) as record:
        patterns, before = json.load(record)
    _send(before, snapshot(patterns), bins)


def send_all(bins: str, *watched: str) -> None:
    _send({}, snapshot(watched_patterns(watched)), bins)


def _send(before: Snapshot, after: Snapshot, bins: str) -> None:
    from layer_packing import REST, pack
    from layer_stream import LayerStream

    changed = changed_paths(before, after)
    layers = {REST: changed} if bins == "none" else pack(changed, int(bins))
    with open(_STREAM, "wb", buffering=1 << 20) as output:
        stream = LayerStream(output, changed)
        for name, paths in layers.items():
            stream.send_layer(name, paths, removed_paths(before, after) if name == REST else [])
        stream.end()


if __name__ == "__main__":
    if sys.argv[1] == "before":
        record_before(*sys.argv[2:])
    elif sys.argv[1] == "after":
        send_after(*sys.argv[2:])
    else:
        send_all(*sys.argv[2:])
