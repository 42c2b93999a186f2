"""A tiny config of any model type, with short windows and each kind of layer."""

import re

from tests.torch_bridge.hf import pictures
from tests.torch_bridge.hf.tiny import torch, transformers

VOCAB = 64
LAYERS = 4

# Each pattern matches whole names of options. The first that matches gives the value.
_SIZES = {
    r"(unpadded_|decoder_|entity_|pronunciation_|shape_)?vocab_size(_per_layer_input)?": VOCAB,
    r"(num_hidden_|num_|n_|num_decoder_|num_encoder_|decoder_|encoder_)layers?|depth": LAYERS,
    r"num_layers_per_stack|num_blocks": LAYERS,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|original_max_position_embeddings": 64,
    r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size|floor_scale": 5,
    r"log_scaling_n_floor|local_attention(_window_len)?|attention_window|keep_window_size": 4,
    r"(mamba_)?chunk_size|index_topk|indexer_budget|rel_extent": 4,
    r".*num_(key_value|kv|key)_heads|num_query_groups": 2,
    r"(.*_)?(num|n)_(.*_)?heads?|(.*coder_)?attention_heads": 4,
    r"qk_(nope|rope)_head_dim|rotary_dim": 4,
    r".*head_dim|.*d_head|d_kv|kv_channels|dim_head|attention_head_size|query_pre_attn_scalar": 8,
    r"(pooler_|true_|out_)?hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|lru_width": 32,
    r"(input_|output_)?embedding_(size|dim)|word_embed_proj_dim|prediction_head_size": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|hidden_dim": 24,
    r".*_(low)?rank|.*d_state|.*state_size|hidden_size_per_layer_input|router_hidden_size": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|o_groups": 1,
    r"num_kv_shared_layers": 0,
    r"ngram_vocab_size_base|ple_embed_dim": 64,
}
_MLA = {"num_key_value_heads": 4, "head_dim": 4}
_MAMBA = {"mamba_n_heads": 8}
_LINEAR = ["linear_attention", "full_attention"] * 2
_CONVOLVING = ["conv", "full_attention"] * 2
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
# What the patterns cannot know: sizes that must agree, and layers that the default leaves out.
OPTIONS = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1, 3]},
    "granitemoehybrid": {**_MAMBA, "layer_types": _LINEAR},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": _CONVOLVING},
    "lfm2_moe": {"layer_types": _CONVOLVING},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "qwen3_vl_text": {"rope_parameters": _MROPE},
    "qwen3_vl_moe_text": {"rope_parameters": _MROPE},
    **{kind: {"head_dim": 8} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{kind: {"global_head_dim": 16} for kind in ("gemma4_text", "gemma4_unified_text")},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"initializer_range": 0.5},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": VOCAB, "pad_token_id": 1},
    "esmc": {"num_key_value_heads": 4},
    "nemotron": {"num_key_value_heads": 2},
    "t5": {"decoder_start_token_id": 0},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}


def config(kind, **options):
    options = pictures.OPTIONS.get(kind, {}) | options
    if kind == "gemma4":
        options["vision_config"] = _shrunk(
            transformers.Gemma4VisionConfig(), options["vision_config"]
        )
    return _shrunk(transformers.AutoConfig.for_model(kind), options)


def _shrunk(default, options):
    values = {name: vars(default).get(name) for name in default.to_dict()}
    depth = getattr(default, "num_hidden_layers", None)
    small = {}
    for name, value in values.items():
        size = next((x for pattern, x in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = _shrunk(value, dict(options.pop(name, {})))
        elif type(value) is int and size is not None and value > 0:
            small[name] = size
        elif isinstance(value, list | tuple) and len(value) == depth:
            kinds = [x for at, x in enumerate(value) if x not in value[:at]]
            small[name] = [size] * LAYERS if size else (kinds * LAYERS)[:LAYERS]
        elif name == "pad_token_id":
            small[name] = 1
        elif re.fullmatch(r".*_token_(id|index)", name) and value is not None:
            small[name] = pictures.IMAGE if name.startswith("image") else VOCAB - 1
        elif "drop" in name and isinstance(value, float):
            small[name] = 0.0
    if "qk_rope_head_dim" in small:
        small |= {name: value for name, value in _MLA.items() if name in small}
    # An option that follows from others cannot be given.
    small = {
        k: x for k, x in small.items() if not isinstance(getattr(type(default), k, 0), property)
    }
    return type(default)(**small | OPTIONS.get(default.model_type, {}) | options)


def model(kind, head="CausalLM", **options):
    """In eval mode. Its weights are large and none is zero, so that a wrong mask shows."""
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    with torch.device("meta"):
        size = auto.from_config(config(kind, **options)).num_parameters()
    if size > 30e6:
        raise MemoryError(f"it still has {size} parameters")
    torch.manual_seed(0)
    made = auto.from_config(config(kind, **options)).float().eval()
    # Before transformers 5.21, such a model gets sdpa, which leaves the cap out.
    if getattr(made.config, "attn_logit_softcapping", None):
        made.set_attn_implementation("eager")
    with torch.no_grad():
        for weight in made.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.12)
    return made
