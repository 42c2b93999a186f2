"""What callers really hand over, on both backends."""

import collections
import dataclasses
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpack
from tests.backends import floats, ints, product_backends
from tests.parity.libraries import libraries_with_arrays

IDS = ints([[5, 0], [6, 7]])


@product_backends
def test_prompt_lengths_as_a_column(backend):
    spans = ints([[5, 6, 7, 8, 9, 0]]), ints([2, 3]), ints([0, 2, 6])
    rows = backend.call("postprocess_packed_seqs", *spans, 3, ints([[1], [2]]))
    assert rows.tolist() == [[5, 0, 0], [8, 0, 0]]


@product_backends
def test_flat_labels_and_positions(backend):
    flat = ints([0, 1, 0, 1]), IDS.ravel()
    found = backend.call("unpad_input", IDS, IDS != 0, *flat, **backend.sized(3))
    assert [x.tolist() for x in found[4:]] == [[0, 0, 1], [5, 6, 7]]


@product_backends
@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_unsigned_ids(backend, dtype):
    top = np.iinfo(dtype).max
    ids = np.array([[5, 0], [6, top - 1]], dtype)

    def program(lib, ids, mask):
        layout = lib.plan(mask, capacity=4)
        packed = lib.pack(ids, layout, fill=top)
        labels = lib.next_token_labels(packed, layout.segment_ids, ignore_index=1)
        last = lib.segment_pool(packed, layout.segment_ids, num_segments=2, mode="last")
        return packed, lib.unpack(packed, layout, fill=top), labels, last

    found = backend.run(program, ids, ids != 0)
    assert {x.dtype for x in found} == {np.dtype(dtype)}
    assert [x.tolist() for x in found] == [
        [5, 6, top - 1, top],
        [[5, top], [6, top - 1]],
        [1, top - 1, 1, 1],
        [5, top - 1],
    ]


@libraries_with_arrays
def test_what_a_tokenizer_returns(lib, convert):
    encoding = pytest.importorskip("transformers").BatchEncoding
    layout = lib.plan(convert(IDS != 0), capacity=4)
    batch = [encoding({"input_ids": convert(IDS), "labels": IDS.tolist()})]
    (packed,) = lib.pack(batch, layout, fill={"labels": -100})
    assert {name: x.tolist() for name, x in packed.items()} == {
        "input_ids": [5, 6, 7, 0],
        "labels": [5, 6, 7, -100],
    }


@libraries_with_arrays
def test_a_fill_for_the_field_of_a_named_tuple(lib, convert):
    batch = collections.namedtuple("Batch", "ids labels")(convert(IDS), convert(IDS))
    packed = lib.pack(batch, lib.plan(convert(IDS != 0), capacity=4), fill={"labels": -100})
    assert (packed.ids.tolist(), packed.labels.tolist()) == ([5, 6, 7, 0], [5, 6, 7, -100])


@pytest.mark.parametrize(
    ("mode", "value", "share"), [("sum", 1024, 1), ("mean", 1, 2**-10), ("max", 1, 2**-10)]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_counts_past_256(mode, value, share, dtype):
    torch = pytest.importorskip("torch")
    torch_bridge = pytest.importorskip("torch_bridge")
    ids = np.ones(1024, np.int32)
    options = {"num_segments": 1, "mode": mode}
    in_jax = jax.value_and_grad(lambda x: jaxpack.segment_pool(x, ids, **options)[0])
    x = torch.ones(1024, dtype=getattr(torch, dtype), requires_grad=True)
    (pooled,) = torch_bridge.segment_pool(x, ids, **options)
    for got, gradient in (in_jax(jnp.ones(1024, dtype)), (pooled, *torch.autograd.grad(pooled, x))):
        assert (got.item(), set(gradient.tolist())) == (value, {share})


@product_backends
def test_the_maximum_of_long_and_scattered_segments(backend):
    random = np.random.default_rng(0)
    ids = random.choice(5, 700, p=[0.1, 0.8, 0.098, 0, 0.002]).astype(np.int32)
    x = random.normal(size=(700, 2)).astype(np.float32) - 9
    x[ids == 0] = np.nan
    x[ids == 2, 0] = -np.inf
    expected = [x[ids == n].max(0) if n in ids else [0, 0] for n in range(1, 6)]
    found = backend.call("segment_pool", x, ids, num_segments=5, mode="max")
    np.testing.assert_array_equal(found, expected)


@product_backends
def test_an_absurd_size_is_refused(backend):
    with backend.raises("seq_len is 1,099,511,627,776"):
        backend.call("postprocess_packed_seqs", floats([[1, 1]]), ints([2]), ints([0, 2]), 2**40)
    with backend.raises("num_segments is 1,099,511,627,776"):
        backend.call("segment_pool", floats([1, 1]), ints([1, 1]), num_segments=2**40)


@libraries_with_arrays
@pytest.mark.parametrize("has_field", [False, True])
def test_megatron_gets_total_tokens_if_it_takes_them(lib, convert, has_field, monkeypatch):
    layout = lib.plan(convert(IDS != 0), align=2)
    fields = [*layout.packed_seq_params(), *["total_tokens"] * has_field]
    module = types.SimpleNamespace(PackedSeqParams=dataclasses.make_dataclass("Params", fields))
    monkeypatch.setitem(sys.modules, "megatron.core.packed_seq_params", module)
    params = module.PackedSeqParams(**layout.packed_seq_params())
    assert getattr(params, "total_tokens", None) == (4 if has_field else None)
