"""After `enable_packing`, any call gives the untouched model's numbers, or an error."""

import copy
import gc
import inspect
import warnings

import pytest
from accelerate import Accelerator
from accelerate.big_modeling import _attach_context_parallel_hooks
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.state import AcceleratorState
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from jaxpack.data import PackedBatches
from tests.torch_bridge.hf import shrink, tiny
from tests.torch_bridge.hf.test_attention import state
from tests.torch_bridge.hf.test_enable import PACKED, assert_trains_alike, inputs, pair
from tests.torch_bridge.hf.tiny import assert_close, torch, transformers
from torch_bridge import hf

pytestmark = pytest.mark.filterwarnings("ignore:This call runs padded")
SIDES = ["right", "left", "holes"]


def assert_ran(model, reason=None):
    """Every call so far was packed, or else every call was padded for this reason."""
    counts = hf.stats(model)
    if reason is None:
        assert counts.packed and not counts.padded, counts
    else:
        assert not counts.packed and [reason in x for x in counts.padded] == [True], counts


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "gemma3_text"])
def test_positions_and_windows_count_the_callers_columns(kind, attention, side):
    padded, packed, _ = pair(kind, attention=attention)
    ids, mask = tiny.batch(side)
    real = mask == 1
    labels = ids.masked_fill(~(real & real.roll(1, 1)), -100)
    assert_trains_alike(
        padded, packed, {"input_ids": ids, "attention_mask": mask, "labels": labels}
    )
    for more in ({}, {"use_cache": True}, {"use_cache": False}):
        expected = padded(ids, attention_mask=mask, **more).logits
        assert_close(packed(ids, attention_mask=mask, **more).logits[real], expected[real])
    assert_ran(packed)


def test_rope_that_depends_on_the_batch_is_the_batchs():
    rope = {"rope_type": "dynamic", "factor": 2.0}
    padded, packed, _ = pair(rope_parameters=rope, max_position_embeddings=8)
    assert_trains_alike(padded, packed, inputs())
    assert_ran(packed)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "lfm2", "deepseek_v3"])
def test_a_decoding_loop_gets_its_cache_from_a_packed_call(kind):
    def decoded(model):
        ids, mask = tiny.batch("left")
        output = model(ids, attention_mask=mask)
        for _ in range(3):
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            ids = output.logits[:, -1:].argmax(2)
            output = model(ids, attention_mask=mask, past_key_values=output.past_key_values)
        return output.logits

    model = shrink.model(kind).to(tiny.DEVICE)
    expected = decoded(model)
    assert_close(decoded(hf.enable_packing(model)), expected)
    assert hf.stats(model).packed == 1


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("kind", "head"), [("gpt2", "CausalLM"), ("bert", "MaskedLM"), ("bert", "TokenClassification")]
)
def test_labels_on_padding_give_the_stock_loss(kind, head, side):
    padded, packed, _ = pair(kind, head)
    ids, mask = tiny.batch(side)
    assert_trains_alike(
        padded, packed, {"input_ids": ids, "attention_mask": mask, "labels": ids % 3}
    )
    assert_ran(packed, "predicted from padding")


@pytest.mark.parametrize(("side", "reason"), [("left", "predicted from padding"), ("right", None)])
def test_a_label_counts_by_the_token_that_predicts_it(side, reason):
    padded, packed, _ = pair()
    ids, mask = tiny.batch(side)
    # On the right this marks a label on padding, and on the left one on a real token.
    labels = ids.masked_fill((mask.roll(1, 1) if side == "right" else mask) == 0, -100)
    assert_trains_alike(
        padded, packed, {"input_ids": ids, "attention_mask": mask, "labels": labels}
    )
    assert_ran(packed, reason)


