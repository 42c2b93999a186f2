"""An absurd size is refused at once, by a message that names it."""

import numpy as np
import pytest

import jaxpack
from jaxpack import data

HUGE = 10**9
MASK = np.ones((2, 3), bool)
EXAMPLES = [[1, 2], [3]]
CALLS = {
    "num_ranks": lambda: data.PackedBatches(EXAMPLES, buckets=4, num_ranks=HUGE),
    "rows": lambda: data.pack_stream(EXAMPLES, buckets=4, max_segments=2, rows=HUGE),
    r"rows \* num_ranks": lambda: data.PackedBatches(
        EXAMPLES, buckets=4, rows=9999, num_ranks=9999
    ),
    "max_segments": lambda: data.pack_sequences(EXAMPLES, buckets=4, max_segments=HUGE),
    "the size of a batch": lambda: data.pack_sequences(EXAMPLES, buckets=HUGE, max_segments=2),
    "parts": lambda: data.balance([1, 2], parts=HUGE),
    "the number of sequences": lambda: data.split_sequences([1, 2], [1, 2 * HUGE]),
    "align": lambda: jaxpack.plan(MASK, align=HUGE),
    "the filler of this alignment": lambda: jaxpack.plan(np.ones((999, 1)), align=2**20),
    "tp_size": lambda: jaxpack.preprocess_packed_seqs(MASK, None, MASK, HUGE),
    "capacity": lambda: jaxpack.plan(MASK, capacity=HUGE),
    "num_segments": lambda: jaxpack.segment_pool([1.0], [1], num_segments=HUGE),
    "seqlen": lambda: jaxpack.pad_input([1], [0], 1, HUGE),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} is [0-9,]+, but the limit is"):
        CALLS[name]()


def test_many_more_ranks_or_parts_than_sequences_are_served():
    assert len(data.PackedBatches(EXAMPLES * 5000, buckets=64, num_ranks=200_000)) == 1
    assert sum(map(len, data.balance([1, 2] * 50, parts=200_000))) == 100
