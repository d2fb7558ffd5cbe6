import runpy

import pytest

from support.large_models import CONFIGS
from vllm_kiln._util import paths

SCRIPT = runpy.run_path(str(paths.IN_IMAGE_SCRIPTS / "make_miniature.py"))


def smaller(name, **changes):
    settings = CONFIGS[name] | changes
    return settings | SCRIPT["smaller_settings"](settings, {}, 512)


def head_size(settings):
    return (
        settings.get("qk_nope_head_dim")
        or settings.get("head_dim")
        or (settings["hidden_size"] / settings["num_attention_heads"])
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_a_head_keeps_its_size(name):
    assert head_size(smaller(name)) == head_size(CONFIGS[name])


def test_a_layer_with_experts_follows_the_dense_ones():
    assert smaller("deepseek-v3")["num_hidden_layers"] == 4


def test_each_kind_of_layer_is_kept():
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    assert smaller("gpt-oss-120b", layer_types=kinds * 6)["layer_types"] == kinds


def test_the_router_still_has_a_choice_within_its_groups():
    small = smaller("deepseek-v3")
    in_chosen_groups = small["n_routed_experts"] // small["n_group"] * small["topk_group"]
    assert small["num_experts_per_tok"] < in_chosen_groups < small["n_routed_experts"]


def test_an_unusual_configuration_has_no_miniature():
    with pytest.raises(SCRIPT["NoMiniatureError"]):
        smaller("phi-4", num_attention_heads=[4, 8])
