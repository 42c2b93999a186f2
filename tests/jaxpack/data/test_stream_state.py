"""`pack_stream` resumes exactly, over the sources of Grain, datasets and torchdata."""

import itertools
import json

import datasets
import grain
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpack.data import Counts, pack_stream
from tests.jaxpack.data.examples import assert_same_batches, each_order, skewed_lengths

EXAMPLES = [{"input_ids": [at] * n} for at, n in enumerate(skewed_lengths(400))]
OPTIONS = {"buckets": 128, "max_segments": 16, "buffer_size": 50}


class Counting:
    """The least source that has a state."""

    def __init__(self, examples):
        self.examples = examples
        self.at = 0
        self.reads = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.examples):
            raise StopIteration
        self.at += 1
        self.reads += 1
        return self.examples[self.at - 1]

    def get_state(self):
        return self.at

    def set_state(self, state):
        self.at = state


def stored(state):
    return json.loads(json.dumps(state))


def advanced(stream, steps):
    list(itertools.islice(stream, steps))
    return stream


def hugging_face():
    return datasets.Dataset.from_list(EXAMPLES).to_iterable_dataset(num_shards=4)


def stateful_loader(dataset, **options):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    return loaders.StatefulDataLoader(dataset, batch_size=None, **options)


SOURCES = {
    "list": lambda: EXAMPLES,
    "generator": lambda: (example for example in EXAMPLES),
    "Grain": lambda: grain.MapDataset.source(EXAMPLES).shuffle(1).repeat(2).to_iter_dataset(),
    "Grain iterator": lambda: iter(grain.MapDataset.source(EXAMPLES).to_iter_dataset()),
    "Grain window shuffle": lambda: grain.experimental.WindowShuffleIterDataset(
        grain.MapDataset.source(EXAMPLES).to_iter_dataset(), window_size=30, seed=0
    ),
    "Grain DataLoader": lambda: grain.DataLoader(
        data_source=EXAMPLES, sampler=grain.samplers.IndexSampler(400, num_epochs=1)
    ),
    "datasets": hugging_face,
    "datasets, mapped": lambda: hugging_face().map(dict, batched=True, batch_size=7),
    "datasets, shuffled": lambda: hugging_face().shuffle(seed=0, buffer_size=60),
    "torchdata": lambda: stateful_loader(EXAMPLES),
    "torchdata over datasets": lambda: stateful_loader(hugging_face()),
}


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("name", SOURCES)
def test_a_stream_resumes_again_and_again(name, caplog):
    def stream():
        return pack_stream(SOURCES[name](), **OPTIONS)

    batches = []
    current = stream()
    for steps in (0, 1, 20, 0, 30, 10**6, 1):
        batches += itertools.islice(current, steps)
        state = stored(current.state_dict())
        assert len(json.dumps((state["round"] or {}) | {"source": None})) < 1000
        current = stream()
        current.load_state_dict(state)
    assert_same_batches(batches, stream())
    assert ("read again and skipped" in caplog.text) == (name == "datasets, shuffled")


@pytest.mark.parametrize("name", ["list", "Grain", "Grain iterator", "datasets"])
@pytest.mark.parametrize("steps", [0, 2, 30])
def test_a_stream_goes_back_to_its_own_state(name, steps):
    stream = advanced(pack_stream(SOURCES[name](), **OPTIONS), steps)
    state = stream.get_state()
    rest = list(stream)
    stream.set_state(state)
    assert_same_batches(stream, rest)


def test_a_resumed_dataset_begins_its_next_epoch_at_the_start():
    dataset = hugging_face()
    stream = pack_stream(dataset, **OPTIONS)
    stream.set_state(advanced(pack_stream(hugging_face(), **OPTIONS), 30).get_state())
    assert list(dataset) == EXAMPLES


@pytest.mark.filterwarnings("ignore:os.fork", "ignore:'set_vital'")
@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_stores_the_state_of_a_stream_in_its_dataset(workers):
    import torch

    class Packed(torch.utils.data.IterableDataset):
        def __iter__(self):
            return pack_stream(hugging_face(), **OPTIONS)

    first, second = (stateful_loader(Packed(), num_workers=workers) for _ in range(2))
    batches = advanced(iter(first), 25)
    second.load_state_dict(first.state_dict())
    assert_same_batches(second, batches)


