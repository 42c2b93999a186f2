"""After `enable_packing`, callers that know nothing of packing get the padded run's results."""

import copy
import pickle
import subprocess
import sys
import warnings

import peft
import pytest
from trl.trainer.utils import add_fused_lm_head

from tests.torch_bridge.hf import shrink, tiny
from tests.torch_bridge.hf.tiny import assert_close, torch
from torch_bridge import hf
from torch_bridge.hf._model.packable import packable

PACKED = (1, sum(tiny.LENGTHS))


def pair(kind="llama", head="CausalLM", packing=None, **options):
    """A model, its twin with packing enabled, and the shapes that the twin's first layer gets."""
    padded, packed = (tiny.model(kind, head, **options) for _ in range(2))
    return padded, hf.enable_packing(packed, **packing or {}), tiny.watch(packed)


def inputs(side="right", lengths=tiny.LENGTHS):
    ids, mask = tiny.batch(side, lengths)
    labels = ids.masked_fill((mask.cumsum(1) < 3) | (mask == 0), -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def assert_trains_alike(padded, packed, batch):
    losses = [model(**batch).loss for model in (packed, padded)]
    assert_close(*losses)
    assert_close(
        *(list(tiny.gradients(*x).values()) for x in zip((packed, padded), losses, strict=True))
    )


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_line_and_its_undoing(side):
    padded, packed, shapes = pair()
    assert_trains_alike(padded, packed, inputs(side))
    assert hf.disable_packing(packed) is packed
    assert torch.equal(packed(**inputs(side)).logits, padded(**inputs(side)).logits)
    assert shapes == [PACKED, (5, 13)]
    assert vars(packed).keys() == vars(padded).keys()


def test_hooks_on_the_embeddings_see_and_change_the_callers_batch():
    padded, packed, shapes = pair()
    batch = inputs("left")
    seen = []
    noise = torch.randn(5, 13, 16).to(tiny.DEVICE)
    for model in (padded, packed):
        embeddings = model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, args, out: seen.append(args[0]) or out + noise)
    assert_trains_alike(padded, packed, batch)
    assert all(torch.equal(ids, batch["input_ids"]) for ids in seen) and shapes == [PACKED]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kept", [1, 4, 99, torch.tensor([0, 5])])
def test_logits_to_keep_counts_the_callers_columns(kept, side):
    padded, packed, shapes = pair()
    ids, mask = tiny.batch(side)
    real = (mask[:, kept] if torch.is_tensor(kept) else mask[:, -kept:]) == 1
    got, expected = (x(ids, mask, logits_to_keep=kept).logits for x in (packed, padded))
    assert got.shape == expected.shape
    assert_close(got[real], expected[real])
    keeps_a_token_of_each_row = not torch.is_tensor(kept) and real.any(1).all()
    assert shapes == [PACKED if keeps_a_token_of_each_row else (5, 13)]


def test_the_backbone_packs_when_it_is_called_directly():
    padded, packed, shapes = pair()
    ids, mask = tiny.batch("left")
    for call in (packed.model, packed.model.forward):
        got = call(ids, mask, output_hidden_states=True, return_dict=False, use_cache=False)
        expected = padded.model(ids, mask, output_hidden_states=True, use_cache=False)
        states = [
            [x[mask == 1] for x in (last, *rest)] for last, rest in (got, expected.to_tuple())
        ]
        assert_close(*states)
    assert shapes == [PACKED] * 2


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_gives_the_same_tokens(use_cache, side):
    padded, packed, _ = pair()
    ids, mask = tiny.batch(side, (3, 5))
    options = {"attention_mask": mask, "max_new_tokens": 3, "use_cache": use_cache}
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if side == "left" else "ignore", "This call runs padded")
        assert torch.equal(packed.generate(ids, **options), padded.generate(ids, **options))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"cu_seq_lens_q": torch.tensor([0, 5])}, "cu_seq_lens_q is not an input"),
        ({"attention_mask": torch.ones(5, 1, 13, 13, dtype=torch.bool)}, "not a 2-D tensor"),
        ({"labels": torch.ones(5, 13, dtype=torch.int64)}, "predicted from padding"),
    ],
)
def test_a_call_that_falls_back_warns_once_and_is_counted(change, reason, training):
    padded, packed, shapes = pair()

    def call(model):
        with torch.set_grad_enabled(training):
            return model.train(training)(**inputs() | change).logits

    with pytest.warns(UserWarning, match=f"runs padded.*{reason}") as caught:
        assert torch.equal(call(packed), call(padded)) and torch.equal(call(packed), call(padded))
    assert sum("runs padded" in str(one.message) for one in caught) == 1
    assert shapes == [(5, 13)] * 2
    packed(**inputs())
    counts = hf.stats(packed)
    assert (counts.packed, list(counts.padded.values())) == (1, [2])
    assert (counts.tokens, counts.slots) == (2 * 65 + PACKED[1], 3 * 65)
    assert reason in str(counts)


