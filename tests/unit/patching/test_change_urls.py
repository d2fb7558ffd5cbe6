"""The forms in which people copy the URL of a change. No request is sent."""

import pytest

from vllm_kiln.errors import UsageError
from vllm_kiln.patching.origins import origin_of_change

HOST = "https://git.example"
SHA = "0123456789abcdef0123456789abcdef01234567"
PAGES = {
    "/o/vllm/pull/12": ["", "/", "/files", "/changes", "/files?w=1#diff-0a", "/commits", ".diff", "#top"],
    "/o/vllm/pulls/12": ["", "/files", "/commits", "#note_1", ".diff"],
    "/a/b/vllm/-/merge_requests/12": ["", "/diffs", "/diffs?view=inline#0a", "/pipelines", ".diff"],
    "/o/vllm/merge_requests/12": ["", "/diffs"],
    f"/o/vllm/commit/{SHA}": ["", "?diff=split&w=1", "#r1", ".diff"],
    f"/gitlab/o/vllm/-/commit/{SHA}": ["", "?merge_request_iid=12"],
    "/o/vllm/compare/v1.0...me:fix/x": ["", "?expand=1", ".diff"],
    "/pull/pull/pull/12": [""],
}


@pytest.mark.parametrize(("page", "end"), [(page, end) for page in PAGES for end in PAGES[page]])
def test_each_form_leads_to_the_same_diff(page, end):
    origin = origin_of_change(f" {HOST}{page}{end}\n")
    assert origin.page == HOST + page
    assert origin.downloads == (f"{HOST}{page}.diff",)


@pytest.mark.parametrize(
    ("typed", "download", "name"),
    [
        ("/o/vllm/pull/12", "/o/vllm/pull/12.diff", "vllm-pr-12"),
        ("/o/vllm/-/merge_requests/3", "/o/vllm/-/merge_requests/3.diff", "vllm-mr-3"),
        (f"/o/vllm/pull/12/commits/{SHA}", f"/o/vllm/commit/{SHA}.diff", "vllm-commit-0123456789ab"),
        (f"/o/vllm/pull/12/changes/{SHA}", f"/o/vllm/commit/{SHA}.diff", "vllm-commit-0123456789ab"),
        ("/o/x/-/merge_requests/3/diffs?commit_id=abcdef0", "/o/x/-/commit/abcdef0.diff", "x-commit-abcdef0"),
        ("/o/x/-/merge_requests/3/diffs?diff_id=7", "/o/x/-/merge_requests/3/diffs.diff?diff_id=7", "x-mr-3"),
        ("/o/x/blob/main/fixes/a.patch", "/o/x/raw/main/fixes/a.patch", "a"),
        ("/o/x/-/blob/main/a.diff", "/o/x/-/raw/main/a.diff", "a"),
        ("/repos/o/vllm/pulls/12", "/repos/o/vllm/pulls/12", "vllm-pr-12"),
        ("/api/v4/projects/5/merge_requests/3/raw_diffs", None, "mr-3"),
        ("/files/My%20Fix@2.patch?id=4", None, "my-fix-2"),
        ("/files/..%2F..%2F%0AFixes:.diff", None, "fixes"),
        ("/", None, "change"),
    ],
)
def test_what_is_downloaded_and_how_it_is_named(typed, download, name):
    origin = origin_of_change(HOST + typed)
    assert origin.downloads == (HOST + (download or typed),)
    assert origin.name == name


def test_the_whole_change_is_preferred_to_a_series_of_commits():
    page = f"{HOST}/o/vllm/pull/12"
    assert origin_of_change(f"{page}.patch").downloads == (f"{page}.diff", f"{page}.patch")


def test_queries_of_an_unknown_server_are_told_apart_but_not_shown():
    pages = {origin_of_change(f"{HOST}/get?q={value}").page for value in ("first", "second")}
    assert len(pages) == 2
    assert not any("first" in page for page in pages)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("fix.patch", "does not start with https://"),
        ("file:///tmp/fix.patch", "does not start with https://"),
        ("https://:80/x", "names no host"),
        ("https://[bad/x", "not a valid URL"),
        (f"{HOST}/x\nFixes: CVE-2026-1", "not a valid URL"),
        ("https://me:pass/word@git.example/o/r/pull/1", "percent-encode"),
        (f"{HOST}/o/r/pull/1/files/{SHA}..{SHA}", "only some commits"),
    ],
)
def test_an_unclear_address_is_refused(address, message):
    with pytest.raises(UsageError, match=message):
        origin_of_change(address)