@each_order
@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), max_size=50),
    st.sampled_from([("split", None), ("drop", None), ("truncate", "pair"), ("drop", "pair")]),
    st.integers(4, 20),
    st.integers(0, 12),
)
def test_any_step_resumes_with_its_counts(order, sizes, how, buffer_size, steps):
    examples = [
        {"input_ids": [at] * n, "pixels": np.ones((k * (n < 9), 2)), "pair": at // 2}
        for at, (n, k) in enumerate(sizes)
    ]
    options = {"buckets": [8, 24], "max_segments": 4, "rows": 2, "num_ranks": 2, **order}
    options |= {"overlong": how[0], "groups": how[1], "buffer_size": buffer_size}
    if how[0] != "truncate":
        options["images"] = {"pixels": [2, 6]}
    else:
        options["fields"] = ["input_ids"]
    counts = Counts(), Counts()
    first, second = (pack_stream(Counting(examples), counts=x, **options) for x in counts)
    state = stored(advanced(first, steps).get_state())
    assert state == advanced(pack_stream(Counting(examples), rank=1, **options), steps).get_state()
    second.set_state(state)
    assert second.get_state() == state
    assert_same_batches(second, first)
    assert counts[0] == counts[1]


def test_what_only_early_examples_showed_is_kept():
    patches = [np.ones((n, 3), jnp.bfloat16) for n in (1, 2)]
    examples = [{"input_ids": [1], "reward": 0.5, "patches": patches}]
    examples += [{"input_ids": [2], "reward": 1}] * 99
    options = {"buckets": 4, "max_segments": 4, "buffer_size": 8, "images": {"patches": 4}}
    first, second = (pack_stream(Counting(examples), **options) for _ in range(2))
    second.set_state(stored(advanced(first, 15).get_state()))
    for got, expected in zip(second, first, strict=True):
        assert got.keys() == expected.keys()
        for name in expected:
            np.testing.assert_array_equal(got[name], expected[name], strict=True)


def test_a_large_buffer_has_a_small_state_and_is_all_that_is_read_again():
    examples = [[1] * n for n in skewed_lengths(20_000)]
    options = {"buckets": 1024, "max_segments": 128, "rows": 8, "buffer_size": 2048}
    state = advanced(pack_stream(Counting(examples), **options), 40).get_state()
    source = Counting(examples)
    pack_stream(source, **options).set_state(state)
    assert len(json.dumps(state)) < 1000
    assert source.reads <= 2 * 2048 < source.at / 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "seed=0, but here it is 1"),
        ({"rows": 2}, r"rows \* num_ranks=1, but here it is 2"),
        ({"buffer_size": 51}, "buffer_size=50"),
        ({"order_version": 1}, "order_version=3"),
    ],
)
def test_the_state_of_other_arguments_is_refused(options, message):
    state = advanced(pack_stream(EXAMPLES, **OPTIONS), 20).get_state()
    with pytest.raises(ValueError, match=message):
        pack_stream(EXAMPLES, **OPTIONS | options).set_state(state)


@pytest.mark.parametrize(
    "others", [EXAMPLES[:20], EXAMPLES[1:], [[0] * n for n in skewed_lengths(400)]]
)
def test_other_examples_are_refused_and_give_no_batch(others):
    state = advanced(pack_stream(EXAMPLES, **OPTIONS), 20).get_state()
    stream = pack_stream(others, **OPTIONS)
    for attempt in (lambda: stream.set_state(state), lambda: next(stream)):
        with pytest.raises(ValueError, match="not those that the state was saved with"):
            attempt()


def test_a_generator_cannot_go_back():
    stream = advanced(pack_stream(iter(EXAMPLES), **OPTIONS), 20)
    with pytest.raises(ValueError, match="its source cannot go back"):
        stream.set_state(stream.get_state())


def test_the_state_is_a_stored_format():
    examples = [{"input_ids": [at] * (1 + at % 3), "pair": at // 2} for at in range(14)]
    options = {"buckets": 8, "max_segments": 4, "buffer_size": 6, "groups": "pair"}
    state = {
        "format": "pack_stream",
        "version": 1,
        "order_version": 3,
        "settings": {
            "shuffle": True,
            "seed": 0,
            "buckets": [8],
            "align": 1,
            "max_segments": 4,
            "images and targets": {},
            "overlong": "error",
            "buffer_size": 6,
            "rows * num_ranks": 1,
            "groups": "pair",
        },
        "round": {
            "source": {"read": 0, "state": 0},
            "first_example": 2,
            "examples_read": 10,
            "units_made": 5,
            "turn": 1,
            "carried": 1,
            "ended": False,
            "ragged": [],
            "tokens_are_rows": False,
            "dtypes": {"input_ids": ["int64"], "pair": ["int64"]},
            "groups": {
                "842b7d9d43cddf75": [0, 4643611576],
                "f6fc42039fba3776": [2, 5132845620],
                "1bf41ef6fd6f6f6c": [4, 2630036245],
                "9e251905a6d98e01": [6, 5116345497],
                "711d7b067f3018b6": [8, 6537038554],
            },
            "counts": {
                "examples": 10,
                "tokens": 8,
                "slots": 8,
                "truncated": 0,
                "split": 0,
                "dropped": 0,
                "tokens_lost": 0,
                "image_entries": {},
                "image_slots": {},
            },
            "units": [[1, 2], [3, 5]],
            "checksum": 3966063411,
            "entries": {},
            "steps_done": 1,
        },
    }
    first = advanced(pack_stream(Counting(examples), **options), 2)
    assert first.get_state() == state
    second = pack_stream(Counting(examples), **options)
    second.set_state(state)
    assert_same_batches(second, first)
