import json
import subprocess
import tarfile

import pytest

from support.site import this_site
from vllm_kiln import UsageError
from vllm_kiln.offline.archive import LISTING, Listing, unpack_archive, write_archive
from vllm_kiln.offline.sources import source_members

FILES = {"tool/a.whl": b"a" * 5000, "packages/1/b.conda": b"b" * 50_000, "lock.json": b"{}"}


@pytest.fixture
def archive(tmp_path):
    for number, content in enumerate(FILES.values()):
        (tmp_path / str(number)).write_bytes(content)
    files = {name: tmp_path / str(number) for number, name in enumerate(FILES)}
    write_archive(Listing(device="cpu", platform="linux/amd64"), files, tmp_path / "in.tar", this_site())
    return tmp_path / "in.tar"


def unpack(path):
    return unpack_archive(path, path.with_name("read"), this_site())


def repacked(archive, change):
    (folder := archive.with_name("files")).mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    change(folder)
    subprocess.run(["tar", "-czf", archive, "-C", folder, "."], check=True)
    return archive


def test_it_may_be_packed_again(archive):
    assert list(unpack(repacked(archive, lambda _: None)).files) == list(FILES)
    assert (archive.with_name("read") / "packages/1/b.conda").read_bytes() == FILES["packages/1/b.conda"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda it: (it / "tool/a.whl").write_text("other"), "are damaged: tool/a.whl"),
        (lambda it: (it / "lock.json").unlink(), "are missing: lock.json"),
        (lambda it: (it / "more").touch(), "do not belong in it: more"),
        (lambda it: (it / LISTING).unlink(), f"has no {LISTING}"),
        (lambda it: (it / LISTING).write_text("{"), f"{LISTING} in .* is damaged"),
        (lambda it: (it / LISTING).write_text(json.dumps({"format": 2})), "newer vllm-kiln"),
    ],
)
def test_a_changed_archive_is_refused_by_the_files_name(archive, change, words):
    with pytest.raises(UsageError, match=words):
        unpack(repacked(archive, change))


def test_a_cut_archive_names_what_it_lost(archive):
    archive.write_bytes(archive.read_bytes()[:30_000])
    with pytest.raises(UsageError, match=r"missing: packages/1/b.conda, lock.json"):
        unpack(archive)


def test_no_member_is_written_outside(archive):
    with tarfile.open(archive, "a") as more:
        more.addfile(tarfile.TarInfo("../outside"))
    with pytest.raises(UsageError, match="reaches outside"):
        unpack(archive)
    assert not archive.with_name("outside").exists()


def test_the_sources_are_the_devices_own_files_and_no_secret(images, tmp_path):
    (tmp_path / "shared.jinja").write_text("text")
    images.add("parent", 'extends = "cpu"\nfiles."/chat" = "../../shared.jinja"')
    images.add("unrelated", 'extends = "cpu"')
    text = 'extends = "parent"\npython.requirements = ["a.txt"]\nbase.secrets = ["id=a,src=token.txt"]'
    secrets = dict.fromkeys((".env", "kiln.toml", "token.txt", "cosign.key"), "secret")
    images.add("mine", text, {"a.txt": "-r b.txt", "b.txt": "six", **secrets})
    members, folders = source_members(images.load("mine"))
    own = ["images/mine/a.txt", "images/mine/b.txt", "images/mine/device.toml", "images/parent/device.toml"]
    assert (list(members), folders) == ([f"source/{it}" for it in (*own, "shared.jinja")], ["source/images"])
