"""A loss of the user's own gets the padded gradients, or an error if it reads padding."""

import peft
import pytest
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.torch_bridge.hf import tiny
from tests.torch_bridge.hf.test_enable import PACKED, inputs, pair
from tests.torch_bridge.hf.test_untouched import assert_ran
from tests.torch_bridge.hf.tiny import assert_close, torch, transformers
from torch_bridge import hf

pytestmark = pytest.mark.filterwarnings("ignore:This call runs padded")


def next_token_loss(logits, targets):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten())


def caller(model, way):
    if way == "enable_packing":
        return hf.enable_packing(model)
    return lambda *args, **kwargs: hf.packed_forward(model, *args, **kwargs)


def assert_same_gradients(padded, packed, loss_of):
    got = loss_of(packed)
    expected = loss_of(padded)
    assert_close(got, expected)
    gradients = tiny.gradients(packed, got)
    assert any(x.any() for x in gradients.values())
    assert_close(gradients, tiny.gradients(padded, expected))


@pytest.mark.parametrize("way", ["enable_packing", "packed_forward"])
@pytest.mark.parametrize("setup", ["plain", "checkpointing", "lora", "autocast"])
def test_a_first_token_that_is_predicted_from_padding_stops_the_step(setup, way):
    model = tiny.model("llama", "CausalLM").train()
    if setup == "checkpointing":
        model.gradient_checkpointing_enable()
    if setup == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    ids, mask = tiny.batch("left")
    with torch.autocast(tiny.DEVICE, torch.bfloat16, enabled=setup == "autocast"):
        logits = caller(model, way)(ids, mask).logits
    with pytest.raises(ValueError, match="The loss reads logits on padding"):
        next_token_loss(logits, ids.masked_fill(mask == 0, -100)).backward()
    assert all(weight.grad is None for weight in model.parameters())


