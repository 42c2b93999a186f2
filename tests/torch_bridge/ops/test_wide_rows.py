"""Large writes on the CPU move 16 bytes at a time, where the memory and autograd allow it."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import torch_bridge

ROWS = 128
HIDDEN = 512
MASK = torch.arange(2 * ROWS) % 2 == 1
INDICES = MASK.nonzero()[:, 0]


def noise(rows, hidden=HIDDEN, dtype=torch.float32):
    """Any bits, so also NaNs with payloads, and negative zeros."""
    data = np.random.default_rng(rows).bytes(rows * hidden * dtype.itemsize)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(rows, hidden).clone()


def misaligned(rows):
    data = bytearray(8) + bytearray(noise(rows).numpy().tobytes())
    return torch.frombuffer(data, dtype=torch.float32, offset=4)[:-1].view(rows, HIDDEN)


MEMORY = {
    "float32": noise,
    "bfloat16": lambda rows: noise(rows, dtype=torch.bfloat16),
    "uint16": lambda rows: noise(rows, dtype=torch.uint16),
    "an odd width": lambda rows: noise(rows, HIDDEN + 1),
    "an odd stride": lambda rows: noise(rows, HIDDEN + 1)[:, :-1],
    "an odd offset": lambda rows: noise(rows, HIDDEN + 4)[:, 1:-3],
    "a wide stride": lambda rows: noise(rows, HIDDEN + 8)[:, 4:-4],
    "a step": lambda rows: noise(rows, 2 * HIDDEN)[:, ::2],
    "transposed": lambda rows: noise(HIDDEN, rows).T,
    "misaligned": misaligned,
    "conjugated": lambda rows: torch.full((rows, HIDDEN), 1j * rows).conj(),
}


def bits(x):
    return x.resolve_conj().contiguous().view(torch.uint8)


@pytest.mark.parametrize("name", MEMORY)
def test_every_bit_arrives(name):
    rows, text = MEMORY[name](ROWS), MEMORY[name](2 * ROWS)
    expected = bits(text).clone()
    expected[MASK] = bits(rows)
    torch_bridge.merge_multimodal_embeddings(None, text, rows, mask=MASK)
    assert torch.equal(bits(text), expected)
    padded = torch_bridge.pad_input(rows, INDICES, 1, 2 * ROWS)[0][0]
    assert torch.equal(bits(padded), expected * MASK[:, None])


def merged(text, rows):
    return torch_bridge.merge_multimodal_embeddings(None, text.clone(), rows, mask=MASK)


@pytest.mark.parametrize("varied", [0, 1], ids=["text", "images"])
def test_derivatives_follow_either_side(varied):
    given = [torch.ones(2 * ROWS, HIDDEN), torch.ones(ROWS, HIDDEN)]
    expected = (MASK if varied else ~MASK).float()[:, None].expand(-1, HIDDEN)

    def with_varied(x):
        return merged(*given[:varied], x, *given[varied + 1 :])

    x = given[varied]
    with forward_ad.dual_level():
        dual = with_varied(forward_ad.make_dual(x, x))
        assert torch.equal(forward_ad.unpack_dual(dual).tangent, expected)
    assert torch.equal(torch.func.jvp(with_varied, (x,), (x,))[1], expected)
    (gradient,) = torch.autograd.grad(with_varied(x.requires_grad_()).sum(), x)
    assert gradient.sum() == expected.sum()


def test_autograd_sees_a_write_to_what_it_saved():
    text = torch.ones(2 * ROWS, HIDDEN)
    loss = (text * torch.ones((), requires_grad=True)).sum()
    torch_bridge.merge_multimodal_embeddings(None, text, torch.zeros(ROWS, HIDDEN), mask=MASK)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
