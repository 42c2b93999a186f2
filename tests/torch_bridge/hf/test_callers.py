"""Code of the user's own around a model runs it padded, until a gradient or a check covers it."""

import copy
import gc
import weakref

import pytest

from tests.torch_bridge.hf import shrink, tiny
from tests.torch_bridge.hf.test_enable import PACKED, inputs, pair
from tests.torch_bridge.hf.test_own_losses import assert_same_gradients
from tests.torch_bridge.hf.test_untouched import assert_ran
from tests.torch_bridge.hf.tiny import assert_close, torch, transformers
from torch_bridge import hf

pytestmark = pytest.mark.filterwarnings("ignore:This call runs padded")


def masked_mean(states, mask):
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def plain_mean(states, mask):
    return states.mean(1)


def nearly_masked_mean(states, mask):
    return masked_mean(states, mask) + 0.01 * states.mean(1)


def first_column(states, mask):
    return states[:, 0]


class Embedding:
    def embed(self, ids, mask):
        return self.head(self.pool(self.encoder(ids, mask).last_hidden_state, mask))


class Pooled(Embedding, torch.nn.Module):
    def __init__(self, encoder, pool):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = encoder
        self.pool = pool
        self.head = torch.nn.Linear(16, 2).to(tiny.DEVICE)

    def forward(self, ids, mask):
        return self.embed(ids, mask)


def by_a_closure(module):
    module.forward = lambda *batch: module.encoder(*batch).last_hidden_state.mean(1)
    return module


CALLS = {
    "forward": lambda module: module,
    "mixed-in method": lambda module: module.embed,
    "closure": by_a_closure,
    "compiled": lambda module: torch.compile(module, backend="eager"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "eval", "frozen"])
def test_without_gradients_a_module_of_the_users_own_gets_padded_calls(mode, call):
    padded, packed, _ = pair("bert", "")
    results = []
    for encoder in (padded, packed):
        module = Pooled(encoder.requires_grad_(mode != "frozen"), plain_mean).train(mode != "eval")
        with getattr(torch, mode, torch.enable_grad)():
            results.append(CALLS[call](module)(*tiny.batch()))
    assert_close(*results)
    assert_ran(packed, "called by Pooled.")


@pytest.mark.heavy
@pytest.mark.parametrize("call", ["forward", "compiled"])
def test_in_training_it_gets_packed_calls_and_the_gradient_is_the_check(call):
    padded, packed, _ = pair("bert", "")
    batch = tiny.batch()
    assert_same_gradients(
        padded, packed, lambda x: CALLS[call](Pooled(x, masked_mean))(*batch).sin().sum()
    )
    with pytest.raises(ValueError, match="The loss reads last_hidden_state on padding"):
        CALLS[call](Pooled(packed, plain_mean))(*batch).sum().backward()
    assert_ran(packed)


@pytest.mark.heavy
@pytest.mark.parametrize("call", ["forward", "compiled"])
@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_module_that_has_passed_gets_packed_calls_and_so_do_its_copies(is_enabled, call):
    module = Pooled(tiny.model("bert"), masked_mean).eval()
    batch = tiny.batch()
    expected = module(*batch)
    if is_enabled:
        hf.enable_packing(module.encoder)
    assert max(hf.check_packed(module, *batch).values()) < 1e-5
    hf.enable_packing(module.encoder)
    for checked in (copy.deepcopy(module), module):
        with torch.no_grad():
            assert_close(CALLS[call](checked)(*batch), expected)
        assert_ran(checked)


def test_a_check_vouches_for_one_object_and_for_the_sides_that_passed():
    _, packed, shapes = pair("llama", "")
    module = Pooled(packed, first_column).eval()
    hf.check_packed(module, *tiny.batch())
    shapes.clear()
    module(*tiny.batch())
    module(*tiny.batch("left"))
    Pooled(packed, first_column).eval()(*tiny.batch())
    assert shapes == [PACKED, (5, 13), (5, 13)]


@pytest.mark.parametrize("pool", [masked_mean, plain_mean])
def test_a_function_can_be_checked(pool):
    model = tiny.model("bert", hidden_dropout_prob=0.5).train()

    def embed(input_ids, attention_mask):
        return {"mean": pool(model(input_ids, attention_mask).last_hidden_state, attention_mask)}

    if pool is masked_mean:
        assert hf.check_packed(embed, *tiny.batch())["mean"] < 1e-5
    else:
        with pytest.raises(ValueError, match=r"differ past the tolerance.*mean by"):
            hf.check_packed(embed, *tiny.batch())
    assert model.training and "forward" not in vars(model)


def test_a_check_that_compares_nothing_does_not_pass():
    model = tiny.model("bert")
    with pytest.raises(ValueError, match="made no call of a model that could run packed"):
        hf.check_packed(lambda ids, mask: model(ids)[0], *tiny.batch())
    with pytest.raises(ValueError, match="returned no tensor or number"):
        hf.check_packed(lambda ids, mask: str(model(ids, mask)[0].shape), *tiny.batch())


