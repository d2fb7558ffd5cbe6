import pytest

from unit.patching.made_up_releases import DEVICE, diff
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.values import patch_id
from vllm_kiln.upgrading.dropping import without_patches

FILES = {"fix.patch": diff(), "kept.patch": diff()}


@pytest.mark.parametrize(
    ("in_parent", "in_child"),
    [
        (["kept.patch"], "patches = ['fix.patch']"),
        (["fix.patch", "kept.patch"], ""),
        (["fix.patch", "kept.patch"], "patches = ['fix.patch']"),
        (["fix.patch", "kept.patch"], "patches = ['fix.patch']\nremove_patches = ['fix']"),
    ],
)
def test_the_written_file_means_the_device_that_was_tested(images, in_parent, in_child):
    images.add("parent", f"{DEVICE}vllm.patches = {in_parent}", FILES)
    file = images.add("child", f'extends = "parent"\n[vllm]\n{in_child}\n', FILES) / "device.toml"
    tested, content = without_patches(Catalog([images.path]).one("child"), file.read_bytes(), ["fix"])
    file.write_bytes(content)
    assert list(map(patch_id, tested.spec.vllm.patches)) == ["kept"]
    assert Catalog([images.path]).one("child").spec.vllm.patches == tested.spec.vllm.patches
