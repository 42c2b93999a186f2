"""Models that call a fused attention kernel, for which there is no rule."""

import jax
import jax.numpy as jnp
import pytest

import jaxpack
from tests.jaxpack.jax.attention import cudnn_stand_in
from tests.jaxpack.transform import harness as h


@pytest.mark.heavy
def test_cudnn():
    def layer(w, batch, x):
        qkv = (each.astype(jnp.float16) for each in h.heads_of(w, x, 1))
        # The stand-in needs lengths. With these, the kernel reads and writes the padding too.
        whole = jnp.full(h.ROWS, h.LENGTH)
        lengths = {"query_seq_lengths": whole, "key_value_seq_lengths": whole}
        out = jax.nn.dot_product_attention(*qkv, is_causal=True, implementation="cudnn", **lengths)
        return x + out.reshape(x.shape)

    with cudnn_stand_in.running():
        h.assert_same(h.around(layer), [h.batch_of()], tolerance=1e-3)
        assert "dot_general" in h.left_padded(h.around(layer))


def test_our_own():
    def layer(w, batch, x):
        out = jaxpack.segment_attention(*h.heads_of(w, x), batch["mask"], causal=True)
        return x + out.reshape(x.shape)

    h.assert_same(h.around(layer), map(h.batch_of, h.MASKS))
