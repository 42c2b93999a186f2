"""One packed batch from a list of sequences, and the way back."""

import itertools
import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxpack._core.buckets import Buckets
from jaxpack._core.checks import check_leading
from jaxpack._core.fills import Fill
from jaxpack._core.planner import Slots
from jaxpack._core.segments import check_tokens_axis
from jaxpack._core.sizes import (
    MAX_COUNT,
    check_size,
    round_up,
    static_int,
)
from jaxpack.data._assemble.batch import Batch, assemble
from jaxpack.data._assemble.fields import Segment
from jaxpack.data._lengths import describe_slots, int64_offsets
from jaxpack.data._options import Capacities, Options
from jaxpack.data._order.steps import buckets_for
from jaxpack.data._read.examples import Source
from jaxpack.data._read.tables import by_position, class_columns
from jaxpack.data._selection import Fields


def pack_sequences(
    examples: Iterable[object],
    *,
    buckets: Buckets | Iterable[int] | int,
    max_segments: int,
    align: int = 1,
    tokens: str = "input_ids",
    per_example: Iterable[str] = (),
    images: Mapping[str, Capacities] | None = None,
    ragged: Iterable[str] = (),
    targets: Mapping[str, Capacities] | None = None,
    fill: Fill | None = None,
    fields: Fields | Iterable[str] | None = None,
) -> Batch:
    """Pack all of `examples` into one batch, in their order, as a server does with a request.

    It runs on the host and compiles nothing.

    >>> batch = pack_sequences([[7], [8, 9]], buckets=[4, 8], max_segments=3)
    >>> batch["input_ids"], batch["segment_ids"]
    (array([7, 8, 9, 0]), array([1, 2, 2, 0], dtype=int32))

    Args:
        examples: Token sequences, or dicts of fields.
        buckets: The allowed capacities. The batch takes the smallest that holds it.
        max_segments: The most examples, and the size of the per-example fields.
        align: Each segment starts at a multiple of this.
        tokens: The field whose length is the example's.
        per_example: Array fields that belong to the example as a whole.
        images: For each field of shape `(count, ...)`, its capacity, or buckets for it.
        ragged: The image fields that hold a list of images of any sizes, each `(patches, ...)`.
        targets: For each token sequence of another length, such as an encoder-decoder's labels, its
            own capacity or buckets. A batch also has `<field>_segment_ids` and `<field>_positions`.
        fill: A number, or a dict by field in which omitted fields get 0. Unless a dict names them,
            `labels`, `shift_labels`, `label`, `label_ids` and a dataset's `ClassLabel` columns get
            -100. Only the first two do so if each entry is a vector, such as a one-hot one.
        fields: The names of the fields to keep, or a `Fields`, which can also spread a value over
            its example's tokens. By default, all are kept.

    Returns:
        A dict of NumPy arrays, with the keys and shapes that `PackedBatches` gives. Example `i` is
        segment `i + 1`.

    Raises:
        ValueError: if the examples fit no bucket, there are more than `max_segments`, or their
            fields do not match.
        TypeError: if an example holds text or anything else that is not numbers.
    """
    max_segments = static_int("max_segments", max_segments, minimum=1)
    options = Options(
        buckets=buckets,
        align=align,
        max_segments=max_segments,
        tokens=tokens,
        per_example=per_example,
        images=images,
        ragged=ragged,
        targets=targets,
        fill=fill,
        fields=fields,
        class_fields=class_columns(examples),
    )
    if isinstance(examples, Mapping | str):
        raise TypeError(f"examples must be a list of examples, got a {type(examples).__name__}.")
    examples = list(by_position(examples))
    if (batch := _pack_lists_of_ints(examples, options)) is not None:
        return batch
    source = Source(examples, options)
    sizes = source.measure(None)
    capacities = _capacities(sizes, options)
    row = [Segment(at, x, 0, sizes[0, at], sizes[0, at]) for at, x in enumerate(source)]

    def template(field: str) -> Segment:
        nothing = {name: list[int]() for name in (tokens, *options.targets)}
        holders = (x for x in row if hasattr(x.record.get(field), "dtype"))
        return next(itertools.chain(holders, row), Segment(0, nothing, 0, 0, 0))

    return assemble([row], capacities, max_segments, options, template, source.dtypes)


