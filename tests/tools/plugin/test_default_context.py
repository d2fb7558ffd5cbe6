"""The patch as an image installs it, with each device's own variables. tests/stacks runs it on real vLLM."""

import pytest

from support.patch_site import PatchSite
from vllm_kiln.devices.catalog import Catalog

MODEL_CONFIG = """
class ModelConfig:
    def __init__(self, own, asked=None, target=None):
        self.own, self.spec_target_max_model_len = own, target
        self.max_model_len = self.get_and_verify_max_len(asked)

    def get_and_verify_max_len(self, max_model_len):
        if (max_model_len or 0) > self.own:
            raise ValueError("longer than the model's own")
        return max_model_len or self.own
"""


def lengths(folder, device, *calls, **variables):
    device = Catalog().load(device)
    site = PatchSite(folder)
    (patch,) = (entry for entry in device.runtime_patches if "max_model_len" in entry)
    site.write(
        {
            "vllm/__init__.py": "",
            "vllm/config/model.py": MODEL_CONFIG,
            "vllm-1.dist-info/METADATA": f"Name: vllm\nVersion: {device.spec.vllm.version}",
        }
    )
    assert site.install(patch).returncode == 0
    lines = [f"print(ModelConfig({call}).max_model_len)" for call in calls]
    script = "\n".join(["from vllm.config.model import ModelConfig", *lines])
    return site.run(script, **device.spec.env | variables)


@pytest.mark.parametrize(("device", "limit"), [("ascend310p", "16384"), ("vacc", "32768")])
def test_only_a_long_context_that_nobody_asked_for_is_limited(tmp_path, device, limit):
    result = lengths(tmp_path, device, "131072", "512", "131072, asked=65536", "131072, target=65536")
    assert result.stdout.split() == [limit, "512", "65536", "131072"]
    (warning,) = result.stderr.splitlines()
    assert f"from 131072 to {limit} tokens. Set --max-model-len" in warning


def test_an_empty_variable_turns_it_off(tmp_path):
    assert lengths(tmp_path, "vacc", "131072", KILN_DEFAULT_MAX_MODEL_LEN="").stdout == "131072\n"


@pytest.mark.parametrize("text", ["32k", "0"])
def test_a_bad_variable_is_named(tmp_path, text):
    result = lengths(tmp_path, "vacc", "131072", KILN_DEFAULT_MAX_MODEL_LEN=text)
    assert f"KILN_DEFAULT_MAX_MODEL_LEN is '{text}'. Set it to a number" in result.stderr
    assert result.returncode != 0
    assert result.stdout == ""
