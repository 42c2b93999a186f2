import itertools

import datasets
import pytest
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpack.data import Counts, pack_stream
from tests.jaxpack.data.examples import (
    each_order,
    ids_of,
    make_examples,
    recovered_lengths,
    rows_of,
    skewed_lengths,
    whole,
)


@pytest.mark.heavy
@each_order
@settings(max_examples=80)
@given(st.lists(st.integers(0, 16), max_size=60), st.integers(1, 3), st.integers(6, 30))
def test_ranks_move_in_step_and_see_every_example_once(order, lengths, num_ranks, buffer_size):
    options = {"rows": 2, "num_ranks": num_ranks, "buffer_size": buffer_size, "align": 2, **order}
    ranks = [
        pack_stream(make_examples(lengths), buckets=[8, 24], max_segments=4, rank=rank, **options)
        for rank in range(num_ranks)
    ]
    steps = list(zip(*ranks, strict=True))
    assert all(len({batch["input_ids"].shape for batch in step}) == 1 for step in steps)
    assert recovered_lengths(itertools.chain(*steps), align=2) == whole(lengths)


@pytest.mark.heavy
@pytest.mark.parametrize("version", [1, 3])
def test_an_endless_stream_is_full_bounded_and_leaves_nobody_waiting(version):
    counts = Counts()
    emitted = set()

    def endless():
        for at, length in enumerate(itertools.cycle(skewed_lengths(97))):
            assert at - len(emitted) < 200
            assert at < 600 or at - 600 in emitted
            yield [1] * length

    options = {"buckets": 128, "rows": 4, "max_segments": 32, "buffer_size": 200}
    options["order_version"] = version
    for row in rows_of(itertools.islice(pack_stream(endless(), counts=counts, **options), 200)):
        assert emitted.isdisjoint(ids_of(row))
        emitted.update(ids_of(row))
    assert counts.slots == 200 * 4 * 128
    assert counts.fill > 0.98


@each_order
def test_an_awkward_example_is_not_kept_for_ever(order):
    examples = itertools.chain([[1]], itertools.repeat([2] * 4))
    stream = pack_stream(examples, buckets=4, max_segments=2, buffer_size=4, **order)
    assert any(0 in ids_of(batch) for batch in itertools.islice(stream, 8))


@each_order
def test_groups_survive_the_edge_of_the_buffer(order):
    lengths = skewed_lengths(90, longest=10)
    examples = [{**e, "prompt": at // 3} for at, e in enumerate(make_examples(lengths))]
    batches = list(
        pack_stream(examples, buckets=40, max_segments=7, buffer_size=10, groups="prompt", **order)
    )
    assert recovered_lengths(batches) == whole(lengths)
    for ids in map(ids_of, batches):
        assert ids == [first + n for first in ids[::3] for n in range(3) if first % 3 == 0]


@pytest.mark.parametrize("buffer_size", [2, 100])
@pytest.mark.parametrize(
    "keys", [[0, 1, 2, 3, 0], [0, 0, 1, 1, 0], [0, 1, 1, 0, 0], [*range(9), 20, 9, 20]], ids=str
)
def test_a_group_whose_members_lie_apart_is_refused(keys, buffer_size, monkeypatch):
    monkeypatch.setattr("jaxpack.data._stream.groups._REMEMBERED", 2)
    examples = [{"input_ids": [1], "pair": key} for key in keys]
    stream = pack_stream(
        examples, buckets=2, max_segments=2, groups="pair", buffer_size=buffer_size
    )
    for _ in range(2):
        with pytest.raises(ValueError, match=f"both have pair={keys[-1]}, but other groups lie"):
            list(stream)


def test_a_resumed_stream_knows_its_first_groups():
    examples = [{"input_ids": [at], "pair": at % 50} for at in range(100)]
    options = {"buckets": 2, "max_segments": 2, "groups": "pair", "buffer_size": 4}
    first, second = (pack_stream(examples, **options) for _ in range(2))
    list(itertools.islice(first, 15))
    second.set_state(first.get_state())
    with pytest.raises(ValueError, match="examples 0 and 50 both have pair=0"):
        list(second)


def test_whole_groups_may_come_again_in_each_epoch():
    examples = itertools.cycle({"input_ids": [at], "pair": at // 2} for at in range(6))
    stream = pack_stream(examples, buckets=2, max_segments=2, groups="pair", buffer_size=20)
    pairs = {tuple(batch["input_ids"]) for batch in itertools.islice(stream, 30)}
    assert pairs == {(0, 1), (2, 3), (4, 5)}


def test_a_stream_is_not_shared_out_twice():
    whole = datasets.Dataset.from_dict({"input_ids": [[1]] * 4}).to_iterable_dataset()
    share = split_dataset_by_node(whole, rank=0, world_size=2)
    assert len(list(pack_stream(share, buckets=1, max_segments=1))) == 2
    with pytest.raises(ValueError, match="already split by node"):
        pack_stream(share, buckets=1, max_segments=1, num_ranks=2)


def test_the_seed_decides_the_order():
    def order(seed):
        examples = make_examples(skewed_lengths(100))
        return [ids_of(b) for b in pack_stream(examples, buckets=64, max_segments=8, seed=seed)]

    assert order(0) == order(0) != order(1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_segments": None}, TypeError, "max_segments must be an int"),
        ({"buffer_size": 3, "rows": 4}, ValueError, "buffer_size must be at least 4"),
        ({"groups": [0]}, TypeError, "name of a field"),
        ({"examples": {"input_ids": [[1]]}}, TypeError, "must yield examples"),
    ],
)
def test_bad_input_is_refused_before_the_first_batch(options, error, message):
    with pytest.raises(error, match=message):
        pack_stream(**{"examples": [[1]], "buckets": 8, "max_segments": 2, **options})