def test_a_batch_with_no_padding_is_left_alone():
    padded, packed, shapes = pair()
    ids, _ = tiny.batch()
    for mask in (None, torch.ones_like(ids)):
        assert torch.equal(packed(ids, mask).logits, padded(ids, mask).logits)
    assert shapes == [(5, 13)] * 2


@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("bert", "MaskedLM")])
def test_the_output_layer_gets_real_tokens_or_only_those_with_a_label(kind, head):
    padded, packed, _ = pair(kind, head, {"loss_only": True})
    rows = []
    batch = inputs()
    packed.get_output_embeddings().register_forward_hook(lambda *x: rows.append(x[2].shape[:2]))
    assert packed(**batch).logits.shape == (5, 13, tiny.VOCAB)
    assert packed.train()(**batch).logits is None
    assert_trains_alike(padded, packed, batch)
    # A language model shifts its labels, so the last one needs a token more.
    assert rows[:2] == [PACKED, (1, 22 + (head == "CausalLM"))]


def test_copies_keep_packing_and_saved_weights_hold_no_trace(tmp_path):
    padded = tiny.model("llama", "CausalLM")
    packed = hf.enable_packing(tiny.model("llama", "CausalLM"))
    assert_close(packed.state_dict(), padded.state_dict())
    for name, model in (("packed", packed), ("padded", padded)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "padded").iterdir():
        assert file.read_bytes() == (tmp_path / "packed" / file.name).read_bytes()
    for other in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        shapes = tiny.watch(other)
        assert_trains_alike(padded, other, inputs())
        hf.disable_packing(other)
        assert shapes == [PACKED]
    packed(**inputs())
    assert hf.stats(packed).packed == 1


@pytest.mark.slow
def test_a_pickle_packs_in_a_new_process(tmp_path):
    torch.save((hf.enable_packing(tiny.model("llama", "CausalLM")), inputs()), tmp_path / "saved")
    code = (
        "import sys, torch; model, batch = torch.load(sys.argv[1], weights_only=False)\n"
        "model(**batch); from torch_bridge import hf; assert hf.stats(model).packed == 1"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "saved"], check=True)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["mistral", "lfm2"])
@pytest.mark.parametrize("lora_first", [False, True])
def test_lora_with_checkpointing(lora_first, kind, reentrant):
    def prepared(enable):
        model = shrink.model(kind).to(tiny.DEVICE)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
        )
        if lora_first:
            return enable(peft.get_peft_model(model, lora)).train()
        return peft.get_peft_model(enable(model), lora).train()

    padded = prepared(lambda model: model)
    packed = prepared(hf.enable_packing)
    shapes = tiny.watch(packed)
    assert_trains_alike(padded, packed, inputs())
    assert shapes[0] == PACKED


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_an_adapter_that_is_added_later_and_adds_tokens(kind):
    def tuned(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=2)).train()

    assert_trains_alike(*map(tuned, pair()[:2]), inputs())


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_autocast(kind):
    padded = shrink.model(kind).to(tiny.DEVICE)
    packed = hf.enable_packing(shrink.model(kind).to(tiny.DEVICE))
    with torch.autocast(tiny.DEVICE, torch.bfloat16):
        got = packed(**inputs())
        expected = padded(**inputs())
    assert got.logits.dtype == expected.logits.dtype
    assert got.loss.item() == pytest.approx(expected.loss.item(), rel=0.02)


