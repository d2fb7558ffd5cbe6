import pytest
import torch
from torch._inductor.codecache import BypassFxGraphCache, FxGraphCachePickler
from vllm.platforms.zen_cpu import ZenCpuPlatform

from vllm_kiln_plugin.runtime import arm, recheck

UNPATCHED = FxGraphCachePickler.dumps


def dumps(value):
    return FxGraphCachePickler(torch.fx.symbolic_trace(torch.nn.Identity())).dumps(value)


def circular():
    value = []
    value.append(value)
    return value


@pytest.fixture
def patch():
    made = arm("torch-pickler")
    made.undo()
    yield made
    made.undo()
    FxGraphCachePickler.dumps = UNPATCHED


def test_a_value_error_becomes_a_cache_bypass(patch):
    key = dumps([1])
    with pytest.raises(ValueError, match="cyclic"):
        dumps(circular())
    patch.apply()
    with pytest.raises(BypassFxGraphCache):
        dumps(circular())
    assert dumps([1]) == key


@pytest.mark.parametrize(("ours_first", "state"), [(True, "applied"), (False, "not-needed")])
def test_only_the_first_of_our_fix_and_vllms_applies(patch, ours_first, state):
    first, second = (patch.apply, ZenCpuPlatform._apply_pytorch_backports)[:: 1 if ours_first else -1]
    first()
    fixed = FxGraphCachePickler.dumps
    second()
    recheck()
    assert (FxGraphCachePickler.dumps, patch.state) == (fixed, state)
    with pytest.raises(BypassFxGraphCache):
        dumps(circular())
