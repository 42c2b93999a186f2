import itertools
import json
import subprocess
import sys

import datasets
import grain
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpack.data import PackedBatches, pack_stream
from tests.jaxpack.data.examples import assert_same_batches, make_examples, skewed_lengths

EXAMPLES = make_examples(skewed_lengths(120))


def packed(examples=EXAMPLES, **options):
    return PackedBatches(examples, **{"buckets": [64, 128], "rows": 2, "num_epochs": 2, **options})


def test_grain_map_dataset_resumes_from_its_own_checkpoint(tmp_path):
    import orbax.checkpoint as ocp

    sources = (grain.MapDataset.source(packed(order_version=3)) for _ in range(2))
    first, second = (iter(source.to_iter_dataset()) for source in sources)
    seen = list(itertools.islice(first, 7))
    checkpointer = ocp.Checkpointer(grain.checkpoint.CheckpointHandler())
    checkpointer.save(tmp_path / "data", args=grain.checkpoint.CheckpointSave(first))
    checkpointer.restore(tmp_path / "data", args=grain.checkpoint.CheckpointRestore(second))
    assert_same_batches([*seen, *second], packed())


def test_grain_data_loader_refuses_the_checkpoint_of_another_order():
    def loader(batches):
        sampler = grain.samplers.IndexSampler(len(batches), num_epochs=1)
        return iter(grain.DataLoader(data_source=batches, sampler=sampler))

    first = loader(packed())
    second = loader(packed())
    seen = list(itertools.islice(first, 3))
    second.set_state(first.get_state())
    assert_same_batches([*seen, *second], packed())
    assert json.loads(first.get_state())["data_source"] == repr(packed())
    for other in (packed(seed=1), packed(EXAMPLES[::-1])):
        with pytest.raises(ValueError, match="DataSource in checkpoint does not match"):
            loader(other).set_state(first.get_state())


@pytest.mark.heavy
def test_grain_worker_processes():
    source = grain.MapDataset.source(packed()).to_iter_dataset()
    workers = source.mp_prefetch(grain.MultiprocessingOptions(num_workers=2))
    assert_same_batches(workers, packed())


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_torch_workers_after_the_parent_has_used_jax(start, workers):
    import torch

    assert jnp.ones(2).sum() == 2
    loader = torch.utils.data.DataLoader(
        packed(), None, num_workers=workers, multiprocessing_context=start, timeout=120
    )
    batches = list(loader)
    assert isinstance(batches[0]["input_ids"], torch.Tensor)
    assert_same_batches(batches, packed())


def test_no_backend_is_started_and_no_framework_imported():
    script = """
import sys, jax
from jaxpack import data
data.balance([1, 2], parts=2), data.bin_pack([1], capacity=2)
list(data.PackedBatches([[1]], buckets=2)), list(data.pack_stream([[1]], buckets=2, max_segments=1))
assert not {"torch", "grain", "datasets"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "view",
    [
        lambda d: d,
        lambda d: d.with_format("numpy"),
        lambda d: d.with_format(pytest.importorskip("torch").__name__),
        lambda d: d.shuffle(seed=0).select(range(5, 90)),
        lambda d: d.with_transform(
            lambda b: {**b, "input_ids": [[7] for _ in b["pair"]]}, ["pair"]
        ),
    ],
)
def test_hugging_face_datasets(view):
    records = [{**example, "pair": at // 2} for at, example in enumerate(EXAMPLES)]
    dataset = view(datasets.Dataset.from_list(records))
    assert_same_batches(packed(dataset, groups="pair"), packed(list(dataset), groups="pair"))


def test_hugging_face_images_and_streaming():
    records = [
        {"input_ids": [1] * (1 + n), "pixels": np.full((n % 3, 2, 2), n).tolist() or None}
        for n in range(12)
    ]
    features = {"input_ids": datasets.List(datasets.Value("int32"))}
    features["pixels"] = datasets.List(datasets.Array2D((2, 2), "float32"))
    dataset = datasets.Dataset.from_list(records, datasets.Features(features))
    options = {"buckets": 32, "max_segments": 4, "images": {"pixels": 3}}
    assert_same_batches(PackedBatches(dataset, **options), PackedBatches(records, **options))
    streamed = pack_stream(dataset.to_iterable_dataset(), **options)
    assert_same_batches(streamed, pack_stream(records, **options))


def test_a_hugging_face_column_of_text_is_refused():
    with pytest.raises(TypeError, match="Tokenize text first"):
        packed(datasets.Dataset.from_dict({"input_ids": ["some text"]}))
