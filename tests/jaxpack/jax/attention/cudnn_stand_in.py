"""cuDNN's two attention operators on a CPU, under all of JAX's own Python code for them.

The limits are those that cudnn-frontend checks when XLA compiles. What cuDNN need not write is
NaN, and padding is multiplied by its weight of 0, so a NaN there spreads as it can on a GPU.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as real
from jax.interpreters import mlir

from jaxpack._core.runtime import compat
from jaxpack._jax.attention import fused

CAUSAL = (real.MaskType.CAUSAL, real.MaskType.PADDING_CAUSAL)


def _check_limits(card, q, k, v, bias, offsets, *, is_backward, **settings):
    assert q.dtype in (jnp.bfloat16, jnp.float16) and float(card) >= 8
    assert not offsets.size, "only padded rows are modelled"
    assert not bias.size or (bias.dtype == q.dtype and bias.shape[2:] == (q.shape[1], k.shape[1]))
    assert settings["layout"] == real.AttentionLayout.BTNH.value and not settings["dropout_rate"]
    assert q.shape[2] % k.shape[2] == 0 and q.shape[1] > 1
    for dim in (q.shape[3], v.shape[3]):
        assert dim % 8 == 0 and dim <= (256 if card == "9.0" or not is_backward else 128)
    if settings["sliding_window_length"] is not None:
        assert settings["mask_type"] in CAUSAL


def _wide(q, *arrays):
    """In float32, with a head for each of q's."""
    return [jnp.repeat(x, q.shape[2] // x.shape[2], 2).astype(jnp.float32) for x in (q, *arrays)]


def _lengths(q, k, q_lengths, key_lengths, *, mask_type, **_):
    if real.has_padding(mask_type):
        return q_lengths, key_lengths
    return (jnp.full(len(x), x.shape[1]) for x in (q, k))


def _scores(q, k, bias, q_lengths, key_lengths, *, scale, mask_type, sliding_window_length, **_):
    rows, _, queries, keys = jnp.ix_(*map(jnp.arange, (len(q), 1, q.shape[1], k.shape[1])))
    seen = (queries < q_lengths[rows]) & (keys < key_lengths[rows])
    if mask_type in CAUSAL:
        seen &= keys <= queries
    if sliding_window_length is not None:
        seen &= keys > queries - sliding_window_length
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale
    return jnp.where(seen, scores + bias if bias.size else scores, -jnp.inf)


def _written(x, lengths, dtype):
    is_token = jnp.arange(x.shape[1])[None] < lengths[:, None]
    return jnp.where(is_token[..., None, None], x, jnp.nan).astype(dtype)


def _forward(card, q, k, v, bias, q_lengths, key_lengths, offsets, *_, is_training, **settings):
    _check_limits(card, q, k, v, bias, offsets, is_backward=False, **settings)
    q_lengths, key_lengths = _lengths(q, k, q_lengths, key_lengths, **settings)
    dtype = q.dtype
    q, k, v = _wide(q, k, v)
    scores = _scores(q, k, bias, q_lengths, key_lengths, **settings)
    stats = jax.nn.logsumexp(scores, -1, keepdims=True)
    out = _written(jnp.einsum("bhqk,bkhd->bqhd", jnp.exp(scores - stats), v), q_lengths, dtype)
    stats = _written(stats.swapaxes(1, 2), q_lengths, jnp.float32)[..., 0].mT
    return [out, stats] if is_training else [out]


def _backward(card, q, k, v, bias, q_lengths, key_lengths, offsets, *rest, **settings):
    _check_limits(card, q, k, v, bias, offsets, is_backward=True, **settings)
    stats, out, d_out = rest[3:]
    assert stats.dtype == jnp.float32 and stats.shape == (len(q), q.shape[2], q.shape[1])
    q_lengths, key_lengths = _lengths(q, k, q_lengths, key_lengths, **settings)
    dtype = q.dtype
    by_group = (*k.shape[:3], q.shape[2] // k.shape[2], -1)
    q, k, v, out, d_out = _wide(q, k, v, out, d_out)
    weights = jnp.exp(_scores(q, k, bias, q_lengths, key_lengths, **settings) - stats[..., None])
    d_totals = (out * d_out).sum(-1).mT[..., None]
    d_bias = weights * (jnp.einsum("bqhd,bkhd->bhqk", d_out, v) - d_totals)
    d_scores = d_bias * settings["scale"]
    dq = jnp.einsum("bhqk,bkhd->bqhd", d_scores, k)
    dk = jnp.einsum("bhqk,bqhd->bkhd", d_scores, q).reshape(by_group).sum(3)
    dv = jnp.einsum("bhqk,bqhd->bkhd", weights, d_out).reshape(by_group).sum(3)
    found = [_written(dq, q_lengths, dtype), *(_written(x, key_lengths, dtype) for x in (dk, dv))]
    if settings["variadic_args"][1]:
        shared = [axis for axis in (0, 1) if bias.shape[axis] == 1]
        found.append(d_bias.sum(shared, keepdims=True).astype(dtype))
    return found


def _on_cpu(primitive, operator):
    def run(*arrays, **settings):
        (card,) = fused.local_devices("cuda")
        return operator(card.compute_capability, *arrays, **settings)

    mlir.register_lowering(primitive, mlir.lower_fun(run), platform="cpu")


_on_cpu(real._dot_product_attention_fwd_p, _forward)
_on_cpu(real._dot_product_attention_bwd_p, _backward)


@contextlib.contextmanager
def found(card="9.0"):
    """JAX and jaxpack find cuDNN and a card of this compute capability, so that they can lower."""
    devices = [SimpleNamespace(compute_capability=card, device_kind="stand-in")]
    with (
        mock.patch.object(real, "check_cudnn_version", return_value=91200),
        mock.patch.object(real, "check_compute_capability", lambda x: float(card) >= float(x)),
        mock.patch.object(fused, "local_devices", return_value=devices),
    ):
        yield


@contextlib.contextmanager
def running(card="9.0"):
    """Programs for the CPU choose their kernel as on that card. A real one is used instead."""
    if fused.local_devices("cuda"):
        yield
        return
    jax.clear_caches()
    with found(card), mock.patch.object(compat, "platform", return_value="cuda"):
        yield
    jax.clear_caches()
