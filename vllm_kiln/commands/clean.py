"""Free the images and downloads that no device's last build needs. Evidence, locks and logs always stay."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from docker.errors import APIError, NotFound

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.cache_folders import FOLDERS
from vllm_kiln.building.manifest import LOCK_FILE
from vllm_kiln.commands.options import CleanOptions
from vllm_kiln.commands.repositories import prune
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.engine.client import OUR_LABEL, Engine, Image
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.engine.loading import notes_about_others
from vllm_kiln.oci.store import LayerStore
from vllm_kiln.proving.history import History

_HASH = re.compile(r"[0-9a-f]{40,64}")
# The tags that only a build gives: each ends in the hash of its inputs.
_BUILD_TAG = re.compile(r"vllm-kiln/(?!loaded:)[\w.-]+:[\w.-]+-[0-9a-f]{12}")


@dataclass
class Cleaning:
    images: list[str] = field(default_factory=list)
    """The tags that were removed."""
    files: list[Path] = field(default_factory=list)
    file_bytes: int = 0
    in_use: list[str] = field(default_factory=list)
    """Old images that stay, because a container uses them."""
    documents: int = 0
    """In a repository: how many attached documents went with the images."""
    kept: list[str] = field(default_factory=list)
    """In a repository: a sentence for each candidate whose age is not known."""
    refusals: list[str] = field(default_factory=list)
    """In a repository: what the registry would not delete."""


def clean(workspace: Workspace, options: CleanOptions) -> Cleaning:
    if options.repo is not None:
        pruned = prune(workspace, options.repo, options)
        return Cleaning(pruned.tags, documents=pruned.documents, kept=pruned.kept, refusals=pruned.refusals)
    dry_run = options.dry_run
    cache = workspace.cache
    result = Cleaning()
    with cache.in_use() if dry_run else cache.in_use_alone():
        engine = connect(workspace.site)
        kept = _remove_images(engine, result, dry_run=dry_run)
        _remove_files(engine, kept, result, dry_run=dry_run)
    return result


def _remove_images(engine: Engine, result: Cleaning, *, dry_run: bool) -> list[Image]:
    """Return the images that stay."""
    found = map(engine.find, dict.fromkeys(engine.api.images(quiet=True)))
    images = [image for image in found if image and image.tags]
    last_built = History(engine.site.cache).last_built_ids()
    kept = [image for image in images if image.id in last_built or not _has_only_build_tags(image)]
    used = {container["ImageID"] for container in engine.api.containers(all=True)}
    # Children first, as the engine removes no image that another is built on.
    for image in sorted(images, key=lambda image: -len(image.layers)):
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
    return kept


def _remove_files(engine: Engine, kept: list[Image], result: Cleaning, *, dry_run: bool) -> None:
    cache = engine.site.cache
    needed = {digest for image in kept for digest in _hashes_locked_by(engine, image)}
    kept_layers = {diff_id for image in kept for diff_id in image.layers}
    result.files = [*_unneeded(cache, needed), *LayerStore(cache).garbage(kept_layers)]
    result.files += notes_about_others(engine, {image.id for image in kept})
    sizes: dict[int, int] = {}
    for path in result.files:
        sizes |= _sizes(path)
        if dry_run:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    result.file_bytes = sum(sizes.values())


def _has_only_build_tags(image: Image) -> bool:
    """A user's image that starts from ours has our labels too, but not our tag."""
    return OUR_LABEL in image.labels and all(_BUILD_TAG.fullmatch(tag) for tag in image.tags)


def _unneeded(cache: Cache, needed: set[str]) -> Iterator[Path]:
    for name, folder in FOLDERS.items():
        if folder.clean == "empties" and cache.path(name).is_dir():
            yield cache.path(name)
        elif folder.clean == "keeps locked files":
            entries = cache.path(name).glob("*")
            yield from (path for path in entries if _HASH.fullmatch(path.name) and path.name not in needed)


def _sizes(path: Path) -> dict[int, int]:
    """By inode, so that a file with two names counts once."""
    paths = [path]
    for folder, _, names in os.walk(path):
        paths += [Path(folder, name) for name in names]
    sizes = {}
    for member in paths:
        with suppress(FileNotFoundError):  # A dry run may be beside a build, which replaces files.
            status = member.lstat()
            sizes[status.st_ino] = status.st_size
    return sizes


def _hashes_locked_by(engine: Engine, image: Image) -> list[str]:
    if "io.vllm-kiln.lock" not in image.labels:
        return []
    try:
        lock = read_image_file(engine, image.id, LOCK_FILE) or b""
    except NotFound:  # The image has been removed meanwhile.
        return []
    return _HASH.findall(lock.decode())
