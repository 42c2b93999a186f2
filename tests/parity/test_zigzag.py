import chex
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends import (
    REFERENCE,
    assert_gradients_match,
    every_backend,
    ints,
    normal,
    product_backends,
)
from tests.parity.strategies import masks

IDS = ints([[5, 0, 0, 0, 0], [6, 7, 8, 9, 3]])


def split_and_join(parts, **options):
    def program(lib, x, mask):
        layout = lib.plan(mask, **options)
        packed = lib.pack(x, layout)
        shards = lib.zigzag_split(packed, layout, parts=parts)
        return shards, lib.zigzag_join(shards, layout, parts=parts), packed

    return program


@every_backend
def test_two_ranks(backend):
    shards, _, _ = backend.run(split_and_join(2, align=4, capacity=12), IDS, IDS != 0)
    assert shards.tolist() == [[5, 0, 6, 7, 0, 0], [0, 0, 8, 9, 3, 0]]


@pytest.mark.heavy
@product_backends
@settings(max_examples=6)
@given(mask=masks(shapes=[(5, 9)]), parts=st.sampled_from([1, 3]))
def test_any_mask_matches_the_reference(backend, mask, parts):
    program = split_and_join(parts, align=2 * parts, capacity=66)
    x = normal(0, 5, 9, 2)
    got = backend.run(program, x, mask)
    chex.assert_trees_all_equal(got, REFERENCE.run(program, x, mask))
    np.testing.assert_array_equal(got[1], got[2])


@product_backends
@pytest.mark.parametrize(("parts", "align", "capacity"), [(2, 4, 14), (1, 1, 7)])
def test_a_tail_or_a_single_rank_needs_no_even_chunks(backend, parts, align, capacity):
    def program(lib, mask, slots):
        layout = lib.plan(mask, align=align, capacity=capacity)
        shards = lib.zigzag_split(slots, layout, parts=parts)
        return shards, lib.zigzag_join(shards, layout, parts=parts)

    shards, joined = backend.run(program, IDS != 0, ints(range(capacity)))
    assert sorted(shards.ravel()) == joined.tolist() == list(range(capacity))


@product_backends
def test_gradients(backend):
    def program(lib, x, mask):
        layout = lib.plan(mask, align=4, capacity=12)
        return lib.zigzag_join(lib.zigzag_split(x, layout, parts=2) ** 2, layout, parts=2)

    assert_gradients_match(backend, program, [normal(0, 12)], IDS != 0)


@product_backends
@pytest.mark.parametrize(
    ("align", "capacity", "match"),
    [(2, 8, "row 0 ends at slot 2.* align=4"), (4, 13, "capacity of 13 does not divide")],
)
def test_a_layout_that_cannot_be_cut(backend, align, capacity, match):
    with backend.raises(match):
        backend.run(split_and_join(2, align=align, capacity=capacity), IDS, IDS != 0)
