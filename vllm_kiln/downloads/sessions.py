"""An HTTP session that uses the site's proxy, certificates and logins."""

from posixpath import commonpath
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from vllm_kiln._util.masking import origin_of
from vllm_kiln._util.version import __version__
from vllm_kiln.site.addresses import login_in
from vllm_kiln.site.site import Site

_TEMPORARY_FAULTS = (429, 500, 502, 503, 504)


def open_session(site: Site) -> requests.Session:
    session = requests.Session()
    session.headers["User-Agent"] = f"vllm-kiln/{__version__}"
    for scheme in ("http://", "https://"):
        session.mount(scheme, _SiteAdapter(site))
    return session


class _SiteAdapter(HTTPAdapter):
    """A mirror's links come without its login, so this adds the login to each request for that mirror."""

    def __init__(self, site: Site) -> None:
        retry = Retry(2, backoff_factor=0.3, status_forcelist=_TEMPORARY_FAULTS, raise_on_status=False)
        super().__init__(max_retries=retry, pool_maxsize=16)
        mirrors = (*site.settings.python_sources, site.settings.conda_channel)
        self._mirrors_with_logins = [mirror for mirror in mirrors if login_in(mirror)]
        self._site = site

    def _login_for(self, address: str) -> tuple[bytes, bytes] | None:
        """One host may serve several indexes, each with a login of its own. The nearest path wins."""

        def shared_path(mirror: str) -> str:
            return commonpath([urlsplit(mirror).path or "/", urlsplit(address).path or "/"])

        on_host = [mirror for mirror in self._mirrors_with_logins if origin_of(mirror) == origin_of(address)]
        nearest = max(on_host, key=shared_path, default="")
        return login_in(address) or login_in(nearest)

    def _verification_for(self, address: str) -> str | bool:
        """As requests takes it: a CA bundle, True for its own bundle, or False for no check."""
        _, host, port = origin_of(address)
        insecure_hosts = self._site.settings.insecure_hosts
        if host in insecure_hosts or f"{host}:{port}" in insecure_hosts:
            return False
        return self._site.environment.get("REQUESTS_CA_BUNDLE") or True

    def send(self, request, **options):  # type: ignore[no-untyped-def, override]
        login = self._login_for(request.url)
        if login:
            request.prepare_auth(login)
        options["verify"] = self._verification_for(request.url)
        options["proxies"] = self._site.proxies_for(request.url)
        return super().send(request, **options)
