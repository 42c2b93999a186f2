import pytest

from tests.torch_bridge.hf import tiny
from tests.torch_bridge.hf.tiny import (
    DECODERS,
    ENCODERS,
    WITH_IMAGES,
    assert_close,
    torch,
    transformers,
)
from torch_bridge.hf import packed_forward

SIDES = ["right", "left", "holes"]


def having(head):
    known = getattr(transformers, f"AutoModelFor{head}")._model_mapping._model_mapping
    return [kind for kind in DECODERS + ENCODERS if kind in known]


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", DECODERS)
def test_language_model_equals_each_sequence_alone(kind, side):
    model = tiny.model(kind, "CausalLM")
    ids, mask = tiny.batch(side)
    labels = ids.masked_fill(ids % 5 == 0, -100)
    output = packed_forward(model, ids, mask, labels=labels)
    alone = tiny.alone(model, mask, input_ids=ids)
    assert type(output) is type(alone[0])
    assert output.logits.shape == (*ids.shape, tiny.VOCAB)
    assert_close(output.logits[mask == 1], tiny.joined(alone, "logits"))
    assert not output.logits[mask == 0].any()
    tiny.assert_same_training(model, output.loss, tiny.next_token_loss(alone, labels, mask))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", DECODERS + ENCODERS)
def test_base_model_equals_each_sequence_alone(kind, attention):
    model = tiny.model(kind, attention=attention)
    ids, mask = tiny.batch("left")
    output = packed_forward(model, ids, mask, output_hidden_states=True)
    alone = tiny.alone(model, mask, input_ids=ids, output_hidden_states=[True] * len(ids))
    assert_close(output.last_hidden_state[mask == 1], tiny.joined(alone, "last_hidden_state"))
    assert len(output.hidden_states) == 3
    for depth, layer in enumerate(output.hidden_states):
        assert_close(layer[mask == 1], torch.cat([one.hidden_states[depth][0] for one in alone]))
    if "pooler_output" in alone[0]:
        assert_close(output.pooler_output, torch.cat([one.pooler_output for one in alone]))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("kind", "head"),
    [(kind, head) for head in ("MaskedLM", "TokenClassification") for kind in having(head)],
)
def test_head_on_each_token(kind, head, side):
    model = tiny.model(kind, head)
    ids, mask = tiny.batch(side)
    labels = (ids % 3).masked_fill(ids % 5 == 0, -100)
    output = packed_forward(model, ids, mask, labels=labels)
    logits = tiny.joined(tiny.alone(model, mask, input_ids=ids), "logits")
    assert_close(output.logits[mask == 1], logits)
    expected = torch.nn.functional.cross_entropy(logits, labels[mask == 1])
    tiny.assert_same_training(model, output.loss, expected)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {}) for kind in having("SequenceClassification")]
    + [("modernbert", {"classifier_pooling": "mean"})],
)
def test_head_on_each_sequence(kind, options, side):
    model = tiny.model(kind, "SequenceClassification", **options)
    ids, mask = tiny.batch(side)
    labels = ids[:, 0] % 3
    output = packed_forward(model, ids, mask, labels=labels, output_hidden_states=True)
    logits = torch.cat([one.logits for one in tiny.alone(model, mask, input_ids=ids)])
    assert_close(output.logits, logits)
    assert output.hidden_states[-1].shape[:2] == ids.shape
    assert output.hidden_states[-1][mask == 0].abs().max() < 1e-8
    tiny.assert_same_training(model, output.loss, torch.nn.functional.cross_entropy(logits, labels))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", WITH_IMAGES)
def test_model_with_images(kind, side):
    model = tiny.model(kind, "ImageTextToText")
    ids, mask, pixels, own_pixels = tiny.image_batch(kind, side)
    labels = ids.masked_fill(ids == tiny.IMAGE, -100)
    output = packed_forward(model, ids, mask, pixel_values=pixels, labels=labels)
    alone = tiny.alone(model, mask, input_ids=ids, pixel_values=own_pixels)
    assert_close(output.logits[mask == 1], tiny.joined(alone, "logits"))
    tiny.assert_same_training(model, output.loss, tiny.next_token_loss(alone, labels, mask))
    hidden = packed_forward(model.model, ids, mask, pixel_values=pixels).last_hidden_state
    assert_close(model.lm_head(hidden), output.logits)


@pytest.mark.parametrize("kind", [kind for kind in having("CausalLM") if kind in ENCODERS])
def test_encoder_configured_as_decoder(kind):
    model = tiny.model(kind, "CausalLM", is_decoder=True)
    ids, mask = tiny.batch("left")
    loss = packed_forward(model, ids, mask, labels=ids).loss
    expected = tiny.next_token_loss(tiny.alone(model, mask, input_ids=ids), ids, mask)
    tiny.assert_same_training(model, loss, expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"is_causal": False}),
        ("qwen3", {"is_causal": False}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("gpt2", {"reorder_and_upcast_attn": True, "scale_attn_weights": False}),
        ("mistral", {"sliding_window": 1}),
        ("mistral", {"is_causal": False}),
        ("gpt2", {"add_cross_attention": True}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("smollm3", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 3}),
    ],
)
def test_config_options(kind, options):
    model = tiny.model(kind, **options)
    ids, mask = tiny.batch()
    expected = tiny.joined(tiny.alone(model, mask, input_ids=ids), "last_hidden_state")
    assert_close(packed_forward(model, ids, mask).last_hidden_state[mask == 1], expected)


