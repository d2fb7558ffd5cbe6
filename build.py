#!/usr/bin/env python3
"""Run vllm-kiln from a checkout. The first run sets up `.venv`."""

import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.stderr.write("error: vllm-kiln needs Python 3.10 or newer. Run build.py with a newer python3.\n")
    sys.exit(3)

if __name__ == "__main__":
    from vllm_kiln.bootstrap import main

    main()
