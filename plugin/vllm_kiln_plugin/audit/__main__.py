"""Prints the audit as JSON. The verdict is in the output, never in the exit code."""

import gc
import json

from .checks import run
from .image import Image

if __name__ == "__main__":
    gc.disable()  # Nearly all that the audit reads stays in use until it ends.
    print(json.dumps({"format": 1, "checks": run(Image())}, indent=2))
