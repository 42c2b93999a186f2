"""`assert_packed_matches_padded` passes right models, and catches the usual mistakes of a port."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpack
from jaxpack.nn import SegmentMask, dot_product_attention
from jaxpack.testing import assert_packed_matches_padded

WINDOW = 48
MASK = np.arange(40) < np.c_[[40, 3, 0, 30]]
IDS = np.arange(160).reshape(4, 40) % 11


class Model(nnx.Module):
    """The keys' bias has no effect, so its gradient is all rounding."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(11, 8, rngs=rngs)
        self.keys = nnx.Linear(8, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)

    def __call__(self, ids, positions, mask):
        x = self.dropout(self.embed(ids)) + jnp.sin(positions)[..., None]
        q = x[..., None, :]
        k = self.keys(x)[..., None, :]
        return dot_product_attention(q, k, q, mask=mask, is_causal=True)[..., 0, :]


MODEL = Model(nnx.Rngs(0))


def padded(model, ids, mask):
    return model(ids, mask.cumsum(1) - 1, mask[:, None, None])


def packed(model, ids, segment_ids, positions):
    return model(ids, positions, SegmentMask(segment_ids))


@pytest.mark.parametrize("mask", [MASK, MASK[:, ::-1].astype(int)], ids=["right", "left"])
@pytest.mark.parametrize("capacity", [None, 73])
def test_a_right_model_passes(mask, capacity):
    assert_packed_matches_padded(padded, packed, MODEL, IDS, mask, capacity=capacity)


@pytest.mark.parametrize(("mask", "place"), [(MASK | (IDS < 2), "start"), (MASK, "end")])
def test_a_window_that_compares_positions_with_slots_is_caught(mask, place):
    """As in tunix's Gemma 2. A few short sequences show it only in the buffer's later slots."""

    def near(positions):
        slots = jnp.arange(positions.shape[-1])[None, None]
        return (abs(positions[..., None] - slots) < WINDOW)[:, None]

    def padded(model, ids, mask):
        positions = mask.cumsum(1) - 1
        return model(ids, positions, mask[:, None, None] & near(positions))

    def packed(model, ids, segment_ids, positions):
        dense = jaxpack.segment_mask(segment_ids[None]) & near(positions[None])
        return model(ids[None], positions[None], dense)[0]

    with pytest.raises(AssertionError, match=f"outputs, with the sequences at the {place}"):
        assert_packed_matches_padded(padded, packed, MODEL, IDS, mask, capacity=96)


def with_a_wrong_gradient(model, *arrays):
    model = nnx.clone(model)
    model.keys.kernel[...] += 0.01 * (
        model.keys.kernel - jax.lax.stop_gradient(model.keys.kernel[...])
    )
    return packed(model, *arrays)


@pytest.mark.parametrize(
    ("wrong", "match"),
    [
        (lambda model, ids, _, positions: model(ids, positions, None), "outputs"),
        (lambda model, ids, of, _: model(ids, jnp.arange(160), SegmentMask(of)), "outputs"),
        (lambda *x: packed(*x) * jnp.nan, "outputs"),
        (with_a_wrong_gradient, r"gradients.*model\.keys\.kernel"),
        (lambda *x: packed(*x)[None], "wrong shape"),
        (lambda *x: [packed(*x)], "structs"),
    ],
    ids=["no mask", "slots as positions", "NaN", "a gradient", "a shape", "a container"],
)
def test_a_mistake_is_caught(wrong, match):
    with pytest.raises(AssertionError, match=match):
        assert_packed_matches_padded(padded, wrong, MODEL, IDS, MASK)


@pytest.mark.heavy
@pytest.mark.parametrize("suppressed", [-1e4, -1e9, -np.inf])
def test_a_large_value_hides_no_error_beside_it(suppressed):
    def check(error):
        def logits(x):
            return x.at[..., 0].set(suppressed), jnp.float32(1e9)

        calls = lambda *x: logits(padded(*x)), lambda *x: logits(packed(*x) + error)
        assert_packed_matches_padded(*calls, MODEL, IDS, MASK)

    check(0)
    with pytest.raises(AssertionError, match="packed outputs"):
        check(0.01)


@pytest.mark.parametrize("model", [None, object()])
def test_parameters_that_jax_cannot_see_are_refused(model):
    calls = lambda _, *x: padded(MODEL, *x), lambda _, *x: packed(MODEL, *x)
    with pytest.raises(ValueError, match="no gradient would be compared"):
        assert_packed_matches_padded(*calls, model, IDS, MASK)


def test_disabled_assertions_are_refused(request):
    request.addfinalizer(chex.enable_asserts)
    chex.disable_asserts()
    with pytest.raises(RuntimeError, match="enable_asserts"):
        assert_packed_matches_padded(padded, packed, MODEL, IDS, MASK)


def test_nan_on_both_sides_is_no_match():
    with pytest.raises(AssertionError, match="padded model is at fault"):
        assert_packed_matches_padded(padded, packed, MODEL, IDS + 11, MASK)


@pytest.mark.parametrize(
    ("function", "mask", "capacity", "match"),
    [
        (padded, MASK & np.c_[[True, False, False, False]], None, "tokens in two rows"),
        (padded, MASK, 72, "capacity is 72"),
        (lambda model, ids, mask: ids, MASK, None, "no floats"),
    ],
)
def test_a_check_that_would_prove_nothing_is_refused(function, mask, capacity, match):
    with pytest.raises(ValueError, match=match):
        assert_packed_matches_padded(function, packed, MODEL, IDS, mask, capacity=capacity)
