"""Free the images and downloads that no device's last build needs. Evidence, locks and logs always stay."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from docker.errors import APIError

from vllm_kiln._util.cache import Cache
from vllm_kiln.building.manifest import LOCK_FILE
from vllm_kiln.building.sealing import unsealed_tag
from vllm_kiln.downloads.git import CLONES
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.proving.history import History

_SHA256 = re.compile(r"[0-9a-f]{64}")
# The tags that only a build gives: each ends in the hash of its inputs.
_BUILD_TAG = re.compile(r"vllm-kiln/(?!loaded:)[\w.-]+:[\w.-]+-[0-9a-f]{12}")
# All that is in these is fetched or made again when it is needed.
_REMADE = ("conda-repodata", "layouts", "loans", "offline", "releases-1", "uv")


@dataclass
class Cleaning:
    images: list[str] = field(default_factory=list)
    """The tags that were removed."""
    files: list[Path] = field(default_factory=list)
    file_bytes: int = 0
    in_use: list[str] = field(default_factory=list)
    """Old images that stay, because a container uses them."""


def clean(engine: Engine, *, dry_run: bool) -> Cleaning:
    cache, result = engine.site.cache, Cleaning()
    found = map(engine.find, dict.fromkeys(engine.api.images(quiet=True)))
    images, last = [it for it in found if it and it.tags], History(cache).last_built_ids()
    kept = [it for it in images if it.id in last or not all(_is_a_builds(tag, it) for tag in it.tags)]
    kept += filter(None, [engine.find(unsealed_tag(it)) for it in kept])
    used = {it["ImageID"] for it in engine.api.containers(all=True)}
    # Children first, as the engine removes no image that another is built on.
    for image in sorted(images, key=lambda it: -len(it.layers)):
        if any(other.layers[: len(image.layers)] == image.layers for other in kept):
            continue
        if image.id in used:
            kept.append(image)
            result.in_use += image.tags
            continue
        for tag in image.tags:
            try:
                if not dry_run:
                    engine.api.remove_image(tag)
                result.images.append(tag)
            except APIError:  # A container has taken it meanwhile.
                result.in_use.append(tag)
    locks = (read_image_file(engine, it.id, LOCK_FILE) for it in kept if "io.vllm-kiln.lock" in it.labels)
    needed = {word for lock in locks for word in re.findall(r"[0-9a-f]{40,64}", (lock or b"").decode())}
    counted: set[int] = set()
    for path in list(_unneeded(cache, needed)):
        statuses = [it.lstat() for it in (path, *(path.rglob("*") if path.is_dir() else ()))]
        sizes = {it.st_ino: it.st_size for it in statuses if it.st_ino not in counted}
        result.files.append(path)
        result.file_bytes += sum(sizes.values())
        counted.update(sizes)
        if not dry_run:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    return result


def _is_a_builds(tag: str, image: Image) -> bool:
    """A user's image that starts from ours has our labels too, but not our tag."""
    return "io.vllm-kiln.layer" in image.labels and bool(_BUILD_TAG.fullmatch(tag))


def _unneeded(cache: Cache, needed: set[str]) -> Iterator[Path]:
    """By the names that we give, since KILN_CACHE_DIR may hold a user's own files too."""
    for folder, pattern in (
        ("downloads", _SHA256),
        ("named", _SHA256),
        (CLONES, re.compile(r"[0-9a-f]{40,64}")),
    ):
        entries = cache.root.glob(f"{folder}/*")
        yield from (it for it in entries if pattern.fullmatch(it.name) and it.name not in needed)
    yield from filter(Path.is_dir, (cache.root / name for name in _REMADE))
