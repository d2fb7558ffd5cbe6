"""Archives whose layers are compressed, as containerd's store saves them."""

import gzip
import hashlib
import io
import json
import tarfile

import pytest

from support.devices import CHECKOUT
from vllm_kiln import Kiln, PublishError
from vllm_kiln.oci.tars import tar_stream
from vllm_kiln.publishing.archive import _archive_entries


def recompressed(path, compress):
    """The first release's archive, with a larger layer that `compress` packs, and true checksums."""
    with tarfile.open(CHECKOUT / "tests/compat/7c88a46/export.tar.gz") as sample:
        files = {member.name: sample.extractfile(member).read() for member in sample if member.isfile()}
    (image,) = json.loads(files["manifest.json"])
    content = bytes(3 << 20)
    old_id = hashlib.sha256(files[image["Config"]]).hexdigest()
    config = json.loads(files[image["Config"]])
    config["rootfs"]["diff_ids"][0] = f"sha256:{hashlib.sha256(content).hexdigest()}"
    files[image["Layers"][0]] = compress(content)
    files[image["Config"]] = json.dumps(config).encode()
    for name in ("evidence.json", "sbom.cdx.json"):
        files[name] = files[name].replace(
            old_id.encode(), hashlib.sha256(files[image["Config"]]).hexdigest().encode()
        )
    del files["SHA256SUMS"]
    files["SHA256SUMS"] = "".join(
        f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in files.items()
    ).encode()
    with tarfile.open(path, "w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def test_a_layer_of_several_gzip_members_verifies(tmp_path):
    path = recompressed(tmp_path / "a.tar", lambda data: gzip.compress(data[:-9]) + gzip.compress(data[-9:]))
    assert Kiln().verify(path).status == "verified"


def test_an_archive_is_written_with_true_checksums_and_a_runnable_script(tmp_path):
    documents = {}
    saved_image = io.BytesIO()
    with (
        tarfile.open(CHECKOUT / "tests/compat/7c88a46/export.tar.gz") as sample,
        tarfile.open(fileobj=saved_image, mode="w") as saved,
    ):
        for member in sample:
            if member.name in ("vllm-kiln.json", "evidence.json", "sbom.cdx.json", "run.sh"):
                documents[member.name] = sample.extractfile(member).read()
            elif member.name != "SHA256SUMS":
                saved.addfile(member, sample.extractfile(member) if member.isfile() else None)
    saved_image.seek(0)

    path = tmp_path / "a.tar"
    path.write_bytes(b"".join(tar_stream(_archive_entries(documents, saved_image))))
    assert Kiln().verify(path).status == "verified"
    with tarfile.open(path) as written:
        assert written.getmember("run.sh").mode == 0o755


def test_bytes_after_a_layer_are_refused(tmp_path):
    with pytest.raises(PublishError, match="again"):
        Kiln().verify(recompressed(tmp_path / "a.tar", lambda data: gzip.compress(data) + b"more"))
