"""Faults that a bad patch may bring. In an image this is `sitecustomize`, and FAULT_FILE names the one in force."""

import dataclasses
from pathlib import Path

FAULT_FILE = Path("/tmp/fault")
# In code that only the server runs, so that the reference sees them too.
OWN_FAULTS = (
    "attention-scale",
    "rotary-base",
    "norm-epsilon-small",
    "norm-epsilon-large",
    "cache-block",
    "top-k",
)
# In transformers, which the reference shares with the server. Only a witness from outside can see them.
SHARED_FAULTS = ("rotary-sign", "reversed-prompt", "lost-spaces")


def fault():
    return FAULT_FILE.read_text().strip() if FAULT_FILE.exists() else ""


def spoil_attention(module):
    attend = module.paged_attention

    def paged_attention(*given):
        scale = given[-1].scale * (1.02 if fault() == "attention-scale" else 1)
        return attend(*given[:-1], dataclasses.replace(given[-1], scale=scale))

    module.paged_attention = paged_attention


def spoil_block_tables(module):
    start = module.Batch.__init__

    def init(batch, query_starts, key_counts, causal, block_table):
        if fault() == "cache-block":
            block_table = block_table.clone()
            block_table[:, 1] = block_table[:, 0]
        start(batch, query_starts, key_counts, causal, block_table)

    module.Batch.__init__ = init


def spoil_layers(torch):
    """vLLM runs the smoke model's Llama through transformers, whose rotary layer has `inv_freq`."""

    def before_the_model(model, _):
        if hasattr(model, "inv_freq") and model not in rotations:
            rotations[model] = model.inv_freq
        if model not in rotations or fault() == before_the_model.applied:
            return
        before_the_model.applied = now = fault()
        for layer, epsilon in norms.items():
            layer.variance_epsilon = epsilon * {"norm-epsilon-small": 0.1, "norm-epsilon-large": 100}.get(
                now, 1
            )
        for layer, frequencies in rotations.items():
            powers = torch.arange(len(frequencies)) / len(frequencies)
            layer.inv_freq = frequencies * (1.1 if now == "rotary-base" else 1) ** -powers

    def note(_parent, _name, layer):
        if hasattr(layer, "variance_epsilon"):
            norms.setdefault(layer, layer.variance_epsilon)

    norms, rotations, before_the_model.applied = {}, {}, ""
    torch.nn.modules.module.register_module_module_registration_hook(note)
    torch.nn.modules.module.register_module_forward_pre_hook(before_the_model)


def spoil_sampling(module):
    make = module.SamplingParams.from_optional

    def from_optional(**given):
        return make(**given | ({"top_k": 0} if fault() == "top-k" else {}))

    module.SamplingParams.from_optional = staticmethod(from_optional)


def spoil_rotation(module):
    rotate = module.rotate_half

    def rotate_half(x):
        if fault() != "rotary-sign":
            return rotate(x)
        first, second = x.chunk(2, dim=-1)
        return module.torch.cat((second, first), dim=-1)

    module.rotate_half = rotate_half


def spoil_tokenizer(module):
    encode = module.TokenizersBackend._encode_plus

    def spoiled(text):
        if not isinstance(text, str):
            return [spoiled(each) for each in text]
        return {"reversed-prompt": text[::-1], "lost-spaces": text.replace(" ", "")}.get(fault(), text)

    def _encode_plus(tokenizer, text, *given, **named):
        return encode(tokenizer, spoiled(text), *given, **named)

    module.TokenizersBackend._encode_plus = _encode_plus


if __name__ == "sitecustomize":
    from vllm_kiln_plugin.import_hooks import when_imported

    when_imported("vllm_kiln_plugin.portable.attention", spoil_attention)
    when_imported("vllm_kiln_plugin.portable.batch", spoil_block_tables)
    when_imported("vllm.model_executor.layers.layernorm", lambda module: spoil_layers(module.torch))
    when_imported("vllm.sampling_params", spoil_sampling)
    when_imported("transformers.models.llama.modeling_llama", spoil_rotation)
    when_imported("transformers.tokenization_utils_tokenizers", spoil_tokenizer)
