import pytest

from support.site import locker
from vllm_kiln._util.paths import STAND_INS
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.schema import VllmTree
from vllm_kiln.devices.variants import as_rehearsal, with_vllm_source
from vllm_kiln.planning.plan import plan_image

AMD64 = parse_platform("amd64")


@pytest.mark.parametrize(
    ("typed", "keys"),
    [
        ("https://host.example/vllm-1.tar.gz", {"url": "https://host.example/vllm-1.tar.gz"}),
        ("https://host.example/vllm.git", {"git": "https://host.example/vllm.git"}),
        ("git+https://host.example/vllm@fix/abort", {"git": "https://host.example/vllm", "ref": "fix/abort"}),
        ("git+ssh://git@host.example/vllm", {"git": "ssh://git@host.example/vllm"}),
        ("git+ssh://git@host.example/vllm@v1", {"git": "ssh://git@host.example/vllm", "ref": "v1"}),
    ],
)
def test_vllm_source_is_read_as_pip_would(typed, keys):
    assert with_vllm_source(Catalog().load("cpu"), typed).spec.vllm.tree == VllmTree(**keys)


def test_bad_vllm_source_is_explained(kiln, images, tmp_path):
    for source, expected in (
        (tmp_path / "gone", "does not exist"),
        (tmp_path, "contains no requirements/common.txt"),
    ):
        outcome = kiln("--device", "cpu", "--dry-run", "--vllm-source", source)
        assert outcome.code == 2
        assert expected in outcome.err
    images.add("mine", 'extends = "cpu"\nvllm.source = { pth = "." }')
    assert "vllm.source.pth: unknown key. Did you mean 'path'?" in kiln("list", "--images", images).err


@pytest.mark.parametrize("name", ["mlu370", "vacc"])
def test_rehearsal_installs_the_same_things_as_the_real_image(name):
    def steps(device):
        lines = plan_image(device, AMD64).dockerfile.splitlines()
        return [line for line in lines if line.startswith(("RUN", "COPY", "ENTRYPOINT", "USER"))]

    real = Catalog().load(name)
    rehearsal = as_rehearsal(real, Catalog())
    assert steps(rehearsal) == steps(real)
    assert rehearsal.stand_in.spec.vllm.version == real.spec.vllm.version
    assert rehearsal.repository == f"vllm-kiln/{name}-rehearsal"


def test_own_device_is_rehearsed_with_its_additions_on_the_other_recipe(images):
    images.add("mine", 'extends = "ascend910b"\npython.packages = ["orjson"]')
    spec = as_rehearsal(images.load("mine"), Catalog([images.path])).spec
    assert spec.vllm.source == "sdist"
    assert spec.python.packages[-1] == "orjson"


def test_device_with_no_stand_in_cannot_be_rehearsed(kiln):
    outcome = kiln("--device", "cpu", "--rehearse", "--dry-run")
    assert outcome.code == 2
    assert "has no rehearsal" in outcome.err


@pytest.mark.parametrize("file", sorted(STAND_INS.glob("*/device.toml")), ids=lambda file: file.parent.name)
def test_stand_ins_lock_is_fresh(file):
    assert locker(Catalog([STAND_INS]).load(file.parent.name)).state().is_fresh
