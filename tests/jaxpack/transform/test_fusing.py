"""Plain attention runs on a fused kernel if its masks fit one, and otherwise in the loop.

The way that is not expected gives NaN here, so the padded program's numbers show which one ran.
"""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpack
from jaxpack._jax.attention import choice
from jaxpack._jax.attention.kernel import Kernel
from jaxpack._jax.attention.tiled import TILED
from jaxpack._transform import program
from jaxpack._transform.analysis import analyse
from jaxpack._transform.run import fusing, scoring
from tests.jaxpack.jax.attention import cudnn_stand_in, interpreter
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform import test_attention, test_masks, test_sharing
from tests.jaxpack.transform.test_attention import distances, keys


def spoiled(function):
    return lambda *given: jax.tree.map(lambda x: x * np.nan, function(*given))


@contextlib.contextmanager
def only(way):
    """Let only the "loop" or the "kernel" give numbers."""
    tiles = scoring._loop

    def spoiled_tiles(*given):
        found = tiles(*given)
        return found._replace(hook=lambda x, *rest: found.hook(x * np.nan, *rest))

    if way == "kernel":
        patch = mock.patch.object(scoring, "_loop", spoiled_tiles)
    else:
        patch = mock.patch.object(fusing, "_KERNEL", Kernel(*map(spoiled, TILED)))
    with patch, mock.patch.dict(program._KEPT, clear=True):
        jax.clear_caches()
        yield
    jax.clear_caches()


@contextlib.contextmanager
def on_any_kernel(takes=lambda mask: True):
    """The CPU has a fused kernel for these masks. It is the tiled one, which compiles soonest."""

    def first_fused(target, options, inputs):
        return (TILED if takes(inputs.mask) and not target.is_partitioned else None), []

    with (
        mock.patch.dict(choice.PLATFORMS, {"pallas": "cpu"}),
        mock.patch.object(fusing, "first_fused", first_fused),
    ):
        yield


def as_cudnn(mask):
    return mask.lefts is None


def plain_of(layer):
    batch = h.batch_of()
    given = h.weights_of(), batch
    traced, graph, sizes = program.graph_of(h.around(layer), given, {}, (1,), h.layout_of(batch))
    (found,) = analyse(graph, sizes, traced.batch, traced.returned).attention.values()
    return found.scheme.plain


def changed_by(change):
    return lambda w, b, x: h.attention(w, x, lambda s: jnp.where(h.causal(b), change(s), -1e9))


def heads_swapped(w, batch, x):
    q, k, v = h.heads_of(w, x, 4)
    scores = jnp.where(h.causal(batch), jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e9)
    weights = jax.nn.softmax(scores).reshape(h.ROWS, 2, 2, h.LENGTH, h.LENGTH).swapaxes(1, 2)
    return jnp.einsum("bhqk,bkhd->bqhd", weights.reshape(scores.shape), v).reshape(x.shape)


def test_a_kernel_gets_the_scale_and_the_cap_and_nothing_else():
    layers = test_attention.SKIPPED
    assert plain_of(layers["jax's"])[:2] == (pytest.approx(2**-0.5), None)
    for name in ("grouped", "keys first", "divides last"):
        assert plain_of(layers[name])[:2] == (1, None)
    assert plain_of(changed_by(lambda s: 3 * jnp.tanh(s / 4)))[:2] == (3 / 8, 3)
    for change in (lax.stop_gradient, jnp.negative, lambda s: s.clip(-1, 1), lambda s: 0 - s):
        assert plain_of(changed_by(change)) is None
    for layer in (heads_swapped, layers["dropout"], layers["gated heads"]):
        assert plain_of(layer) is None


def given_whole(w, batch, x, dtype=jnp.float32):
    q, k, v = (t.astype(dtype) for t in h.heads_of(w, x))
    scores = jnp.float32(jnp.einsum("bqhd,bkhd->bhqk", q, k)) / jnp.sqrt(5.0) + batch["bias"]
    weights = jax.nn.softmax(jnp.where(batch["pairs"], scores, -1e9)) * batch["kept"]
    return jnp.float32(jnp.einsum("bhqk,bkhd->bqhd", weights.astype(dtype), v)).reshape(x.shape)


