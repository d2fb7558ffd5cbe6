"""Read the URL of a change as people copy it, and download its diff.

Git hosts are told apart by the shape of the path, so a self-hosted one needs no setting.
"""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urlsplit

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.masking import (
    HOW_TO_WRITE,
    is_misread,
    may_name_secret,
    remember_password_in,
    remember_secret,
)
from vllm_kiln.downloads.store import TIMEOUT, Store, explaining_failures
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.site.site import Site

LARGEST_DIFF = 10_000_000
_BLOCK = 1 << 16
_SHA = "[0-9a-fA-F]{7,64}"
_PROJECT = r"(?P<project>(?:/[^/]+)*?/(?P<repository>[^/]+)(?:/-)?)"
# GitHub has `pull`, Gitee `pulls` and GitLab `merge_requests`.
_REQUEST = re.compile(rf"{_PROJECT}/(?P<kind>pulls?|merge_requests)/(?P<number>\d+)(?P<tab>/.*)?")
_COMMIT = re.compile(rf"{_PROJECT}/commit/(?P<sha>{_SHA})")
_COMPARISON = re.compile(rf"{_PROJECT}/compare/(?P<range>.+\.\..+)")
_FILE_PAGE = re.compile(rf"{_PROJECT}/blob/(?P<file>.+\.(?:diff|patch))")
_GITHUB_API = re.compile(r"(/api/v3)?/repos/[^/]+/(?P<repository>[^/]+)/(?P<kind>pull|commit)s/(?P<id>\w+)")
_GITLAB_API = re.compile(r"/api/v4/projects/[^/]+/merge_requests/(?P<number>\d+)/raw_diffs")
_ONE_COMMIT_TAB = re.compile(rf"/(?:commits|changes)/({_SHA})")
_SUFFIX = re.compile(r"\.(diff|patch)$")
_VERSION_KEYS = ("diff_id", "start_sha")
_EXAMPLE = "Give the URL of a pull request, a commit or a diff, such as https://HOST/OWNER/REPO/pull/123."
_PRIVATE = "If the repository is private, see docs/guides/patch.md for the URLs that take a token."


@dataclass(frozen=True)
class Origin:
    page: str
    """The same for each way to copy one change. It has no secret, so it may be saved and shown."""
    name: str
    """Only letters, digits and dashes, to name a file by."""
    downloads: tuple[str, ...] = field(repr=False)
    """The first of these that exists has the diff. They may hold secrets."""
    repository: str = ""
    media_type: str = "*/*"


def origin_of_change(address: str) -> Origin:
    parts = _split(address.strip())
    path = parts.path.rstrip("/")
    if found := _GITHUB_API.fullmatch(path):
        kind = "pr" if found["kind"] == "pull" else "commit"
        name = f"{found['repository']}-{kind}-{found['id'][:12]}"
        return _as_it_is(parts, name, found["repository"], "application/vnd.github.diff")
    if found := _GITLAB_API.fullmatch(path):
        return _as_it_is(parts, f"mr-{found['number']}")
    if found := _FILE_PAGE.fullmatch(path):
        raw = parts._replace(path=f"{found['project']}/raw/{found['file']}")
        return _as_it_is(raw, PurePosixPath(path).stem)
    page = _SUFFIX.sub("", path)
    if found := _REQUEST.fullmatch(page):
        return _request(parts, found)
    if found := _COMMIT.fullmatch(page):
        return _commit(parts, found, found["sha"])
    if found := _COMPARISON.fullmatch(page):
        return _on_a_git_host(parts, page, found["repository"], found["range"])
    return _as_it_is(parts, PurePosixPath(page).name)


def _split(address: str) -> SplitResult:
    """No error repeats the text, because a password in it may not be recognised as one."""
    if not re.match(r"(?i)https?://", address):
        raise UsageError(
            "The URL does not start with https:// or http://.",
            f"{_EXAMPLE} List a file that you already have in vllm.patches.",
        )
    if is_misread(address) or not re.fullmatch(r"\S+", address) or not address.isprintable():
        raise UsageError("The address is not a valid URL.", f"If it has a login: {HOW_TO_WRITE}")
    parts = urlsplit(address)
    if not parts.hostname:
        raise UsageError("The URL names no host.", _EXAMPLE)
    remember_password_in(address)
    for key, value in parse_qsl(parts.query):
        if may_name_secret(key):
            remember_secret(value)
    return parts._replace(fragment="")