def _pack_lists_of_ints(examples: list[Any], options: Options) -> Batch | None:
    """What `assemble` gives for a usual request, four times as fast. None for any other.

    A server waits for this on the host, however fast its model is.
    """
    has_options = options.images or options.per_example or options.kept or options.spread
    is_default = options.align == 1 and options.fill is None and options.tokens == "input_ids"
    are_lists = all(type(ids) is list and ids and type(ids[0]) is int for ids in examples)
    if has_options or not (is_default and are_lists):
        return None
    try:
        # NumPy takes three times as long to read a list.
        data = bytearray().join([struct.pack(f"{len(ids)}q", *ids) for ids in examples])
    except (struct.error, TypeError):
        return None
    lengths = np.array(list(map(len, examples)), np.int32)
    (capacity,) = _capacities(lengths[None], options)
    check_size("the size of a batch", capacity)
    slots = Slots(lengths, capacity)
    example_ids = np.full(options.limits[-1], -1, np.int64)
    example_ids[: len(examples)] = np.arange(len(examples))
    data += bytes(8 * capacity - len(data))
    return {
        "segment_ids": slots.segment_ids,
        "positions": slots.positions,
        "example_ids": example_ids,
        "input_ids": np.frombuffer(data, np.int64),
    }


def _capacities(sizes: np.ndarray, options: Options) -> list[int]:
    """`sizes` is `(1 + image fields, examples)`."""
    count = sizes.shape[1]
    slots = round_up(sizes[0], options.align).sum()
    if count > options.limits[-1]:
        raise ValueError(
            f"there are {count} examples, but max_segments is {options.limits[-1]}. "
            "Raise that, or pack fewer at a time."
        )
    needs = [slots, *sizes[1:].sum(1)]
    for name, need, buckets in zip(
        (None, *options.images), needs, options.all_buckets, strict=True
    ):
        if need > buckets.sizes[-1]:
            what = describe_slots(sizes[0].sum(), slots, options.align)
            raise ValueError(
                f"the {count} examples need {f'{need} slots of {name!r}' if name else what}, but "
                f"the largest bucket is {buckets.sizes[-1]}. Add a larger one, or pack fewer."
            )
    return buckets_for(np.array(needs)[:, None], options)[0].tolist()


def split_sequences(
    values: ArrayLike, segment_ids: ArrayLike, *, num_segments: int | None = None
) -> list[np.ndarray]:
    """Cut a packed array into one array for each sequence, on the host and with no compilation.

    >>> split_sequences([7, 8, 9, 0], [1, 2, 2, 0])
    [array([7]), array([8, 9])]

    Args:
        values: `(*rows, capacity, ...)`, such as a model's output for a packed batch.
        segment_ids: `(*rows, capacity)` integers that count the sequences from 1. An id of 0 or
            below marks filler.
        num_segments: The sequences in each row. By default it is the row's largest id, so pass it
            if the last sequence may be empty.

    Returns:
        NumPy arrays `(length, ...)`, in the order of their ids, row after row. An id that no token
        has gives an empty array.

    Raises:
        ValueError: if the shapes differ, or an id is above `num_segments`.
        TypeError: if `segment_ids` does not hold integers.
    """
    array = np.asarray(values)
    ids = np.asarray(segment_ids)
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"segment_ids must hold integers, got dtype {ids.dtype}.")
    check_tokens_axis("segment_ids", ids.shape)
    check_leading("values", array.shape, ids.shape, "the shape of segment_ids")
    ids = np.maximum(ids, 0)
    highest = int(ids.max(initial=0))
    count = None if num_segments is None else static_int("num_segments", num_segments)
    by_row = np.maximum(ids.max(-1, initial=0), count or 0, dtype=float)
    check_size("the number of sequences", int(by_row.sum()), max(MAX_COUNT, ids.size))
    if count is not None and highest > count:
        raise ValueError(
            f"segment_ids holds {highest}, but ids go from 1 to {count}, and 0 marks filler."
        )
    grid = (math.prod(ids.shape[:-1]), ids.shape[-1])
    sequences = list[np.ndarray]()
    rows = array.reshape(*grid, *array.shape[ids.ndim :])
    for row, owners in zip(rows, ids.reshape(grid).astype(np.int64), strict=True):
        ordered = row[np.argsort(owners, kind="stable")]
        edges = int64_offsets(np.bincount(owners, minlength=(count or 0) + 1))[1:].tolist()
        sequences += (ordered[start:stop] for start, stop in itertools.pairwise(edges))
    return sequences
