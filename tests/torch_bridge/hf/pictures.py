"""Prompts with images for each family of tiny model, as its processor would make them."""

from tests.torch_bridge.hf.tiny import torch

IMAGE = 60
_SQUARE = {"image_size": 8, "patch_size": 4}
_QWEN = {"patch_size": 2, "temporal_patch_size": 1}
_DEEP = {**_QWEN, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 2]}
_TILES = {"vision_config": _SQUARE, "scale_factor": 1, "pad_token_id": 1}
OPTIONS = {
    "gemma3": {"vision_config": _SQUARE, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 8},
        "text_config": {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 2},
    },
    "idefics3": _TILES,
    "internvl": {"vision_config": {"image_size": [16, 16], "patch_size": [4, 4]}},
    "llava": {"vision_config": _SQUARE},
    "mistral3": {"vision_config": {"image_size": 16, "patch_size": 2}},
    "qwen2_5_vl": {"vision_config": {**_QWEN, "window_size": 8, "fullatt_block_indexes": [1]}},
    "qwen2_vl": {"vision_config": _QWEN},
    "qwen3_5": {"vision_config": {**_QWEN, "num_position_embeddings": 16}},
    "qwen3_vl": {"vision_config": _DEEP},
    "qwen3_vl_moe": {"vision_config": _DEEP},
    "smolvlm": _TILES,
}


def picture(kind, height, width):
    """The placeholders and the inputs of an image of so many patches, where sizes may differ."""
    count = height * width // 4
    if kind.startswith("qwen"):
        grid = torch.tensor([[1, height, width]])
        return count, {"pixel_values": torch.randn(height * width, 12), "image_grid_thw": grid}
    if kind == "mistral3":
        size = torch.tensor([[2 * height, 2 * width]])
        return count, {"pixel_values": torch.randn(1, 3, 12, 12), "image_sizes": size}
    if kind == "gemma4":
        places = torch.full((1, 24, 2), -1)
        places[0, : 4 * count] = torch.cartesian_prod(torch.arange(width), torch.arange(height))
        return count, {"pixel_values": torch.rand(1, 24, 12), "image_position_ids": places}
    side = 16 if kind == "internvl" else 8
    return 4, {"pixel_values": torch.randn(1, 3, side, side)}


def examples(kind):
    """Three prompts with two images, none and one. Each input has a leading axis."""
    torch.manual_seed(1)
    made = []
    for sizes in ([(4, 6), (2, 4)], [], [(4, 4)]):
        pictures = [picture(kind, *size) for size in sizes]
        ids = torch.randint(4, 39, (3,)).tolist()
        for count, _ in pictures:
            ids += [IMAGE] * count + torch.randint(4, 39, (4,)).tolist()
        example = {"input_ids": torch.tensor([ids]), **joined(kind, [x for _, x in pictures])}
        if kind.startswith(("gemma", "qwen")):
            name = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
            example[name] = (example["input_ids"] == IMAGE).long()
        made.append(example)
    return made


def joined(kind, inputs):
    """The images of several dicts, one after another."""
    inputs = [one for one in inputs if "pixel_values" in one]
    names = [name for name in (inputs or [{}])[0] if "ids" not in name or "image" in name]
    found = {name: torch.cat([_flat(one[name]) for one in inputs]) for name in names}
    if kind in ("idefics3", "smolvlm") and found:
        found["pixel_values"] = found["pixel_values"][None]
    return found


def _flat(x):
    return x[0] if x.ndim == 5 else x
