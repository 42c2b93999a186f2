"""Tiny random models, padded batches, and the reference: each sequence run alone."""

import pytest
from packaging.version import Version

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch_bridge.hf._model.packable import packable  # noqa: E402

DECODERS = (
    "cohere", "gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral",
    "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "starcoder2",
)  # fmt: skip
ENCODERS = (
    "bert", "camembert", "distilbert", "electra", "modernbert", "nomic_bert", "roberta",
    "xlm-roberta",
)  # fmt: skip
WITH_IMAGES = ("idefics3", "llava", "smolvlm")

IS_OLDER = Version(transformers.__version__) < Version("5.27")
"""Whether this transformers is older than the one that the list of types comes from."""
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 40
PAD = 1
IMAGE = 39
PATCHES = 4
LENGTHS = (7, 1, 12, 7, 4)

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "pad_token_id": PAD,
    "bos_token_id": 2,
    "eos_token_id": 3,
    "num_labels": 3,
    # Weights this large make attention sharp, so that a wrong mask or position shows.
    "initializer_range": 0.3,
}
_MIXED = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 3}
_OPTIONS = {
    "distilbert": {"hidden_dim": 24},
    "electra": {"embedding_size": 8},
    "gemma3_text": {**_MIXED, "final_logit_softcapping": 2.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.7},
    "mistral": {"sliding_window": 3},
    "mixtral": _EXPERTS,
    "modernbert": {"local_attention": 4, "cls_token_id": 2, "sep_token_id": 3},
    "phi3": {"sliding_window": 5},
    "qwen2": {**_MIXED, "use_sliding_window": True},
    "qwen3_moe": {**_EXPERTS, "moe_intermediate_size": 8},
    "starcoder2": {"sliding_window": 4},
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def config(kind, **options):
    if kind in WITH_IMAGES:
        merge = {} if kind == "llava" else {"scale_factor": 1, "pad_token_id": PAD}
        options = {"text_config": config("llama"), **merge, **options}
        return transformers.AutoConfig.for_model(
            kind, vision_config=dict(_VISION), image_token_id=IMAGE, **options
        )
    grouped = kind in DECODERS and kind not in ("gpt2", "gpt_neox")
    heads = {"num_key_value_heads": 2, "head_dim": 4} if grouped else {}
    made = transformers.AutoConfig.for_model(
        kind, **{**_SIZES, **heads, **_OPTIONS.get(kind, {}), **options}
    )
    for name, value in vars(made).items():
        if "drop" in name and isinstance(value, float) and name not in options:
            setattr(made, name, 0.0)
    return made


def model(kind, head="", attention=None, **options):
    """`head` is what follows AutoModelFor, such as "CausalLM". The model is in eval mode."""
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    made = auto.from_config(config(kind, **options), attn_implementation=attention)
    return made.to(DEVICE).eval()


def batch(side="right", lengths=LENGTHS, seed=0):
    """Ids and a mask. Padding holds ordinary ids, so that reading it shows."""
    generator = torch.Generator().manual_seed(seed)
    width = max(lengths) + 1
    ids = torch.randint(4, IMAGE, (len(lengths), width), generator=generator)
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    if side == "left":
        mask = mask.flip(1)
    elif side == "holes":
        mask = torch.stack([row[torch.randperm(width, generator=generator)] for row in mask])
    return ids.to(DEVICE), mask.to(DEVICE)


def image_batch(kind, side):
    """Ids, a mask, the batch's pixels, and each row's own: one image, none, and two."""
    ids, mask = batch(side, (7, 3, 12))
    for row, columns in ((0, [1, 2, 3, 4]), (2, [1, 2, 3, 4, 6, 7, 8, 9])):
        ids[row, mask[row].nonzero()[columns, 0]] = IMAGE
    images = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    if kind == "llava":
        return ids, mask, images, [images[:1], None, images[1:]]
    pixels = images.new_zeros(3, 2, 3, 8, 8)
    pixels[0, 0] = images[0]
    pixels[2] = images[1:]
    return ids, mask, pixels, [pixels[:1, :1], None, pixels[2:]]


def alone(model, mask, **inputs):
    """The output for each row that has tokens. An input is a grid, or a list with one a row."""
    outputs = []
    for row, real in enumerate(mask.bool()):
        if real.any():
            own = {
                name: value[row] if isinstance(value, list) else value[row, real][None]
                for name, value in inputs.items()
            }
            outputs.append(model(**own))
    return outputs


def joined(outputs, name):
    """An output with a value for each token, over all sequences."""
    return torch.cat([output[name][0] for output in outputs])


def next_token_loss(outputs, labels, mask):
    rows = [row[real] for row, real in zip(labels, mask.bool(), strict=True) if real.any()]
    logits = torch.cat([output.logits[0, :-1] for output in outputs])
    return torch.nn.functional.cross_entropy(logits, torch.cat([row[1:] for row in rows]))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def assert_same_training(model, loss, expected):
    assert_close(loss, expected)
    got = gradients(model, loss)
    assert any(gradient.abs().max() > 1e-2 for gradient in got.values())
    assert_close(got, gradients(model, expected))


def watch(model):
    """The shape of the states that the first layer of the text gets in each call, from now on."""
    shapes = []
    layer = packable(model).layers[0].module
    layer.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape[:2])))
    return shapes
