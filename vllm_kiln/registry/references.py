"""Image references, as Docker reads them."""

import re
from dataclasses import dataclass

from vllm_kiln.errors import UsageError

HUB = "docker.io"
LONGEST_TAG = 128
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
TAG = re.compile(rf"\w[\w.-]{{0,{LONGEST_TAG - 1}}}", re.ASCII)
_HOST = re.compile(r"([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:\d{1,5})?")
_SEGMENT = re.compile(r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*")
_LONGEST_NAME = 255
_FORM = "Write it as HOST[:PORT]/PATH, such as registry.example.com/team/vllm, with no scheme or password."


@dataclass(frozen=True)
class Reference:
    registry: str
    path: str
    tag: str = ""
    digest: str = ""

    @property
    def repository(self) -> str:
        return f"{self.registry}/{self.path}"


def names_a_registry(text: str) -> bool:
    first, slash, _ = text.partition("/")
    return bool(slash) and ("." in first or ":" in first or first == "localhost")


def refuse_password_in(reference: str) -> None:
    """Only a digest may follow an `@`. The reference is not repeated, since any part may be the password."""
    _, at, after = reference.partition("@")
    if at and not re.fullmatch(r"(sha\d+:)?[0-9a-fA-F]*[/\s]*", after):
        raise UsageError(
            "An image's name cannot contain a user name or password; only a digest may follow its @.",
            f"{_FORM} Log in with `docker login`, or give --username with --password-stdin.",
        )


def parse_reference(text: str) -> Reference:
    refuse_password_in(text)
    name, at, digest = text.strip().rstrip("/").partition("@")
    if names_a_registry(name):
        registry, rest = name.split("/", 1)
    else:
        registry = HUB
        rest = name
    path, colon, tag = rest.partition(":")
    if "/" not in name or "://" in name or not _HOST.fullmatch(registry):
        raise UsageError(f"{text!r} names no repository in a registry.", _FORM)
    if not all(map(_SEGMENT.fullmatch, path.split("/"))) or len(f"{registry}/{path}") > _LONGEST_NAME:
        raise UsageError(
            f"{path!r} cannot be a repository's path.",
            f"Use lower-case letters and digits, joined by . _ - or /, up to {_LONGEST_NAME} characters.",
        )
    if colon and not TAG.fullmatch(tag):
        raise UsageError(
            f"{tag!r} cannot be a tag.", f"A tag has up to {LONGEST_TAG} letters, digits and . _ -"
        )
    if at and not DIGEST.fullmatch(digest):
        raise UsageError(f"{text!r} does not end in a digest.", "Give all of it: sha256: and 64 hex digits.")
    if registry == HUB and "/" not in path:
        path = f"library/{path}"
    return Reference(registry, path, tag, digest)


def parse_repository(text: str) -> Reference:
    reference = parse_reference(text)
    if reference.tag or reference.digest:
        raise UsageError(
            f"{text} names an image, but the tags are made from the device, its vLLM and a revision.",
            f"Give the repository alone: {reference.repository}",
        )
    return reference


def parse_image(text: str) -> Reference:
    reference = parse_reference(text)
    if not (reference.tag or reference.digest):
        raise UsageError(f"{text} names no image.", "Add its :TAG or @DIGEST.")
    return reference
