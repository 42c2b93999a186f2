"""Random masks and segment ids. Few shapes, since each one is a compilation."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays


@st.composite
def masks(draw, shapes=((3, 5), (1, 1), (5, 9))):
    """Rows that are each one run, wherever it starts, or rows with holes."""
    batch, width = draw(st.sampled_from(shapes))
    if draw(st.booleans()):
        return draw(arrays(bool, (batch, width), elements=st.booleans(), fill=st.nothing()))
    ends = np.sort(draw(arrays(int, (batch, 2), elements=st.integers(0, width), fill=st.nothing())))
    return (ends[:, :1] <= np.arange(width)) & (np.arange(width) < ends[:, 1:])


@st.composite
def segment_ids(draw, tokens=12, most=4):
    """Adjacent segments in any order, with filler anywhere."""
    cuts = sorted(draw(st.lists(st.integers(0, tokens), min_size=most + 1, max_size=most + 1)))
    ids = draw(st.permutations([0, 0, *range(1, most + 1)]))
    return np.repeat(ids, np.diff([0, *cuts, tokens])).astype(np.int32)