@pytest.mark.heavy
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", ["mistral", "lfm2"])
def test_each_layer_compiles_whole_and_not_again_for_a_new_batch(kind, in_place):
    torch.compiler.reset()
    padded = shrink.model(kind).to(tiny.DEVICE)
    packed = hf.enable_packing(shrink.model(kind).to(tiny.DEVICE))
    graphs = []
    counts = []
    layers = packed.model.layers
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}
    for index, layer in enumerate(layers):
        if in_place:
            layer.compile(**options)
        else:
            layers[index] = torch.compile(layer, **options)
    for lengths in ((7, 3, 12), (9, 14, 2, 6), (8, 8, 15), (11, 5), (6, 13, 10, 2, 7)):
        assert_trains_alike(padded, packed, inputs("right", lengths) | {"use_cache": False})
        counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1]


@pytest.mark.parametrize("way", ["enable_packing", "packed_forward"])
def test_the_auxiliary_loss_of_a_router_has_its_padded_value(way):
    padded, packed = (
        tiny.model("mixtral", "CausalLM", output_router_logits=True) for _ in range(2)
    )
    ids, mask = tiny.batch("right", (2, 5))
    labels = ids.masked_fill(mask == 0, -100)
    expected = padded(ids, mask, labels=labels)
    if way == "enable_packing":
        got = hf.enable_packing(packed)(ids, mask, labels=labels)
        real = mask.flatten() == 1
        assert_close(*([x[real] for x in one.router_logits] for one in (got, expected)))
    else:
        got = hf.packed_forward(packed, ids, mask, labels=labels, output_router_logits=True)
    assert_close((got.loss, got.aux_loss), (expected.loss, expected.aux_loss))
    assert_close(tiny.gradients(packed, got.aux_loss), tiny.gradients(padded, expected.aux_loss))


@pytest.mark.parametrize("way", ["enable_packing", "packed_forward", "response_log_probs"])
@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("llama", "CausalLM"),
        ("mixtral", "CausalLM"),
        ("llava", "ImageTextToText"),
        ("bert", "SequenceClassification"),
        ("bert", "TokenClassification"),
    ],
)
def test_a_batch_with_no_token_gives_zeros_and_every_parameter_a_zero_gradient(kind, head, way):
    model = tiny.model(kind, head)
    ids, mask = tiny.batch()
    labels = ids[:, 0] % 3 if head == "SequenceClassification" else ids % 3
    if way == "response_log_probs" and kind != "bert":
        values = hf.response_log_probs(model, ids, 0 * mask, 0 * mask).log_probs
        loss = values.sum()
    else:
        run = (
            hf.enable_packing(model)
            if way == "enable_packing"
            else lambda *x, **k: hf.packed_forward(model, *x, **k)
        )
        output = run(ids, attention_mask=0 * mask, labels=labels, num_items_in_batch=0)
        values = output.logits
        loss = output.loss
    gradients = tiny.gradients(model, loss)
    assert loss == 0 and not values.any() and len(values) == len(ids)
    assert gradients.keys() == dict(model.named_parameters()).keys()
    assert not any(x.any() for x in gradients.values())


def test_prefixes_are_shared_in_a_plain_call():
    padded, packed, shapes = pair(packing={"share_prefixes": True})
    batch = inputs(lengths=(7, 9, 12))
    batch["input_ids"][:, :5] = 7
    assert_trains_alike(padded, packed, batch)
    assert shapes == [(1, 18)]


def test_the_output_layer_of_response_log_probs_runs_inside_the_wrappers():
    model = tiny.model("llama", "CausalLM")
    dtypes = []
    ids, mask = tiny.batch()
    model.forward = torch.autocast(tiny.DEVICE, torch.bfloat16)(model.forward)
    model.lm_head.register_forward_hook(lambda _, __, logits: dtypes.append(logits.dtype))
    hf.response_log_probs(model, ids, mask, mask * (mask.cumsum(1) > 1)).log_probs.sum().backward()
    assert set(dtypes) == {torch.bfloat16}


