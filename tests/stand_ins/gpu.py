"""A stand-in CUDA device, `gpu`, with models of torch's two variable-length attention kernels.

The operators keep torch's own signatures and derivatives. The models hold the limits of the real
kernels, repeat their faults, and put NaN wherever those leave memory unwritten. Setting
`card.backend` makes it an Apple or an Intel GPU, which has neither.
"""

import contextlib
import itertools
import types
from unittest import mock

import torch

from tests.stand_ins import device

HALF = (torch.float16, torch.bfloat16)
card = types.SimpleNamespace(
    backend="cuda",
    capability=9.0,
    flash_replacement=None,
    current=0,
    is_capturing=False,
    scratch_slots=0,
)
"""What a test may change about the machine, and the most scratch space that flash has taken."""


class GpuTensor(device.DeviceTensor):
    kind = "gpu"
    is_cuda = property(lambda _: card.backend == "cuda")
    is_mps = property(lambda _: card.backend == "mps")
    is_xpu = property(lambda _: card.backend == "xpu")

    @classmethod
    def allow(cls, name, args):
        assert card.backend == "cuda" or "attention" not in name, f"{name} needs CUDA"
        if card.backend == "mps":
            assert not name.startswith("index_copy"), "torch 2.7 has no index_copy on MPS"
            assert all(getattr(x, "dtype", None) != torch.float64 for x in args), "no float64"

    def data_ptr(self):
        return self.held.data_ptr()

    def __dlpack_device__(self):
        return self.held.__dlpack_device__()

    def __dlpack__(self, **options):
        if self.device.index != card.current:
            raise BufferError("torch exports a tensor only from the current device")
        if self.data_ptr() % 16:
            raise BufferError("on a GPU, XLA refuses a buffer that is not aligned to 16 bytes")
        return self.held.__dlpack__(**options)


def _unwritten(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


def _check_heads(*tensors, multiple):
    assert len({x.dtype for x in tensors}) == 1, "one dtype"
    for x in tensors:
        assert x.stride(-1) == 1, "a last stride of 1"
        steps = (x.shape[-1], x.storage_offset(), *x.stride()[:-1])
        assert not any(step % multiple for step in steps), f"aligned to {multiple} elements"


def _spans(offsets, longest, tokens):
    assert offsets.dtype == torch.int32 and offsets.is_contiguous(), "int32 offsets"
    assert 1 < len(offsets) <= 65_536
    assert offsets[0] == 0 and offsets[-1] <= tokens and offsets.diff().max() <= longest
    return [slice(*ends) for ends in itertools.pairwise(offsets.tolist())]


class _Sequence:
    """Attention on `(tokens, heads, dim)`, as a fused kernel works it out."""

    def __init__(self, q, k, v, scale, left, right, dropout, seed, bias=0, from_the_end=True):
        self.group = q.shape[1] // k.shape[1]
        self.q = q.float()
        self.scale = scale
        self.k, self.v = (x.float().repeat_interleave(self.group, 1) for x in (k, v))
        ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None]
        ahead -= (len(k) - len(q)) * from_the_end
        hidden = ((left >= 0) & (-ahead > left)) | ((right >= 0) & (ahead > right))
        scores = torch.einsum("qhd,khd->hqk", self.q, self.k) * scale + bias
        self.scores = scores.masked_fill(hidden, -torch.inf)
        noise = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed))
        self.keep = (noise >= dropout) / (1 - dropout)

    def forward(self):
        out = torch.einsum("hqk,khd->qhd", self.scores.softmax(-1) * self.keep, self.v)
        return out, self.scores.logsumexp(-1)

    def backward(self, d_out, out, logsumexp):
        weights = (self.scores - logsumexp[..., None]).exp()
        d_out = d_out.float()
        d_weights = torch.einsum("qhd,khd->hqk", d_out, self.v) * self.keep
        d_scores = weights * (d_weights - (d_out * out).sum(-1).T[..., None]) * self.scale
        dk = torch.einsum("hqk,qhd->khd", d_scores, self.q)
        dv = torch.einsum("hqk,qhd->khd", weights * self.keep, d_out)
        shared = (x.unflatten(1, (-1, self.group)).sum(2) for x in (dk, dv))
        return torch.einsum("hqk,khd->qhd", d_scores, self.k), *shared


