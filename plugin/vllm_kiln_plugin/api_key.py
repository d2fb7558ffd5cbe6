"""An API key closes every route of vLLM's server but health and metrics. vLLM itself guards a few prefixes.

The function that makes vLLM's app moves between releases, may run as `__main__`, and vendors copy it.
But it always calls `FastAPI()` with the parsed command line in `args`. So the guard is installed in FastAPI,
and knows vLLM's app by that. Other apps, such as a KV connector's, stay as they are.
"""

from __future__ import annotations

import functools
import hmac
import os
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from . import serve_flags

VARIABLE = serve_flags.SECRET_VARIABLES["api-key"]
# Probes and scrapers send no key. /ping is SageMaker's health check, which comes as GET or POST.
_OPEN_ROUTES = {
    "/health": ("GET", "HEAD"),
    "/metrics": ("GET", "HEAD"),
    "/metrics/": ("GET", "HEAD"),
    "/ping": ("GET", "HEAD", "POST"),
}
_KEYS_ATTRIBUTE = "kiln_api_keys"


def is_given(command: serve_flags.Command, environment: Mapping[str, str]) -> bool:
    option = command.last("api-key")
    return bool(environment.get(VARIABLE)) or (option is not None and any(option.values))


def guard_apps(applications: ModuleType) -> None:
    """The guard runs before all middleware, so the order in which plugins add theirs does not matter."""
    app_class = applications.FastAPI
    initialise = app_class.__init__
    handle = app_class.__call__

    @functools.wraps(initialise)
    def initialise_with_keys(app: Any, *args: Any, **kwargs: Any) -> None:
        initialise(app, *args, **kwargs)
        command_line = sys._getframe(1).f_locals.get("args")
        if hasattr(command_line, "api_key") and hasattr(command_line, "allowed_origins"):
            setattr(app, _KEYS_ATTRIBUTE, _keys(command_line.api_key))  # type: ignore[union-attr]

    @functools.wraps(handle)
    async def handle_if_allowed(app: Any, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if _is_allowed(app, scope):
            await handle(app, scope, receive, send)
        else:
            await _refusal(scope)(scope, receive, send)

    app_class.__init__ = initialise_with_keys
    app_class.__call__ = handle_if_allowed


def refuse_unguarded_apps(config: ModuleType) -> None:
    """A vLLM that makes its app in another way must not serve it. Every release listens in `serve_http`."""
    initialise = config.Config.__init__

    @functools.wraps(initialise)
    def initialise_if_guarded(self: Any, app: Any, *args: Any, **kwargs: Any) -> None:
        is_api_server = sys._getframe(1).f_code.co_name == "serve_http"
        if is_api_server and not hasattr(app, _KEYS_ATTRIBUTE) and _this_process_has_a_key():
            from .runtime.stopping import end_server

            end_server(
                "an API key is set, but this vLLM makes its server in a way that the key cannot close. "
                "Use `vllm serve` of a supported release, or check the key in a proxy and set none here."
            )
        initialise(self, app, *args, **kwargs)

    config.Config.__init__ = initialise_if_guarded


def _this_process_has_a_key() -> bool:
    words = sys.argv[1:]
    if words[:1] == ["serve"]:
        words = words[1:]
    return is_given(serve_flags.parse(words), os.environ)


def _keys(flag: str | Sequence[str] | None) -> list[str]:
    """The keys that vLLM's own check accepts, since a request to /v1 must pass both."""
    variable = os.environ.get(VARIABLE, "")
    if isinstance(flag, str):
        # vLLM 0.6 takes one key, and prefers the variable.
        keys = [variable or flag]
    elif flag and any(flag):
        keys = list(flag)
    else:
        keys = [variable]
    return [key for key in keys if key]


def _is_allowed(app: Any, scope: dict[str, Any]) -> bool:
    keys = getattr(app, _KEYS_ATTRIBUTE, None)
    if not keys or scope["type"] == "lifespan":
        return True
    from starlette.datastructures import Headers

    headers = Headers(scope=scope)
    if _has_key(headers, keys):
        return True
    if scope["type"] != "http":
        return False
    return _is_open_route(app, scope) or _is_preflight(app, scope, headers)


def _has_key(headers: Mapping[str, str], keys: Sequence[str]) -> bool:
    scheme, _, sent = headers.get("authorization", "").partition(" ")
    matches = [hmac.compare_digest(sent.encode(), key.encode(errors="surrogateescape")) for key in keys]
    return scheme.lower() == "bearer" and any(matches)


def _is_open_route(app: Any, scope: dict[str, Any]) -> bool:
    """Paths must match whole, so no other spelling of a path is open."""
    root = app.root_path or scope.get("root_path", "")
    path = scope["path"]
    if root and path.startswith(f"{root}/"):
        path = path.removeprefix(root)
    return scope["method"] in _OPEN_ROUTES.get(path, ())


def _is_preflight(app: Any, scope: dict[str, Any], headers: Mapping[str, str]) -> bool:
    """A browser sends no key with a CORS preflight. The CORS middleware answers it, and no route runs."""
    from starlette.middleware.cors import CORSMiddleware

    return (
        scope["method"] == "OPTIONS"
        and "origin" in headers
        and "access-control-request-method" in headers
        and any(middleware.cls is CORSMiddleware for middleware in app.user_middleware)
    )


def _refusal(scope: dict[str, Any]) -> Any:
    from starlette.responses import JSONResponse
    from starlette.websockets import WebSocketClose

    if scope["type"] == "websocket":
        return WebSocketClose(code=1008)
    return JSONResponse({"error": "Unauthorized"}, status_code=401, headers={"WWW-Authenticate": "Bearer"})