@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "mamba", "jamba", "nemotron_h"])
def test_recurrent_and_convolving_modules_run_in_groups_of_like_lengths(kind, share_prefixes):
    padded, packed = (shrink.model(kind).to(tiny.DEVICE) for _ in range(2))
    batch = inputs(lengths=(5, 60, 0, 3, 6, 58, 4))
    shapes = []
    batch["input_ids"][:, :3] = 7
    batch["use_cache"] = False
    mixer = packable(packed).layers[0].mixers[0]
    projection = next(x for x in mixer.children() if isinstance(x, torch.nn.Linear))
    projection.register_forward_hook(lambda _, args, output: shapes.append(output.shape[:2]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "share_prefixes shares nothing")
        assert_trains_alike(padded, hf.enable_packing(packed, share_prefixes=share_prefixes), batch)
    assert shapes == ([(2, 60), (4, 6)] if tiny.DEVICE == "cpu" else [(7, 61)])


@pytest.mark.heavy
def test_the_layers_of_a_compiled_model_are_compiled():
    torch.compiler.reset()
    padded, packed, _ = pair()
    targets = []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    assert_trains_alike(padded, torch.compile(packed, backend=backend), inputs())
    assert any("jaxpack.attention" in target for target in targets)


def test_a_classifier_whose_pad_id_has_no_embedding_pools_each_last_token():
    padded, packed, shapes = pair("llama", "SequenceClassification")
    padded.config.pad_token_id = packed.config.pad_token_id = -1
    ids, mask = tiny.batch("left")
    expected = padded(ids, mask).logits
    assert_close(packed(ids, mask).logits, expected)
    assert_close(hf.packed_forward(packed, ids, mask).logits, expected)
    assert shapes == [PACKED] * 2


def test_a_head_that_pools_the_last_column_of_embeddings():
    model = shrink.model("ctrl", "SequenceClassification").to(tiny.DEVICE)
    ids, mask = tiny.batch("left")
    embeds = model.get_input_embeddings()(ids)
    expected = model(inputs_embeds=embeds.clone(), attention_mask=mask).logits
    assert_close(
        hf.enable_packing(model)(inputs_embeds=embeds, attention_mask=mask).logits, expected
    )


def test_scores_from_a_head_that_stays_on_the_grid_are_in_the_callers_columns():
    padded, packed = (shrink.model("bart").to(tiny.DEVICE) for _ in range(2))
    for model in (padded, hf.enable_packing(packed)):
        add_fused_lm_head(model)
    assert_close(*(x(**inputs("left"), fused_lm_head=True).log_probs for x in (packed, padded)))


def test_a_row_that_positions_may_cut_into_sequences_is_left_alone():
    _, packed, shapes = pair(packing={"share_prefixes": True})
    ids = torch.full((2, 5), 7, device=tiny.DEVICE)
    packed(ids, torch.ones_like(ids), position_ids=ids.new_tensor([[0, 1, 2, 0, 1]]))
    assert shapes == [(2, 5)]


def test_a_peft_model_with_no_task_takes_positional_arguments():
    lora = peft.LoraConfig(target_modules=["q_proj"])
    ids, mask = tiny.batch()
    model = hf.enable_packing(peft.get_peft_model(tiny.model("llama", "CausalLM"), lora))
    shapes = tiny.watch(model)
    model(ids, mask)
    assert shapes == [PACKED]


def test_an_adapter_for_each_row_runs_padded():
    lora = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q"], init_lora_weights=False)
    model = peft.get_peft_model(shrink.model("t5", "Seq2SeqLM").to(tiny.DEVICE), lora).eval()
    ids, mask = tiny.batch()
    given = {"decoder_input_ids": ids, "adapter_names": ["default", "__base__"] * 2 + ["default"]}
    expected = model(ids, mask, **given).logits
    assert torch.equal(hf.enable_packing(model)(ids, mask, **given).logits, expected)


@pytest.mark.parametrize("lengths", [(4, 3, 2, 4), (3, 1, 2), (1, 1), (2, 3), (5,)])
@pytest.mark.parametrize(
    ("kind", "head"), [("gemma3n_text", ""), ("qwen2_5_vl", ""), ("t5", "TextEncoding")]
)
def test_sizes_that_coincide_with_other_axes(kind, head, lengths):
    model = shrink.model(kind, head).to(tiny.DEVICE)
    ids, mask = tiny.batch("left", lengths)
    expected = tiny.joined(tiny.alone(model, mask, input_ids=ids), "last_hidden_state")
    assert_close(hf.packed_forward(model, ids, mask).last_hidden_state[mask == 1], expected)
    ids = ids[:, 1:]
    mask = mask[:, 1:]
    expected = model(ids, mask).last_hidden_state[mask == 1]
    assert_close(hf.enable_packing(model)(ids, mask).last_hidden_state[mask == 1], expected)
