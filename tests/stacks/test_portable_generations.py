import pytest

from support.stacks import run_tests


@pytest.mark.parametrize("name", ["v0_6", "v0_11", "v0_18", "v0_23"])
@pytest.mark.large
def test_the_portable_adapter_on_real_vllm(name):
    run_tests(name, "portable", env={"KILN_PORTABLE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"})
