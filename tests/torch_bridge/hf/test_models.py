"""What is refused, and the one-call check."""

import functools
import re
import subprocess
import sys

import pytest

from tests.processes import ROOT
from tests.torch_bridge.hf import tiny
from tests.torch_bridge.hf.tiny import torch, transformers
from torch_bridge.hf import check_packed, enable_packing, packed_forward

LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.0],
    "long_factor": [2.0, 4.0],
    "factor": 2.0,
    "original_max_position_embeddings": 8,
}


@pytest.mark.parametrize(
    ("kind", "head", "options", "reason"),
    [
        ("rwkv", "CausalLM", {}, "'rwkv' is not known to be exact. If hf.check_packed passes"),
        ("convbert", "", {"embedding_size": 16}, "'convbert' is not known"),
        ("bert", "NextSentencePrediction", {}, "its head is not known"),
        ("bert", "", {"chunk_size_feed_forward": 2}, "chunk_size_feed_forward=2"),
        ("gpt2", "", {"reorder_and_upcast_attn": True, "attention": "eager"}, "reorder_and_upcast"),
        ("llama", "", {"output_attentions": True, "attention": "eager"}, "attention weights"),
        ("llama", "", {"rope_parameters": LONGROPE}, "takes 12 positions. Past 8"),
        (
            "llama",
            "",
            {
                "rope_parameters": {"rope_type": "dynamic", "factor": 2.0},
                "max_position_embeddings": 8,
            },
            "depends on the longest sequence",
        ),
    ],
)
def test_inexact_models_are_refused(kind, head, options, reason):
    model = tiny.model(kind, head, **options)
    with pytest.raises(ValueError, match=reason):
        packed_forward(model, *tiny.batch())


def test_images_do_not_hide_an_inexact_language_model():
    model = tiny.model("llava", text_config=tiny.config("rwkv"))
    with pytest.raises(ValueError, match="'rwkv' is not known"):
        packed_forward(model, *tiny.batch())


def test_below_the_oldest_release_a_listed_model_needs_the_check(monkeypatch):
    model = tiny.model("llama", "CausalLM")
    batch = tiny.batch()
    floor = re.search(r"transformers>=([\d.]+),", (ROOT / "pyproject.toml").read_text())[1]
    monkeypatch.setattr(sys.modules["transformers"], "__version__", f"{floor}.0")
    expected = packed_forward(model, *batch).logits
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.16.1")
    with pytest.raises(ValueError, match=f"5.16.1 is installed, and {floor} is needed"):
        packed_forward(model, *batch)
    check_packed(model, *batch)
    assert torch.equal(packed_forward(model, *batch).logits, expected)


def test_capped_scores_under_sdpa_are_refused():
    model = tiny.model("gemma3_text", attn_logit_softcapping=5.0, attention="eager")
    model.config._attn_implementation = "sdpa"
    with pytest.raises(ValueError, match="sdpa does not cap its scores"):
        packed_forward(model, *tiny.batch())


def test_an_added_convolution_is_refused():
    model = tiny.model("llama")
    model.layers[0].mlp.smooth = torch.nn.Conv1d(16, 16, 3)
    with pytest.raises(ValueError, match="layer 0 mixes tokens outside"):
        packed_forward(model, *tiny.batch())


def test_an_attention_argument_that_would_be_ignored_is_refused():
    model = tiny.model("llama")
    layer = model.layers[1]
    layer.forward = functools.partial(layer.forward, position_bias=torch.ones(4))
    with pytest.raises(ValueError, match="is given a position_bias"):
        packed_forward(model, *tiny.batch())


def test_replaced_attention_gets_its_input_padded_again():
    model = tiny.model("llama")
    model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states.cumsum(1), None)
    assert check_packed(model, *tiny.batch())["last_hidden_state"] < 1e-5


class Renamed(transformers.LlamaForCausalLM):
    pass


class WithOwnLoss(transformers.LlamaForCausalLM):
    def forward(self, *args, **inputs):
        output = super().forward(*args, **inputs)
        mean = (output.logits[..., 0] * inputs["attention_mask"]).sum(1).square().mean()
        return type(output)(loss=mean, logits=output.logits)


class Shifting(transformers.models.llama.modeling_llama.LlamaAttention):
    def forward(self, hidden_states, attention_mask, position_embeddings, **_):
        states = hidden_states + torch.nn.functional.pad(hidden_states, (0, 0, 1, -1))
        q = self.q_proj(states).unflatten(2, (4, 4)).transpose(1, 2)
        attend = transformers.AttentionInterface().get_interface("sdpa", None)
        return attend(self, q, q[:, :2], q[:, 2:], attention_mask)[0].flatten(2), None


def unlisted(name):
    if name == "subclass":
        return WithOwnLoss(tiny.config("llama")).to(tiny.DEVICE).eval()
    if name == "other head":
        return tiny.model("bert", "NextSentencePrediction")
    model = tiny.model("llama", "CausalLM")
    model.config.model_type = "of_next_month"
    if name == "shifting attention":
        model.model.layers[1].self_attn.__class__ = Shifting
    return model


@pytest.mark.parametrize("name", ["subclass", "other head", "new type", "shifting attention"])
def test_a_model_that_is_not_listed_may_be_packed_once_it_has_passed(name):
    model = unlisted(name)
    ids, mask = tiny.batch("right")
    for refused in (lambda: packed_forward(model, ids, mask), lambda: enable_packing(model)):
        with pytest.raises(ValueError, match=r"If hf\.check_packed passes on it"):
            refused()
    with pytest.raises(ValueError, match="at least two sequences of different lengths"):
        check_packed(model, ids[:1], mask[:1])
    expected = model(ids, attention_mask=mask)
    assert max(check_packed(model, ids, mask).values()) < 1e-4
    shapes = tiny.watch(model)
    got = enable_packing(model)(ids, attention_mask=mask)
    assert shapes == [(1, sum(tiny.LENGTHS))]
    real = mask == 1 if got.logits.ndim == 3 else ...
    tiny.assert_close((got.logits[real], got.loss), (expected.logits[real], expected.loss))