READS = {
    "mean": lambda x: x.mean(),
    "square": lambda x: x.square().sum(),
    "maximum": lambda x: x.amax(1).sum(),
    "in place": lambda x: x.mul_(2).sum(),
    "one entry": lambda x: x[1, -1].flatten()[0],
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(
    ("kind", "head", "name"),
    [
        ("bert", "", "last_hidden_state"),
        ("llama", "", "last_hidden_state"),
        ("llama", "CausalLM", "logits"),
        ("llama", "CausalLM", "hidden_states"),
        ("bert", "MaskedLM", "logits"),
        ("bert", "TokenClassification", "logits"),
        ("bert", "SequenceClassification", "hidden_states"),
        ("mixtral", "CausalLM", "router_logits"),
    ],
)
def test_every_output_is_guarded(kind, head, name, read):
    model = hf.enable_packing(tiny.model(kind, head))
    ids, mask = tiny.batch()
    is_listed = name in ("hidden_states", "router_logits")
    x = model(ids, mask, **{f"output_{name}": True} if is_listed else {})[name]
    x = x[1] if is_listed else x
    with pytest.raises(ValueError, match=f"The loss reads {name} on padding"):
        READS[read](x.view(*ids.shape, -1)).backward()


def test_a_softmax_over_the_columns_of_an_answer_reads_the_padding():
    model = hf.enable_packing(tiny.model("bert", "QuestionAnswering", num_labels=2))
    ids, mask = tiny.batch()
    with pytest.raises(ValueError, match="The loss reads start_logits on padding"):
        functional.cross_entropy(model(ids, mask).start_logits, 0 * ids[:, 0]).backward()


def test_a_loss_may_go_through_the_cache_but_not_read_its_padding():
    padded, packed, _ = pair()
    ids, mask = tiny.batch("left")

    def loss_of(model):
        cache = model(ids, mask, use_cache=True).past_key_values
        longer = functional.pad(mask, (0, 1), value=1)
        return model(ids[:, :1], longer, past_key_values=cache).logits.sin().mean()

    assert_same_gradients(padded, packed, loss_of)
    with pytest.raises(ValueError, match="The loss reads the cache on padding"):
        packed(ids, mask, use_cache=True).past_key_values.layers[1].values.mean().backward()


def test_the_result_of_an_empty_row_is_padding():
    model = hf.enable_packing(tiny.model("bert", "SequenceClassification"))
    with pytest.raises(ValueError, match="The loss reads logits on padding"):
        model(*tiny.batch("right", (3, 0, 5))).logits.sum().backward()


MASKED = {
    "norm": lambda x, real: x / x.norm(dim=-1, keepdim=True) * real,
    "standardised": lambda x, real: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True) * real,
    "logarithm": lambda x, real: x.abs().sum(-1, keepdim=True).log() * real,
    "maximum": lambda x, real: x.masked_fill(~real, -torch.inf).amax(1),
    "filled in place": lambda x, real: x.masked_fill_(~real, 0),
    "attention": lambda x, real: (x[..., :1] - 1e9 * ~real).softmax(1) * x,
}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("masked", MASKED)
@pytest.mark.parametrize(
    ("kind", "head", "name"),
    [
        ("roberta", "MaskedLM", "logits"),
        ("llama", "", "last_hidden_state"),
        ("llama", "CausalLM", "logits"),
        ("llama", "CausalLM", "hidden_states"),
    ],
)
def test_code_that_masks_the_padding_trains_as_before(kind, head, name, masked, side):
    padded, packed, shapes = pair(kind, head)
    ids, mask = tiny.batch(side)

    def loss_of(model):
        x = model(ids, mask, output_hidden_states=name == "hidden_states")[name]
        x = x[1].clone() if name == "hidden_states" else x
        return MASKED[masked](x, mask[..., None] == 1).sin().mean()

    assert_same_gradients(padded, packed, loss_of)
    assert shapes == [PACKED]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_padding_of_sequences_alone_adds_nothing_to_a_sum_and_makes_no_nan(dtype, side):
    model = tiny.model("gpt2").to(dtype)
    ids, mask = tiny.batch(side)
    states = hf.packed_forward(model, ids, mask).last_hidden_state
    real = mask[..., None] == 1
    torch.testing.assert_close(states.sum(1), (states * real).sum(1), atol=2e-3, rtol=2e-3)
    loss = MASKED["norm"](states, real).sum()
    assert all(x.isfinite().all() for x in (loss, *tiny.gradients(model, loss).values()))


def test_a_step_that_a_grad_scaler_skips_is_no_error():
    model = hf.enable_packing(tiny.model("llama"))
    ids, mask = tiny.batch()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(tiny.DEVICE, init_scale=2.0**127)
    scaler.scale(9 * (model(ids, mask).last_hidden_state * mask[..., None]).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**126
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.heavy
def test_a_trainers_own_loss_stops_before_any_weight_changes(tmp_path):
    class Distilling(transformers.Trainer):
        def compute_loss(self, model, given, **_):
            output = model(**given)
            return output.loss + output.logits.log_softmax(-1).mean()

    padded, packed, _ = pair()
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, report_to=[], use_cpu=tiny.DEVICE == "cpu"
    )
    batch = {name: x.cpu() for name, x in inputs().items()}
    with pytest.raises(ValueError, match="The loss reads logits on padding"):
        Distilling(packed, arguments, lambda _: dict(batch), [{}] * 8).train()
    torch.testing.assert_close(packed.state_dict(), padded.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("head", "reason"),
    [("CausalLM", "called by Own.compute_loss"), ("SequenceClassification", None)],
)
def test_a_trainers_own_loss_is_evaluated_padded_if_it_could_read_padding(head, reason, tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, given, **_):
            output = model(given["input_ids"], given["attention_mask"])
            return output.logits.square().mean(), {"logits": output.logits}

    padded, packed, _ = pair("llama", head)
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=tiny.DEVICE == "cpu")
    batch = {name: x.cpu() for name, x in inputs("left").items()}
    got, expected = (
        Own(model, arguments, lambda _: dict(batch)).evaluate([{}] * 5)["eval_loss"]
        for model in (packed, padded)
    )
    assert got == pytest.approx(expected, rel=1e-4)
    assert_ran(packed, reason)


