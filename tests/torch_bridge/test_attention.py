import inspect

import pytest
import torch
from torch.nn.attention import varlen

from tests.backends import normal
from torch_bridge import _attention, segment_attention

X, IDS = torch.tensor(normal(0, 7, 4, 8)), torch.tensor([1, 1, 1, 0, 2, 2, 0])


@pytest.mark.parametrize(("name", "match"), [("varlen", "needs CUDA"), ("npu", "needs npu")])
def test_a_kernel_asked_for_where_it_cannot_run(name, match):
    with pytest.raises(ValueError, match=match):
        segment_attention(X, X, X, IDS, implementation=name)


def test_dropout_drops_weights_and_keeps_their_mean():
    torch.manual_seed(0)
    v, ids = torch.ones(400, 4, 1), torch.arange(400) // 20 + 1
    out = segment_attention(v, v, v, ids, dropout=0.5)
    assert out.std() > 0.1 and abs(out.mean() - 1) < 0.03


def test_the_call_to_varlen_fits_its_signature(monkeypatch):
    signature, seen = inspect.signature(varlen.varlen_attn), {}

    def record(*args, **kwargs):
        seen.update(signature.bind(*args, **kwargs).arguments)
        return seen["query"]

    monkeypatch.setattr(varlen, "varlen_attn", record)
    monkeypatch.setattr(_attention, "_varlen_obstacle", lambda *_: None)
    segment_attention(X, X[:, :2], X[:, :2], IDS, causal=True, implementation="varlen")
    assert torch.equal(seen["query"], X[IDS != 0]) and seen["cu_seq_q"].tolist() == [0, 3, 5]
    assert (seen["max_q"], seen["window_size"], seen["enable_gqa"]) == (3, (-1, 0), True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (1, 0)}])
def test_varlen_on_cuda(options):
    def run(name):
        x = X.cuda().half().requires_grad_()
        out = segment_attention(x, x[:, :2], x[:, 2:], IDS, implementation=name, **options)
        return out, torch.autograd.grad(out.square().sum(), x)

    torch.testing.assert_close(run("varlen"), run("sdpa"), atol=2e-2, rtol=2e-2)