@pytest.mark.parametrize("whole", [True, False], ids=["model", "base_model"])
@pytest.mark.parametrize(
    ("kind", "head", "side", "pads", "reason"),
    [
        ("bert", "SequenceClassification", "right", False, None),
        ("bert", "SequenceClassification", "left", True, "pools is padding"),
        ("roberta", "SequenceClassification", "left", True, "pools is padding"),
        ("llama", "SequenceClassification", "right", True, None),
        ("llama", "SequenceClassification", "left", False, None),
        ("llama", "SequenceClassification", "right", False, "pools is padding"),
        ("bert", "MultipleChoice", "right", True, None),
        ("distilbert", "MultipleChoice", "left", True, "pools is padding"),
        ("bert", "QuestionAnswering", "right", True, "softmax over the padding"),
        ("llama", "CausalLM", "right", True, "predicted from padding"),
    ],
)
def test_a_head_that_may_read_the_padding(kind, head, side, pads, reason, whole):
    padded, packed = (tiny.model(kind, head, num_labels=2) for _ in range(2))
    hf.enable_packing(packed if whole else packed.base_model)
    ids, mask = tiny.batch(side, (7, 2, 12, 4))
    ids = ids.masked_fill(mask == 0, tiny.PAD) if pads else ids
    targets = {"labels": ids if head == "CausalLM" else ids.sum(1) % 2}
    if head == "MultipleChoice":
        ids = ids.view(2, 2, -1)
        mask = mask.view(2, 2, -1)
        targets = {"labels": ids.new_tensor([1, 0])}
    if head == "QuestionAnswering":
        targets = {"start_positions": 0 * ids[:, 0], "end_positions": 0 * ids[:, 0] + 1}
    assert_trains_alike(padded, packed, {"input_ids": ids, "attention_mask": mask, **targets})
    # A backbone does not see the labels that its head was given.
    has_unseen_labels = not whole and head in ("QuestionAnswering", "CausalLM")
    assert_ran(packed, "Call hf.enable_packing on that model" if has_unseen_labels else reason)


@pytest.mark.parametrize("way", ["enable_packing", "packed_forward"])
@torch.no_grad()
def test_answers_are_found_packed_and_never_in_the_padding(way):
    model = tiny.model("bert", "QuestionAnswering", num_labels=2)
    ids, mask = tiny.batch()
    expected = model(ids, mask)
    shapes = tiny.watch(model)
    if way == "enable_packing":
        got = hf.enable_packing(model)(ids, mask)
    else:
        got = hf.packed_forward(model, ids, mask)
    for name in ("start_logits", "end_logits"):
        assert_close(got[name][mask == 1], expected[name][mask == 1])
        assert not got[name].softmax(1)[mask == 0].any()
    assert shapes == [PACKED]


class Averaging(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = transformers.BertModel(config)

    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids, attention_mask).last_hidden_state.mean(1)


def test_a_backbone_inside_a_model_of_the_users_own_runs_padded():
    model = Averaging(tiny.config("bert")).to(tiny.DEVICE).eval()
    expected = model(*tiny.batch())
    hf.enable_packing(model.bert)
    assert_close(model(*tiny.batch()), expected)
    assert_ran(model, "called by Averaging")


