"""The bytes that a node must pull for a new release, when it has the last one."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Callable

from benchmarks.contenders import BASELINE, LABEL, OS_IMAGE, OURS, Figures, Pair, run
from benchmarks.publishing import empty_registry
from vllm_kiln.registry.references import parse_image
from vllm_kiln.registry.repository import Repository

_SMALL_PACKAGE = "idna"
Layers = dict[str, int]
"""The compressed size of each, by its digest."""


def bytes_to_pull(pair: Pair) -> Figures:
    changes: dict[str, Callable[[Pair], None]] = {
        "package_pull": _move_a_locked_package,
        "os_pull": _update_the_os,
    }
    figures: Figures = {}
    with empty_registry() as registry:
        repository = registry.new_repository()
        last = _release_both(pair, repository)
        for name, change in changes.items():
            change(pair)
            new = _release_both(pair, repository)
            figures[name] = {side: _added_bytes(last[side], new[side]) for side in new}
            last = new
    return figures


def _added_bytes(last: Layers, new: Layers) -> int:
    return sum(size for digest, size in new.items() if digest not in last)


def _release_both(pair: Pair, repository: str) -> dict[str, Layers]:
    pair.build_ours()
    pair.build_baseline()
    return {"ours": _pushed(pair, OURS, repository), "baseline": _pushed(pair, BASELINE, repository)}


def _pushed(pair: Pair, image: str, repository: str) -> Layers:
    name = f"{repository}:release"
    run("docker", "tag", image, name)
    run("docker", "push", name)
    run("docker", "rmi", name)
    manifest = Repository(parse_image(name), pair.site).manifest("release")
    return {layer.digest: layer.size for layer in manifest.contents.layers}


def _move_a_locked_package(pair: Pair) -> None:
    """To its previous release, since the lock has the newest. A lock keeps a version after its pin is gone."""
    requirements = pair.context / "requirements.txt"
    (pin,) = re.findall(rf"(?m)^{_SMALL_PACKAGE}==.*", requirements.read_text())
    device = pair.tool / "images/cpu/device.toml"
    original = device.read_text()
    for text in (
        original.replace('packages = ["numba"', f'packages = ["{pin.replace("==", "<")}", "numba"'),
        original,
    ):
        device.write_text(text)
        pair.kiln("lock", "--device=cpu")
    (pair.folder / "images/bench/linux-amd64.lock").unlink()

    lock = json.loads((pair.tool / "images/cpu/linux-amd64.lock").read_text())
    (moved,) = (
        f"{file['name']}=={file['version']}" for file in lock["python"] if file["name"] == _SMALL_PACKAGE
    )
    assert moved != pin
    requirements.write_text(requirements.read_text().replace(pin, moved))


def _update_the_os(pair: Pair) -> None:
    """A new release of an OS image is one new layer."""
    container = f"kiln-benchmark-{uuid.uuid4().hex}"
    archive = pair.folder / "os.tar"
    run(
        "docker",
        "run",
        "--network=none",
        f"--name={container}",
        OS_IMAGE,
        "sh",
        "-c",
        f"echo {container} > /etc/benchmark",
    )
    run("docker", "export", f"--output={archive}", container)
    run("docker", "rm", container)
    run("docker", "import", f"--change=LABEL {LABEL}=true", archive, OS_IMAGE)