def _draw_seed(dropout):
    return int(torch.randint(2**40, ())) if dropout else 0


def _flash_sequences(qkv, cu_q, cu_k, max_q, max_k, dropout, causal, seed, **options):
    q, k, v = qkv
    assert card.capability >= 8 and q.dtype in HALF, "sm80 and half precision"
    assert q.ndim == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] <= 256
    assert q.shape[1] % k.shape[1] == 0
    assert not (dropout and card.flash_replacement), "FlashAttention 3 and 4 have no dropout"
    _check_heads(*qkv, multiple=8)
    window = (options.pop(f"window_size_{side}", None) for side in ("left", "right"))
    left, right = (-1 if side is None else side for side in window)
    sides = left, 0 if causal else right
    scale = options.pop("scale")
    assert not options
    spans = zip(_spans(cu_q, max_q, len(q)), _spans(cu_k, max_k, len(k)), strict=True)
    for i, (span, keys) in enumerate(spans):
        yield span, keys, _Sequence(q[span], k[keys], v[keys], scale, *sides, dropout, seed + i)


def flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
    out = torch.full_like(q, torch.nan)
    logsumexp = _unwritten(q.shape[1], len(q))
    settings = cu_q, cu_k, max_q, max_k, dropout, causal, (seed := _draw_seed(dropout))
    for span, _, sequence in _flash_sequences((q, k, v), *settings, **options):
        out[span], logsumexp[:, span] = sequence.forward()
    state = torch.tensor([seed, 0]).view(torch.uint64)
    return out, logsumexp, state, torch.empty((), dtype=torch.uint64), torch.empty(0)


def flash_backward(d_out, q, k, v, out, logsumexp, *arguments, **options):
    *settings, state, _ = arguments
    assert logsumexp.shape == (q.shape[1], len(q)) and logsumexp.is_contiguous()
    assert d_out.shape == out.shape == q.shape and d_out.dtype == q.dtype
    if card.flash_replacement == "FA4" and torch.__version__ < "2.12":
        sides = options.get("window_size_left"), options.get("window_size_right")
        assert sides == (None, None), "FA4 has no window in its backward pass, not even -1"
    card.scratch_slots = max(card.scratch_slots, len(q) + 128 * (len(settings[0]) - 1))
    seed = int(state.view(torch.int64)[0]) if settings[4] else 0
    dq, dk, dv = (_unwritten(*x.shape, dtype=x.dtype) for x in (q, k, v))
    for span, keys, sequence in _flash_sequences((q, k, v), *settings, seed, **options):
        dq[span], dk[keys], dv[keys] = sequence.backward(d_out[span], out[span], logsumexp[:, span])
    return dq, dk, dv


def _efficient_sequences(qkv, bias, cu_q, cu_k, longest, dropout, causal, seed, scale, window):
    q, k, v = qkv
    assert q.dtype in (torch.float32, *HALF[: 1 + (card.capability >= 8)])
    assert q.ndim == 4 and q.shape[2] == k.shape[2] == v.shape[2], "no grouped heads"
    assert causal in (0, 1, 2) and (causal or not window), "a window needs a causal mask"
    _check_heads(*qkv, multiple=16 // q.itemsize)
    settings = scale, window - 1 if window else -1, 0 if causal else -1, dropout
    if cu_q is not None:
        assert len(q) == 1 and bias is None, "offsets take one batch, and no bias"
        assert longest[0] <= q.shape[1] and longest[1] <= k.shape[1]
        spans = map(_spans, (cu_q, cu_k), longest, (q.shape[1], k.shape[1]))
        places = [((0, span), (0, keys)) for span, keys in zip(*spans, strict=True)]
    else:
        assert len(q) <= 65_535
        places = [(row, row) for row in range(len(q))]
    if bias is not None:
        assert bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1]) and bias.dtype == q.dtype
        assert bias.stride(3) == 1 and not any(step % 8 for step in bias.stride()[:3])
    for i, (at, keys) in enumerate(places):
        own_bias = 0 if bias is None else bias[i]
        sequence = _Sequence(q[at], k[keys], v[keys], *settings, seed + i, own_bias, causal == 2)
        yield i, at, keys, sequence


