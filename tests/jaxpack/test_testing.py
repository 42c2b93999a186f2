"""`assert_packed_matches_padded` on plain functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from jaxpack.testing import assert_packed_matches_padded
from tests.backends import normal

MASK = np.arange(40) < np.c_[[40, 3, 0, 30]]
IDS = np.arange(160).reshape(4, 40) % 11


def scaled(scale, x, *_):
    return scale * x


ONES = jnp.float32(1), np.ones((2, 3), np.float32), np.ones((2, 3), bool)


def test_the_packed_call_is_compiled_once_as_in_training():
    seen = []

    def packed(scale, x, segment_ids, positions):
        seen.append([isinstance(a, jax.core.Tracer) for a in (x, segment_ids, positions)])
        return scale * x

    assert_packed_matches_padded(scaled, packed, *ONES, capacity=jaxpack.Buckets([4, 16]))
    assert seen == [[True, True, True]]


def test_a_batch_without_padding_is_still_tried_with_filler():
    with pytest.raises(AssertionError, match="packed outputs"):
        assert_packed_matches_padded(*[lambda *x: scaled(*x).mean()] * 2, *ONES)


def test_a_model_that_is_wrong_only_with_filler_between_sequences_is_caught():
    def padded(scale, x, mask):
        return scale * x * (mask.cumsum(1) - 1)

    def packed(scale, x, segment_ids, _):
        lengths = jnp.bincount(segment_ids, length=3).at[0].set(0)
        starts = jnp.argmax(segment_ids > 0) + lengths.cumsum() - lengths
        return scale * x * (jnp.arange(len(x)) - starts[segment_ids])

    with pytest.raises(AssertionError, match="with filler between them"):
        assert_packed_matches_padded(padded, packed, *ONES)


def test_the_tolerance_is_the_error_allowed():
    assert_packed_matches_padded(scaled, lambda *x: scaled(*x) + 0.009, *ONES, tolerance=0.01)
    with pytest.raises(AssertionError, match="packed outputs"):
        assert_packed_matches_padded(scaled, lambda *x: scaled(*x) + 0.011, *ONES, tolerance=0.01)


@pytest.mark.heavy
def test_float_inputs_and_outputs_of_every_kind():
    def padded(scale, inputs, mask):
        x = jnp.where(mask, inputs["x"] * scale, jnp.nan)
        return {"x": x, "sums": jnp.nansum(x, 1), "total": jnp.nansum(x), "ids": inputs["ids"]}

    def packed(scale, inputs, segment_ids, _):
        x = inputs["x"] * scale
        sums = jaxpack.segment_pool(x, segment_ids, num_segments=4, mode="sum")
        return {"x": x, "sums": sums, "total": x.sum(), "ids": inputs["ids"]}

    def detached(scale, inputs, *layout):
        return packed(scale, jax.lax.stop_gradient(inputs), *layout)

    arguments = jnp.float32(3), {"x": normal(0, 4, 40), "ids": IDS}, MASK
    assert_packed_matches_padded(padded, packed, *arguments)
    with pytest.raises(AssertionError, match=r"gradients.*inputs\['x'\]"):
        assert_packed_matches_padded(padded, detached, *arguments)


def routed(scale, x, real, share):
    """One expert, which takes the first tokens up to a share of all the slots."""
    has_room = real.ravel().cumsum().reshape(real.shape) <= int(share * real.size)
    return scale * x * has_room


@pytest.mark.parametrize(
    ("mask", "share", "slots"),
    [(MASK, 0.5, 73), (np.ones((2, 3), bool), 0.34, 12)],
    ids=["drops only when packed", "drops fewer in a large buffer"],
)
def test_a_router_with_a_capacity_is_caught(mask, share, slots):
    def check(share):
        assert_packed_matches_padded(
            lambda scale, x, mask: routed(scale, x, mask, share),
            lambda scale, x, segment_ids, _: routed(scale, x, segment_ids > 0, share),
            jnp.float32(1),
            np.ones(mask.shape, np.float32),
            mask,
        )

    check(1)
    with pytest.raises(
        AssertionError, match=f"(?s)buffer of {slots} slots.*router with a capacity"
    ):
        check(share)