def test_a_model_that_fails_the_check_stays_refused():
    model = unlisted("new type")
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out + out.roll(1, 1))
    with pytest.raises(ValueError, match="differ past the tolerance"):
        check_packed(model, *tiny.batch())
    with pytest.raises(ValueError, match="not known to be exact"):
        enable_packing(model)


def test_a_subclass_that_keeps_its_forward_needs_no_check():
    model = Renamed(tiny.config("llama")).to(tiny.DEVICE)
    assert packed_forward(model, *tiny.batch()).logits.any()


def test_an_unknown_wrapper_is_refused():
    with pytest.raises(TypeError, match="got DataParallel"):
        packed_forward(torch.nn.DataParallel(tiny.model("llama")), *tiny.batch())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"use_cache": True}, ValueError, "use_cache cannot be used packed"),
        ({"output_attentions": True}, ValueError, "output_attentions cannot"),
        ({"logits_to_keep": torch.tensor([1])}, ValueError, "logits_to_keep is not an input"),
        ({"past_key_values": transformers.DynamicCache()}, ValueError, "past_key_values is not"),
        ({"encoder_hidden_states": torch.ones(5, 2, 16)}, ValueError, "encoder_hidden_states is"),
        ({"pixel_values": torch.ones(1)}, ValueError, "pixel_values is not an input"),
        ({"lables": 1}, ValueError, "lables is not an input"),
        ({"labels": torch.ones(5, 12)}, ValueError, r"labels has shape \(5, 12\)"),
        ({"labels": [[1]]}, TypeError, "labels must be a tensor"),
        ({"input_ids": None}, ValueError, "one of input_ids and inputs_embeds"),
        ({"attention_mask": None}, TypeError, "attention_mask must be"),
        ({"attention_mask": torch.full((5, 13), 2)}, ValueError, "mask"),
        ({"attention_mask": torch.ones(5, 1, 13, 13)}, ValueError, "mask"),
    ],
)
def test_bad_inputs(change, error, message):
    ids, mask = tiny.batch()
    with pytest.raises(error, match=message):
        inputs = {"input_ids": ids, "attention_mask": mask, **change}
        packed_forward(tiny.model("llama", "CausalLM"), **inputs)


def test_inputs_that_change_nothing_are_accepted():
    model = tiny.model("llama", "CausalLM")
    ids, mask = tiny.batch()
    idle = {"use_cache": False, "logits_to_keep": 0, "past_key_values": None, "token_type_ids": ids}
    output = packed_forward(model, ids, mask, **idle)
    assert list(output) == ["logits"]
    assert torch.equal(output.logits, packed_forward(model, ids, mask).logits)


def test_bad_inputs_for_a_pooled_head():
    model = tiny.model("llama", "SequenceClassification")
    ids, mask = tiny.batch("right", (3, 0))
    with pytest.raises(ValueError, match="a row of attention_mask is empty"):
        packed_forward(model, ids, mask, labels=ids[:, 0] % 3)


@pytest.mark.heavy
def test_missing_transformers_names_the_extra():
    code = (
        "import sys; sys.modules['transformers'] = None\n"
        "import torch_bridge.hf\n"
        "torch_bridge.hf.packed_forward(None, None, None)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "[transformers]" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("kind", "head", "side", "outputs"),
    [
        ("gpt2", "CausalLM", "left", {"loss", "logits"}),
        ("gpt2", "CausalLM", "holes", {"loss", "logits"}),
        ("roberta", "", "right", {"last_hidden_state", "pooler_output"}),
        ("qwen2", "SequenceClassification", "left", {"logits"}),
    ],
)
def test_check_passes_on_a_model_in_training(kind, head, outputs, side):
    model = tiny.model(kind, head, attention_dropout=0.5, attn_pdrop=0.5).train()
    model.get_input_embeddings().eval()
    modes = [module.training for module in model.modules()]
    ids, mask = tiny.batch(side, (4, 0, 9, 1))
    differences = check_packed(model, ids, mask, labels=ids if "loss" in outputs else None)
    assert set(differences) == outputs
    assert max(differences.values()) < 1e-5
    assert [module.training for module in model.modules()] == modes


def test_check_allows_for_autocast_inside_the_model():
    model = tiny.model("llama", "CausalLM")
    model.forward = torch.autocast(tiny.DEVICE, torch.bfloat16)(model.forward)
    assert check_packed(model, *tiny.batch())["logits"] < 0.06


def test_check_allows_for_the_dtype():
    model = tiny.model("llava", "ImageTextToText").bfloat16()
    ids, mask, pixels, _ = tiny.image_batch("llava", "left")
    assert check_packed(model, ids, mask, pixel_values=pixels.bfloat16())["logits"] < 0.06


@pytest.mark.parametrize("spoil", [lambda x: x + x.roll(1, 1), lambda x: x * torch.nan])
def test_check_catches_what_no_inspection_can(spoil):
    model = tiny.model("llama", "CausalLM").train()
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: spoil(output))
    with pytest.raises(ValueError, match=r"differ past the tolerance of 0\.0001: logits by"):
        check_packed(model, *tiny.batch())
    assert model.training
