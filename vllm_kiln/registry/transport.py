"""HTTP requests to one repository: the scheme, the login, retries, and the registry's own words on failure."""

import json
import re
import threading
import time
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
from urllib3 import Retry
from urllib3.exceptions import InsecureRequestWarning, InvalidHeader

from vllm_kiln._util.masking import origin_of, remember_secret
from vllm_kiln._util.version import __version__
from vllm_kiln.errors import PublishError
from vllm_kiln.registry import limits
from vllm_kiln.registry.access import Login, ca_bundle, client_certificate, is_loopback, may_be_insecure
from vllm_kiln.registry.limits import MANIFEST_BYTES
from vllm_kiln.registry.references import HUB, Reference
from vllm_kiln.site.site import Site

RERUN = "Run the same command again once it answers: finished steps are not repeated."
_CONNECT_AND_READ_SECONDS = (15, 120)
_PAUSES = (0.1, 0.8, 1.6, 3.2)
_TEMPORARY_FAULTS = (408, 429, 500, 502, 503, 504)


def login_remedy(registry: str) -> str:
    return f"Run `docker login {registry}`, or give --username with --password-stdin, for an account that may do this."


class RefusedError(PublishError):
    """The registry answered, and said no."""

    def __init__(self, problem: str, remedy: str = "", status: int = 0) -> None:
        super().__init__(problem, remedy)
        self.status = status

    @property
    def is_by_rule(self) -> bool:
        """Not for a wrong login or a passing fault. Registries agree on no one status for what they do not take."""
        return 400 <= self.status < 500 and self.status not in (401, *_TEMPORARY_FAULTS)


@dataclass(frozen=True)
class HttpAnswer:
    address: str
    status: int
    reason: str
    headers: Mapping[str, str]
    content: bytes
    next_page: str

    @property
    def ok(self) -> bool:
        return self.status < 300


