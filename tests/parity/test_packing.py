import chex
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpack import Buckets
from tests.backends import (
    REFERENCE,
    assert_gradients_match,
    every_backend,
    floats,
    ints,
    normal,
    product_backends,
)
from tests.parity.strategies import masks

FIELDS = [
    "indices",
    "segment_ids",
    "positions",
    "seqlens",
    "cu_seqlens",
    "cu_seqlens_padded",
    "overflow",
]
RAGGED = np.arange(5) < ints([[1], [5]])


def round_trip(**options):
    def program(lib, x, mask):
        layout = lib.plan(mask, **options)
        packed = lib.pack(x, layout)
        return packed, lib.unpack(packed, layout), {f: getattr(layout, f) for f in FIELDS}

    return program


@every_backend
def test_each_token_returns_to_its_own_column(backend):
    ids = ints([[0, 0, 11, 12], [0, 21, 22, 0]])
    packed, back, _ = backend.run(round_trip(**backend.sized(4)), ids, ids != 0)
    assert packed.tolist() == [11, 12, 21, 22]
    assert back.tolist() == ids.tolist()


@every_backend
def test_alignment(backend):
    ids = ints([[5, 1, 1, 1, 1], [6, 7, 8, 9, 3]])
    packed, _, layout = backend.run(round_trip(align=4, **backend.sized(12)), ids, RAGGED)
    assert packed.tolist() == [5, 0, 0, 0, 6, 7, 8, 9, 3, 0, 0, 0]
    assert {field: value.tolist() for field, value in layout.items()} == {
        "indices": [0, 10, 10, 10, 5, 6, 7, 8, 9, 10, 10, 10],
        "segment_ids": [1, 0, 0, 0, 2, 2, 2, 2, 2, 0, 0, 0],
        "positions": [0, 0, 0, 0, 0, 1, 2, 3, 4, 0, 0, 0],
        "seqlens": [1, 5],
        "cu_seqlens": [0, 1, 6],
        "cu_seqlens_padded": [0, 4, 12],
        "overflow": 0,
    }
    assert {value.dtype for name, value in layout.items() if name != "indices"} == {
        np.dtype("int32")
    }


@product_backends
@settings(max_examples=12)
@given(mask=masks(), align=st.sampled_from([1, 3]))
def test_any_mask_matches_the_reference(backend, mask, align):
    x = normal(0, *mask.shape, 2)
    program = round_trip(align=align, capacity=47)
    chex.assert_trees_all_equal(backend.run(program, x, mask), REFERENCE.run(program, x, mask))


@product_backends
@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)])
@pytest.mark.parametrize("capacity", [None, 4])
def test_a_batch_without_tokens(backend, shape, capacity):
    program = round_trip(capacity=capacity or (1 if backend.is_traced else None), align=2)
    arrays = normal(0, *shape, 2), np.zeros(shape, bool)
    chex.assert_trees_all_equal(backend.run(program, *arrays), REFERENCE.run(program, *arrays))


@product_backends
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, np.float32])
def test_a_mask_of_any_dtype(backend, dtype):
    _, _, layout = backend.run(round_trip(capacity=6), normal(0, 2, 5), RAGGED.astype(dtype))
    assert layout["indices"].tolist() == [0, 5, 6, 7, 8, 9]


@product_backends
def test_nan_in_padding_or_filler_reaches_no_value_and_no_gradient(backend):
    x = floats([[1, 2, np.nan], [np.nan, np.nan, 3]])
    mask = ~np.isnan(x)
    packed = floats([1, 2, 3, np.nan])

    def pack(lib, x, mask):
        return lib.pack(x, lib.plan(mask, capacity=4))

    def unpack(lib, x, mask):
        return lib.unpack(x, lib.plan(mask, capacity=4))

    assert backend.run(pack, x, mask).tolist() == [1, 2, 3, 0]
    assert backend.gradients(unpack, [packed], [mask], x)[0].tolist() == [1, 2, 3, 0]
    assert backend.run(unpack, packed, mask).tolist() == [[1, 2, 0], [0, 0, 3]]
    assert backend.gradients(pack, [x], [mask], packed)[0].tolist() == [[1, 2, 0], [0, 0, 3]]


@product_backends
def test_gradients(backend):
    def program(lib, x, mask):
        layout = lib.plan(mask, capacity=9, align=2)
        return lib.unpack(lib.pack(x, layout, fill=2) ** 2, layout, fill=3)

    assert_gradients_match(backend, program, [normal(0, 2, 5, 2)], RAGGED)


@product_backends
def test_a_tree_with_a_fill_for_each_key(backend):
    def program(lib, ids, mask):
        tree = {"labels": ids, "more": [mask, None, {"labels": ids}], "listed": [[7, 8], [9, 6]]}
        layout = lib.plan(mask, capacity=3)
        packed = lib.pack(tree, layout, fill={"labels": -100, "more": True})
        listed = packed.pop("listed")
        return packed, listed.tolist() if not backend.is_traced else listed

    ids = ints([[1, 0], [0, 2]])
    packed, listed = backend.run(program, ids, ids != 0)
    labels = ints([1, 2, -100])
    expected = {"labels": labels, "more": [np.ones(3, bool), None, {"labels": labels}]}
    chex.assert_trees_all_equal(packed, expected, strict=True)
    assert list(listed) == [7, 6, 0]