class Valued(transformers.LlamaPreTrainedModel):
    def __init__(self, config, pool):
        super().__init__(config)
        self.model = transformers.LlamaModel(config)
        self.pool = pool
        self.head = torch.nn.Linear(16, 1)

    def forward(self, input_ids, attention_mask, **_):
        states = self.model(input_ids, attention_mask).last_hidden_state
        logits = self.head(self.pool(states, attention_mask))
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=logits)


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("hiding", ["zeros", "bfloat16", "autocast"])
@pytest.mark.parametrize("kind", ["module", "subclass"])
def test_no_difference_hides_from_the_check(kind, hiding, is_exact):
    torch.manual_seed(0)
    pool = masked_mean if is_exact else nearly_masked_mean
    if kind == "module":
        module = Pooled(tiny.model("llama"), pool)
    else:
        module = Valued(tiny.config("llama"), pool).to(tiny.DEVICE)
    if hiding == "zeros":
        torch.nn.init.zeros_(module.head.weight)
    if hiding == "bfloat16":
        module.bfloat16()
    before = copy.deepcopy(module.state_dict())
    with torch.autocast(tiny.DEVICE, torch.bfloat16, enabled=hiding == "autocast"):
        if is_exact:
            assert max(hf.check_packed(module, *tiny.batch()).values()) < 0.06
        else:
            with pytest.raises(ValueError, match=r"differ past the tolerance of 0\.0001"):
                hf.check_packed(module, *tiny.batch())
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)


def test_a_gate_that_is_still_shut_hides_nothing():
    module = Pooled(tiny.model("bert"), lambda x, mask: x[:, 0] + module.gate * x.mean(1))
    module.register_buffer("gate", torch.zeros((), device=tiny.DEVICE))
    with pytest.raises(ValueError, match="differ past the tolerance"):
        hf.check_packed(module, *tiny.batch())
    assert module.gate == 0


def test_a_hook_may_read_packed_rows_once_what_it_keeps_has_been_compared():
    _, packed, _ = pair("bert", "")
    kept = []
    packed.encoder.layer[0].register_forward_hook(lambda _, args, out: kept.append(out[:, 0]))

    def keeping(part):
        def run(ids, mask):
            packed(ids, mask)
            return kept.pop()[part]

        return run

    with pytest.raises(ValueError, match="differ past the tolerance"):
        hf.check_packed(keeping(slice(None)), *tiny.batch())
    with pytest.raises(ValueError, match="A hook on BertLayer changes tensors or reads them"):
        hf.check_packed(packed, *tiny.batch())
    hf.check_packed(keeping(0), *tiny.batch())
    packed(*tiny.batch())
    assert kept[-1].shape == (1, 16)


class Experiment:
    def frees_its_model(self, use):
        model = hf.enable_packing(tiny.model("llama", "CausalLM").train())
        if use == "checkpointed step":
            model.gradient_checkpointing_enable()
        if use.endswith("step"):
            model(**inputs()).loss.backward()
        if use == "padded call":
            model(**inputs(), output_attentions=True)
        if use == "check":
            hf.check_packed(model, **inputs())
        weights = [weakref.ref(x) for x in model.parameters()]
        del model
        return not any(x() is not None for x in weights)


@pytest.mark.parametrize("use", ["none", "step", "checkpointed step", "padded call", "check"])
def test_del_frees_the_weights_at_once(use):
    gc.disable()
    try:
        assert Experiment().frees_its_model(use)
    finally:
        gc.enable()


def test_a_shallow_copy_runs_its_own_head_and_outlives_the_original():
    padded, packed, _ = pair()
    twin = copy.copy(packed)
    twin._modules = dict(packed._modules)
    twin.lm_head = padded.lm_head = torch.nn.Linear(16, tiny.VOCAB).to(tiny.DEVICE)
    del packed
    assert_close(twin(**inputs()).loss, padded(**inputs()).loss)
    assert_ran(twin)


@pytest.mark.heavy
@pytest.mark.parametrize("strict", [False, True])
def test_the_model_itself_can_be_exported(strict):
    padded, packed = (tiny.model("bert", "SequenceClassification") for _ in range(2))
    graph = torch.export.export(
        hf.enable_packing(packed), tiny.batch("right", (8, 2)), strict=strict
    )
    other = tiny.batch("right", (3, 8))
    assert_close(graph.module()(*other).logits, padded(*other).logits)


def test_stats_say_that_whispers_encoder_takes_no_tokens():
    model = hf.enable_packing(shrink.model("whisper", "SpeechSeq2Seq").to(tiny.DEVICE))
    config = model.config
    features = torch.zeros(2, config.num_mel_bins, 2 * config.max_source_positions)
    ids, mask = tiny.batch("right", (3, 5))
    model(features.to(tiny.DEVICE), decoder_input_ids=ids, decoder_attention_mask=mask)
    assert_ran(model, "WhisperEncoder takes input_features, not tokens")
