"""Imported by every Python start in an image, so it does nothing outside a server's processes."""

import os

if os.environ.get("KILN_STATE_DIR") and os.environ.get("KILN_SERVER_PID"):
    from . import process_report

    process_report.install()