def batches_by_mask(padding):
    batch = h.batch_of(padding)
    ids = (batch["ids"] < 4).cumsum(1)
    together = ids[:, None, :, None] == ids[:, None, None]
    apart = np.asarray(distances(batch))
    shape = h.ROWS, 2, h.LENGTH, h.LENGTH

    def of(pairs, bias=0, kept=True):
        arrays = {"pairs": pairs & keys(batch), "bias": np.float32(bias), "kept": kept}
        return batch | {name: np.broadcast_to(x, shape) for name, x in arrays.items()}

    return {
        "causal": of(apart >= 0),
        "full": of(True),
        "documents": of(together),
        "causal documents": of(together & (apart >= 0)),
        "window": of(abs(apart) < 3),
        "causal window": of((apart >= 0) & (apart < 3)),
        "earlier": of(apart > 0, kept=(apart > 0) & keys(batch)),
        "dilated": of(apart % 2 == 0),
        "a window for each head": of(abs(apart) < np.array([2, 6])[None, :, None, None]),
        "a bias": of(apart >= 0, bias=apart == 1),
        "a weight dropped": of(apart >= 0, kept=apart != 1),
    }


def fused_among(loss, tolerance):
    """The masks that run on a kernel under any padding. They must get the padded numbers there."""
    w = h.weights_of()
    padded = jax.jit(jax.value_and_grad(loss))
    found = []
    with only("kernel"):
        packed = h.packed_step(loss)
        for padding in h.MASKS:
            found.append(set())
            for name, batch in batches_by_mask(padding).items():
                got = packed(w, batch, h.layout_of(batch))
                if np.isfinite(got[0]):
                    h.assert_close(got, padded(w, batch), tolerance)
                    found[-1].add(name)
    return set.intersection(*found)


SEGMENTS = {"causal", "full", "documents", "causal documents"}


@pytest.mark.heavy
def test_the_values_of_the_masks_choose_between_a_kernel_and_the_loop():
    with on_any_kernel():
        found = fused_among(h.around(given_whole), 2e-5)
    assert found == SEGMENTS | {"window", "causal window", "earlier"}


@pytest.mark.slow
def test_cudnn_alone_takes_causal_and_full_attention():
    no_triton = mock.patch.dict(choice.PLATFORMS, {"pallas": "none"})
    with cudnn_stand_in.running(), no_triton:
        found = fused_among(h.around(functools.partial(given_whole, dtype=jnp.float16)), 1e-2)
    assert found == SEGMENTS


@pytest.mark.slow
def test_a_tpus_kernel_takes_a_prefix_tree_with_a_window_and_a_cap():
    def layer(w, batch, x):
        seen = h.causal(batch) & (distances(batch) < 70)
        return h.attention(w, x, lambda s: jnp.where(seen, 2 * jnp.tanh(s / 3), -1e9))

    def plan(batch):
        return jaxpack.plan_shared(batch["ids"], batch["mask"])

    w = h.weights_of(length=test_masks.LENGTH)
    with interpreter.runnable("splash"), only("kernel"):
        h.assert_same(test_sharing.policy_loss(layer), [test_masks.rollouts()], w, plan, 1e-4)


@pytest.mark.slow
def test_under_vmap_scan_and_remat():
    loss = h.around(test_masks.in_a_scan)

    def packed(w, batch):
        return jaxpack.packed(loss, h.layout_of(batch), argnums=1)(w, batch)

    given = h.weights_of(), jax.tree.map(lambda *x: np.stack(x), *map(h.batch_of, h.MASKS))
    expected = jax.jit(jax.vmap(loss, (None, 0)))(*given)
    with on_any_kernel(as_cudnn), only("kernel"):
        h.assert_close(jax.jit(jax.vmap(packed, (None, 0)))(*given), expected)


@pytest.mark.slow
def test_a_tainted_key_is_still_an_error():
    def loss(w, batch):
        x = h.embedded(w, batch)
        later = {"mask": batch["mask"] * (jnp.arange(h.LENGTH) > 0)[None]}
        return h.masked_mean(w, later, h.causal_attention(w, batch, x + jnp.roll(x, 1, 1)))

    batch = h.batch_of()
    with on_any_kernel(), only("loop"), pytest.raises(ValueError, match="depends on its padding"):
        jaxpack.packed(loss, h.layout_of(batch), argnums=1)(h.weights_of(), batch)


@pytest.mark.heavy
def test_an_exported_program_has_a_kernel_unless_a_bias_is_learned():
    def exported(layer):
        batch = h.batch_of()
        export = jax.export.export(h.packed_step(h.around(layer)), platforms=["cuda", "tpu"])
        return export(h.weights_of(), batch, h.layout_of(batch)).mlir_module()

    assert "splash_mha" in exported(h.causal_attention)
    assert "tpu_custom_call" not in exported(test_attention.biased)


@pytest.mark.heavy
def test_explain_counts_the_loop_on_any_platform():
    with on_any_kernel(), only("loop"), mock.patch.object(fusing, "_routes") as routes:
        h.report_of(h.language_model)
    routes.assert_not_called()
