"""Prints the audit as JSON. The verdict is in the output, never in the exit code."""

import gc
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from .checks import run
from .image import Image
from .readings import VARIABLE, Readings


def main() -> None:
    gc.disable()  # Nearly all that the audit reads stays in use until it ends.
    readings_file = os.environ.pop(VARIABLE, "")
    image = Image()
    if readings_file:
        with suppress(OSError):  # Then every file is read.
            image.readings = Readings(**json.loads(Path(readings_file).read_bytes()))
    output: dict[str, Any] = {"format": 1, "checks": run(image)}
    if readings_file:
        output["readings"] = image.readings.packed()
    print(json.dumps(output, indent=2))


if __name__ == "__main__":
    main()
