"""Turn a downloaded diff into the text of a patch file. None of the host's text gets into its header."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from vllm_kiln._util import plugin  # noqa: F401  It puts the plugin on the path.
from vllm_kiln.errors import UsageError, first_few
from vllm_kiln.patching.origins import Origin
from vllm_kiln_plugin.source_patches import diffs, patch_files, roots
from vllm_kiln_plugin.source_patches.errors import PatchError

_DIFF_START = re.compile(r"^(?:diff --git |--- .*\n\+\+\+ )", re.MULTILINE)
_MAIL_START = re.compile(r"^From [0-9a-f]{40,64} Mon Sep 17 00:00:00 2001\n", re.MULTILINE)
_BINARY_FILE = re.compile(r"^Binary files .* differ\n", re.MULTILINE)
_HEADING = re.compile(r"@@ -(\S+) \+(\S+) @@")
_MOST_LISTED = 10


@dataclass(frozen=True)
class Draft:
    header: str
    diff: str

    @classmethod
    def of_file(cls, content: bytes) -> "Draft":
        text = _decoded(content)
        return cls(_above_diff(text), _without_preamble(text))

    @property
    def content(self) -> bytes:
        return (self.header + self.diff).encode("utf-8", "surrogateescape")

    def dropping(self, patterns: Sequence[str]) -> "Draft":
        """With those patterns in its `Drop` line, beside the ones that it has."""
        if not patterns:
            return self
        line = f"Drop: {', '.join(patterns)}"
        header, count = re.subn(r"(?im)^drop:", lambda _: f"{line},", self.header, count=1)
        return replace(self, header=header if count else f"{line}\n{self.header}")


def upstream_of(origin: Origin, *, reverse: bool) -> str:
    """The `Upstream` line, by which a second `patches add` finds the patch."""
    return f"{origin.page} (reversed)" if reverse else origin.page


def draft_patch(origin: Origin, reply: bytes, *, reverse: bool, target: str) -> Draft:
    """It has no `Versions`: it is needed until a release has the change, and `upgrade` tells when that is."""
    with _explaining(origin):
        diff = _without_messages(_decoded(reply))
        changes = roots.with_one_name(diffs.parse_diff(diff), target or "vllm")
    paths = roots.paths_of(changes)
    for path in paths:
        if not path.isprintable():
            raise UsageError(f"{origin.page} names the file {path!r}, which is not a plain path.")
    if reverse:
        diff = diffs.write_diff([_undone(change, origin) for change in reversed(changes)])
    fields = {
        "Target": target or _package_in(paths, origin.repository),
        "Upstream": upstream_of(origin, reverse=reverse),
        "Reason": "Undoes a merged change." if reverse else "A change that is not released yet.",
        "Remove-When": "A release undoes or corrects it." if reverse else "A release has the change.",
    }
    lines = [f"{key}: {value}\n" for key, value in fields.items() if value]
    return Draft("".join(lines) + "\n", diff)


def left_out(draft: Draft, patch_id: str, origin: Origin) -> list[str]:
    """The changed files that no image will have. One that matters must be named in the `Drop` line."""
    with _explaining(origin):
        patch = patch_files.parse_patch(draft.header + draft.diff, patch_id)
    if patch.lost and not patch.is_guess:
        flags = " ".join(f"--drop {shlex.quote(path)}" for path in patch.lost[:_MOST_LISTED])
        raise UsageError(
            f"{origin.page} also changes {first_few(patch.lost, _MOST_LISTED)}, outside the package "
            f"{patch.target}, so the image would lack that part.",
            "Put new requirements in python.packages, and add another package's changes with --target.\n"
            f"Then leave those files out, by running this again with: {flags}",
        )
    return list(patch.outside)


@contextmanager
def _explaining(origin: Origin) -> Iterator[None]:
    try:
        yield
    except (PatchError, UnicodeError) as error:
        raise UsageError(
            f"{origin.page} cannot be used as a patch: {error}",
            "For a change that no patch can make, see docs/guides/upgrade.md. "
            "To name the package, give --target.",
        ) from None


def _decoded(content: bytes) -> str:
    """As a build reads a patch file."""
    return content.decode(json.detect_encoding(content), "surrogateescape").replace("\r\n", "\n")


def _above_diff(text: str) -> str:
    start = _DIFF_START.search(text)
    return text[: start.start()] if start else text


def _without_preamble(text: str) -> str:
    """A line such as `Fixes:` above the diff would count as the user's own. diff's note of a binary file stays."""
    preamble = _above_diff(text)
    return "".join(_BINARY_FILE.findall(preamble)) + text.removeprefix(preamble)


def _without_messages(text: str) -> str:
    """In a series of mails, each commit's message ends at a line of three dashes. It may quote a diff."""
    if not _MAIL_START.match(text):
        return _without_preamble(text)
    mails = _MAIL_START.split(text)
    return "".join(_without_preamble(mail.partition("\n---\n")[2] or mail) for mail in mails)


def _package_in(paths: Sequence[str], repository: str) -> str:
    """A repository is usually named after its package. If this finds none, the build's own rules decide."""
    if any(path.startswith("vllm/") for path in paths):
        return "vllm"
    package = repository.lower().replace("-", "_")
    is_there = package.isidentifier() and roots.folder_above(paths, package) is not None
    return package if is_there else ""


def _undone(change: diffs.FileChange, origin: Origin) -> diffs.FileChange:
    if change.copied:
        raise UsageError(
            f"{origin.page} makes {change.new} as a copy, so its diff lacks the lines that would have to go.",
            "Undo it in a checkout, and save `git diff --no-renames` as a patch.",
        )
    hunks = tuple(
        replace(hunk.reverse(), heading=_HEADING.sub(r"@@ -\2 +\1 @@", hunk.heading)) for hunk in change.hunks
    )
    return replace(
        change, old=change.new, new=change.old, hunks=hunks, mode=change.old_mode, old_mode=change.mode
    )
