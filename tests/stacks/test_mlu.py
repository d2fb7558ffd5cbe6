from support.stacks import run_tests


def test_mlu_engine_arguments_on_real_vllm():
    run_tests("v0_6", "mlu")