class Weighted(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        weights = kwargs.pop("supervision_weights", None)
        output = super().forward(input_ids, attention_mask, **kwargs)
        output.logits = output.logits * (1 if weights is None else weights[..., None])
        return output


@pytest.mark.parametrize("is_checked", [True, False])
def test_an_argument_is_not_taken_for_an_image_by_its_name(is_checked):
    model = Weighted(tiny.config("llama")).to(tiny.DEVICE).eval()
    ids, mask = tiny.batch("left")
    weights = {"supervision_weights": torch.rand(ids.shape).to(tiny.DEVICE)}
    expected = model(ids, mask, **weights).logits[mask == 1]
    hf.check_packed(model, ids, mask, **weights if is_checked else {})
    with pytest.raises(ValueError, match="supervision_weights"):
        hf.packed_forward(model, ids, mask, **weights)
    assert_close(hf.enable_packing(model)(ids, mask, **weights).logits[mask == 1], expected)
    assert_ran(model, None if is_checked else "supervision_weights is not an input")


def test_the_check_compares_with_the_untouched_model():
    class Summing(transformers.LlamaModel):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.last_hidden_state = output.last_hidden_state.flip(1).cumsum(1).flip(1)
            return output

    model = Summing(tiny.config("llama")).to(tiny.DEVICE)
    with pytest.raises(ValueError, match="differ past the tolerance"):
        hf.check_packed(model, *tiny.batch())


def test_a_model_that_passed_only_with_padding_on_the_right_packs_only_that():
    model = tiny.model("llama", "CausalLM")
    model.config.model_type = "of_next_month"
    model.model.norm.register_forward_hook(lambda _, args, out: out.cumsum(1))
    ids, mask = tiny.batch("left")
    expected = model(ids, mask).logits[mask == 1]
    hf.check_packed(model, *tiny.batch())
    assert_close(hf.enable_packing(model)(ids, mask).logits[mask == 1], expected)
    assert_ran(model, "only with the padding on the right")


def steer(module, args, output):
    return output + 1


def steer_in_place(module, args, output):
    output[:, -1] += 1


@pytest.mark.parametrize("part", ["model.layers.0.mlp", "model.norm", "lm_head"])
@pytest.mark.parametrize("hook", [steer, steer_in_place])
def test_a_hook_that_changes_packed_states_must_pass_the_check(hook, part):
    padded, packed, _ = pair()
    batch = inputs("left")
    for model in (padded, packed):
        model.get_submodule(part).register_forward_hook(hook)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), pytest.raises(ValueError, match=r"A hook on .* changes tensors"):
            packed(**batch)
    # On the grid, the last column of this batch holds only real tokens.
    if hook is steer_in_place and part != "model.norm":
        with pytest.raises(ValueError, match="differ past the tolerance"):
            hf.check_packed(packed, **batch)
    else:
        hf.check_packed(packed, **batch)
        assert_trains_alike(padded, packed, batch)


def test_a_hook_on_every_module_is_held_to_that_too():
    _, packed, _ = pair()

    def summed(module, args, output):
        return output.cumsum(1) if type(module).__name__ == "LlamaMLP" else None

    hook = torch.nn.modules.module.register_module_forward_hook(summed)
    with hook, pytest.raises(ValueError, match="A hook on LlamaMLP changes tensors"):
        packed(**inputs())


class Wrapped(torch.nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner = inner
        self.change = change

    def forward(self, x):
        return self.change(self.inner(x))


def with_a_module_that_mixes(model):
    layer = model.model.layers[0]
    layer.mlp = Wrapped(layer.mlp, lambda x: x.cumsum(1))


def with_a_patched_forward(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: type(mlp).forward(mlp, x).cumsum(1)


def with_a_norm_that_reads_the_padding(model):
    model.model.norm = Wrapped(model.model.norm, lambda x: x - x.mean(1, keepdim=True))


def with_a_loss_for_each_row(model):
    model.loss_function = lambda logits, **_: logits.mean((1, 2)).square().sum()


def with_a_backward_hook(model):
    model.model.layers[0].mlp.register_full_backward_pre_hook(
        lambda _, grads: (grads[0] / (1 + grads[0].norm(dim=(1, 2), keepdim=True)),)
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_a_module_that_mixes, "Wrapped.forward, which may mix tokens"),
        (with_a_patched_forward, "<lambda>, which may mix tokens"),
        (with_a_norm_that_reads_the_padding, "Wrapped.forward, which may mix tokens"),
        (with_a_loss_for_each_row, "<lambda>, which may mix tokens"),
        (with_a_backward_hook, "a backward hook"),
    ],
)
def test_code_of_the_users_own_runs_padded(change, reason):
    padded, packed, _ = pair()
    for model in (padded, packed):
        change(model)
    assert_trains_alike(padded, packed, inputs())
    assert_ran(packed, reason)
    if change is not with_a_backward_hook:
        with pytest.raises(ValueError, match="differ past the tolerance"):
            hf.check_packed(packed, **inputs())


