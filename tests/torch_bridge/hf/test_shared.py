"""`response_log_probs(share_prefixes=True)` gives each row's own scores, from fewer tokens."""

import contextlib

import peft
import pytest

from tests.torch_bridge.hf import shrink, tiny
from tests.torch_bridge.hf.test_responses import expected_scores
from tests.torch_bridge.hf.tiny import DECODERS, IMAGE, WITH_IMAGES, assert_close, torch
from torch_bridge.hf import enable_packing, response_log_probs

PROMPT = [5, 6, 7, 8, 9]
ROWS = [
    [*PROMPT, 10, 11, 12],
    [20, 21, 22],
    [*PROMPT, 13, 14, 15, 16, 17],
    [],
    [*PROMPT, 10, 11, 18, 19],
    [*PROMPT, 10, 11, 12],
    PROMPT,
]


def padded(rows):
    """Ids and a mask, with every other row padded on the left."""
    ids = torch.zeros(len(rows), 1 + max(map(len, rows)), dtype=torch.int64)
    for at, row in enumerate(rows):
        ids[at, at % 2 : at % 2 + len(row)] = torch.tensor(row)
    return ids.to(tiny.DEVICE), (ids != 0).long().to(tiny.DEVICE)


@contextlib.contextmanager
def tokens_through(module):
    seen = []
    with module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape)):
        yield seen


def assert_as_alone(model, rows, tokens, own=None, **inputs):
    ids, mask = padded(rows)
    chosen = mask * (mask.cumsum(1) > 2) * (ids != IMAGE)
    seen = tiny.watch(model)
    got = response_log_probs(model, ids, mask, chosen, entropy=True, share_prefixes=True, **inputs)
    assert seen[0] == (1, tokens)
    alone = tiny.alone(model, mask, input_ids=ids, **own or inputs)
    expected = expected_scores(alone, ids, mask, chosen)
    assert_close([grid[chosen == 1] for grid in got], list(expected))
    assert not any(grid[chosen == 0].any() for grid in got)
    weights = torch.linspace(-1, 1, int(chosen.sum()), device=ids.device)
    losses = [(x * weights).sum() for x in (got.log_probs[chosen == 1], expected[0])]
    tiny.assert_same_training(model, *losses)


@pytest.mark.parametrize("kind", DECODERS)
def test_scores_and_gradients_equal_each_sequence_alone(kind):
    assert_as_alone(tiny.model(kind, "CausalLM"), ROWS, tokens=18)


def test_with_lora_and_gradient_checkpointing():
    model = tiny.model("mistral", "CausalLM").train()
    model.gradient_checkpointing_enable()
    lora = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    assert_as_alone(peft.get_peft_model(model, lora), ROWS, tokens=18)


def test_logits_are_formed_once_for_each_distinct_scored_token():
    model = tiny.model("llama", "CausalLM")
    ids, mask = padded(ROWS)
    with tokens_through(model.lm_head) as seen:
        response_log_probs(model, ids, mask, mask * (mask.cumsum(1) > 5), share_prefixes=True)
    assert seen[0] == (1, 10, 16)


@pytest.mark.parametrize("name", ["position_ids", "token_type_ids"])
def test_equal_ids_are_shared_only_as_far_as_the_other_inputs_are_equal(name):
    values = torch.tensor([[0, 1, 2, 3, 4, 9], [9, 0, 1, 2, 7, 4]], device=tiny.DEVICE)
    assert_as_alone(tiny.model("gpt2", "CausalLM"), [PROMPT] * 2, tokens=7, **{name: values})


def image_case(kind):
    """Rows 0 and 3 have one image, and row 1 another behind the same ids. Row 4 has both."""
    one = [5, *[IMAGE] * tiny.PATCHES, 6]
    rows = [[*one, 9], [*one, 9], [5, 8, 8], [*one, 7, 7], [*one, *one, 4]]
    images = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(tiny.DEVICE)
    own = [images[:1], images[1:], images[:0], images[:1], images]
    if kind == "llava":
        return rows, torch.cat(own), [x if len(x) else None for x in own]
    pixels = torch.stack([torch.cat([x, 0 * images[len(x) :]]) for x in own])
    return rows, pixels, [x[None] if len(x) else None for x in own]


@pytest.mark.parametrize("kind", WITH_IMAGES)
def test_only_equal_images_are_shared(kind):
    model = tiny.model(kind, "ImageTextToText")
    rows, pixels, own = image_case(kind)
    assert_as_alone(model, rows, 24, {"pixel_values": own}, pixel_values=pixels)


def test_images_are_not_shared_behind_a_projector_of_zeros():
    model = tiny.model(
        "llava", "ImageTextToText", text_config=tiny.config("llama", rms_norm_eps=0.1)
    )
    rows, pixels, own = image_case("llava")
    for weight in model.model.multi_modal_projector.linear_2.parameters():
        weight.data.zero_()
    assert_as_alone(model, rows, 34, {"pixel_values": own}, pixel_values=pixels)


def test_pixels_that_need_a_gradient_each_get_their_own():
    model = tiny.model("llava", "ImageTextToText")
    rows, pixels, _ = image_case("llava")
    ids, mask = padded(rows)

    def gradient(**options):
        chosen = mask * (mask.cumsum(1) > 6) * (ids != IMAGE)
        scores = response_log_probs(model, ids, mask, chosen, pixel_values=pixels, **options)
        return torch.autograd.grad(scores.log_probs.sum(), pixels)

    pixels.requires_grad_()
    assert_close(gradient(share_prefixes=True), gradient())


@pytest.mark.parametrize("kind", ["qwen3_5_text", "llama4_text", "gpt_oss", "bloom"])
def test_layers_of_every_kind_share(kind):
    assert_as_alone(shrink.model(kind).to(tiny.DEVICE), ROWS, tokens=18)


def test_a_model_that_is_not_causal_shares_nothing_and_says_so():
    model = tiny.model("llama", "CausalLM", is_causal=False)
    with pytest.warns(UserWarning, match="shares nothing here"):
        assert_as_alone(model, ROWS, tokens=sum(map(len, ROWS)))
    with pytest.raises(ValueError, match="must be a decoder"):
        response_log_probs(tiny.model("bert", "MaskedLM"), *padded(ROWS), 0, share_prefixes=True)


@pytest.mark.parametrize("way", ["response_log_probs", "enable_packing"])
def test_a_prompt_that_dropout_keeps_from_being_shared_is_reported(way):
    model = tiny.model("gpt2", "CausalLM", embd_pdrop=0.5).train()
    ids, mask = padded([PROMPT, [20], [*PROMPT, 10]])
    with pytest.warns(UserWarning, match="may pass a micro-batch's capacity"):
        if way == "enable_packing":
            enable_packing(model, share_prefixes=True)(ids, attention_mask=mask)
        else:
            response_log_probs(model, ids, mask, mask * (ids == 9), share_prefixes=True)
