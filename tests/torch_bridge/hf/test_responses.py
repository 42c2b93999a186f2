import pytest

from tests.torch_bridge.hf import tiny
from tests.torch_bridge.hf.tiny import DECODERS, WITH_IMAGES, assert_close, torch
from torch_bridge.hf import response_log_probs


def responses(mask):
    """Two turns in each row that is long enough, with a tool's token between them."""
    rank = mask.cumsum(1)
    return mask * ((rank > 2) & (rank != 6))


def expected_scores(alone, ids, mask, chosen, temperature=1.0):
    logits = tiny.joined(alone, "logits").roll(1, 0)[chosen[mask == 1] == 1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(ids[chosen == 1]), distribution.entropy()


@pytest.mark.parametrize("kind", DECODERS)
def test_scores_and_gradients_equal_each_sequence_alone(kind):
    model = tiny.model(kind, "CausalLM")
    ids, mask = tiny.batch("left", (7, 1, 0, 12, 4))
    chosen = responses(mask)
    got = response_log_probs(model, ids, mask, chosen, temperature=0.7, entropy=True, chunk_size=4)
    expected = expected_scores(tiny.alone(model, mask, input_ids=ids), ids, mask, chosen, 0.7)
    assert_close([grid[chosen == 1] for grid in got], list(expected))
    assert not any(grid[chosen == 0].any() for grid in got)
    loss = (got.log_probs + 0.3 * got.entropy).sum() / 4
    tiny.assert_same_training(model, loss, (expected[0] + 0.3 * expected[1]).sum() / 4)


@pytest.mark.parametrize("kind", WITH_IMAGES)
def test_prompts_with_images(kind):
    model = tiny.model(kind, "ImageTextToText")
    ids, mask, pixels, own_pixels = tiny.image_batch(kind, "right")
    chosen = responses(mask) * (ids != tiny.IMAGE)
    with torch.no_grad():
        got = response_log_probs(model, ids, mask, chosen, pixel_values=pixels)
    alone = tiny.alone(model, mask, input_ids=ids, pixel_values=own_pixels)
    assert_close(got.log_probs[chosen == 1], expected_scores(alone, ids, mask, chosen)[0])
    assert got.entropy is None


@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("positions", [None, "by row", "for all"])
def test_a_budget_of_tokens_changes_no_number(share_prefixes, positions):
    model = tiny.model("llama", "CausalLM")
    ids, mask = tiny.batch("right", (9, 7, 0, 12, 8, 10))
    ids[:, :5] = ids[[0, 1, 0, 1, 0, 1], :5]
    inputs = {"entropy": True, "share_prefixes": share_prefixes}
    if positions:
        rows = len(ids) if positions == "by row" else 1
        inputs["position_ids"] = (
            torch.arange(13).to(ids) * (1 + torch.arange(rows).to(ids) % 2)[:, None]
        )
    expected = response_log_probs(model, ids, mask, responses(mask), **inputs)
    shapes = tiny.watch(model)
    got = response_log_probs(model, ids, mask, responses(mask), max_tokens=19, **inputs)
    assert len(shapes) == (2 if share_prefixes else 3)
    assert max(tokens for _, tokens in shapes) <= 19
    assert_close(got, expected)
    tiny.assert_same_training(model, sum(got).sum() / 8, sum(expected).sum() / 8)


def test_a_row_over_the_budget_stops_before_any_work():
    model = tiny.model("llama", "CausalLM")
    shapes = tiny.watch(model)
    ids, mask = tiny.batch("left", (3, 9, 4))
    with pytest.raises(ValueError, match="row 1 has 9 tokens, but max_tokens is 8"):
        response_log_probs(model, ids, mask, responses(mask), max_tokens=8)
    assert shapes == []


def test_a_budget_takes_no_images():
    ids, mask, pixels, _ = tiny.image_batch("llava", "right")
    model = tiny.model("llava", "ImageTextToText")
    with pytest.raises(ValueError, match="which rows pixel_values belongs to"):
        response_log_probs(model, ids, mask, 0 * mask, pixel_values=pixels, max_tokens=99)


def test_a_budget_that_dropout_breaks_gives_a_warning():
    model = tiny.model("gpt2", "CausalLM", embd_pdrop=0.5).train()
    ids, mask = (x.expand(2, -1) for x in tiny.batch("right", (6,)))
    with pytest.warns(UserWarning, match="ran more than max_tokens"):
        response_log_probs(model, ids, mask, responses(mask), max_tokens=6, share_prefixes=True)


def test_logits_exist_for_one_chunk_of_response_tokens_at_a_time():
    model = tiny.model("llama", "CausalLM")
    ids, mask = tiny.batch()
    rows = []
    saved = []
    model.lm_head.register_forward_hook(lambda _, args, out: rows.append(out.numel() // tiny.VOCAB))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        response_log_probs(model, ids, mask, responses(mask), entropy=True, chunk_size=8)
    assert int(responses(mask).sum()) == 19
    assert rows == [7, 6, 6, 1]
    assert not [x for x in saved if x.shape[-1:] == (tiny.VOCAB,) and x.shape[0] in (6, 7, 19)]


def test_no_response_gives_zeros_that_backpropagate():
    model = tiny.model("llama", "CausalLM")
    ids, mask = tiny.batch()
    log_probs = response_log_probs(model, ids, mask, 0 * mask).log_probs
    assert log_probs.shape == ids.shape and not log_probs.any()
    assert not tiny.gradients(model, log_probs.sum())["lm_head.weight"].any()


def test_a_banned_token_leaves_entropy_and_gradients_finite():
    model = tiny.model("phi", "CausalLM")
    model.lm_head.bias.data[0] = -torch.inf
    ids, mask = tiny.batch()
    entropy = response_log_probs(model, ids, mask, responses(mask), entropy=True).entropy
    assert entropy.isfinite().all()
    assert all(x.isfinite().all() for x in tiny.gradients(model, 50 * entropy.sum()).values())


def test_bfloat16_model_gives_float32():
    model = tiny.model("llama", "CausalLM", initializer_range=0.1)
    ids, mask = tiny.batch()
    expected = response_log_probs(model, ids, mask, responses(mask)).log_probs
    got = response_log_probs(model.bfloat16(), ids, mask, responses(mask)).log_probs
    torch.testing.assert_close(got, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mask: {"response_mask": mask}, "first token of row 0"),
        (lambda mask: {"response_mask": 1 - mask}, "34 grid positions that are padding"),
        (lambda mask: {"response_mask": mask[:, 1:]}, r"has shape \(5, 12\)"),
        (lambda mask: {"response_mask": responses(mask) / 2}, "other than 0 and 1"),
        (lambda mask: {"temperature": 0}, "temperature must be above 0"),
        (lambda mask: {"chunk_size": 0}, "chunk_size must be at least 1"),
        (lambda mask: {"max_tokens": 0}, "max_tokens must be at least 1"),
        (lambda mask: {"labels": mask}, "labels has no use"),
        (lambda mask: {"model": tiny.model("llama")}, "predicts the next token"),
    ],
)
def test_bad_inputs(change, message):
    ids, mask = tiny.batch()
    inputs = {"model": tiny.model("llama", "CausalLM"), "response_mask": responses(mask)}
    with pytest.raises(ValueError, match=message):
        response_log_probs(input_ids=ids, attention_mask=mask, **{**inputs, **change(mask)})
