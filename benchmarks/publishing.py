"""Compressed sizes, and what publishing costs beyond `docker push`. Each push goes to an empty registry."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.contenders import BASELINE, OURS, Figures, Pair, run, timed
from support.registry import Registry


@contextmanager
def empty_registry() -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder, Registry(Path(folder)) as registry:
        yield registry


def _stored_bytes(registry: Any) -> int:
    return sum(
        file.stat().st_size for file in registry.folder.glob("data/docker/registry/v2/blobs/*/*/*/data")
    )


def sizes_and_pushes(pair: Pair) -> Figures:
    sizes: Figures = {}
    pushes: Figures = {}
    for name, image in (("baseline", BASELINE), ("ours", OURS)):
        with empty_registry() as registry:
            target = registry.new_repository()
            run("docker", "tag", image, target)
            with timed(pushes, name):
                run("docker", "push", target)
            run("docker", "rmi", target)
            sizes[name] = _stored_bytes(registry)
            sizes[f"{name}_unpacked"] = int(run("docker", "inspect", "--format={{.Size}}", image))
    figures: Figures = {"image_size": sizes, "publish": {"baseline": pushes["ours"]}}
    with empty_registry() as registry:
        repo = registry.new_repository()
        accept = "--accept-evidence=static"
        with timed(figures["publish"], "ours"):
            pair.kiln("publish", "--images", pair.folder / "images", "--device=bench", "--repo", repo, accept)
        revisions: Any = (
            ("plugin_upload", pair.edit_plugin, []),
            ("hotfix_upload", pair.edit_patch, [f"--from={OURS}"]),
        )
        for name, edit, options in revisions:
            edit()
            before = _stored_bytes(registry)
            pair.build_ours(*options, "--push", repo, accept)
            figures[name] = _stored_bytes(registry) - before
    return figures
