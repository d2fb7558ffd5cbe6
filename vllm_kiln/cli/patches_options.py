"""The options of `patches list`, `patches check` and `patches export`."""

from __future__ import annotations

import argparse
from pathlib import Path


def patches_options(verb: argparse.ArgumentParser) -> None:
    """List patches, check them against a release, or export a tree's changes"""
    actions = verb.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, add_options in {"list": _list, "check": _check, "export": _export}.items():
        summary = add_options.__doc__
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_options(action)
        # An action's values replace the verb's, so an --images on either side needs a name of its own.
        action.add_argument(
            "--images",
            dest="more_images",
            metavar="DIR",
            type=Path,
            action="append",
            default=[],
            help="a folder of your own NAME/device.toml",
        )


def _list(action: argparse.ArgumentParser) -> None:
    """Show every patch, with its range, reason and removal condition"""
    action.add_argument("--device", metavar="D", action="append", help="only the patches of these devices")
    action.add_argument("--json", action="store_true", help="print JSON")


def _check(action: argparse.ArgumentParser) -> None:
    """Say how a device's patches fare on a release, which is only read"""
    action.add_argument("--device", metavar="D", action="append", required=True, help="the device")
    action.add_argument("--platform", metavar="P", help="whose lock to use (default: this machine's)")
    subject = action.add_mutually_exclusive_group()
    subject.add_argument("--vllm", metavar="VERSION", help="a release, or `latest` (default: the device's)")
    subject.add_argument("--base-image", metavar="REF", help="read what this image has installed")
    action.add_argument(
        "--package",
        metavar="NAME==VERSION",
        action="append",
        default=[],
        help="the release of another patched package, such as vllm-ascend==0.23.0",
    )
    action.add_argument("--patch", metavar="ID", action="append", default=[], help="report only this patch")
    action.add_argument("--json", action="store_true", help="print JSON")


def _export(action: argparse.ArgumentParser) -> None:
    """Write the diffs between a tracked vLLM tree and its release"""
    action.add_argument("--device", metavar="D", action="append", required=True, help="the device")
    action.add_argument("--vllm-source", metavar="PATH", type=Path, help="the tree (default: the device's)")
    action.add_argument("--out", metavar="DIR", type=Path, help="default: patches/ beside the device file")
    action.add_argument("--check", action="store_true", help="fail if the diffs are stale, and write nothing")
