"""Whole models in portable mode, on real vLLM. Each is compared with transformers."""

import json
import os
import subprocess

import pytest

from support.stacks import run_tests, stack

PORTABLE = {
    "KILN_PORTABLE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.mark.large
def test_every_kind_of_model_on_the_cpu_devices_vllm():
    run_tests("cpu", "models", env=PORTABLE | {"HF_HUB_OFFLINE": "0"})


@pytest.mark.large
@pytest.mark.parametrize("file", ["test_seeded_experts.py", "test_lora_adapters.py"])
@pytest.mark.parametrize("name", ["v0_11", "v0_23"])
def test_experts_mla_and_lora_on_older_vllm(name, file):
    run_tests(name, f"models/{file}", env=PORTABLE)


@pytest.mark.large
def test_a_refused_model_gets_one_plain_message_that_names_a_device(tmp_path):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float16",
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    serve = [stack("cpu").prefix / "bin/vllm", "serve", tmp_path, "--skip-tokenizer-init"]
    result = subprocess.run(
        [*serve, "--host=127.0.0.1", "--port=0"],
        env=os.environ | PORTABLE | {"HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert result.returncode == 69, result.stdout
    assert "Traceback" not in result.stdout
    assert result.stdout.splitlines()[-2:] == [
        "vllm-kiln: The portable CPU kernels do not support:",
        "- awq quantisation. Use the model's unquantised weights, "
        "or the cpu-native device on a CPU with AVX-512.",
    ]
