"""An extra that the user asks for is in the image, or the lock is refused. Real uv, against a mirror on loopback."""

import json

import pytest

from support.debian_mirror import pin_the_os
from support.mirror import project, tarball, vllm_tree, wheel
from support.site import locker, this_site
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.lock_file import read_lock
from vllm_kiln.locking.requirements_of_files import requirements_in

DEVICE = 'base.conda = ["python", "pytorch"]\nvllm.version = "1.0"\npython.protected = ["torch"]\n'
VLLM = "Provides-Extra: flashinfer\nProvides-Extra: audio\nRequires-Dist: small; extra == 'audio'\n"
NEEDS = ['small; extra == "socks"', 'small; extra == "fast_io"', 'absent; os_name == "nt" and extra == "win"']
TYPO = "client 1.0 has no extra 'sokcs' that adds a package. Did you mean 'socks'? Its extras are: fast-io, socks, win."


@pytest.fixture
def lock(kiln, images, site_mirror, conda_solved_once):
    site_mirror.publish_conda("python", "3.12.0")
    site_mirror.publish_conda("micromamba", "2.0.0")
    site_mirror.publish_conda("pytorch", "2.13.0", holds="torch")
    files = {f"vllm/{name}": text for name, text in {**vllm_tree(), "PKG-INFO": VLLM}.items()}
    site_mirror.publish(("vllm-1.0.tar.gz", tarball(files, "gz")))
    site_mirror.publish(wheel("uv", "0.13.0"))
    site_mirror.publish(wheel("small", "1.0"))
    site_mirror.publish(wheel("client", "1.0", NEEDS))
    site_mirror.publish(wheel("careless", "1.0", ["client[sokcs]"]))
    site_mirror.publish(wheel("torch", "2.13.0", ['small; extra == "opt"']))

    def run(keys, files=None, command="lock"):
        images.add("d", DEVICE + keys, files)
        return kiln(*command.split(), "--images", images, "--device=d", "--platform=amd64")

    return run


def packages(*entries):
    return f"python.packages = {json.dumps(entries)}"


def own_project(name, requires):
    return {f"own/{path}": text for path, text in project(name, requires).items()}


def locked(images):
    return {file.name for file in read_lock(images.path / "d/linux-amd64.lock").python}


@pytest.mark.parametrize(
    ("keys", "files"),
    [
        (packages("client[sokcs]"), {}),
        ('python.requirements = ["r.txt"]', {"r.txt": "client[socks,sokcs]>=1"}),
        ('steps = [{ package = "client[sokcs]" }]', {}),
        ('vllm.build_packages = ["client[sokcs]"]', {}),
        (packages("./own[sokcs]"), own_project("client", NEEDS)),
        (packages("./own"), own_project("ours", ["client[sokcs]"])),
        (packages("./client-1.0-py3-none-any.whl[sokcs]"), dict([wheel("client", "1.0", NEEDS)])),
    ],
    ids=["package", "file", "step", "build tool", "project", "project's requirement", "wheel"],
)
def test_a_mistyped_extra_is_refused_with_those_that_exist(lock, images, keys, files):
    outcome = lock(keys, files)
    assert outcome.code == 2
    assert TYPO in outcome.err
    assert not list(images.path.glob("d/*.lock"))


@pytest.mark.parametrize("command", ["lock", "--dry-run"])
def test_an_empty_extra_of_vllm_is_refused(lock, command):
    outcome = lock(packages("vllm[flashinfer]"), command=command)
    assert outcome.code == 2
    assert "vllm 1.0 has no extra 'flashinfer' that adds a package. Its extras are: audio." in outcome.err


@pytest.mark.parametrize("entry", ["client[Fast.IO]", "vllm[audio]"])
def test_a_real_extra_is_locked(lock, images, entry):
    assert lock(packages(entry)).code == 0
    assert "small" in locked(images)


@pytest.mark.parametrize("entry", ["careless", "client[win]", "client[sokcs]; sys_platform == 'win32'"])
def test_a_dependencys_typo_and_another_platforms_extra_stop_nothing(lock, entry):
    assert lock(packages("client", entry)).code == 0


@pytest.mark.parametrize(
    ("keys", "files", "said"),
    [
        (packages("torch[opt]"), {}, "torch 2.13.0 is the base's own build"),
        ('steps = [{ package = "client[socks]", no_deps = true }]', {}, "no_deps installs none"),
        (packages("./own"), own_project("ours", ["vllm[audio]"]), 'Add "vllm[audio]" to python.packages'),
    ],
    ids=["protected", "no_deps", "vllm in a project"],
)
def test_a_real_extra_that_cannot_be_followed_is_refused(lock, keys, files, said):
    outcome = lock(keys, files)
    assert outcome.code == 2
    assert said in outcome.err


def test_what_an_extra_asks_for_by_address_is_not_left_out(lock):
    needs = ['small; extra == "gpu"', 'kit @ https://team.example/kit.zip ; extra == "gpu"']
    files = own_project("ours", [*needs, 'ours[gpu]; extra == "all"'])
    assert lock(packages("./own"), files).code == 0
    outcome = lock(packages("./own[all]"))
    assert outcome.code == 2
    assert "ours asks for kit by its URL" in outcome.err


def test_a_lock_that_was_written_with_the_typo_is_refused_too(lock, images, tmp_path):
    lock(packages("client[socks]"))
    file = images.path / "d/linux-amd64.lock"
    pin_the_os(file)
    file.write_text(file.read_text().replace("[socks]", "[sokcs]"))
    for command in ("lock", "lock --check", "--dry-run --locked", f"render --out={tmp_path}"):
        outcome = lock(packages("client[sokcs]"), command=command)
        assert outcome.code == 2, command
        assert TYPO in outcome.err
    with pytest.raises(UsageError, match="no extra 'sokcs'"):
        locker(images.load("d")).current(locked=True)


def test_the_extras_of_an_old_source_release_are_read(tmp_path):
    files = {
        "old-1/PKG-INFO": "Name: old\n",
        "old-1/src/old.egg-info/requires.txt": "six\n\n[socks]\nsmall\n",
    }
    (tmp_path / "old-1.tar.gz").write_bytes(tarball(files, "gz"))
    store = Packages(this_site())
    file = LockedFile(
        name="old", version="1", file="old-1.tar.gz", sha256=store.add(tmp_path / "old-1.tar.gz")
    )
    assert requirements_in(file, store) == ["six", 'small; extra == "socks"']
