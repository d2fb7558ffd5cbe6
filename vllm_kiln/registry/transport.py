"""HTTP requests to one registry: its scheme, its way to log in, retries, and its own words on failure."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import InsecureRequestWarning

from vllm_kiln import __version__
from vllm_kiln.errors import PublishError
from vllm_kiln.redaction import remember_secret
from vllm_kiln.registry import trust
from vllm_kiln.registry.logins import Login
from vllm_kiln.registry.references import HUB
from vllm_kiln.site.settings import Site

RERUN = "Run the same command again once it answers: finished steps are not repeated."
_SECONDS = (15, 120)
_RETRY = Retry(
    total=4,
    other=0,
    backoff_factor=0.4,
    allowed_methods=None,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    raise_on_status=False,
)


def login_remedy(registry: str) -> str:
    return f"Run `docker login {registry}`, or give --username with --password-stdin, for an account that may do this."


class Transport:
    def __init__(self, registry: str, login: Login, site: Site) -> None:
        self.registry, self.login = registry, login
        self.may_be_insecure = trust.may_be_insecure(registry, site)
        self.ca_bundle = trust.ca_bundle(registry, site)
        self._authorization = ""
        self._session = requests.Session()
        self._session.trust_env = not trust.is_loopback(registry)
        self._session.headers["User-Agent"] = f"vllm-kiln/{__version__}"
        self._session.auth = lambda request: request  # Or a .netrc entry would replace our header.
        for scheme in ("https://", "http://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=_RETRY))

    @cached_property
    def origin(self) -> str:
        host = f"registry-1.{HUB}" if self.registry == HUB else self.registry
        if self.may_be_insecure:
            with requests.Session() as once:
                once.trust_env = self._session.trust_env
                try:
                    self._ask(once, "GET", f"https://{host}/v2/")
                except requests.RequestException:
                    return f"http://{host}"
        return f"https://{host}"

    def request(
        self, method: str, path: str, allowed: Collection[int] = (), **options: Any
    ) -> requests.Response:
        """Raise unless the answer is a success, or its status is `allowed`."""
        address, headers = urljoin(self.origin, path), options.pop("headers", {})
        # An upload may be sent on to a storage service, which must not learn our login.
        is_own = urlsplit(address).hostname == urlsplit(self.origin).hostname
        for may_log_in in (is_own, False):
            known = {"Authorization": self._authorization} if self._authorization and is_own else {}
            response = self._send(method, address, headers=headers | known, **options)
            if response.status_code != 401 or not may_log_in:
                break
            self._authorization = self._answer(response.headers.get("WWW-Authenticate", ""))
        if not response.ok and response.status_code not in allowed:
            raise self._refusal(f"{method} {urlsplit(address).path}", response)
        return response

    def _ask(self, session: requests.Session, method: str, address: str, **options: Any) -> requests.Response:
        verify = False if self.may_be_insecure else self.ca_bundle or True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", InsecureRequestWarning)
            return session.request(method, address, verify=verify, timeout=_SECONDS, **options)

    def _send(self, method: str, address: str, **options: Any) -> requests.Response:
        try:
            return self._ask(self._session, method, address, **options)
        except requests.exceptions.SSLError as error:
            raise PublishError(
                f"There is no trusted connection to {urlsplit(address).netloc}: {_cause(error)}",
                "Name its CA as ca_bundle in kiln.toml. If it speaks plain HTTP, list it in insecure_registries.",
            ) from None
        except requests.RequestException as error:
            problem = f"{urlsplit(address).netloc} does not answer: {_cause(error)}"
            raise PublishError(problem, f"Check the address and the network. {RERUN}") from None

    def _answer(self, challenge: str) -> str:
        if not challenge.lower().startswith("bearer"):
            return self.login.basic
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = fields.get("realm", "")
        if not realm.startswith(("https://", "http://") if self.may_be_insecure else "https://"):
            raise PublishError(f"{self.registry} asks for a login at {realm!r}, which is no HTTPS address.")
        wish = {"service": fields.get("service"), "scope": fields.get("scope", "").split()}
        if token := self.login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": token, "client_id": "vllm-kiln"}
            response = self._send("POST", realm, data=wish | grant)
        else:
            response = self._send(
                "GET", realm, params=wish, headers={"Authorization": self.login.basic or None}
            )
        with suppress(ValueError, AttributeError):
            if response.ok and (token := response.json().get("token") or response.json().get("access_token")):
                remember_secret(token)
                return f"Bearer {token}"
        raise self._refusal("the login", response)

    def _refusal(self, what: str, response: requests.Response) -> PublishError:
        words = " ".join(response.text.split())[:300]
        with suppress(ValueError, KeyError, TypeError):
            words = "; ".join(f"{entry['code']}: {entry['message']}" for entry in response.json()["errors"])
        problem = f"{self.registry} answered {what} with {response.status_code} {response.reason}. {words}"
        if response.status_code in (401, 403):
            return PublishError(problem.strip(), login_remedy(self.registry))
        is_passing = response.status_code in _RETRY.status_forcelist
        return PublishError(
            problem.strip(), RERUN if is_passing else "Check the name, and the registry's rules."
        )


def _cause(error: BaseException) -> str:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    return str(error) or type(error).__name__