class _Session(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Redirects are ours to follow: requests would read their bodies without a bound."""


class Transport:
    def __init__(self, reference: Reference, login: Login, site: Site) -> None:
        self.registry = reference.registry
        self.login = login
        self.site = site
        self.may_be_insecure = may_be_insecure(self.registry, site)
        self.ca_bundle = ca_bundle(self.registry, site)
        self.client_certificate = client_certificate(self.registry, site)
        self._root = f"/v2/{reference.path}/"
        self._authorization = ""
        self._waited = 0.0
        self._session = _Session()
        self._session.trust_env = False  # Or a .netrc entry would replace our header.
        self._session.cert = self.client_certificate
        self._session.headers["User-Agent"] = f"vllm-kiln/{__version__}"

    @cached_property
    def origin(self) -> str:
        host = f"registry-1.{HUB}" if self.registry == HUB else self.registry
        if self.may_be_insecure:
            try:
                self._ask("GET", f"https://{host}/v2/")
            except requests.RequestException:
                return f"http://{host}"
        return f"https://{host}"

    def address_of(self, path: str) -> str:
        """The URL of a path in the repository. A whole URL, such as a link from the registry, stays as it is."""
        return urljoin(self.origin + self._root, path)

    def request(self, method: str, path: str, allowed: Collection[int] = (), **options: Any) -> HttpAnswer:
        """Raise unless the answer is a success, or its status is `allowed`. `options` are those of `_ask`."""
        address = self.address_of(path)
        answer = self._follow(method, address, (self.origin, self._authorization), **options)
        if answer.status == 401 and _same_origin(answer.address, self.origin):
            self._authorization = self._log_in(answer.headers.get("WWW-Authenticate", ""))
            answer = self._follow(method, address, (self.origin, self._authorization), **options)
        if not answer.ok and answer.status not in allowed:
            raise self._refusal(f"{method} {urlsplit(address).path}", answer)
        return answer

    def _follow(self, method: str, address: str, login: tuple[str, str], **options: Any) -> HttpAnswer:
        """`login` is an origin and its Authorization. Uploads and redirects may lead to others' servers."""
        origin, authorization = login
        headers = options.pop("headers", {})
        for _ in range(limits.REDIRECTS):
            sent_headers = dict(headers)
            if authorization and _same_origin(address, origin):
                sent_headers["Authorization"] = authorization
            answer = self._send(method, address, headers=sent_headers, **options)
            if answer.status not in (301, 302, 303, 307, 308) or "Location" not in answer.headers:
                return answer
            address = resolve_link(answer, answer.headers["Location"])
            options.pop("params", None)
        raise limits.exceeded(f"{self.registry} redirected a request {limits.REDIRECTS} times")

    def _send(self, method: str, address: str, **options: Any) -> HttpAnswer:
        host = urlsplit(address).netloc
        pauses = iter(_PAUSES)
        while True:
            pause = next(pauses, None)
            try:
                answer = self._ask(method, address, **options)
            except requests.exceptions.SSLError as error:
                raise PublishError(
                    f"There is no trusted connection to {host}: {_root_cause(error)}",
                    "Name its CA as ca_bundle in kiln.toml. If it speaks plain HTTP, list it in insecure_registries. "
                    f"If it wants a client certificate, put NAME.cert and NAME.key in /etc/docker/certs.d/{host}.",
                ) from None
            except requests.RequestException as error:
                if pause is None:
                    problem = f"{host} does not answer: {_root_cause(error)}"
                    raise PublishError(problem, f"Check the URL and the network. {RERUN}") from None
                self._wait(pause, f"{host} does not answer")
                continue
            if pause is None or answer.status not in _TEMPORARY_FAULTS:
                return answer
            why = f"{host} answered {answer.status} {answer.reason}"
            self._wait(max(pause, _retry_after(answer)), why, answer.status)

    def _wait(self, seconds: float, why: str, status: int = 0) -> None:
        if self._waited + seconds > limits.WAITING_SECONDS:
            raise RefusedError(
                f"{why}, and asks for a wait of {seconds:.0f} s. "
                f"vllm-kiln waits {limits.WAITING_SECONDS} s at most in one run.",
                RERUN,
                status,
            )
        self._waited += seconds
        if seconds >= 1:
            self.site.progress.note(f"{why}. Waiting {seconds:.0f} s, then trying again.")
        time.sleep(seconds)

    def _ask(self, method: str, address: str, most_bytes: int = MANIFEST_BYTES, **options: Any) -> HttpAnswer:
        verify: str | bool = self.ca_bundle or True
        if self.may_be_insecure:
            verify = False
        options["proxies"] = {} if is_loopback(self.registry) else self.site.proxies_for(address)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", InsecureRequestWarning)
            response = self._session.request(
                method, address, verify=verify, timeout=_CONNECT_AND_READ_SECONDS, stream=True, **options
            )
        with response:
            # An error's words are not bound by the size of what was asked for.
            content = _read_body(response, most_bytes if response.status_code < 300 else MANIFEST_BYTES)
        following = response.links.get("next", {}).get("url", "")
        return HttpAnswer(
            address, response.status_code, response.reason, response.headers, content, following
        )

    def _log_in(self, challenge: str) -> str:
        if not challenge.lower().startswith("bearer"):
            return self.login.basic
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = fields.get("realm", "")
        schemes = ("https://", "http://") if self.may_be_insecure else ("https://",)
        if not realm.startswith(schemes):
            raise PublishError(f"{self.registry} asks for a login at {realm!r}, which is no HTTPS URL.")
        wanted = {"service": fields.get("service"), "scope": fields.get("scope", "").split()}
        if token := self.login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": token, "client_id": "vllm-kiln"}
            # The body is the login, so it follows no redirect.
            answer = self._send("POST", realm, data=wanted | grant)
        else:
            answer = self._follow("GET", realm, (realm, self.login.basic), params=wanted)
        with suppress(ValueError, AttributeError, RecursionError):
            granted = json.loads(answer.content)
            token = str(granted.get("token") or granted.get("access_token") or "")
            if answer.ok and token:
                remember_secret(token)
                return f"Bearer {token}"
        raise self._refusal("the login", answer)

    def _refusal(self, what: str, answer: HttpAnswer) -> RefusedError:
        problem = (
            f"{self.registry} answered {what} with {answer.status} {answer.reason}. {_error_text(answer)}"
        )
        if answer.status in (401, 403):
            remedy = login_remedy(self.registry)
        elif answer.status in _TEMPORARY_FAULTS:
            remedy = RERUN
        else:
            remedy = "Check the name, and the registry's rules."
        return RefusedError(problem.strip(), remedy, answer.status)


def _error_text(answer: HttpAnswer) -> str:
    """Some registries give the reason only as an error's `detail`."""
    words = answer.content[:2000].decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        messages = []
        for error in json.loads(answer.content)["errors"]:
            parts = [str(error[key]) for key in ("code", "message", "detail") if error.get(key)]
            messages.append(": ".join(parts))
        words = "; ".join(messages)
    return " ".join(words.split())[:400]


def resolve_link(answer: HttpAnswer, link: str) -> str:
    try:
        address = urljoin(answer.address, link)
        origin_of(address)
    except ValueError:
        raise limits.exceeded(f"{urlsplit(answer.address).netloc} sent a link that is no URL") from None
    return address


def _read_body(response: requests.Response, most_bytes: int) -> bytes:
    """The socket's timeout is for each read, so a timer ends a body that only drips."""
    url = urlsplit(response.url)
    what = url.netloc + url.path
    content = bytearray()
    timer = threading.Timer(limits.ANSWER_SECONDS, response.raw.shutdown)
    started = time.monotonic()
    timer.start()
    try:
        for block in response.iter_content(1 << 16):
            content += block
            if len(content) > most_bytes:
                raise limits.exceeded(f"{what} is larger than {most_bytes} bytes")
    finally:
        timer.cancel()
        if time.monotonic() - started >= limits.ANSWER_SECONDS:
            raise limits.exceeded(f"{what} took more than {limits.ANSWER_SECONDS} s")
    return bytes(content)


def _retry_after(answer: HttpAnswer) -> float:
    with suppress(InvalidHeader, ValueError, OverflowError):
        return Retry().parse_retry_after(answer.headers.get("Retry-After", "0"))
    return 0


def _same_origin(one: str, other: str) -> bool:
    return origin_of(one) == origin_of(other)


def _root_cause(error: BaseException) -> str:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    return str(error) or type(error).__name__
