"""Imported by every Python start in an image. It only sets import hooks."""

import os

from .runtime import registry

if os.environ.get("KILN_STATE_DIR") and os.environ.get("KILN_SERVER_PID"):
    from . import process_report

    process_report.install()

registry.arm_installed()
