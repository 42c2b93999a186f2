"""The kernel calls, waits and uploads of whole training steps, on the stand-in GPU."""

import pytest

from tests.stand_ins import STAND_IN
from tests.stand_ins.device import recording
from tests.torch_bridge.hf import tiny
from tests.torch_bridge.hf.tiny import torch
from tests.torch_bridge.ops.attention.test_cuda import kernel_calls
from torch_bridge import hf
from torch_bridge._ops.attention import placed

pytestmark = pytest.mark.skipif(STAND_IN != "gpu", reason="runs in the stand-in's process")


def through_forward(model, ids, mask):
    return lambda: hf.packed_forward(model, ids, mask, labels=ids).loss


def through_classifier(model, ids, mask):
    return lambda: hf.packed_forward(model, ids, mask, labels=ids[:, 0] % 3).loss


def through_responses(model, ids, mask):
    responses = mask * (mask.cumsum(1) > 1)
    return lambda: -hf.response_log_probs(model, ids, mask, responses).log_probs.mean()


def through_shared(model, ids, mask):
    ids = ids * (mask.cumsum(1) > 3)
    responses = mask * (mask.cumsum(1) > 1)
    return lambda: (
        -hf.response_log_probs(model, ids, mask, responses, share_prefixes=True)[0].mean()
    )


def through_the_line(model, ids, mask):
    labels = ids.masked_fill(mask.cumsum(1) < 2, -100)
    return lambda: hf.enable_packing(model)(ids, mask, labels=labels, use_cache=False).loss


def through_own_loss(model, ids, mask):
    def loss():
        output = hf.enable_packing(model)(ids, mask, use_cache=False, output_hidden_states=True)
        return sum((x * mask[..., None]).sin().mean() for x in (output[0], *output.hidden_states))

    return loss


# The last two are a step's waits and uploads. They come from planning and from checking the inputs.
STEPS = {
    "llama": ("llama", "CausalLM", through_forward, 2, 5),
    "llama, responses": ("llama", "CausalLM", through_responses, 2, 4),
    "llama, shared": ("llama", "CausalLM", through_shared, 3, 13),
    "llama, enabled": ("llama", "CausalLM", through_the_line, 2, 4),
    "llama, own loss": ("llama", "CausalLM", through_own_loss, 3, 4),
    "mistral, in a window": ("mistral", "CausalLM", through_forward, 2, 5),
    "bert": ("bert", "MaskedLM", through_forward, 2, 5),
    "bert, classifying": ("bert", "SequenceClassification", through_classifier, 1, 3),
}


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "kernel"), [(torch.bfloat16, "flash"), (torch.float32, "efficient")]
)
@pytest.mark.parametrize("name", STEPS)
def test_one_call_a_layer_and_no_wait_or_upload_that_grows_with_them(name, dtype, kernel, layers):
    kind, head, prepare, waits, uploads = STEPS[name]
    model = tiny.model(kind, head, num_hidden_layers=layers).train().to("gpu", dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss = prepare(model, *(x.to("gpu") for x in tiny.batch("left")))
    placed._placed.cache_clear()
    with recording() as record:
        loss().backward()
        optimizer.step()
    calls = kernel_calls(record)
    calls.pop("unfused", None)  # The loss has a softmax too.
    assert calls == {kernel: (layers, layers)}
    assert (record.waits, record.uploads) == (waits, uploads)


@pytest.mark.parametrize("name", STEPS)
def test_the_step_has_the_loss_and_gradients_that_it_has_on_a_cpu(name):
    kind, head, prepare, _, _ = STEPS[name]
    results = []
    for device in ("cpu", "gpu"):
        model = tiny.model(kind, head).train().to(device)
        model.tie_weights()
        loss = prepare(model, *(x.to(device) for x in tiny.batch("left")))()
        results.append([x.cpu() for x in (loss, *tiny.gradients(model, loss).values())])
    tiny.assert_close(*results)


@pytest.mark.parametrize(
    ("dtype", "kernel"), [(torch.bfloat16, "flash"), (torch.float32, "efficient")]
)
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_dropout_and_two_sided_windows_stay_fused(kind, dtype, kernel):
    rate = {"bert": "attention_probs_dropout_prob", "modernbert": "attention_dropout"}[kind]
    model = tiny.model(kind, **{rate: 0.1}).train().to("gpu", dtype)
    ids, mask = (x.to("gpu") for x in tiny.batch())
    with recording() as record:
        (hf.packed_forward(model, ids, mask).last_hidden_state * mask[..., None]).sum().backward()
    assert kernel_calls(record) == {kernel: (2, 2)}


def test_a_loss_that_reads_a_layers_padding_raises_before_backward_returns():
    model = hf.enable_packing(tiny.model("llama").train().to("gpu"))
    ids, mask = (x.to("gpu") for x in tiny.batch())
    states = model(ids, mask, use_cache=False, output_hidden_states=True).hidden_states
    with pytest.raises(ValueError, match="The loss reads hidden_states on padding"):
        states[1].sum().backward()
