"""Run a command whose work is done in Python, and pack what it changed as a layer.

Usage: pack_writes.py COMMAND...
The container is thrown away afterwards, and the hook with it.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Mapping
from pathlib import Path

HERE = Path(__file__).parent
_NEVER_PACKED = ("/dev/", "/proc/", "/sys/", f"{HERE}/")


def read_notes(notes: bytes) -> dict[Path, bool]:
    """Each noted path, and whether it existed before the command first touched it."""
    noted = ((os.fsdecode(note[1:]), note[:1] == b"1") for note in reversed(notes.split(b"\0")))
    return {Path(path): existed for path, existed in noted if path[:1] == "/"}


def pack(existed: Mapping[Path, bool], layer: Path) -> None:
    present = {path for path in existed if os.path.lexists(path)}
    removed = {path for path in existed if existed[path] and path not in present and path.parent.is_dir()}
    folders = {folder for path in present | removed for folder in path.parents}
    with tarfile.open(layer, "w") as archive:
        for path in sorted((folders | present | removed) - {Path("/")}):
            if path in removed:
                archive.addfile(tarfile.TarInfo(str(path.with_name(f".wh.{path.name}"))[1:]))
            else:
                archive.add(path, recursive=False)


def main(command: list[str]) -> int:
    site_packages, notes = Path(sysconfig.get_path("purelib")), HERE / "notes"
    shutil.copyfile(HERE / "note_writes.py", site_packages / "_kiln_note_writes.py")
    (site_packages / "_kiln_note_writes.pth").write_text("import _kiln_note_writes\n")
    notes.touch()
    at_the_top = list(Path("/").iterdir())  # A shell clears older mount points from there.
    if exit_code := subprocess.call(command, env={**os.environ, "KILN_WRITES": str(notes)}):
        return exit_code
    existed = read_notes(notes.read_bytes())
    if existed:  # Or this Python ran no hook; then the builder makes the layer.
        existed |= {path: True for path in at_the_top if not os.path.lexists(path)}
        kept = {path: was for path, was in existed.items() if not f"{path}/".startswith(_NEVER_PACKED)}
        pack(kept, HERE / "layer.tar")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
