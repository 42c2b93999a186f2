"""Where the sequences of a batch lie on the padded grid that `pad_to` asks for."""

import numpy as np

from jaxpack.data._assemble.fields import Places


def on_grid(lengths: list[list[int]], max_segments: int, width: int) -> tuple[np.ndarray, Places]:
    """The `(rows, max_segments, width)` mask, and the place of each sequence that has tokens."""
    mask = np.zeros((len(lengths), max_segments, width), np.int32)
    places = [
        (at, segment, slice(length))
        for at, row in enumerate(lengths)
        for segment, length in enumerate(row)
        if length
    ]
    for place in places:
        mask[place] = 1
    return mask, places
