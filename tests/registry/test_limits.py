"""A registry that misbehaves costs bounded time and memory, and never gets another origin our login."""

import itertools
import json
import time

import pytest

from support.registry import BASIC, error_answer, relay_to
from vllm_kiln.oci.manifests import OCI_INDEX
from vllm_kiln.registry import limits, transport

INDEX = {"Content-Type": OCI_INDEX}


@pytest.fixture
def verify(kiln, candidate, relay):
    image = candidate()

    def run(part, answer):
        relay.intercept = lambda request: part in request.path and answer(request)
        return kiln("verify", relay.via(str(image)))

    run.image = image
    return run


@pytest.fixture
def waits(monkeypatch):
    asked = []
    sleep = time.sleep
    monkeypatch.setattr(transport.time, "sleep", lambda s: asked.append(s) if s >= 0.1 else sleep(s))
    return asked


@pytest.mark.parametrize("asked", ["7200", "Fri, 31 Dec 2100 23:59:59 GMT", "9" * 400])
def test_a_wait_of_hours_is_refused_at_once(verify, waits, asked):
    outcome = verify("/manifests/", lambda _: (429, {"Retry-After": asked}, b""))
    assert outcome.code == 6
    assert "429 Too Many Requests" in outcome.err
    assert sum(waits) < 10


def test_waits_are_shown_and_end(verify, waits):
    outcome = verify("/manifests/", lambda _: (429, {"Retry-After": "120"}, b""))
    assert outcome.code == 6
    assert waits == [120, 120]
    assert outcome.err.count("Waiting 120 s") == 2


def test_a_blob_ends_at_its_stated_size(verify):
    config = verify.image.manifest.contents.config
    outcome = verify(f"/blobs/{config.digest}", lambda _: (200, {}, itertools.repeat(b" " * 65536)))
    assert outcome.code == 6
    assert f"larger than {config.size} bytes" in outcome.err


@pytest.mark.parametrize(("status", "headers"), [(200, INDEX), (307, {"Location": "/v2/"}), (400, {})])
def test_no_other_answer_is_endless(verify, status, headers):
    outcome = verify("/manifests/", lambda _: (status, headers, itertools.repeat(b" " * 65536)))
    assert outcome.code == 6
    assert f"larger than {limits.MANIFEST_BYTES} bytes" in outcome.err


def test_an_answer_that_only_drips_is_ended(verify, monkeypatch):
    monkeypatch.setattr(limits, "ANSWER_SECONDS", 0.5)
    outcome = verify("/manifests/", lambda _: (200, INDEX, (time.sleep(0.05) or b" " for _ in range(9999))))
    assert outcome.code == 6
    assert "took more than 0.5 s" in outcome.err


@pytest.mark.parametrize("listing", ["/referrers/", "/tags/list"])
def test_pages_end(verify, monkeypatch, listing):
    monkeypatch.setattr(limits, "PAGES", 20)
    pages = itertools.count()
    for link, words in ((lambda: "", "circle"), (lambda: f"?page={next(pages)}", "over 20 pages")):
        outcome = verify(
            listing,
            lambda request, link=link: (
                200,
                {"Link": f'<{request.path.partition("?")[0]}{link()}>; rel="next"'},
                b"{}",
            ),
        )
        assert outcome.code == 6
        assert words in outcome.err


@pytest.mark.parametrize(
    ("part", "document"),
    [
        ("/referrers/", {"manifests": [None]}),
        ("/referrers/", {"manifests": [{"digest": "../../x", "size": 1}]}),
        ("/referrers/", {"manifests": 7}),
        ("/referrers/", []),
        ("/tags/list", {"tags": [None]}),
        ("/manifests/sha256-", {"manifests": [None]}),
    ],
)
def test_a_malformed_list_is_named(verify, part, document):
    outcome = verify(part, lambda _: (200, INDEX, json.dumps(document).encode()))
    assert outcome.code == 6
    assert "is malformed" in outcome.err


def test_an_empty_list_may_be_null(verify):
    assert verify("/referrers/", lambda _: (200, INDEX, b'{"manifests": null}')).code == 0


def test_redirects_end(verify):
    outcome = verify("/manifests/", lambda request: (307, {"Location": request.path}, b""))
    assert outcome.code == 6
    assert "redirected a request" in outcome.err


@pytest.mark.parametrize("by", ["redirect", "next page", "upload"])
def test_the_login_goes_to_its_own_origin_only(kiln, candidate, registry, relay, tmp_path, monkeypatch, by):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"auths": {relay.host: {"auth": BASIC}}}))
    image = relay.via(str(candidate("cpu")))
    seen = []

    def send_elsewhere(request):
        if request.headers["Authorization"] != f"Basic {BASIC}":
            return 401, {"WWW-Authenticate": "Basic"}, error_answer(401, "UNAUTHORIZED", "")[2]
        if by == "redirect" and request.command == "GET" and "/blobs/" in request.path:
            return 307, {"Location": f"http://{other.host}{request.path}"}, b""
        if by == "next page" and "/tags/" in request.path:
            return 200, {"Link": f'<http://{other.host}{request.path}>; rel="next"'}, b"{}"
        if by == "upload" and request.command == "POST":
            status, headers, body = request.forward()
            return status, {"Location": headers["Location"].replace(relay.host, other.host)}, body
        return None

    with relay_to(registry) as other:
        relay.intercept = send_elsewhere
        other.intercept = lambda request: seen.append(request.headers["Authorization"])
        assert kiln("promote", image, "--accept-evidence=cpu").code == 0
    assert set(seen) == {None}
