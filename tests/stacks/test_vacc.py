from support.stacks import run_tests


def test_vacc_bootstrap_on_real_vllm():
    run_tests("v0_11", "vacc")
