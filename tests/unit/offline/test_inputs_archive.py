import json
import subprocess
import tarfile
import zipfile

import pytest

from support.site import this_site
from vllm_kiln import UsageError
from vllm_kiln._util import paths
from vllm_kiln._util.files import source_files
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.offline.archive import LISTING, Listing, unpack_archive, write_archive
from vllm_kiln.offline.sources import built_in_files, source_members
from vllm_kiln.offline.tool_wheels import write_own_wheel
from vllm_kiln.planning.context import write_folder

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
    folder = archive.with_name("files")
    folder.mkdir()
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
        (lambda folder: (folder / "tool/a.whl").write_text("other"), "are damaged: tool/a.whl"),
        (lambda folder: (folder / "lock.json").unlink(), "are missing: lock.json"),
        (lambda folder: (folder / "more").touch(), "do not belong in it: more"),
        (lambda folder: (folder / LISTING).unlink(), f"has no {LISTING}"),
        (lambda folder: (folder / LISTING).write_text("{"), f"{LISTING} in .* is damaged"),
        (lambda folder: (folder / LISTING).write_text(json.dumps({"format": 2})), "newer vllm-kiln"),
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
    secrets = dict.fromkeys(
        (".env", "kiln.toml", "token.txt", "cosign.key", "passwords.txt", "a.toml"), "secret"
    )
    images.add("mine", text, {"a.txt": "-r b.txt", "b.txt": "six", **secrets})
    members, folders = source_members(images.load("mine"), tmp_path / "scratch")
    own = ["images/mine/a.txt", "images/mine/b.txt", "images/mine/device.toml", "images/parent/device.toml"]
    assert list(members) == [f"source/{name}" for name in (*own, "shared.jinja")]
    assert folders == ["source/images"]


def packed(images, tmp_path):
    """The text of each member, and the device as the other site reads it."""
    members, folders = source_members(images.load("mine"), tmp_path / "scratch")
    write_folder(members, tmp_path / "there")
    device = Catalog([tmp_path / "there" / folder for folder in folders]).load("mine")
    return {name.removeprefix("source/images/"): path.read_text() for name, path in members.items()}, device


def test_a_listed_models_folder_is_packed_without_its_weights(images, tmp_path):
    files = {"big/config.json": "{}", "big/tokenizer.json": "{}", "big/model.safetensors": "weights"}
    images.add("mine", 'extends = "cpu"\nsmoke.models = ["big"]', files)
    members, device = packed(images, tmp_path)
    assert list(members) == ["mine/big/config.json", "mine/big/tokenizer.json", "mine/device.toml"]
    assert device.spec.smoke.models[0].endswith("there/source/images/mine/big")


def test_what_must_only_exist_is_packed_empty(images, tmp_path):
    images.add("parent", 'extends = "cpu"\nfiles."/old" = "old.txt"', {"old.txt": "made-up"})
    text = 'extends = "parent"\nfiles."/old" = ""\nbase = { dockerfile = "Dockerfile", context = "context" }'
    images.add("mine", text, {"Dockerfile": "FROM scratch", "context/.env": "made-up"})
    members, _ = packed(images, tmp_path)
    assert [name for name, text in members.items() if not text] == [
        "mine/context/pyproject.toml",
        "parent/old.txt",
    ]
    assert "made-up" not in str(members)


def test_checks_constraints_locks_and_links_come_along(images, tmp_path):
    checks = 'checks = [{ name = "a", prompt = "Hello", contains = "b" }]'
    text = 'extends = "cpu"\nsmoke.checks = "checks.toml"\npython.requirements = ["link.pip"]'
    files = {"checks.toml": checks, "real.pip": "-c more/limits", "more/limits": "six<2"}
    folder = images.add("mine", text, {**files, "linux-amd64.base.json": "{}"})
    (folder / "link.pip").symlink_to("real.pip")
    members, device = packed(images, tmp_path)
    assert "mine/linux-amd64.base.json" in members
    assert "six<2" in device.spec.python.constraints
    assert [check.name for check in device.spec.smoke.checks] == ["a"]


def test_logins_and_commented_secrets_are_left_out(images, tmp_path):
    text = """
        extends = "cpu"
        # env.HF_TOKEN = "made-up"
        python.packages = ["a @ https://me:made-up@host.example/a.zip", "git+ssh://git@host.example/b.git"]
        python.requirements = ["r.txt"]
    """
    lines = "--extra-index-url https://made-up@host.example/simple\ngit+https://me:made-up@host.example/c.git"
    images.add("mine", text, {"r.txt": lines})
    members, device = packed(images, tmp_path)
    assert "made-up" not in str(members)
    assert device.spec.python.packages[-3:] == [
        "a @ https://host.example/a.zip",
        "git+ssh://git@host.example/b.git",
        "git+https://host.example/c.git",
    ]
    assert device.unstripped == images.load("mine").unstripped


@pytest.mark.parametrize(
    ("setting", "files"),
    [
        ('python.packages = ["a @ https://host.example/a.zip?private_token=made-up"]', {}),
        ('python.packages = ["./app"]', {"app/pyproject.toml": "", "app/.env": "DB_PASSWORD=made-up"}),
        ('steps = [{ script = "a.sh" }]', {"a.sh": "curl https://me:made-up@host.example/a"}),
        ('base.dockerfile = "Dockerfile"', {"Dockerfile": "FROM scratch\nARG HF_TOKEN=made-up"}),
    ],
)
def test_a_secret_that_cannot_be_left_out_is_refused(images, tmp_path, setting, files):
    images.add("mine", f'extends = "cpu"\n{setting}', files)
    with pytest.raises(UsageError, match="would be stored in the archive") as raised:
        packed(images, tmp_path)
    assert "made-up" not in str(raised.value)


def test_the_tools_wheel_has_every_file_of_the_built_in_devices_unchanged(tmp_path):
    wheel = write_own_wheel(tmp_path, built_in_files(Catalog().load("cpu"), tmp_path))
    with zipfile.ZipFile(wheel) as archive:
        for name, path in source_files(paths.BUILT_IN_DEVICES).items():
            assert archive.read(f"vllm_kiln/data/images/{name}") == path.read_bytes()


def test_a_device_that_is_kept_in_the_checkout_is_packed_by_the_same_rules(images, tmp_path, monkeypatch):
    text = 'vllm.version = "0.32.0"\nbase.conda = ["python"]\npython.requirements = ["r.txt"]'
    lines = "git+https://me:made-up@host.example/c.git"
    folder = images.add("mine", text, {"r.txt": lines, ".env": "made-up", "passwords.txt": "made-up"})
    monkeypatch.setattr(paths, "BUILT_IN_DEVICES", images.path)
    files = built_in_files(Catalog().load("mine"), tmp_path / "scratch")
    assert sorted(path.name for path in files if path.parent == folder) == ["device.toml", "r.txt"]
    assert files[folder / "r.txt"].read_text() == "git+https://host.example/c.git"
