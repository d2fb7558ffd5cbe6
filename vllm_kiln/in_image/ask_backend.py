"""Ask the build backend of the archive /inputs/source what the project requires, and print that as JSON.

If the backend wants build tools that it was not given, the answer lists them and has no metadata.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

INPUTS = Path("/inputs")


def install_tools() -> None:
    files = sorted(INPUTS.glob("tools/*"))
    wheels = [file for file in files if file.suffix == ".whl"]
    archives = [file for file in files if file.suffix != ".whl"]
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--root-user-action=ignore",
    ]
    # Wheels go first, so that an archive finds its own build tools among them.
    for group in (wheels, archives):
        if group:
            subprocess.run([*pip, *map(str, group)], stdout=sys.stderr, check=True)


def unpack_source() -> Path:
    archive = INPUTS / "source"
    folder = Path(tempfile.mkdtemp())
    shutil.unpack_archive(archive, folder, "zip" if zipfile.is_zipfile(archive) else "tar")
    entries = list(folder.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def main() -> None:
    sys.path.append(str(INPUTS / "library"))
    from pyproject_hooks import BuildBackendHookCaller

    question = json.loads((INPUTS / "question.json").read_text())
    install_tools()
    hooks = BuildBackendHookCaller(str(unpack_source()), question["backend"], question["backend_path"])
    further = set(hooks.get_requires_for_build_wheel()) - set(question["tools"])
    metadata = ""
    if not further:
        folder = tempfile.mkdtemp()
        written = Path(folder, hooks.prepare_metadata_for_build_wheel(folder), "METADATA")
        metadata = written.read_text(encoding="utf-8", errors="replace")
    answer = {"tools": [*question["tools"], *sorted(further)], "metadata": metadata}
    print(f"\n{json.dumps(answer)}")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)  # The program has printed its own reason.