def efficient_forward(
    q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, causal, keep=False, *, scale, window_size=None
):
    count, longest = (len(q), q.shape[1]) if cu_q is None else (len(cu_q) - 1, max_q)
    out = _unwritten(*q.shape[:3], v.shape[3], dtype=q.dtype)
    seed = _draw_seed(dropout)
    logsumexp = _unwritten(count, q.shape[2], -(-longest // 32) * 32)
    settings = bias, cu_q, cu_k, (max_q, max_k), dropout, causal, seed, scale, window_size
    for i, at, _, sequence in _efficient_sequences((q, k, v), *settings):
        out[at], totals = sequence.forward()
        logsumexp[i, :, : totals.shape[1]] = totals if keep else torch.nan
    return out, logsumexp, torch.tensor(seed), torch.tensor(0), longest, max_k or k.shape[1]


def efficient_backward(
    d_out, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, *rest, scale, window_size=None
):
    logsumexp, dropout, seed, _, causal, _ = rest
    # Given offsets, the real forward pass counts no keys when it places its random numbers.
    seed = int(seed) + (cu_q is not None)
    dq, dk, dv = (_unwritten(*x.shape, dtype=x.dtype) for x in (q, k, v))
    settings = bias, cu_q, cu_k, (max_q, max_k), dropout, causal, seed, scale, window_size
    for i, at, keys, sequence in _efficient_sequences((q, k, v), *settings):
        totals = logsumexp[i, :, : len(out[at])]
        dq[at], dk[keys], dv[keys] = sequence.backward(d_out[at], out[at], totals)
    return dq, dk, dv, None


def _has_flash(params, debug=False):
    return card.capability >= 8 and params.query.dtype in HALF and params.query.shape[3] <= 256


def _has_efficient(params, debug=False):
    dtypes = (torch.float32, *HALF[: 1 + (card.capability >= 8)])
    return (
        params.query.dtype in dtypes and params.query.shape[3] % (16 // params.query.itemsize) == 0
    )


def _choose_sdpa(q, k, v, dropout_p=0.0):
    """An Intel GPU's answer, on the releases whose fused kernel has no backward pass."""
    assert card.backend == "xpu", "MPS cannot be asked"
    backends = torch.nn.attention.SDPBackend
    is_fused = not (q.requires_grad or dropout_p or q.dtype == torch.float64)
    return (backends.OVERRIDEABLE if is_fused else backends.MATH).value


@contextlib.contextmanager
def _on_device(device):
    with mock.patch.object(card, "current", device.index):
        yield


def install():
    GpuTensor.kernels = {
        "_flash_attention_forward": flash_forward,
        "_flash_attention_backward": flash_backward,
        "_efficient_attention_forward": efficient_forward,
        "_efficient_attention_backward": efficient_backward,
    }
    device.install(GpuTensor)
    for target, value in {
        "torch.backends.cuda.can_use_flash_attention": _has_flash,
        "torch.backends.cuda.can_use_efficient_attention": _has_efficient,
        "torch.nn.attention.current_flash_attention_impl": lambda: card.flash_replacement,
        "torch._fused_sdp_choice": _choose_sdpa,
        "torch.cuda.current_stream": lambda device=None: "the default stream",
        "torch.cuda.is_current_stream_capturing": lambda: card.is_capturing,
        "torch.cuda.device": _on_device,
        "torch_bridge._interop.exchange._jax_platform": lambda: "gpu",
    }.items():
        mock.patch(target, value, create=True).start()
