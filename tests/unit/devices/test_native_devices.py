import pytest

from support.mirror import wheel
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.variants import with_vllm_source
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence.records import LayerSize, describe_layers
from vllm_kiln.planning.plan import plan_image
from vllm_kiln.proving.verdicts import ProcessReport, judge_operators

AMD64 = parse_platform("amd64")


def layers(device):
    return {layer.name: layer for layer in plan_image(device, AMD64).layers}


def test_kernels_lie_beneath_the_packages_so_zen_shares_them(images):
    native = layers(images.load("cpu-native"))
    zen = layers(images.load("zen"))
    assert list(zen)[:4] == ["base", "system", "kernels", "dependencies"]
    assert [native[name] == zen[name] for name in ("base", "system", "kernels")] == [True] * 3


def test_a_wheel_brings_its_own_kernels(images, tmp_path):
    name, content = wheel("vllm", "0.32.0+cpu")
    (tmp_path / name).write_bytes(content)
    assert "kernels" not in layers(with_vllm_source(images.load("cpu-native"), str(tmp_path / name)))


def test_a_host_without_the_least_compiled_set_is_refused_before_start(kiln, images, host):
    images.add("wide", 'extends = "cpu-native"\nkernels.instruction_sets = ["amx", "avx512"]')
    outcome = kiln("serve", "--images", images, "--device=wide", "--model=org/name")
    assert outcome.code == 3
    assert "needs avx512f; Old Xeon has avx, avx2" in outcome.err
    assert "AuthenticAMD, avx512f" in kiln("serve", "--device=zen", "--model=org/name").err


def test_kernels_need_a_base_that_can_compile(images):
    images.add("bare", 'extends = "cpu"\nkernels.instruction_sets = ["avx2"]')
    with pytest.raises(UsageError, match="cpu-native"):
        images.load("bare")


@pytest.mark.parametrize(
    ("use", "status"),
    [
        ({"calls": 30, "source": "torch_bindings.cpp"}, "passed"),
        ({"calls": 0, "source": "torch_bindings.cpp"}, "failed"),
        ({"calls": 30, "source": "registry.py"}, "failed"),
        (None, "failed"),
    ],
)
def test_only_a_compiled_kernel_that_ran_counts(use, status):
    worker = ProcessReport(pid=1, roles=["worker"], operators={"_C::attend": use} if use else {})
    assert judge_operators([worker], ["_C::attend"]).status == status
    assert judge_operators([], ["_C::attend"]).status == "failed"


def test_every_built_in_device_has_a_budget_that_its_children_do_not_inherit(images):
    images.add("child", 'extends = "cpu"')
    assert [name for name in Catalog().names() if not images.load(name).spec.size_budget] == []
    assert not images.load("child").spec.size_budget


def test_only_a_noticeable_growth_is_shown():
    layers = [
        LayerSize(name="base", size=10**9, growth=9),
        LayerSize(name="vllm", size=77_500_000, growth=-2_500_000),
    ]
    assert describe_layers(layers) == "base 1000 MB, vllm 78 MB (-2.5 MB)"
