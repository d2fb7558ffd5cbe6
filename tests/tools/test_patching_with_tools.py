"""The patch commands, where they meet the real uv, rattler and git."""

import shutil
import subprocess

import pytest

from support.mirror import wheel
from unit.patching.made_up_releases import (
    CORE,
    DEVICE,
    checker,
    diff,
    exporter,
    hook,
    publish_releases,
    release,
    write,
)
from vllm_kiln._util.files import source_files


@pytest.fixture
def mirror(site_mirror):
    publish_releases(site_mirror)
    return site_mirror


@pytest.fixture
def check(kiln, images, mirror):
    return checker(kiln, images)


@pytest.fixture
def export(kiln, images, mirror, tmp_path):
    return exporter(kiln, images, tmp_path)


@pytest.mark.parametrize(
    ("package", "more", "code"),
    [
        ("vendor_kit", "", 4),
        ("other_name", 'python.packages = ["bundle"]', 0),
        ("nowhere", 'python.packages = ["bundle"]', 4),
        ("nowhere", 'steps = [{ script = "device.toml" }]', 0),
    ],
)
@pytest.mark.usefixtures("conda_solved_once")
def test_a_package_that_the_image_will_not_hold_fails(check, kiln, images, mirror, package, more, code):
    mirror.publish_conda("python", "3.12.0")
    mirror.publish_conda("micromamba", "2.0.0")
    mirror.publish(wheel("uv", "0.13.0"))
    mirror.publish(wheel("bundle", "1", ["vendor-kit==1.0", "part"]))
    mirror.publish(wheel("part", "1", files={"other_name/core.py": CORE}))
    images.add("d", DEVICE)
    assert kiln("lock", "--images", images, "--device", "d").code == 0
    patches = {"fix.patch": diff(package, "<1.1"), "hook.py": hook(package, versions={package: "<1.1"})}
    outcome = check(patches, more=more)
    assert outcome.code == code
    assert [f"the package {package} is not there" in found["detail"] for found in outcome.found] == [
        code == 4
    ] * 2


def test_git_can_apply_the_export(export, tmp_path):
    export({"vllm/old.py": "a = 2", "vllm/empty.py": None, "vllm/new.py": "", "vllm/a b.json": "[]\n"})
    released = write(tmp_path / "released", release(CORE))
    subprocess.run([shutil.which("git"), "apply", export.file], cwd=released, check=True)
    made = {name: path.read_bytes() for name, path in source_files(released).items()}
    wanted = {name: path.read_bytes() for name, path in source_files(export.tree).items()}
    assert made == wanted
