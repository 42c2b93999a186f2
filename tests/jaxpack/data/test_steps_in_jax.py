import chex
import grain
import jax
import jax.numpy as jnp
import numpy as np

import jaxpack
from jaxpack.data import PackedBatches
from tests.jaxpack.data.examples import skewed_lengths

IMAGE = 99


def test_one_compilation_merges_and_pools_every_batch():
    examples = [
        {
            "input_ids": [IMAGE] * (at % 3 * 2) + [at % 7] * length,
            "pixels": np.full((at % 3, 2, 1), at, np.float32),
        }
        for at, length in enumerate(skewed_lengths(60, longest=20))
    ]
    batches = PackedBatches(examples, buckets=48, rows=2, align=2, images={"pixels": 4})

    @jax.jit
    @jax.vmap
    @chex.assert_max_traces(1)
    def sums(row):
        ids = row["input_ids"]
        patches = row["pixels"].reshape(-1, 1)
        merged = jaxpack.merge_multimodal_embeddings(
            ids, ids[:, None] * 1.0, patches, IMAGE, num_embeddings=2 * row["num_pixels"]
        )
        return jaxpack.segment_pool(
            merged[:, 0], row["segment_ids"], num_segments=batches.max_segments, mode="sum"
        )

    found = np.zeros(len(examples) + 1)
    for batch in batches:
        np.add.at(found, batch["example_ids"], np.asarray(sums(batch)))
    expected = [e["pixels"].sum() + sum(t for t in e["input_ids"] if t != IMAGE) for e in examples]
    assert found.tolist() == [*expected, 0]


def test_rows_from_grains_packer_attend_as_each_sequence_alone():
    rng = np.random.default_rng(0)
    lengths = [5, 30, 17, 5, 30, 1, 17, 17, 30, 5]
    examples = [
        {"x": rng.normal(size=(n, 2, 8)).astype(np.float32), "id": np.full(n, at)}
        for at, n in enumerate(lengths)
    ]
    rows = grain.experimental.FirstFitPackIterDataset(
        grain.MapDataset.source(examples).to_iter_dataset(),
        length_struct={"x": 64, "id": 64},
        num_packing_bins=4,
    )
    (batch,) = rows.batch(4)
    x = batch["x"]
    segment_ids = batch["x_segment_ids"]
    packed = np.asarray(jaxpack.segment_attention(x, x, x, segment_ids, causal=True))
    alone = jax.jit(lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True))
    for at, example in enumerate(examples):
        ours = packed[(batch["id"] == at) & (segment_ids > 0)]
        np.testing.assert_allclose(ours, alone(jnp.asarray(example["x"])), atol=1e-5)
    assert not packed[segment_ids == 0].any()
    np.testing.assert_array_equal(jaxpack.segment_positions(segment_ids), batch["x_positions"])
