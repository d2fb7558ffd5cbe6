"""The command line: `install ENTRY...`."""

from __future__ import annotations

import argparse
import sys

from packaging.version import InvalidVersion, Version

from .. import manifest
from .errors import PatchError
from .installing import install


def _declared_version(text: str) -> tuple[str, str]:
    package, _, version = text.partition("=")
    try:
        if package.isidentifier():
            return package, str(Version(version))
    except InvalidVersion:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not of the form vllm=0.32.0")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m vllm_kiln_plugin.runtime")
    parser.add_argument("verb", choices=["install"], help="check the patches and store them under KILN_HOME")
    parser.add_argument("entries", nargs="*", metavar="ENTRY", help="a built-in id, or a .py file")
    parser.add_argument(
        "--inherited", action="append", default=[], metavar="ID", help="skip it when out of range"
    )
    parser.add_argument(
        "--version", action="append", default=[], type=_declared_version, metavar="PACKAGE=VERSION"
    )
    options = parser.parse_intermixed_args(arguments)
    try:
        findings = install(options.entries, options.inherited, dict(options.version), manifest.home())
    except PatchError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except OSError as error:
        print(
            f"Cannot install the patches: {error}. Check the permissions and the free space.", file=sys.stderr
        )
        return 1
    for finding in findings:
        outcome = "installed" if finding["in_range"] else "skipped"
        print(f"{finding['id']}: {outcome} ({finding['detail']})")
    return 0


if __name__ == "__main__":
    sys.exit(main())
