"""What `plan_micro_batches` promises on both backends. The counts come from plain sets."""

import itertools
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpack
from tests import reference
from tests.backends import PRODUCT, floats, ints, normal

backends = pytest.mark.parametrize(
    "backend", [x for x in PRODUCT if not x.is_traced], ids=lambda backend: backend.name
)


def distinct(ids, mask, rows):
    return len(set(reference.prefixes(ids[rows], mask[rows]).values()))


def held(part):
    return [row for row in part.rows.tolist() if row >= 0]


@st.composite
def batches(draw):
    """Ids from a tiny vocabulary, so that the trees fork everywhere, with padding anywhere."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    shape = draw(st.integers(1, 24)), draw(st.integers(1, 8))
    ids = rng.integers(0, draw(st.integers(1, 3)), shape, np.int32)
    mask = rng.random(shape) < draw(st.sampled_from([0.2, 0.7, 1]))
    groups = rng.integers(0, shape[0], shape[0]) if draw(st.booleans()) else np.arange(shape[0])
    return ids, mask, groups, draw(st.booleans()), draw(st.integers(0, 12)), draw(st.integers(1, 4))


@pytest.mark.heavy
@backends
@given(batch=batches())
def test_the_parts_hold_every_row_once_and_fit(backend, batch):
    ids, mask, groups, is_shared, spare, ranks = batch

    def size(rows):
        return distinct(ids, mask, rows) if is_shared else mask[rows].sum()

    capacity = int(max(1, *(size(groups == key) for key in groups))) + spare

    def program(lib, ids, mask):
        options = {"input_ids": ids if is_shared else None, "groups": groups, "num_ranks": ranks}
        found = []
        for rank in range(ranks):
            parts = lib.plan_micro_batches(mask, capacity=capacity, rank=rank, **options)
            assert {part.layout.capacity for part in parts} == {capacity}
            assert {type(part.layout).__name__ == "SharedLayout" for part in parts} == {is_shared}
            packed = [lib.pack(part.take(ids), part.layout) for part in parts]
            again = [lib.unpack(x, part.layout) for x, part in zip(packed, parts, strict=True)]
            found.append(([part.rows for part in parts], parts.join(again)))
        return found

    by_rank, joined = zip(*backend.run(program, ids + 1, mask), strict=True)
    np.testing.assert_array_equal(sum(joined), (ids + 1) * mask)
    assert len(set(map(len, by_rank))) == 1
    rows = [part for own in by_rank for part in own]
    assert sorted(row for part in rows for row in part if row >= 0) == list(range(len(ids)))
    if backend.name.startswith("torch"):
        assert all(len(set(part >= 0)) == 1 for part in rows)
    else:
        assert len(set(map(len, rows))) == 1
    for own in (part[part >= 0] for part in rows):
        assert size(own) <= capacity
        for key, members in itertools.groupby(own, groups.__getitem__):
            assert list(members) == np.flatnonzero(groups == key).tolist()
    options = {"input_ids": ids if is_shared else None, "groups": groups, "num_ranks": ranks}
    in_jax = jaxpack.plan_micro_batches(mask, capacity=capacity, **options)
    assert list(map(held, in_jax)) == [x[x >= 0].tolist() for x in by_rank[0]]


@pytest.mark.parametrize("backend", [x for x in PRODUCT if x.name == "eager"])
def test_take_gives_zeros_for_empty_rows_and_ignored_labels(backend):
    def program(lib, mask, tree):
        (part,) = lib.plan_micro_batches(mask, capacity=8)
        return part.rows, part.take({**tree, "temperature": 0.5, "absent": None})

    ids = ints([[1, 2], [3, 4], [5, 6]])
    tree = {"labels": ids, "x": floats([np.nan, 1, 2]), "by_row": {"labels": ids[:, 0]}}
    tree["label"] = ints(np.eye(3, 5))
    rows, taken = backend.run(program, ids > 0, tree | {"shift_labels": ids > 0})
    assert rows.tolist() == [0, 1, 2, -1]
    assert taken["labels"].tolist() == [*ids.tolist(), [-100, -100]]
    assert taken["label"].tolist() == [*np.eye(3, 5).tolist(), [0] * 5]
    assert taken["by_row"]["labels"].tolist() == [1, 3, 5, 0]
    assert taken["shift_labels"].tolist() == [[True, True]] * 3 + [[False, False]]
    np.testing.assert_array_equal(taken["x"], [np.nan, 1, 2, 0])
    assert (taken["temperature"], taken["absent"]) == (0.5, None)


@pytest.mark.parametrize("backend", [x for x in PRODUCT if x.name == "torch"])
@pytest.mark.parametrize("size", [1, 2])
def test_in_torch_only_an_idle_rank_has_empty_rows_and_they_have_no_class(backend, size):
    def program(lib, mask, labels):
        options = {"capacity": 8, "groups": [0] * size, "num_ranks": 2}
        shares = [lib.plan_micro_batches(mask, rank=rank, **options) for rank in range(2)]
        return [part.take({"labels": labels})["labels"] for (part,) in shares]

    found = backend.run(program, np.ones((size, 2), bool), ints([1] * size))
    assert sorted(x.tolist() for x in found) == [[-100] * size, [1] * size]


@backends
@pytest.mark.parametrize("shape", [(3, 4, 6), (4, 4, 6), (4, 4, 4), (3, 1, 6)])
def test_positions_with_several_axes_are_cut_by_row(backend, shape):
    def program(lib, mask, positions):
        parts = lib.plan_micro_batches(mask, capacity=6)
        taken = [part.take({"position_ids": positions}) for part in parts]
        return [part.rows for part in parts], taken, parts.join(taken)

    positions = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    mask = np.arange(shape[2]) < ints([[4], [1], [3], [1]])[: shape[1]]
    by_part, taken, joined = backend.run(program, mask, positions)
    for rows, found in zip(by_part, taken, strict=True):
        own = rows[rows >= 0]
        np.testing.assert_array_equal(found["position_ids"][:, : len(own)], positions[:, own])
    np.testing.assert_array_equal(joined["position_ids"], positions)


@backends
@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("positions", (3, 3, 4), "either of the first two"),
        ("position_ids", (3, 1, 4), "batch, seq"),
    ],
)
def test_an_array_whose_rows_are_in_doubt_is_refused(backend, key, shape, message):
    def program(lib, mask, x):
        return lib.plan_micro_batches(mask, capacity=4)[0].take({key: x})

    with backend.raises(message):
        backend.run(program, MASK, np.zeros(shape, np.int32))


@backends
def test_gradients_flow_through_take_and_join(backend):
    def program(lib, x, mask):
        parts = lib.plan_micro_batches(mask, capacity=4)
        return parts.join([{"y": part.take(x) ** 2 + 1} for part in parts])["y"]

    mask = np.arange(4) < ints([[4], [1], [0], [3], [2]])
    x, d_out = normal(0, 5, 3), normal(1, 5, 3)
    np.testing.assert_allclose(backend.run(program, x, mask), x**2 + 1, rtol=1e-6)
    (gradient,) = backend.gradients(program, [x], [mask], d_out)
    np.testing.assert_allclose(gradient, 2 * x * d_out, rtol=1e-5)


@backends
def test_each_part_gets_the_smallest_bucket(backend):
    def program(lib, mask):
        parts = lib.plan_micro_batches(mask, capacity=jaxpack.Buckets([2, 4, 8]))
        return [part.layout.capacity for part in parts]

    assert backend.run(program, np.arange(8) < ints([[3], [7]])) == [8, 4]


@backends
def test_groups_of_one_size_can_be_reshaped(backend):
    def program(lib, mask):
        keys = ["b", "a", "c"] * 3
        return [part.rows for part in lib.plan_micro_batches(mask, capacity=6, groups=keys)]

    parts = backend.run(program, np.ones((9, 1), bool))
    groups = sorted(group for rows in parts for group in rows.reshape(-1, 3).tolist())
    empty = [] if backend.name.startswith("torch") else [[-1] * 3]
    assert groups == [*empty, [0, 3, 6], [1, 4, 7], [2, 5, 8]]


@pytest.mark.parametrize("backend", [x for x in PRODUCT if x.name in ("eager", "torch")])
def test_parts_can_be_pickled(backend):
    def program(lib, x):
        parts = lib.plan_micro_batches(x > 0, capacity=2)
        again = pickle.loads(pickle.dumps(parts))
        assert jax.tree.structure(again[0]) == jax.tree.structure(parts[0])
        return again.join([part.take(x) for part in again])

    assert backend.run(program, ints([[1, 2], [3, 0]])).tolist() == [[1, 2], [3, 0]]


MASK = np.arange(4) < ints([[2], [4], [1]])


@backends
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 3}, "row 1 has 4 tokens, but capacity is 3"),
        ({"capacity": jaxpack.Buckets([2, 3])}, "row 1 has 4 tokens"),
        ({"groups": ["x", "y", "y"]}, "group 'y', which begins at row 1, needs 5 slots"),
        ({"groups": [[0, 1], [2]]}, "a key for each of 3 rows"),
        ({"groups": [0, None, 1]}, (TypeError, r"groups\[1\] is None")),
        ({"groups": [0.0, np.nan, 1.0]}, (TypeError, "must be an int or a string")),
        ({"capacity": None}, (TypeError, "capacity must be an int")),
        ({"capacity": 0}, "capacity must be at least 1"),
        ({"capacity": 2**40}, "the limit is"),
        ({"num_ranks": 2, "rank": 2}, "rank must be below num_ranks"),
        ({"num_ranks": 10**9}, "the limit is"),
        ({"mask": MASK * 2}, "only 0 and 1"),
        ({"mask": MASK[0]}, r"shape \(batch, seq_len\)"),
        ({"mask": MASK[:0]}, "mask has no rows"),
        ({"input_ids": ints([[1]])}, "must have the shape of mask"),
        ({"input_ids": floats(MASK)}, (TypeError, "must hold integers")),
    ],
)
def test_bad_input(backend, options, message):
    with backend.raises(message):
        backend.call("plan_micro_batches", **{"mask": MASK, "capacity": 4, **options})


@backends
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda parts, x: parts[0].take({"a": x[:2]}), r"tree\['a'\] has shape \(2, 4\)"),
        (lambda parts, x: parts[0].take(["a", "b", "c"]), (TypeError, r"tree\[0\] must be")),
        (lambda parts, x: parts.join([parts[0].take(x)]), "each of 2 micro-batches, got 1"),
        (lambda parts, x: parts.join([x, x]), "its micro-batch's rows, empty ones too"),
        (lambda parts, x: parts.join([{"a": x}, {"b": x}]), "another structure"),
        (lambda parts, x: parts.join([parts[0].take(x), parts[1].take(x[:, :2])]), "the shape of"),
        (lambda parts, x: parts.join([parts[0].take(x), parts[1].take(x * 0.5)]), "the first is"),
    ],
)
def test_bad_use_of_parts(backend, misuse, message):
    with backend.raises(message):
        backend.run(lambda lib, x: misuse(lib.plan_micro_batches(x, capacity=4), x), MASK)


def test_planning_under_jit_is_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda mask: jaxpack.plan_micro_batches(mask, capacity=4))(MASK)