@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2"])
@pytest.mark.parametrize("given", ["token_type_ids", "position_ids", "inputs_embeds", "pad token"])
def test_other_inputs_for_each_token(kind, given):
    model = tiny.model(kind)
    ids, mask = tiny.batch("left")
    inputs = {
        "token_type_ids": {"input_ids": ids, "token_type_ids": ids % 2},
        "position_ids": {"input_ids": ids, "position_ids": mask.cumsum(1) + 3},
        "inputs_embeds": {"inputs_embeds": model.get_input_embeddings()(ids)},
        "pad token": {"input_ids": ids.masked_fill(ids % 3 == 0, tiny.PAD)},
    }[given]
    output = packed_forward(model, **{"input_ids": None, **inputs}, attention_mask=mask)
    expected = tiny.joined(tiny.alone(model, mask, **inputs), "last_hidden_state")
    assert_close(output.last_hidden_state[mask == 1], expected)


def test_one_row_of_positions_serves_every_row():
    model = tiny.model("gpt2")
    ids, mask = tiny.batch("left")
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    got = packed_forward(model, ids, mask, position_ids=positions).last_hidden_state
    expected = model(ids, attention_mask=mask, position_ids=positions).last_hidden_state
    assert_close(got[mask == 1], expected[mask == 1])


def test_pooled_head_with_token_types_and_embeddings():
    model = tiny.model("bert", "SequenceClassification")
    ids, mask = tiny.batch("left")
    inputs = {"inputs_embeds": model.get_input_embeddings()(ids), "token_type_ids": ids % 2}
    expected = torch.cat([one.logits for one in tiny.alone(model, mask, **inputs)])
    assert_close(packed_forward(model, None, mask, **inputs).logits, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_gradients_flow_through_the_padded_logits(dtype):
    model = tiny.model("llama", "CausalLM", vocab_size=4096, initializer_range=0.1).to(dtype)
    ids, mask = tiny.batch("left")
    logits = packed_forward(model, ids, mask).logits
    expected = tiny.joined(tiny.alone(model, mask, input_ids=ids), "logits")
    assert logits.dtype == dtype
    with torch.no_grad():
        assert torch.equal(packed_forward(model, ids, mask).logits, logits)
    if dtype != torch.bfloat16:
        losses = [x.square().sum() / 1000 for x in (logits.div_(2), expected / 2)]
        tiny.assert_same_training(model, *losses)


def test_loss_options():
    model = tiny.model("llama", "CausalLM")
    ids, mask = tiny.batch()
    labels = ids.masked_fill(mask == 0, -100)
    for options in (
        {"num_items_in_batch": 50},
        {"shift_labels": labels.flip(0).where(mask == 1, -100)},
    ):
        expected = model(ids, attention_mask=mask, labels=labels, **options).loss
        assert_close(packed_forward(model, ids, mask, labels=labels, **options).loss, expected)


def test_sparse_prediction_keeps_its_flat_logits():
    model = tiny.model("modernbert", "MaskedLM", sparse_prediction=True)
    ids, mask = tiny.batch()
    labels = ids.masked_fill((mask == 0) | (ids % 2 == 0), -100)
    expected = model(ids, attention_mask=mask, labels=labels)
    assert_close(packed_forward(model, ids, mask, labels=labels).to_tuple(), expected.to_tuple())


def test_tuple_output():
    model = tiny.model("bert")
    ids, mask = tiny.batch()
    hidden, pooled = packed_forward(model, ids, mask, return_dict=False)
    assert hidden.shape[:2] == ids.shape
    assert_close(pooled, model(ids, attention_mask=mask).pooler_output)


@pytest.mark.parametrize(
    ("kind", "head", "name", "options"),
    [
        ("bert", "", "pooler_output", {}),
        ("llama", "SequenceClassification", "logits", {}),
        ("modernbert", "SequenceClassification", "logits", {"classifier_pooling": "mean"}),
    ],
)
def test_empty_rows_give_zeros(kind, head, name, options):
    model = tiny.model(kind, head, **options)
    ids, mask = tiny.batch("left", (0, 3, 0, 5, 0))
    got = packed_forward(model, ids, mask)[name]
    expected = torch.cat([one[name] for one in tiny.alone(model, mask, input_ids=ids)])
    assert not got[::2].any()
    tiny.assert_same_training(model, got.square().sum(), expected.square().sum())


def test_empty_rows_add_nothing_to_a_language_model_loss():
    model = tiny.model("llama", "CausalLM")
    ids, mask = tiny.batch("right", (0, 3, 0, 5, 0))
    expected = tiny.next_token_loss(tiny.alone(model, mask, input_ids=ids), ids, mask)
    tiny.assert_same_training(model, packed_forward(model, ids, mask, labels=ids).loss, expected)


def test_only_real_tokens_reach_the_layers_and_inputs_are_kept():
    model = tiny.model("llama", "CausalLM")
    ids, mask = tiny.batch("left")
    before = (ids.clone(), mask.clone())
    seen = []
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: seen.append(out.shape))
    packed_forward(model, ids, mask, labels=ids)
    assert seen == [(1, sum(tiny.LENGTHS), 16)]
    assert_close((ids, mask), before)
