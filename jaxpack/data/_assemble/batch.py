"""The arrays of one batch, from the segments of its rows."""

from collections.abc import Callable, Mapping

import numpy as np

from jaxpack._core.columns.entries import MASK
from jaxpack._core.planner import Slots
from jaxpack._core.sizes import MAX_SLOTS, check_size
from jaxpack.data._assemble.fields import (
    Places,
    Segment,
    is_scalar,
    per_example,
    per_token,
    spread,
    write,
)
from jaxpack.data._assemble.grid import on_grid
from jaxpack.data._assemble.images import image_fields, image_keys, target_grid
from jaxpack.data._options import Options
from jaxpack.data._read.dtypes import Dtypes, as_numbers
from jaxpack.data._read.examples import refuse_mixed, refuse_padded

Batch = dict[str, np.ndarray]


def assemble(
    rows: list[list[Segment]],
    capacities: list[int],
    max_segments: int,
    options: Options,
    template: Callable[[str], Segment],
    dtypes: Dtypes,
) -> Batch:
    """`capacities` are those of the tokens, and then of each image field.

    `template(field)` gives a segment that lends its shape to a field that is empty here.
    """
    capacity, *image_capacities = capacities
    check_size("the size of a batch", len(rows) * max(*capacities, max_segments), MAX_SLOTS)
    segments = [segment for row in rows for segment in row]
    if options.widths:
        lengths = [[segment.length for segment in row] for row in rows]
        real, spans = on_grid(lengths, max_segments, options.widths[options.tokens])
        batch: Batch = {}
    else:
        batch, spans = _layout(rows, capacity, options)
        real = batch["segment_ids"]
    batch |= _origins(rows, max_segments, options)
    # An empty list has neither a dtype nor trailing axes, so only segments with tokens count.
    with_tokens = [segment for segment in segments if segment.length]
    model = with_tokens[0] if with_tokens else template(options.tokens)
    names = _field_names(model, segments, list(batch), options)
    slots = [(at, slot) for at, row in enumerate(rows) for slot in range(len(row))]
    for name in names:
        if name in options.spread:
            arrays = [spread(name, s) for s in with_tokens or [model]]
            batch[name] = write(name, arrays, with_tokens, spans, real.shape, options, dtypes)
        elif name in options.per_example or all(
            is_scalar(s.record[name]) for s in segments or [model]
        ):
            values = [segment.record[name] for segment in segments or [model]]
            arrays = per_example(values, dtypes.has_objects(name))
            shape = (len(rows), max_segments)
            if arrays[0].dtype == object and name not in options.per_example:
                _refuse_numbers_among_objects(name, segments)
            batch[name] = write(name, arrays, segments, slots, shape, options, dtypes)
        else:
            arrays = [per_token(name, segment) for segment in segments]
            arrays = [array for array in arrays if len(array)] or [per_token(name, model)]
            batch[name] = write(name, arrays, with_tokens, spans, real.shape, options, dtypes)
    for name, size in zip(options.images, image_capacities, strict=True):
        if name in options.widths:
            batch |= target_grid(name, rows, max_segments, options, template, dtypes)
        else:
            batch |= image_fields(name, rows, size, options, template, dtypes)
    if MASK in names and batch[MASK].shape == real.shape:
        _refuse_padding(batch[MASK], with_tokens, spans)
    elif MASK in batch and options.widths:
        raise ValueError(
            f"pad_to writes {MASK!r}, but the examples have one that is not a number for each "
            "token. Rename or remove it, or list the other fields in fields=."
        )
    if options.widths:
        batch[MASK] = real
    return batch if options.rows else {name: array[0, ...] for name, array in batch.items()}


def _layout(rows: list[list[Segment]], capacity: int, options: Options) -> tuple[Batch, Places]:
    segment_ids, positions = (np.zeros((len(rows), capacity), np.int32) for _ in range(2))
    spans: list[tuple[int, slice]] = []
    for at, row in enumerate(rows):
        lengths = [segment.length for segment in row]
        slots = Slots(np.array(lengths, np.int32), capacity, options.align)
        segment_ids[at] = slots.segment_ids
        positions[at] = slots.positions
        starts = slots.starts[:-1].tolist()
        spans += [(at, slice(x, x + n)) for x, n in zip(starts, lengths, strict=True) if n]
    return {"segment_ids": segment_ids, "positions": positions}, spans


def _origins(rows: list[list[Segment]], max_segments: int, options: Options) -> Batch:
    """The example that each segment is from, and where in it a piece starts."""
    example_ids = np.full((len(rows), max_segments), -1, np.int64)
    for at, row in enumerate(rows):
        example_ids[at, : len(row)] = [segment.example for segment in row]
    if options.overlong != "split":
        return {"example_ids": example_ids}
    offsets = np.zeros(example_ids.shape, np.int32)
    offsets[example_ids >= 0] = [segment.start for row in rows for segment in row]
    return {"example_ids": example_ids, "example_offsets": offsets}


def _field_names(
    model: Segment, segments: list[Segment], written: list[str], options: Options
) -> list[str]:
    """The fields other than images, which alone an example may leave out."""
    keys = model.record.keys()
    images = options.images.keys()
    for segment in segments:
        if segment.record.keys() != keys and (odd := (segment.record.keys() ^ keys) - images):
            raise ValueError(
                f"only one of examples {model.example} and {segment.example} has {sorted(odd)}. "
                "Give every example the same fields, or choose some with fields=."
            )
    written += [key for name in images for key in image_keys(name, options)]
    if taken := keys & written:
        raise ValueError(
            f"example {model.example} has {sorted(taken)}, which packing writes. Rename or remove "
            "them, or list the others in fields=."
        )
    filled = options.fill if isinstance(options.fill, Mapping) else ()
    for argument, named in (("per_example", options.per_example), ("fill", filled)):
        if unknown := [name for name in named if name not in keys and name not in images]:
            raise ValueError(f"{argument} names {unknown}, but the fields are {list(keys)}.")
    return [name for name in keys if name not in images]


def _refuse_numbers_among_objects(name: str, segments: list[Segment]) -> None:
    """With `lengths=`, no example was seen before its batch."""
    objects = [s for s in segments if as_numbers(s.record[name]) is None]
    if 0 < len(objects) < len(segments):
        refuse_mixed(name, objects[0].example, objects[0].record[name])


def _refuse_padding(mask: np.ndarray, segments: list[Segment], spans: Places) -> None:
    for segment, span in zip(segments, spans, strict=True):
        if not mask[span].all():
            refuse_padded(segment.example)
