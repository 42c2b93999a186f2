"""The manual's recipe for `nn.TransformerEncoder`, against the padded module."""

import re

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import torch_bridge
from tests.processes import ROOT

MASK = torch.tensor([[0, 0, 1, 1, 1], [1, 0, 1, 0, 0], [1, 1, 1, 1, 1]]).bool()


@pytest.fixture(scope="module")
def encode_packed():
    page = (ROOT / "docs/pytorch.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (recipe,) = (block for block in blocks if "def encode_packed" in block)
    names = {"torch": torch, "torch_bridge": torch_bridge, "mask": MASK[:2, :3]}
    exec(recipe, names)
    return names["encode_packed"]


def make_encoder(width, norm=None, **options):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, **options)
    encoder = torch.nn.TransformerEncoder(layer, 2, norm, enable_nested_tensor=False)
    for parameter in encoder.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return encoder


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"norm_first": True, "activation": "gelu", "bias": False, "norm": torch.nn.LayerNorm(8)}],
    ids=["norm after", "norm first"],
)
def test_values_and_gradients_are_the_padded_modules(encode_packed, options, causal):
    encoder = make_encoder(8, dropout=0.0, **options).double()
    x = torch.randn(3, 5, 8, dtype=torch.float64, requires_grad=True)
    future = torch.ones(5, 5, dtype=torch.bool).triu(1) if causal else None
    outputs = encode_packed(encoder, x, MASK, causal), encoder(x, future, ~MASK)
    got, expected = (
        [out[MASK], *torch.autograd.grad(out[MASK].sin().sum(), [x, *encoder.parameters()])]
        for out in outputs
    )
    torch.testing.assert_close(got, expected)


def test_attention_has_its_dropout_only_in_training(encode_packed):
    encoder = make_encoder(8, dropout=0.0)
    x = torch.randn(3, 5, 8)
    plain = encode_packed(encoder, x, MASK)
    encoder.layers[0].self_attn.dropout = 0.5
    assert not torch.allclose(encode_packed(encoder, x, MASK), plain)
    assert torch.equal(encode_packed(encoder.eval(), x, MASK), plain)


def test_a_step_saves_at_least_the_paddings_share_of_operations(encode_packed):
    mask = torch.arange(256) < torch.tensor([256, *range(10, 196, 6)])[:, None]
    encoder = make_encoder(128, dropout=0.0).to("meta")
    x = torch.empty(32, 256, 128, device="meta", requires_grad=True)

    def operations(forward):
        # The counter does not know every fused kernel, so attention runs as plain products.
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            forward().sum().backward()
        return counter.get_total_flops()

    padded = operations(lambda: encoder(x, src_key_padding_mask=~mask.to("meta")))
    packed = operations(lambda: encode_packed(encoder, x, mask))
    assert padded / packed >= mask.numel() / mask.sum() > 2
