import errno
import gzip
import hashlib
import io
import random
import tarfile

import pytest

from vllm_kiln._util.cache import Cache
from vllm_kiln.oci import compression
from vllm_kiln.oci.archives import ArchivedImage, Blob, IncompleteArchiveError, docker_archive, read_archive
from vllm_kiln.oci.store import LayerStore, StepResult
from vllm_kiln.oci.tars import FILE_TIME, as_file, file_entries, file_header, tar_stream


@pytest.fixture
def store(tmp_path):
    return LayerStore(Cache(tmp_path / "cache", tmp_path / "state"))


def entry(**attributes):
    header = file_header("opt/file", 4)
    for name, value in attributes.items():
        setattr(header, name, value)
    return header, io.BytesIO(b"text")


def test_a_layer_says_nothing_of_when_or_where_it_was_written(store):
    elsewhere = {"SCHILY.xattr.security.selinux": "label", "atime": "5"}
    one = store.add([entry(mtime=1_790_000_000.5, uname="me", pax_headers=elsewhere)], "step")
    other = store.add([entry(mtime=1_800_000_000)], "step")
    assert one == other
    with tarfile.open(store.blob_path(one)) as layer:
        assert layer.next().mtime == FILE_TIME


@pytest.mark.parametrize(
    "change", [{"mode": 0o600}, {"uid": 5}, {"pax_headers": {"SCHILY.xattr.user.a": "1"}}]
)
def test_what_a_container_can_see_is_kept(store, change):
    assert store.add([entry(**change)], "step").diff_id != store.add([entry()], "step").diff_id


def test_both_digests_are_those_of_the_file(store):
    layer = store.add(file_entries({"a": b"one", "b": b"three"}), "step")
    content = store.blob_path(layer).read_bytes()
    assert layer.blob == f"sha256:{hashlib.sha256(content).hexdigest()}"
    assert layer.diff_id == f"sha256:{hashlib.sha256(gzip.decompress(content)).hexdigest()}"
    assert layer.file_bytes == 8


def test_compression_gives_one_gzip_stream_whatever_the_cores_and_blocks(monkeypatch):
    chance = random.Random(3)
    monkeypatch.setattr(compression, "_PIECE", 1000)
    data = bytes(chance.choices(b"abc", k=20_000))
    results = set()
    for threads, size in ((1, 1), (2, 700), (5, 5000)):
        monkeypatch.setattr(compression, "_THREADS", threads)
        results.add(
            b"".join(compression.gzipped(data[start : start + size] for start in range(0, len(data), size)))
        )
    assert [gzip.decompress(result) for result in results] == [data]


def test_a_full_disk_is_named_and_leaves_no_part_of_a_layer(store):
    def entries():
        yield entry()
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="layer-store"):
        store.add(entries(), "step")
    assert [path for path in store.cache.root.rglob("*") if path.is_file()] == []


def test_a_file_that_shrinks_while_it_is_read_gives_no_layer(store):
    with pytest.raises(OSError, match="size changed"):
        store.add([entry(size=5)], "step")


def test_garbage_is_what_no_kept_image_has(store):
    kept, old, unlisted = (store.add(file_entries({name: b""}), name) for name in ("kept", "old", "unlisted"))
    store.remember("kept", StepResult(layers=[kept]))
    store.remember("old", StepResult(layers=[kept, old]))
    expected = {store.result_path("old"), store.blob_path(old), store.blob_path(unlisted)}
    assert set(store.garbage({kept.diff_id})) == expected


def test_an_archive_is_read_as_it_was_written(store, tmp_path):
    layer = store.add([entry()], "step")
    members = docker_archive(ArchivedImage(b"{}", [Blob(layer.blob, 0, path=store.blob_path(layer))]), "a:1")
    image = read_archive(as_file(tar_stream(file_entries(members))), tmp_path)
    assert image.document == b"{}"
    assert image.layers[0].digest == layer.blob
    assert [header.name for header, _ in image.layers[0].entries()] == ["opt/file"]

    del members["layer-0.tar"]
    with pytest.raises(IncompleteArchiveError, match="layer-0"):
        read_archive(as_file(tar_stream(file_entries(members))))
