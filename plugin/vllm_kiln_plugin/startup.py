"""Imported by every Python start in an image. It only sets import hooks and portable mode's variables."""

import os

from .runtime import registry

if os.environ.get("KILN_STATE_DIR") and os.environ.get("KILN_SERVER_PID"):
    from . import process_report

    process_report.install()

if os.environ.get("KILN_PORTABLE") == "1":
    from . import portable

    portable.arm()

registry.arm_installed()
