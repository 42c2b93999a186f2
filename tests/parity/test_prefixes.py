"""A batch with shared prefixes gives what each of its rows gives alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxpack import Buckets
from tests import reference
from tests.backends import (
    assert_matches_along_a_direction,
    ints,
    normal,
    product_backends,
)
from tests.parity.strategies import masks

IDS = ints([[5, 6, 7, 0], [0, 0, 0, 9], [0, 5, 6, 8], [0, 0, 0, 0], [5, 0, 6, 0], [5, 6, 7, 0]])


def fields(lib, ids, mask, **options):
    layout = lib.plan_shared(ids, mask, **options)
    tree = layout.branches
    named = {"ids": tree.ids, "last_ids": tree.last_ids, "positions": layout.positions}
    names = "indices", "slots", "parents", "seqlens", "overflow"
    return named | {name: getattr(layout, name) for name in names}


def planned(backend, ids, mask, **options):
    return backend.run(lambda lib, *arrays: fields(lib, *arrays, **options), ids, mask)


@product_backends
def test_a_known_tree(backend):
    found = planned(backend, IDS, IDS != 0, capacity=6)
    assert {name: x.tolist() for name, x in found.items()} == {
        "indices": [16, 18, 2, 11, 7, 24],
        "slots": [[0, 1, 2, 6], [6, 6, 6, 4], [6, 0, 1, 3], [6] * 4, [0, 6, 1, 6], [0, 1, 2, 6]],
        "parents": [6, 0, 1, 1, 6, 6],
        "positions": [0, 1, 2, 2, 0, 0],
        "ids": [2, 2, 3, 5, 6, 0],
        "last_ids": [5, 5, 4, 5, 6, 0],
        "seqlens": [3, 1, 3, 0, 2, 3],
        "overflow": 0,
    }


@st.composite
def batches(draw):
    mask = draw(masks(shapes=((6, 7), (1, 1), (3, 2))))
    tokens = st.sampled_from([0, 1, -200])
    return draw(arrays(np.int32, mask.shape, elements=tokens, fill=st.nothing())), mask


def windowed_mask(lib, ids, mask):
    branches = lib.plan_shared(ids, mask, capacity=mask.shape[0] * mask.shape[1]).branches
    return lib.segment_mask(branches, causal=True, window=(3, 0))


@pytest.mark.heavy
@product_backends
@given(batch=batches())
def test_each_distinct_prefix_has_one_slot(backend, batch):
    ids, mask = batch
    found = planned(backend, ids, mask, capacity=ids.size)
    prefixes = reference.prefixes(ids, mask)
    slots = {prefix: found["slots"][place] for place, prefix in prefixes.items()}
    assert sorted(slots.values()) == list(range(len(slots)))
    assert all(found["slots"][place] == slots[prefix] for place, prefix in prefixes.items())
    assert (found["slots"][~mask] == ids.size).all()
    assert (found["indices"][len(slots) :] == ids.size).all()
    for prefix, slot in slots.items():
        assert prefixes[divmod(found["indices"][slot], ids.shape[1])] == prefix
        assert found["positions"][slot] == len(prefix) - 1
        assert found["parents"][slot] == slots.get(prefix[:-1], ids.size)
    expected = np.eye(ids.size, dtype=bool)
    for prefix, slot in slots.items():
        expected[slot, [slots[prefix[:n]] for n in range(1, len(prefix) + 1)][-4:]] = True
    np.testing.assert_array_equal(backend.run(windowed_mask, ids, mask)[0], expected)


def rollouts():
    """Nested forks, a duplicate, a prefix and an empty row, shuffled and padded on both sides."""
    rng = np.random.default_rng(0)
    prompt, turn, other, *ends = (rng.integers(1, 50, n) for n in (70, 30, 20, 25, 3, 66, 9))
    rows = [(prompt, turn, ends[0]), (prompt, turn, ends[1]), (prompt, ends[2]), (prompt, ends[2])]
    rows += [(prompt, turn), (other, ends[3]), (other[:0],), (prompt[:1], other)]
    ids = np.zeros((len(rows), 140), np.int32)
    for row, pieces in zip(rng.permutation(len(rows)), rows, strict=True):
        tokens = np.concatenate(pieces)
        ids[row, row % 4 : row % 4 + len(tokens)] = tokens
    return ids


@pytest.mark.heavy
@product_backends
@pytest.mark.parametrize("options", [{}, {"window": (40, 0)}, {"window": (0, 0), "soft_cap": 1.0}])
@pytest.mark.parametrize("has_sinks", [False, True], ids=["", "sinks"])
def test_attention_and_its_gradients_are_those_of_each_row_alone(backend, options, has_sinks):
    def program(plan):
        def run(lib, *arrays):
            *tables, ids = arrays
            layout, segments = plan(lib, ids)
            q, k, v = (table[lib.pack(ids, layout)] for table in tables[:3])
            sinks = tables[3] if has_sinks else None
            out = lib.segment_attention(q, k, v, segments, causal=True, sinks=sinks, **options)
            return lib.unpack(out, layout)

        return run

    def shared(lib, ids):
        layout = lib.plan_shared(ids, ids != 0, capacity=256)
        return layout, layout.branches

    def alone(lib, ids):
        layout = lib.plan(ids != 0)
        return layout, layout.segment_ids

    tables = [normal(0, 50, 4, 4), normal(1, 50, 2, 4), normal(2, 50, 2, 4), normal(3, 4)]
    assert_matches_along_a_direction(
        backend, program(shared), tables[: 3 + has_sinks], rollouts(), reference=program(alone)
    )


@product_backends
@pytest.mark.parametrize("ids", [IDS, IDS[:3]])
def test_a_nan_reaches_only_the_rows_that_hold_it(backend, ids):
    def program(lib, v, ids):
        layout = lib.plan_shared(ids, ids != 0, capacity=5)
        v = lib.pack(v, layout)
        return lib.unpack(lib.segment_attention(v, v, v, layout.branches, causal=True), layout)

    out = backend.run(program, np.where(ids == 7, np.nan, 1).astype("f")[..., None, None], ids)
    np.testing.assert_array_equal(np.isnan(out[..., 0, 0]), ids == 7)


@product_backends
@pytest.mark.parametrize("ids", [IDS, 0 * IDS, IDS[:0], IDS[:, :0]])
@pytest.mark.parametrize("spare", [0, 2])
def test_unpack_undoes_pack(backend, ids, spare):
    def program(lib, ids):
        layout = lib.plan_shared(ids, ids != 0, capacity=capacity)
        packed = lib.pack({"x": ids}, layout, fill=-1)
        return packed["x"], lib.unpack(packed, layout, fill={"x": -7})["x"]

    capacity = 5 * bool(ids.any()) + spare
    packed, padded = backend.run(program, ids)
    assert packed.tolist() == [5, 6, 7, 8, 9] * bool(ids.any()) + [-1] * spare
    np.testing.assert_array_equal(padded, np.where(ids, ids, -7))


@product_backends
@pytest.mark.parametrize("other", [2, np.nan])
def test_values_that_differ_on_a_shared_token_are_refused(backend, other):
    def program(**options):
        def run(lib, x, ids):
            return lib.pack({"x": x}, lib.plan_shared(ids, ids != 0, capacity=5), **options)["x"]

        return run

    ids = ints([[5, 6, 7], [0, 5, 8]])
    x = np.ones((2, 3, 2), np.float32)
    x[1, 0] = x[1, 2] = other
    np.testing.assert_array_equal(backend.run(program(), x, ids)[:, 0], [1, 1, 1, other, 0])
    x[1, 1, 1] = other
    with backend.raises(r"tree\['x'\] differs between rows .* row 1, grid position 1"):
        backend.run(program(), x, ids)
    assert backend.run(program(check=False), x, ids)[0].tolist() == [1, 1]


@product_backends
@pytest.mark.parametrize(("capacity", "size"), [(None, 5), (Buckets([4, 8, 64]), 8)])
def test_a_capacity_that_follows_the_distinct_tokens(backend, capacity, size):
    if backend.is_traced:
        with backend.raises((TypeError, "Pass an int")):
            planned(backend, IDS, IDS != 0, capacity=capacity)
    else:
        assert len(planned(backend, IDS, IDS != 0, capacity=capacity)["indices"]) == size


@product_backends
@pytest.mark.parametrize(
    ("ids", "mask", "match"),
    [
        (IDS, IDS != 0, "has 5 distinct tokens, but capacity is 4"),
        (IDS[:1], IDS[:1], "must hold only 0 and 1"),
        (IDS[:1], IDS != 0, r"input_ids has shape \(1, 4\)"),
        (IDS[0], IDS[0] != 0, r"must have shape \(batch, seq_len\)"),
        (IDS.astype("f"), IDS != 0, (TypeError, "input_ids must hold integers")),
    ],
)
def test_bad_input(backend, ids, mask, match):
    with backend.raises(match):
        planned(backend, ids, mask, capacity=4)


@product_backends
@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda lib, layout: lib.segment_mask(layout.branches), "need causal=True"),
        (
            lambda lib, x: lib.segment_mask(x.branches, causal=True, block_ids=x.positions),
            "no block_ids",
        ),
        (lambda lib, layout: lib.segment_positions(layout.branches), (TypeError, "segment_ids")),
        (lambda lib, x: lib.zigzag_split(x.positions, x, parts=1), (TypeError, "got SharedLayout")),
    ],
)
def test_what_assumes_one_row_for_each_slot_refuses_a_tree(backend, call, match):
    with backend.raises(match):
        backend.run(lambda lib, ids: call(lib, lib.plan_shared(ids, ids != 0, capacity=6)), IDS)