def _request(parts: SplitResult, found: re.Match[str]) -> Origin:
    tab = found["tab"] or ""
    query = dict(parse_qsl(parts.query))
    if one_commit := _ONE_COMMIT_TAB.fullmatch(tab):
        return _commit(parts, found, one_commit[1])
    if re.fullmatch(_SHA, query.get("commit_id", "")):
        return _commit(parts, found, query["commit_id"])
    page = f"{found['project']}/{found['kind']}/{found['number']}"
    if tab.count("/") > 1 and re.search(_SHA, tab):
        raise UsageError(
            f"That page shows only some commits of {_public(parts, page)}.",
            "Give the URL of the whole pull request, or of one commit.",
        )
    kind = "mr" if found["kind"] == "merge_requests" else "pr"
    version = [(key, query[key]) for key in _VERSION_KEYS if key in query]
    if version:  # GitLab keeps a version for each push, and serves its diff only under this tab.
        page += "/diffs"
    return _on_a_git_host(parts, page, found["repository"], f"{kind}-{found['number']}", version)


def _commit(parts: SplitResult, found: re.Match[str], sha: str) -> Origin:
    page = f"{found['project']}/commit/{sha.lower()}"
    return _on_a_git_host(parts, page, found["repository"], f"commit-{sha[:12]}")


def _on_a_git_host(
    parts: SplitResult, page: str, repository: str, label: str, version: list[tuple[str, str]] | None = None
) -> Origin:
    """Options of the view are left out: with `w=1`, the diff would lack changes of indentation."""
    version = version or []
    tokens = [(key, value) for key, value in parse_qsl(parts.query) if may_name_secret(key)]
    query = urlencode([*version, *tokens])
    # `.patch` is a series of commits without the merges among them, so only `.diff` is sure to be the whole change.
    suffixes = (".diff", ".patch") if parts.path.endswith(".patch") else (".diff",)
    downloads = tuple(parts._replace(path=page + suffix, query=query).geturl() for suffix in suffixes)
    public = _public(parts, page, urlencode(version))
    return Origin(public, _file_name(f"{repository}-{label}"), downloads, repository)


def _as_it_is(parts: SplitResult, name: str, repository: str = "", media_type: str = "*/*") -> Origin:
    """Any part of an unknown server's query may be a secret, so only a hash tells two queries apart."""
    page = _public(parts, parts.path)
    chosen = [pair for pair in parse_qsl(parts.query, keep_blank_values=True) if not may_name_secret(pair[0])]
    if chosen:
        page += f" (query {value_sha256(chosen)[:8]})"
    return Origin(page, _file_name(name), (parts.geturl(),), repository, media_type)


def _public(parts: SplitResult, path: str, query: str = "") -> str:
    host = parts.netloc.rpartition("@")[2].lower()
    return parts._replace(netloc=host, path=path, query=query).geturl()


def _file_name(text: str) -> str:
    words = re.findall(r"[a-z0-9]+", unquote(text).lower())
    return "-".join(words)[-60:].strip("-") or "change"


def download_diff(origin: Origin, site: Site) -> bytes:
    site.refuse_if_offline(origin.page)
    session = Store(site).session
    headers = {"Accept": origin.media_type}
    for address in origin.downloads:
        with (
            explaining_failures(origin.page),
            session.get(address, headers=headers, stream=True, timeout=TIMEOUT) as response,
        ):
            if response.status_code == 404:
                continue
            if response.status_code in (401, 403):
                raise UnavailableError(f"{origin.page} refused access ({response.status_code}).", _PRIVATE)
            response.raise_for_status()
            content = bytearray()
            for block in response.iter_content(_BLOCK):
                content += block
                if len(content) > LARGEST_DIFF:
                    raise UsageError(
                        f"The reply from {origin.page} is larger than {LARGEST_DIFF // 10**6} MB.",
                        "That is the limit for a diff. For a larger change, see docs/guides/upgrade.md.",
                    )
            _refuse_other_replies(origin, bytes(content), response.headers.get("Content-Type", ""))
            return bytes(content)
    raise UsageError(f"{origin.page} was not found (404).", f"Check the URL. {_PRIVATE}")


def _refuse_other_replies(origin: Origin, content: bytes, media_type: str) -> None:
    """A page may quote a diff, and a plain server may call any file HTML. So the start of the reply decides."""
    start = content.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        raise UsageError(f"{origin.page} gave an empty reply.", "Check that it changes any file.")
    is_diff = start.startswith((b"diff ", b"--- ", b"From "))
    if start.startswith(b"<") or ("html" in media_type.lower() and not is_diff):
        raise UsageError(
            f"{origin.page} gave a page of HTML, such as a login page, and not a diff.",
            f"{_EXAMPLE} {_PRIVATE}",
        )
