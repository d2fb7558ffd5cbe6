"""Imported by every Python start in an image. It only sets import hooks and portable mode's variables."""

import os

from .runtime import registry

if os.environ.get("KILN_STATE_DIR") and os.environ.get("KILN_SERVER_PID"):
    from . import process_report

    process_report.install()
    if os.environ.get("KILN_WATCH_OPERATORS"):
        from . import operator_watch

        operator_watch.install(os.environ["KILN_WATCH_OPERATORS"].split(","))

if os.environ.get("KILN_PORTABLE") == "1":
    from . import portable

    portable.arm()
    if os.environ.get("KILN_FAST_START") == "1":
        from .portable import fast_start

        fast_start.install()

registry.arm_installed()
