"""On torch 2.10, a graph whose cache key cannot be pickled is compiled uncached, as on later releases."""

from collections.abc import Callable
from typing import Any

from vllm_kiln_plugin.runtime import Changes, NotNeeded, PatchSet

patch = PatchSet(
    reason="A ValueError while pickling a cache key, as with prepacked weights, fails the compilation",
    remove_when="No device uses torch 2.10",
    upstream="https://github.com/pytorch/pytorch/pull/176557",
    versions={"torch": "==2.10.*"},
    processes=[],
)

# vLLM marks its own copy of the fix with one of these, and leaves a marked function alone.
_VLLM_MARKS = ("_zen_patched", "_vllm_patched")


@patch.on_import(
    "torch._inductor.codecache",
    needs=[
        "torch._inductor.codecache:FxGraphCachePickler.dumps(self, obj)",
        "torch._inductor.codecache:BypassFxGraphCache",
    ],
)
def bypass_unpicklable_keys(codecache: Any, changes: Changes) -> None:
    pickler = codecache.FxGraphCachePickler
    if any(hasattr(pickler.dumps, mark) for mark in _VLLM_MARKS):
        raise NotNeeded("vLLM has applied its own copy of the fix")

    def dumps(original: Callable[..., Any], self: Any, obj: Any) -> Any:
        try:
            return original(self, obj)
        except ValueError as error:
            raise codecache.BypassFxGraphCache(f"The cache key cannot be pickled: {error}") from error

    changes.wrap(pickler, "dumps", dumps)
    for mark in _VLLM_MARKS:
        changes.set(pickler.dumps, mark, True)