def test_a_module_of_the_users_own_is_packed_once_it_has_passed():
    padded, packed, _ = pair()
    for layer in (padded.model.layers[0], packed.model.layers[0]):
        layer.mlp = Wrapped(layer.mlp, torch.tanh)
    hf.check_packed(packed, **inputs())
    assert_trains_alike(padded, packed, inputs())
    assert_ran(packed)


def test_another_of_transformers_losses_keeps_the_output_layer_on_the_grid():
    padded, packed, _ = pair()
    padded.loss_type = packed.loss_type = "ForMaskedLM"
    assert_trains_alike(padded, packed, inputs())
    assert_ran(packed)


def test_loss_only_keeps_the_logits_where_no_loss_is_computed():
    _, packed, _ = pair(packing={"loss_only": True})
    batch = inputs()
    assert packed.train()(shift_labels=batch.pop("labels"), **batch).logits is not None


def test_a_copy_of_a_model_under_mixed_precision_runs_its_own_weights():
    model = hf.enable_packing(tiny.model("llama", "CausalLM").cpu())
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        twin = copy.deepcopy(Accelerator(mixed_precision="bf16", cpu=True).prepare(model))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    twin.lm_head.weight.data.zero_()
    batch = {name: x.cpu() for name, x in inputs().items()}
    assert model(**batch).logits.any() and not twin(**batch).logits.any()
    assert hf.stats(twin).packed == hf.stats(model).packed == 1


def test_a_mask_that_is_lost_on_its_way_to_attention_is_an_error():
    _, packed, _ = pair()
    layer = packed.model.layers[0]
    layer.self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="LlamaAttention did not get its layer's mask"):
        packed(**inputs())


def sharp(module, query, *args, **kwargs):
    return sdpa_attention_forward(module, 3 * query, *args, **kwargs)


def under_a_new_name(model, monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sharp", sharp)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "sharp", sdpa_mask)
    model.set_attn_implementation("sharp")


def like_ulysses(model, monkeypatch):
    """DeepSpeed writes its function over the one that the model names."""
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", sharp)


def with_eager_attention_patched(model, monkeypatch):
    model.set_attn_implementation("eager")
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "eager_attention_forward", sharp)


def with_another_mask(model, monkeypatch):
    def unmasked(**arguments):
        return sdpa_mask(**arguments | {"attention_mask": None})

    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, "sdpa", unmasked)


def like_torchs_context_parallelism(model, monkeypatch):
    stock = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: 2 * stock(*a, **k)
    )


def with_accelerates_hooks(model, monkeypatch):
    _attach_context_parallel_hooks(model)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (under_a_new_name, "attention function 'sharp' is not"),
        (like_ulysses, "attention function 'sdpa' is not"),
        (with_eager_attention_patched, "attention function 'eager' is not"),
        (with_another_mask, "mask function 'sdpa' is not"),
        (like_torchs_context_parallelism, "context parallelism"),
        (with_accelerates_hooks, "context parallelism"),
    ],
)
def test_attention_that_other_code_has_replaced_is_never_bypassed(change, reason, monkeypatch):
    padded, packed, _ = pair()
    for model in (padded, packed):
        change(model, monkeypatch)
    assert_trains_alike(padded, packed, inputs("left"))
    assert_ran(packed, reason)
    with pytest.raises(ValueError, match=reason):
        hf.packed_forward(packed, **inputs())


def test_a_batch_that_is_packed_already_is_refused():
    _, packed, _ = pair()
    batches = PackedBatches([[1, 2, 3], [4, 5]], buckets=6, rows=1, shuffle=False, order_version=2)
    batch = {name: torch.tensor(x) for name, x in batches[0].items()}
    for model in (packed, packed.model):
        with pytest.raises(ValueError, match="takes no segment_ids"):
            model(**batch)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).logits