@pytest.mark.parametrize("how", ["retain_grad", "hook", "autograd.grad"])
@pytest.mark.parametrize(
    ("kind", "head", "depth"),
    [
        ("bert", "SequenceClassification", 0),
        ("bert", "TokenClassification", None),
        ("llama", "CausalLM", 0),
        ("llama", "CausalLM", 1),
        ("llama", "CausalLM", 2),
        ("llama", "CausalLM", None),
        ("bert", "MaskedLM", None),
    ],
)
def test_a_returned_tensor_gets_the_gradient_of_the_models_loss(kind, head, depth, how):
    """`depth` is that of a hidden state, or `None` for the logits."""
    padded, packed, shapes = pair(kind, head)
    batch = inputs()
    if head.endswith("Classification"):
        labels = batch["labels"].where(batch["labels"] < 0, 1)
        batch["labels"] = batch["input_ids"][:, 0] % 3 if head.startswith("Seq") else labels

    def gradients(model):
        output = model(**batch, output_hidden_states=True)
        x = output.logits if depth is None else output.hidden_states[depth]
        if how == "autograd.grad":
            return torch.autograd.grad(output.loss, x)
        if how == "hook":
            x.register_hook(lambda gradient: 3 * gradient)
            return tiny.gradients(model, output.loss)
        x.retain_grad()
        return tiny.gradients(model, output.loss), x.grad

    assert_close(gradients(packed), gradients(padded))
    assert shapes == [PACKED]


def test_the_gradient_of_a_copy_that_the_model_does_not_use_is_refused():
    output = hf.packed_forward(
        tiny.model("llama", "CausalLM"), **inputs("left"), output_hidden_states=True
    )
    output.hidden_states[1].retain_grad()
    with pytest.raises(ValueError, match="asks for the gradient of hidden_states"):
        output.loss.backward()


@pytest.mark.parametrize("part", ["model.layers.0", "model.layers.1.mlp", "lm_head"])
@pytest.mark.parametrize("when", ["at once", "later"])
def test_a_hook_cannot_take_a_packed_row_for_the_batch(when, part):
    _, packed, _ = pair()
    kept = []
    packed.get_submodule(part).register_forward_hook(
        lambda _, args, out: kept.append(out[:, 0] if when == "at once" else out)
    )
    with pytest.raises(ValueError, match=r"A hook on \w+ changes tensors or reads them"):
        packed(**inputs())
        kept[0].mean(1)


def test_a_hook_on_the_backbone_keeps_the_callers_grid():
    padded, packed, shapes = pair()
    batch = inputs()
    kept = []
    for model in (padded, packed):
        model.model.register_forward_hook(lambda _, args, out: kept.append(out))
        model(**batch)
    assert_close(*(x.last_hidden_state[batch["attention_mask"] == 1] for x in kept))
    with pytest.raises(ValueError, match="The loss reads what a hook on LlamaModel has kept"):
        kept[1].last_hidden_state.mean().backward()
    assert shapes == [PACKED]


class Dropping(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids, mask):
        def pooled(embeddings):
            states = self.encoder(inputs_embeds=embeddings, attention_mask=mask).last_hidden_state
            return states[:, 0]

        embeddings = self.encoder.get_input_embeddings()(ids)
        return checkpoint(pooled, embeddings, use_reentrant=True).sin().sum()


def test_a_checkpoint_repeats_a_padded_call_with_the_same_dropout():
    padded, packed, _ = pair("bert", "", hidden_dropout_prob=0.5)

    def loss_of(model):
        torch.manual_seed(0)
        return Dropping(model).train()(*tiny.batch())

    assert_same_gradients(padded, packed, loss_of)
