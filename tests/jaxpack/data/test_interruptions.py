"""No example is lost in silence, wherever an error or Ctrl-C strikes."""

import contextlib
import itertools
import sys

import pytest

from jaxpack.data import PackedBatches, pack_stream
from tests.jaxpack.data.examples import assert_same_batches, ids_of, skewed_lengths

EXAMPLES = [[at + 1] * n for at, n in enumerate(skewed_lengths(12, longest=8))]
OPTIONS = {"buckets": 8, "max_segments": 4, "buffer_size": 5}


class Failing:
    """Raises once, when example 7 is read."""

    def __init__(self, error):
        self.errors = [error]

    def __len__(self):
        return len(EXAMPLES)

    def __getitem__(self, at):
        if at == 7 and self.errors:
            raise self.errors.pop()
        return EXAMPLES[at]


@contextlib.contextmanager
def ctrl_c_at(count, *files):
    """Interrupt the first run of the `count`th distinct line of these files."""
    lines = set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        # Python delivers a signal at a call or a loop, and never on entering a `try`.
        if event == "line" and frame.f_code.co_name != "__next__":
            lines.add((frame.f_code, frame.f_lineno))
            if len(lines) > count:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, GeneratorExit, OSError])
def test_a_stream_that_was_stopped_raises_until_its_state_is_set(error):
    stream = pack_stream(Failing(error), **OPTIONS)
    seen = []
    with pytest.raises(error):
        for batch in stream:
            seen.append(batch)
    for _ in range(2):
        with pytest.raises(OSError if error is OSError else RuntimeError):
            next(stream)
    stream.set_state(stream.get_state())
    assert_same_batches([*seen, *stream], pack_stream(EXAMPLES, **OPTIONS))


def test_the_state_of_a_stream_is_right_after_ctrl_c_on_any_line():
    whole = list(pack_stream(EXAMPLES, **OPTIONS))
    for count in itertools.count():
        stream = pack_stream(EXAMPLES, **OPTIONS)
        seen = [next(stream)]
        with contextlib.suppress(KeyboardInterrupt), ctrl_c_at(count, "buffer.py", "reader.py"):
            seen.extend(stream)
            break
        with pytest.raises(RuntimeError, match="stopped by KeyboardInterrupt"):
            next(stream)
        resumed = pack_stream(EXAMPLES, **OPTIONS)
        resumed.set_state(stream.get_state())
        assert_same_batches([*seen, *resumed], whole)
    assert count > 50


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_state_that_was_half_set_gives_no_batch_and_no_state(error):
    first = pack_stream(EXAMPLES, **OPTIONS)
    list(itertools.islice(first, 3))
    second = pack_stream(Failing(error), **OPTIONS)
    with pytest.raises(error):
        second.set_state(first.get_state())
    with pytest.raises((RuntimeError, OSError)):
        next(second)
    with pytest.raises(RuntimeError, match="set_state did not finish"):
        second.get_state()
    second.set_state(first.get_state())
    assert_same_batches(second, first)


def batches_of(examples):
    return PackedBatches(examples, buckets=8, lengths=list(map(len, EXAMPLES)), order_version=3)


@pytest.mark.parametrize("direction", [iter, reversed])
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError, IndexError])
def test_batches_try_a_step_again_after_it_failed(direction, error):
    steps = direction(batches_of(Failing(error)))
    seen = []
    with pytest.raises(error):
        for batch in steps:
            seen.append(batch)
    assert_same_batches([*seen, *steps], list(direction(list(batches_of(EXAMPLES)))))


def test_stop_iteration_in_a_dataset_does_not_end_the_epoch():
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(batches_of(Failing(StopIteration)))
    batches = batches_of(Failing(StopIteration))
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(map(ids_of, map(batches.__getitem__, range(len(batches)))))