@pytest.mark.heavy
@pytest.mark.parametrize(
    "record",
    [
        torch.jit.trace,
        lambda net, first: torch.export.export(net, first).module(),
        lambda net, first: torch.export.export(net, first, strict=True).module(),
    ],
    ids=["jit.trace", "export", "strict export"],
)
def test_a_recorded_graph_serves_another_mask(record):
    padded, packed = (Logits(tiny.model("bert", "SequenceClassification")) for _ in range(2))
    hf.enable_packing(packed.model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        graph = record(packed, tiny.batch("right", (8, 2)))
    other = tiny.batch("right", (3, 8))
    assert_close(graph(*other), padded(*other))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_packing_changes_no_class_and_leaves_no_trace(kind):
    model = shrink.model(kind).to(tiny.DEVICE).train()
    model.gradient_checkpointing_enable()
    model(**inputs()).loss.backward()
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    kinds |= {transformers.AttentionInterface, transformers.AttentionMaskInterface}

    def everything():
        classes = {kind: dict(vars(kind)) for kind in kinds}
        return classes, state(model), dict(ALL_MASK_ATTENTION_FUNCTIONS)

    before = everything()
    signature = inspect.signature(model.forward)
    hf.enable_packing(model)(**inputs()).loss.backward()
    assert inspect.signature(model.forward) == signature and everything()[0] == before[0]
    hf.disable_packing(model)
    gc.collect()
    assert everything() == before


def test_a_replica_for_data_parallel_runs_its_own_weights():
    _, packed, _ = pair()
    replica = packed._replicate_for_data_parallel()
    replica.lm_head = copy.deepcopy(packed.lm_head)
    replica.lm_head.weight.data.zero_()
    assert not replica(**inputs()).logits.any() and packed(**inputs()).logits.any()
    assert hf.stats(packed).packed == 2


def test_attention_stays_packed_under_accelerates_device_hooks():
    padded, packed, _ = pair()
    rows = []
    for module in packed.modules():
        add_hook_to_module(module, AlignDevicesHook(tiny.DEVICE))
    packed.model.layers[0].self_attn.q_proj.register_forward_pre_hook(
        lambda _, args: rows.append(args[0].shape[:2])
    )
    assert_trains_alike(padded, packed, inputs())
    assert rows == [PACKED]


def test_no_option_is_ignored_in_silence():
    with pytest.raises(ValueError, match="loss_only has no use"):
        hf.enable_packing(tiny.model("bert", "TokenClassification"), loss_only=True)
    with pytest.raises(ValueError, match="implementation has no use"):
        hf.enable_packing(shrink.model("mamba"), implementation="sdpa")
    with pytest.raises(ValueError, match="Packing is not enabled"):
        hf.stats(tiny.model("llama"))
    _, packed, _ = pair(packing={"share_prefixes": True})
    ids, mask = tiny.batch()
    with pytest.warns(UserWarning, match="shares nothing here, because the call has no input_ids"):
        packed(inputs_embeds=packed.get_input_embeddings()(ids), attention_mask=mask)


@pytest.mark.parametrize("way", ["enable_packing", "packed_forward", "response_log_probs"])
def test_the_kernel_can_be_chosen(way):
    model = tiny.model("llama", "CausalLM")
    ids, mask = tiny.batch()
    run = {
        "enable_packing": lambda **x: hf.enable_packing(model, **x)(ids, mask),
        "packed_forward": lambda **x: hf.packed_forward(model, ids, mask, **x),
        "response_log_probs": lambda **x: hf.response_log_probs(model, ids, mask, 0 * mask, **x),
    }[way]
    assert_close(run(implementation="sdpa")[0], run()[0])
    with pytest.raises(ValueError, match='implementation="npu" cannot run here'):
        run(implementation="npu")
    with pytest.raises(ValueError, match="implementation must be"):
        run(implementation="fastest")