@product_backends
@pytest.mark.parametrize(
    ("options", "of_ids", "of_labels"),
    [
        ({}, 0, -100),
        ({"fill": 7}, 7, -100),
        ({"fill": {"ids": 7}}, 7, -100),
        ({"fill": {"pair": 7}}, 7, -100),
        ({"fill": {"labels": 0, "shift_labels": 0}}, 0, 0),
    ],
)
def test_labels_are_ignored_on_filler_and_padding_unless_named(backend, options, of_ids, of_labels):
    def program(lib, ids):
        layout = lib.plan(ids != 0, capacity=2)
        tree = {"pair": {"ids": ids, "labels": ids, "shift_labels": [ids]}}
        packed = lib.pack(tree, layout, **options)
        return packed["pair"], lib.unpack(packed, layout, **options)["pair"]

    for moved in backend.run(program, ints([[5, 0]])):
        assert moved["ids"].ravel().tolist() == [5, of_ids]
        assert moved["labels"].ravel().tolist() == [5, of_labels]
        assert moved["shift_labels"][0].ravel().tolist() == [5, of_labels]


@product_backends
def test_unsigned_labels_are_refused_only_where_they_need_a_fill(backend):
    def split(lib, labels):
        return lib.zigzag_split({"labels": labels[0]}, lib.plan(labels != 0, capacity=2), parts=1)

    def pack(lib, labels):
        return lib.pack({"labels": labels}, lib.plan(labels != 0, capacity=3))

    labels = np.array([[5, 6]], np.uint8)
    assert backend.run(split, labels)["labels"].tolist() == [[5, 6]]
    with backend.raises("labels.* is -100, which .*uint8 cannot hold"):
        backend.run(pack, labels)


@product_backends
@pytest.mark.parametrize(
    ("dtype", "fill", "match"),
    [
        (np.uint8, -100, "-100, which .*uint8 cannot hold"),
        (np.int32, 0.5, "cannot hold"),
        (np.int32, float("nan"), "cannot hold"),
        (np.int32, 2**31, "cannot hold"),
        (np.float16, 1e9, "cannot hold"),
        (bool, 2, "cannot hold"),
        (np.int32, {"id": -100}, "key 'id', but the tree's keys are .'ids'."),
        (np.int32, "0", (TypeError, "must be a number")),
    ],
)
def test_a_bad_fill(backend, dtype, fill, match):
    def program(lib, x, mask):
        return lib.pack({"ids": x}, lib.plan(mask, capacity=8), fill=fill)

    with backend.raises(match):
        backend.run(program, RAGGED.astype(dtype), RAGGED)


@product_backends
def test_buckets_and_overflow(backend):
    mask = np.arange(3) < ints([[3], [3], [1]])
    with backend.raises(r"needs 12 slots \(7 tokens aligned to 4\), but capacity is 8"):
        backend.run(round_trip(align=4, capacity=8), mask, mask)
    if backend.is_traced:
        for capacity in (None, Buckets([8, 16])):
            with backend.raises((TypeError, "mask, which is traced")):
                backend.run(round_trip(capacity=capacity), mask, mask)
        return
    assert len(backend.run(round_trip(align=4, capacity=Buckets([8, 16])), mask, mask)[0]) == 16
    with backend.raises("needs 12 slots .* capacity is 8"):
        backend.run(round_trip(align=4, capacity=Buckets([4, 8])), mask, mask)


@product_backends
@pytest.mark.parametrize(
    ("mask", "match"),
    [
        (ints([[1, 1, 2, 2, 2, 0]]), "holds 2. It looks like segment ids"),
        (floats([[0, 0, -np.inf]]), "holds -inf. It looks additive"),
        (ints([[0, 0, -10000]]), "looks additive"),
        (floats([[1, 0.5]]), "holds 0.5"),
        (floats([[1, np.nan]]), "holds nan"),
        (ints([1, 0]), r"shape \(batch, seq_len\), got \(2,\)"),
    ],
)
def test_a_bad_mask(backend, mask, match):
    with backend.raises(match):
        backend.run(round_trip(capacity=8), mask, mask)


@product_backends
@pytest.mark.parametrize(
    ("program", "match"),
    [
        (lambda lib, m: lib.plan(m, capacity=8, align=0), "align must be at least 1"),
        (lambda lib, m: lib.plan(m, capacity=8.0), (TypeError, "capacity must be an int")),
        (lambda lib, m: lib.plan(m, capacity=[8]), (TypeError, r"Try jaxpack.Buckets\(\[8\]\)")),
        (lambda lib, m: lib.plan(m, capacity=2**31), "the limit"),
        (lambda lib, m: lib.plan(m, capacity=8, align=2**30), "the limit"),
        (lambda lib, m: lib.pack(m.T, lib.plan(m, capacity=8)), r"must start with \(2, 5\)"),
        (lambda lib, m: lib.pack(m[None], lib.plan(m, capacity=8)), "move any other axis last"),
        (lambda lib, m: lib.unpack(m[0], lib.plan(m, capacity=8)), r"must start with \(8,\)"),
        (lambda lib, m: lib.pack(m, m), (TypeError, "must be a Layout")),
    ],
)
def test_bad_arguments(backend, program, match):
    with backend.raises(match):
        backend.run(program, RAGGED)
