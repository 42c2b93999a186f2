"""A position that was stored when order 1 was the default gives its batch, or an error.

`released.json` is the output of the first release, with no `order_version`, on these examples.
"""

import itertools
import json
import pathlib

import grain
import pytest

from jaxpack.data import PackedBatches
from jaxpack.data._order import loaders
from tests.jaxpack.data.examples import (
    assert_same_batches,
    ids_of,
    make_examples,
    rows_of,
    skewed_lengths,
)

RELEASED = json.loads(pathlib.Path(__file__).with_name("released.json").read_text())
EXAMPLES = make_examples(skewed_lengths(120))


def packed(**options):
    return PackedBatches(EXAMPLES, **{"buckets": 128, "num_epochs": 2, **options})


def restored(iterator, state):
    iterator.set_state(state)
    return iterator


def map_dataset(batches, **options):
    return iter(grain.MapDataset.source(batches).to_iter_dataset(grain.ReadOptions(**options)))


def data_loader(batches, **options):
    sampler = grain.samplers.IndexSampler(len(batches), num_epochs=1)
    return iter(grain.DataLoader(data_source=batches, sampler=sampler, **options))


def torch_loader(batches, **options):
    import torch

    return torch.utils.data.DataLoader(batches, batch_size=None, **options)


def after_a_look(batches):
    batches[0]
    return batches


def after_a_pass(batches):
    for step in range(len(batches)):
        batches[step]
    return batches


def after_a_look_through_grain(batches):
    list(map_dataset(batches))
    return batches


def stateful_loader(batches):
    """torchdata's state of a dataset with indices is the number of those that it has read."""
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    old = loaders.StatefulDataLoader(range(len(batches)), batch_size=None)
    list(itertools.islice(old, 7))
    new = loaders.StatefulDataLoader(batches, batch_size=None)
    new.load_state_dict(old.state_dict())
    return new


WAYS_TO_RESUME = {
    "slice": lambda b: b[7:],
    "index": lambda b: (b[step] for step in range(7, 10)),
    "index after a look": lambda b: [after_a_look(b)[7], b[8], b[9]],
    "index after a pass": lambda b: [after_a_pass(b)[7], b[8], b[9]],
    "MapDataset": lambda b: restored(map_dataset(b), RELEASED["MapDataset"]),
    "MapDataset with no threads": lambda b: restored(
        map_dataset(b, num_threads=0), RELEASED["MapDataset"]
    ),
    "MapDataset after a look": lambda b: restored(
        map_dataset(after_a_look_through_grain(after_a_look(b))), RELEASED["MapDataset"]
    ),
    "DataLoader": lambda b: restored(data_loader(b), json.dumps(RELEASED["DataLoader"]).encode()),
    "torch": lambda b: torch_loader(b, sampler=range(7, 10)),
    "torch workers": lambda b: torch_loader(
        b, sampler=range(7, 10), num_workers=2, multiprocessing_context="fork"
    ),
    "torchdata": stateful_loader,
}


@pytest.mark.filterwarnings("ignore:os.fork", "ignore:'set_vital'")
@pytest.mark.parametrize("resume", WAYS_TO_RESUME.values(), ids=WAYS_TO_RESUME)
def test_an_old_position_needs_its_version(resume):
    steps = itertools.islice(resume(packed(order_version=1)), 3)
    assert list(map(ids_of, steps)) == RELEASED["steps"]
    batches = packed()
    with pytest.raises(ValueError, match="order_version=1"):
        steps = resume(batches)
        if batches._guard:
            batches._guard._patience = 0.1
        next(iter(steps))


@pytest.mark.slow
@pytest.mark.parametrize("threads", [16, 0])
def test_grains_workers_begin_a_run_but_refuse_an_old_position(threads):
    def workers(batches):
        source = grain.MapDataset.source(batches).to_iter_dataset(grain.ReadOptions(threads))
        return iter(source.mp_prefetch(grain.MultiprocessingOptions(num_workers=2)))

    first = workers(packed(num_epochs=5))
    steps = 7 if threads else loaders._AHEAD
    assert_same_batches(itertools.islice(first, steps), packed(num_epochs=5)[:steps])
    state = first.get_state()
    assert "PackedBatches" not in json.dumps(state), "so it is just what an old run stored"
    with pytest.raises(ValueError, match="order_version=1"):
        next(restored(workers(packed(num_epochs=5)), state))


WAYS_TO_BEGIN = {
    "iteration": iter,
    "indices": lambda b: [b[step] for step in range(len(b))],
    "indices, with looks at the first": lambda b: [after_a_look(b)[step] for step in range(len(b))],
    "leading slice": lambda b: b[: len(b)],
    "MapDataset": map_dataset,
    "MapDataset in pairs": lambda b: itertools.chain.from_iterable(
        grain.MapDataset.source(b).batch(2, batch_fn=list).to_iter_dataset()
    ),
    "MapDataset, repeated": lambda b: itertools.islice(
        grain.MapDataset.source(b).repeat(3).to_iter_dataset(), 2 * len(b), None
    ),
    "DataLoader": data_loader,
    "torch": torch_loader,
    "torch workers": lambda b: torch_loader(b, num_workers=2, multiprocessing_context="fork"),
}


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("read", WAYS_TO_BEGIN.values(), ids=WAYS_TO_BEGIN)
def test_a_new_run_needs_no_version_however_often_it_is_read(read):
    batches = after_a_look(packed())
    for _ in range(2):
        assert_same_batches(read(batches), packed(order_version=3))


def test_an_unshuffled_run_has_only_one_order():
    assert_same_batches(packed(shuffle=False)[7:], list(packed(shuffle=False))[7:])


def test_an_old_data_loader_checkpoint_of_2_hosts_resumes_on_1():
    state = json.dumps(RELEASED["DataLoader on rank 1 of 2"]).encode()
    batch = next(restored(data_loader(packed(rows=8, order_version=1)), state))
    assert list(map(ids_of, rows_of([batch]))) == RELEASED["step 2 of 8 rows"]


@pytest.mark.parametrize("order", [{}, {"order_version": 2}, {"shuffle": False}], ids=str)
def test_a_data_loader_of_2_hosts_with_4_devices_resumes_on_1_with_8(order):
    first = data_loader(packed(rows=4, rank=1, num_ranks=2, **order))
    list(itertools.islice(first, 2))
    second = restored(data_loader(packed(rows=8, **order)), first.get_state())
    assert_same_batches(second, list(packed(rows=8, **order))[2:])
    with pytest.raises(ValueError, match="in checkpoint does not match"):
        restored(data_loader(packed(rows=7, **order)), first.get_state())


def test_printing_the_batches_gives_plain_text_and_lifts_no_guard():
    batches = packed()
    assert type(repr(batches)) is str
    with pytest.raises(ValueError, match="order_version=1"):
        batches[7]


@pytest.mark.slow
def test_a_data_loader_with_workers_resumes_with_no_version():
    first = data_loader(packed(num_epochs=5), worker_count=2)
    list(itertools.islice(first, 71))
    second = restored(data_loader(packed(num_epochs=5), worker_count=2), first.get_state())
    assert_same_batches(second, list(packed(num_epochs=5))[71:])
