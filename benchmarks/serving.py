"""Time to the first token, tokens per second, and memory under requests that are cancelled."""

from __future__ import annotations

import json
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import requests

from benchmarks.contenders import BASELINE, OURS, Figures, Pair, run, timed
from vllm_kiln._util import paths
from vllm_kiln._util.progress import Progress
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.site.site import open_site

ARGUMENTS = (
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=2048",
    f"--kv-cache-memory-bytes={1 << 30}",
)
_NATIVE = "vllm-kiln/cpu-native:latest"
_AT_ONCE = 16
_TOKENS = 64
_MEMORY = "grep -h RssAnon /proc/[0-9]*/status"


@dataclass(frozen=True)
class _Server:
    container: str
    address: str

    def complete(self, number: int, tokens: int, leave_after: int | None = None) -> int:
        """Return how many tokens arrived."""
        body = {"prompt": f"Story {number}: once upon a time", "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        with requests.Session() as session:
            session.trust_env = False
            with session.post(
                f"http://{self.address}/v1/completions", json=body, stream=True, timeout=600
            ) as reply:
                reply.raise_for_status()
                events = (
                    line.removeprefix(b"data: ")
                    for line in reply.iter_lines(None)
                    if line.startswith(b"data: {")
                )
                for count, event in enumerate(map(json.loads, events), 1):
                    if count == leave_after:
                        return count
                    if event.get("usage"):
                        return int(event["usage"]["completion_tokens"])
        raise RuntimeError("the stream ended without its usage")

    def tokens_per_second(self, batch: int) -> float:
        started = time.monotonic()
        with ThreadPoolExecutor(batch) as pool:
            return sum(pool.map(lambda n: self.complete(n, _TOKENS), range(batch))) / (
                time.monotonic() - started
            )

    def memory(self) -> int:
        return 1024 * sum(
            int(line.split()[1])
            for line in run("docker", "exec", self.container, "sh", "-c", _MEMORY).splitlines()
        )


@contextmanager
def _served(image: str, seconds: Figures, *more_options: str) -> Iterator[_Server]:
    model = fetch_model(Catalog().load("cpu").spec.smoke.model, open_site(os.environ, Progress()))
    mounts = [f"--volume={file.resolve()}:/model/{file.name}:ro" for file in model.folder.iterdir()]
    options = [
        "--detach",
        "--publish=127.0.0.1::8000",
        "--env=VLLM_NO_USAGE_STATS=1",
        "--env=HF_HUB_OFFLINE=1",
        *more_options,
    ]
    container = ""
    try:
        with timed(seconds, "first_token"):
            container = run("docker", "run", *options, *mounts, image, "/model", *ARGUMENTS)
            server = _Server(container, run("docker", "port", container, "8000"))
            while not _answers(server):
                if run("docker", "inspect", "--format={{.State.Running}}", container) != "true":
                    sys.exit(f"{image} died:\n{run('sh', '-c', f'docker logs --tail=30 {container} 2>&1')}")
                time.sleep(0.5)
        yield server
    finally:
        if container:
            run("docker", "rm", "--force", container)


def _answers(server: _Server) -> bool:
    with suppress(requests.ConnectionError):
        return server.complete(0, 1) == 1
    return False


def _best_starts(ours: Sequence[str], baseline: Sequence[str]) -> dict[str, float]:
    """The better of two starts, in turn, so that neither pays alone for a cold page cache."""
    best: dict[str, float] = {}
    for name, (image, *options) in [("ours", ours), ("baseline", baseline)] * 2:
        seconds: Figures = {}
        with _served(image, seconds, *options):
            best[name] = min(float(seconds["first_token"]), best.get(name, math.inf))
    return best


def first_token(pair: Pair) -> Figures:
    return {"first_token": _best_starts([OURS], [BASELINE])}


def _build_native() -> None:
    run(sys.executable, paths.DATA / "build.py", "--device=cpu-native", "--no-smoke")


def warm_start(pair: Pair) -> Figures:
    """The baseline is the same image, with its stored model information hidden."""
    _build_native()
    return {"warm_start": _best_starts([_NATIVE], [_NATIVE, "--tmpfs=/opt/kiln/modelinfos"])}


def under_load(pair: Pair) -> Figures:
    _build_native()
    figures: Figures = {}
    with _served(_NATIVE, {}) as native, _served(OURS, {}) as portable:
        for batch in (1, _AT_ONCE):
            # Turn by turn, since a shared host's speed drifts by more than the two differ.
            rounds = [(portable.tokens_per_second(batch), native.tokens_per_second(batch)) for _ in range(7)]
            ours, baseline = (round(statistics.median(rates), 1) for rates in zip(*rounds, strict=True))
            figures[f"portable_batch{batch}"] = {"ours": ours, "baseline": baseline}
        return figures | {"soak": _soak(portable)}


def _soak(server: _Server) -> Figures:
    def ask(number: int) -> bool:
        leave_after = 8 if number % 3 == 0 else None
        with suppress(requests.RequestException, RuntimeError):
            return server.complete(number, 16, leave_after) == (leave_after or 16)
        return False

    memory = [server.memory()]
    results: list[bool] = []
    for start in range(0, 200, 50):
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            results += pool.map(ask, range(start, start + 50))
        memory.append(server.memory())
    return {"requests": len(results), "errors": results.count(False), "bytes_after_each_50": memory}
