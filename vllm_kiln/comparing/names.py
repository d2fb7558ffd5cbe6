"""The names that other programs rely on: a server's metrics and routes, and an image's Python packages."""

import difflib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from vllm_kiln.errors import first_few
from vllm_kiln.evidence.comparisons import Finding
from vllm_kiln.proving.server import Server

_TYPE = re.compile(r"^# TYPE (\S+) (\w+)", re.MULTILINE)
_SAMPLE = re.compile(r"^([a-zA-Z_:][\w:]*)(?:\{(.*)\})? \S+", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_HISTOGRAM_PARTS = re.compile(r"_(bucket|sum|count)$")
# These are tried even where a flag has switched the server's own list of routes off.
_USUAL_ROUTES = (
    *("GET /health", "GET /metrics", "GET /version", "GET /v1/models"),
    *("POST /tokenize", "POST /detokenize", "POST /v1/completions", "POST /v1/chat/completions"),
    *("POST /v1/embeddings", "POST /v1/responses", "POST /v1/messages"),
)
Metrics = dict[str, frozenset[str]]
"""The names of each metric's labels."""


def metrics_page(server: Server) -> str:
    (response,) = server.send([{"path": "/metrics", "body": None}])
    return str(response["body"]) if response["status"] == 200 else ""


def metrics_in(page: str) -> Metrics:
    # Prometheus's client adds a `_created` gauge to each counter, depending on how many processes there are.
    metrics: Metrics = {name: frozenset() for name, _ in _TYPE.findall(page) if not name.endswith("_created")}
    for sample, labels in _SAMPLE.findall(page):
        name = sample if sample in metrics else _HISTOGRAM_PARTS.sub("", sample)
        # The labels of an `_info` metric are vLLM's settings, which differ in every release.
        if name in metrics and not name.endswith("_info"):
            metrics[name] |= {label for label, _ in _LABEL.findall(labels)}
    return metrics


def cache_capacity(page: str) -> int | None:
    """How many tokens the KV cache holds."""
    for sample, labels in _SAMPLE.findall(page):
        if sample == "vllm:cache_config_info":
            settings = dict(_LABEL.findall(labels))
            with suppress(KeyError, ValueError):
                return int(settings["num_gpu_blocks"]) * int(settings["block_size"])
    return None


def judge_metrics(old: Metrics, old_again: Metrics, new: Metrics) -> Iterator[Finding]:
    if old and not new:
        yield Finding(
            kind="metrics", name="all", old=f"{len(old)} metrics", detail="/metrics has none any more."
        )
        return
    added = sorted(new.keys() - old.keys())
    for name in sorted(old.keys() & old_again.keys()):
        if name not in new:
            nearest = difflib.get_close_matches(name, added, n=1, cutoff=0.7)
            hint = f" It may now be called {nearest[0]}." if nearest else ""
            yield Finding(kind="metrics", name=name, old=name, detail=f"This metric is gone.{hint}")
        elif new[name] and (lost := (old[name] & old_again[name]) - new[name]):
            yield Finding(
                kind="metrics",
                name=name,
                old=", ".join(sorted(old[name])),
                new=", ".join(sorted(new[name])),
                detail=f"This metric has lost labels: {', '.join(sorted(lost))}.",
            )
    if added:
        yield Finding(kind="metrics", name="added", new=first_few(added, 10), outcome="changed")


def listed_routes(server: Server) -> set[str]:
    (response,) = server.send([{"path": "/openapi.json", "body": None}])
    try:
        paths = json.loads(response["body"])["paths"]
        return {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    except (ValueError, LookupError, TypeError, AttributeError):
        return set()


def working_routes(server: Server, candidates: Collection[str]) -> set[str]:
    """OPTIONS does nothing on a route, and gets 404 only where there is none."""
    listed = listed_routes(server)
    listed_paths = {route.partition(" ")[2] for route in listed}
    routes = sorted({*candidates, *listed, *_USUAL_ROUTES})
    paths = [route.partition(" ")[2] for route in routes]
    requests = [{"path": re.sub(r"\{.*?\}", "x", path), "body": None, "method": "OPTIONS"} for path in paths]
    working = set()
    for route, path, response in zip(routes, paths, server.send(requests, in_turn=True), strict=True):
        has_other_methods_only = path in listed_paths and route not in listed
        if response["status"] != 404 and not has_other_methods_only:
            working.add(route)
    return working


def judge_routes(old: set[str], new: set[str]) -> Iterator[Finding]:
    for route in sorted(old - new):
        yield Finding(kind="routes", name=route, old=route, detail="This route is gone.")
    if new - old:
        yield Finding(kind="routes", name="added", new=first_few(sorted(new - old), 10), outcome="changed")


def judge_packages(
    old: Mapping[str, Any], new: Mapping[str, Any], asked_for: Collection[str]
) -> Iterator[Finding]:
    """A package that was there only for another library may go with that library's next version."""
    libraries = [package for name, package in old.items() if name != "vllm"]
    for_libraries = {name for package in libraries for name in package["can_use"]}
    for_users = {*old.get("vllm", {}).get("needs", ()), *asked_for}
    for name in sorted(old.keys() - new.keys()):
        finding = Finding(
            kind="packages", name=name, old=old[name]["version"], detail="This package is gone."
        )
        if name in for_libraries and name not in for_users:
            detail = "This package is gone. Only other libraries asked for it."
            finding = finding.model_copy(update={"outcome": "changed", "detail": detail})
        yield finding
