"""The layers that builds have made, and which step's inputs gave which.

All of it can be made again. So each file is checked against its hash before use, and a damaged one counts as absent.
"""

import errno
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.files import file_sha256, write_atomically
from vllm_kiln._util.tables import Record
from vllm_kiln.oci.images import Configuration
from vllm_kiln.oci.layers import Layer, write_layer
from vllm_kiln.oci.manifests import digest_of
from vllm_kiln.oci.tars import Entry


class StepResult(Record):
    layers: list[Layer]
    configuration: Configuration | None = None
    """Only Dockerfile text can change it."""


@dataclass(frozen=True)
class LayerStore:
    cache: Cache

    def add(self, entries: Iterable[Entry], title: str) -> Layer:
        with self.cache.scratch() as folder:
            try:
                layer = write_layer(entries, folder / "layer", title)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    error.filename = str(self._blobs)  # A failed write names no file.
                raise
            _move(folder / "layer", self.blob_path(layer))
        return layer

    def blob_path(self, layer: Layer) -> Path:
        assert layer.blob is not None
        return self._blobs / layer.blob.removeprefix("sha256:")

    def is_intact(self, layer: Layer) -> bool:
        with suppress(OSError):
            return layer.blob is not None and layer.blob == f"sha256:{file_sha256(self.blob_path(layer))}"
        return False

    def result_path(self, key: str) -> Path:
        return self._results / f"{key}.json"

    def result(self, key: str) -> StepResult | None:
        return _read_result(self.result_path(key))

    def remember(self, key: str, result: StepResult) -> None:
        text = result.model_dump_json(exclude_defaults=True)
        write_atomically(self.result_path(key), f"{digest_of(text.encode())}\n{text}")

    def take(self, results: Path, blobs: Path) -> None:
        """Move in the files of another store, from those two folders."""
        for path in blobs.glob("*"):
            _move(path, self._blobs / path.name)
        for path in results.glob("*"):
            _move(path, self._results / path.name)

    @contextmanager
    def making(self, key: str) -> Iterator[None]:
        """Another build that needs the same step waits, and then finds its result."""
        with FileLock(self.cache.folder("guards") / key):
            yield

    def layers(self, diff_ids: Collection[str]) -> dict[str, Layer]:
        """Those that a build here has made, by their diff ids."""
        results = filter(None, map(_read_result, self._results.glob("*")))
        made = (layer for result in results for layer in result.layers)
        return {layer.diff_id: layer for layer in made if layer.diff_id in diff_ids}

    def garbage(self, diff_ids: Collection[str]) -> list[Path]:
        """The files that images with those layers do not need."""
        unneeded = []
        needed_blobs: set[Path] = set()
        for path in self._results.glob("*"):
            result = _read_result(path)
            if result and all(layer.diff_id in diff_ids for layer in result.layers):
                needed_blobs.update(map(self.blob_path, result.layers))
            else:
                unneeded.append(path)
        return unneeded + [path for path in self._blobs.glob("*") if path not in needed_blobs]

    @property
    def _blobs(self) -> Path:
        return self.cache.path("layer-store") / "blobs"

    @property
    def _results(self) -> Path:
        return self.cache.path("layer-store") / "steps"


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _read_result(path: Path) -> StepResult | None:
    with suppress(OSError, ValidationError):
        digest, _, text = path.read_bytes().partition(b"\n")
        if digest == digest_of(text).encode():
            return StepResult.model_validate_json(text)
    return None
