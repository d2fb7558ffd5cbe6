"""Makes a model of the same architecture as a real one, with a few narrow layers and seeded weights.

It uses only transformers' own classes, and never a model's remote code. The job is JSON in KILN_JOB, and the
result is the last line printed.
"""

import json
import os
import sys
from importlib.metadata import entry_points
from typing import Any

MOST_PARAMETERS = 40_000_000
MOST_LAYERS = 8
HEADS = 4
# Each of these settings is lowered to its limit. The windows are short, so that the long prompts reach past them.
LIMITS = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token", "moe_k", "moe_topk"), 3),
    **dict.fromkeys(("sliding_window", "attention_chunk_size"), 32),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), HEADS),
    **dict.fromkeys(("num_nextn_predict_layers", "num_mtp_modules"), 0),
    "n_group": 4,
    "topk_group": 2,
    "q_lora_rank": 128,
}
WIDTH_ENDINGS = ("intermediate_size", "intermediate_size_mlp", "ffn_hidden_size", "ffn_dim", "n_inner")
LAYER_NUMBERS = ("mlp_only_layers", "moe_layers")
LEFT_OUT = ("quantization_config", "compression_config", "auto_map")


class NoMiniatureError(Exception):
    pass


def layer_count(settings: dict[str, Any], patterns: list[list[Any]]) -> int:
    """The first layers, up to the one with which each kind of layer has been seen."""
    kinds = list(map(str, zip(*patterns, strict=True)))
    last_new_kind = max(map(kinds.index, kinds), default=0)
    first_with_experts = settings.get("first_k_dense_replace") or 0
    return min(max(1, last_new_kind, first_with_experts) + 1, MOST_LAYERS)


def smaller_settings(settings: dict[str, Any], names: dict[str, str], vocabulary: int) -> dict[str, Any]:
    """What to change in a configuration. `names` has its own name for each usual one, where that differs.

    A head keeps its size, and the position encoding stays as it is: those choose the code that runs.
    """

    def usual(name: str) -> Any:
        return settings.get(names.get(name, name))

    layers = usual("num_hidden_layers")
    heads = usual("num_attention_heads")
    if not (isinstance(layers, int) and isinstance(heads, int) and usual("hidden_size")):
        raise NoMiniatureError("its configuration does not give its layers, heads and width in the usual way")
    lists = {key: value for key, value in settings.items() if isinstance(value, list)}
    patterns = {
        key: value
        for key, value in lists.items()
        if len(value) == layers and "layer" in key and key not in LAYER_NUMBERS
    }
    count = min(layers, layer_count(settings, list(patterns.values())))

    changes: dict[str, Any] = {key: value[:count] for key, value in patterns.items()}
    for key in lists.keys() & LAYER_NUMBERS:
        changes[key] = [number for number in lists[key] if number < count]
    for key, value in settings.items():
        if type(value) is int and key in LIMITS:
            changes[key] = min(value, LIMITS[key])
        elif type(value) is int and key.endswith(WIDTH_ENDINGS):
            changes[key] = min(value, 128)

    # A head's size is either stated, or follows from the width.
    states_head_size = settings.get("head_dim") or settings.get("kv_lora_rank")
    sizes = {
        "num_hidden_layers": count,
        "num_attention_heads": HEADS,
        "hidden_size": 256 if states_head_size else HEADS * (usual("hidden_size") // heads),
        "vocab_size": vocabulary,
    }
    if settings.get("head_dim"):
        sizes["head_dim"] = settings["head_dim"]
    shared_heads = usual("num_key_value_heads")
    if shared_heads:
        sizes["num_key_value_heads"] = HEADS if shared_heads == heads else min(shared_heads, HEADS // 2)
    changes |= {names.get(name, name): size for name, size in sizes.items()}
    # With no token that ends a text, every answer has its full length.
    return changes | {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}


def language_model(stored: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """transformers' class for the part of the model that continues a text, and that part's settings."""
    import transformers

    name = (stored.get("architectures") or ["this model"])[0]
    whole = getattr(transformers, name, None)
    if whole is None:
        raise NoMiniatureError(
            f"transformers {transformers.__version__} has no class {name} to score it with"
        )
    config = whole.config_class.from_dict(dict(stored))
    text = getattr(config, "text_config", None) or config
    if type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise NoMiniatureError(f"transformers cannot run the language model of {name} by itself")
    settings = stored if text is config else stored.get("text_config", {})
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(text)], settings | {"model_type": text.model_type}


def seed(model: Any) -> None:
    """Each layer then moves the answer as much as the others do, and no bias or norm is left at 0 or 1."""
    for weight in model.state_dict().values():
        if weight.is_floating_point() and weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        elif weight.is_floating_point():
            weight += weight.new_empty(weight.shape).normal_(std=0.1)


def make(job: dict[str, Any]) -> dict[str, Any]:
    # transformers imports any vendor backend that it finds, and that needs the driver.
    for backend in entry_points(group="torch.backends"):
        sys.modules.setdefault(backend.module.partition(".")[0], None)  # type: ignore[arg-type]
    import torch

    with open(f"{job['model']}/config.json", encoding="utf-8") as file:
        stored = {key: value for key, value in json.load(file).items() if key not in LEFT_OUT}
    model_class, settings = language_model(stored)
    settings = {key: value for key, value in settings.items() if key not in LEFT_OUT}
    config_class = model_class.config_class
    with_defaults = config_class.from_dict(json.loads(json.dumps(settings))).to_dict()
    settings |= smaller_settings(with_defaults | settings, config_class.attribute_map, job["vocabulary"])
    settings["architectures"] = [model_class.__name__]
    text = json.dumps(settings)

    config = config_class.from_dict(json.loads(text))
    with torch.device("meta"):
        parameters = model_class(config).num_parameters()
    if parameters > MOST_PARAMETERS:
        raise NoMiniatureError(f"its smallest form still has {parameters / 1e6:.0f} million parameters")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = model_class(config).float()
    seed(model)
    model.save_pretrained(job["folder"])
    # vLLM must read the keys as the model's authors wrote them, and not as this transformers would.
    with open(f"{job['folder']}/config.json", "w", encoding="utf-8") as file:
        file.write(text)
    return {
        "architecture": model_class.__name__,
        "layers": config.num_hidden_layers,
        "parameters": parameters,
    }


def main(job: dict[str, Any]) -> dict[str, Any]:
    try:
        return make(job)
    except NoMiniatureError as error:
        return {"obstacle": str(error)}
    except Exception as error:  # Each architecture has its own rules about which sizes go together.
        problem = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return {"obstacle": f"transformers does not build it in a small size ({problem})"}


if __name__ == "__main__":
    print("\n" + json.dumps(main(json.loads(os.environ["KILN_JOB"]))))
