"""A CI runner that starts empty: the last release is in a registry, and one patch has changed."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.contenders import BASELINE, OS_IMAGE, Figures, Pair, timed
from support import other_engines
from support.registry import Registry
from vllm_kiln._util.progress import Progress
from vllm_kiln.engine.connecting import connect
from vllm_kiln.site.site import Site, open_site

_RELEASE = ("--accept-evidence=static", "--push")


@contextmanager
def empty_engine(site: Site, *, current: bool) -> Iterator[Site]:
    """A Docker of its own, so that nothing of the user's need be removed. It needs root."""
    if current:
        other_engines.install_docker()
    with (
        other_engines.docker(containerd_store=True) if current else other_engines.machines_docker() as engine
    ):
        yield open_site({**site.environment, **engine.variables}, Progress())


def fresh_runner(pair: Pair) -> Figures:
    seconds: Figures = {}
    is_current = connect(pair.site).traits.has_containerd_store
    with tempfile.TemporaryDirectory() as folder, Registry(Path(folder)) as registry:
        ours = registry.new_repository()
        baseline = registry.new_repository()
        pair.build_ours(*_RELEASE, ours)
        pair.build_baseline()
        for image, name in ((OS_IMAGE, f"{baseline}:os"), (BASELINE, f"{baseline}:latest")):
            pair.docker("tag", image, name)
            pair.docker("push", name)
            pair.docker("rmi", name)
        pair.edit_patch()

        with empty_engine(pair.site, current=is_current) as site, timed(seconds, "ours"):
            pulling = replace(site, environment={**site.environment, "KILN_PULL": "missing"})
            runner = Pair(pair.folder, pulling, Path(folder, "cache"))
            runner.build_ours(f"--from={ours}:bench-latest", *_RELEASE, ours)
        with empty_engine(pair.site, current=is_current) as site, timed(seconds, "baseline"):
            runner = Pair(pair.folder, site)
            runner.docker("pull", f"{baseline}:os")
            runner.docker("tag", f"{baseline}:os", OS_IMAGE)
            runner.build_baseline(f"--cache-from={baseline}:latest", f"--tag={baseline}:next")
            runner.docker("push", f"{baseline}:next")
            layers = runner.docker("inspect", "--format={{json .RootFS.Layers}}", BASELINE).split(",")
        # A baseline that missed its cache would flatter us.
        earlier = pair.docker("inspect", "--format={{json .RootFS.Layers}}", BASELINE).split(",")
        seconds["baseline_layers_built"] = len(set(layers) - set(earlier))
    return {"fresh_runner": seconds}
