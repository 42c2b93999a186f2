"""Images of different sizes, and buckets for them."""

import datasets
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpack
from jaxpack.data import Counts, PackedBatches, pack_sequences, pack_stream
from tests.jaxpack.data.examples import ids_of, rows_of

IMAGE = 9


def example(at, sizes):
    images = [np.full((size, 2), 10 * at + n, np.float32) for n, size in enumerate(sizes)]
    return {"input_ids": [1] + [IMAGE] * sum(sizes), "p": images}


EXAMPLES = [example(0, [2]), example(1, []), example(2, [1, 3]), example(3, [2, 2])]


def assert_holds(row, examples):
    images = [(n, image) for n, at in enumerate(ids_of(row), 1) for image in examples[at]["p"]]
    expected = [
        (patch.tolist(), owner, number, position)
        for number, (owner, image) in enumerate(images, 1)
        for position, patch in enumerate(image)
    ]
    assert row["num_p"] == len(expected)
    columns = (row[key].tolist() for key in ("p", "p_segment_ids", "p_image_ids", "p_positions"))
    filler = [([0, 0], 0, 0, 0)] * (len(row["p"]) - len(expected))
    assert list(zip(*columns, strict=True)) == expected + filler


@given(st.lists(st.lists(st.integers(0, 4), max_size=3), max_size=30), st.booleans())
def test_each_image_gets_its_own_id_and_positions_in_the_smallest_bucket(sizes, streamed):
    examples = [example(at, each) for at, each in enumerate([[1, 2], *sizes])]
    options = {"buckets": [8, 16], "rows": 2, "max_segments": 5, "images": {"p": [2, 6, 12]}}
    if streamed:
        batches = list(pack_stream(examples, buffer_size=8, counts=(counts := Counts()), **options))
    else:
        counts = (batches := PackedBatches(examples, **options)).counts
    for row in rows_of(batches):
        assert_holds(row, examples)
    assert sorted(at for row in rows_of(batches) for at in ids_of(row)) == [*range(len(examples))]
    for batch in batches:
        assert batch["p"].shape[1] == min(n for n in (2, 6, 12) if n >= batch["num_p"].max())
    entries = 3 + sum(map(sum, sizes))
    slots = sum(batch["p_positions"].size for batch in batches)
    assert (counts.image_entries, counts.image_slots) == ({"p": entries}, {"p": slots})
    assert counts.image_fill == {"p": entries / slots}


@pytest.mark.parametrize(
    "pack",
    [
        lambda **o: PackedBatches(EXAMPLES, **o)[0],
        lambda **o: PackedBatches(datasets.Dataset.from_list(EXAMPLES), **o)[0],
        lambda **o: PackedBatches(datasets.Dataset.from_list(EXAMPLES).with_format("np"), **o)[0],
        lambda **o: PackedBatches(
            EXAMPLES, lengths={"input_ids": [3, 1, 5, 5], "p": [2, 0, 4, 4]}, ragged="p", **o
        )[0],
        lambda **o: pack_sequences(EXAMPLES, max_segments=4, **o),
    ],
)
def test_every_source(pack):
    batch = pack(buckets=16, images={"p": 12})
    assert sorted(ids_of(batch)) == [0, 1, 2, 3]
    assert_holds(batch, EXAMPLES)


def test_images_of_one_size_are_whole_entries_unless_they_are_called_ragged():
    whole = PackedBatches(EXAMPLES[3:], buckets=8, images={"p": 4})[0]
    assert whole["p"].shape == (4, 2, 2)
    assert [key for key in whole if "p" in key.split("_")] == ["p", "num_p", "p_segment_ids"]
    assert_holds(
        PackedBatches(EXAMPLES[3:], buckets=8, images={"p": 4}, ragged="p")[0], EXAMPLES[3:]
    )


def test_a_request_with_no_image_takes_the_shape_of_an_empty_array():
    request = [{"input_ids": [1]}, {"input_ids": [2], "p": np.zeros((0, 0, 2), np.float32)}]
    batch = pack_sequences(request, buckets=2, max_segments=2, images={"p": [4, 8]}, ragged="p")
    assert (batch["p"].shape, batch["p"].dtype, batch["num_p"]) == ((4, 2), np.float32, 0)


def test_every_rank_has_the_same_buckets_and_rows_with_like_needs_share_a_step():
    examples = [{**example(at, [at % 2 * 6]), "input_ids": [1] * 8} for at in range(16)]
    options = {"buckets": 8, "images": {"p": jaxpack.Buckets([1, 6])}, "ragged": "p"}
    ranks = [PackedBatches(examples, rank=rank, num_ranks=2, **options) for rank in (0, 1)]
    first, second = ([len(batch["p"]) for batch in batches] for batches in ranks)
    assert first == second and sorted(first) == [1] * 4 + [6] * 4
    assert "images={'p': Buckets([1, 6])}" in repr(ranks[0])


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        ([example(0, [1]), example(1, [2])], {}, "or pass ragged='p'"),
        (EXAMPLES[2:3], {"lengths": {"input_ids": [5], "p": [2]}}, "Pass ragged='p'"),
        (
            [{"input_ids": [1], "p": [np.ones((2, 3)), np.ones((3, 2))]}],
            {},
            "Cut each into patches",
        ),
        ([example(0, [4, 5])], {}, r"needs 9, but images\['p'\] is 8"),
        (EXAMPLES, {"ragged": "q"}, r"ragged names \['q'\]"),
    ],
)
def test_bad_input(examples, options, message):
    with pytest.raises(ValueError, match=message):
        list(PackedBatches(examples, buckets=16, images={"p": 8}, **options))


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"]
)
def test_the_merge_takes_a_batch_of_rows_as_it_comes(transform):
    from flax import nnx

    embed = jaxpack.nn.MultimodalEmbed(4, 2, placeholder_token_id=IMAGE, rngs=nnx.Rngs(0))

    @transform
    def merged(batch):
        owners = {
            "segment_ids": batch["segment_ids"],
            "embedding_segment_ids": batch["p_segment_ids"],
        }
        by_count = embed(batch["input_ids"], batch["p"], num_embeddings=batch["num_p"])
        return embed(batch["input_ids"], batch["p"], **owners), by_count

    (batch,) = PackedBatches(EXAMPLES, buckets=8, rows=2, images={"p": 7})
    for result in merged(batch):
        placed = np.asarray(result)[batch["input_ids"] == IMAGE]
        np.testing.assert_array_equal(placed, batch["p"][batch["p_segment_ids"] != 0])
    batch["p_segment_ids"][1, 0] += 1
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="placeholders in segment"):
        jax.block_until_ready(merged(batch))


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_unchecked_a_wrong_count_stays_in_its_own_example(convert):
    merged = jaxpack.merge_multimodal_embeddings(
        [9, 9, 9],
        convert([[5]] * 3),
        [[10], [20], [21]],
        9,
        segment_ids=[1, 1, 2],
        embedding_segment_ids=[1, 2, 2],
        check=False,
    )
    assert merged.ravel().tolist() == [10, 5, 20]
