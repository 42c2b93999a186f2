"""Packed batches from a stream of examples that need never end."""

import copy
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping

from jaxpack._core.buckets import Buckets
from jaxpack._core.fills import Fill
from jaxpack._core.runtime.compat import is_split_by_node
from jaxpack._core.sizes import static_int
from jaxpack.data._assemble.batch import Batch
from jaxpack.data._options import Capacities, Options, Overlong
from jaxpack.data._order.units import Counts
from jaxpack.data._read.tables import (
    by_position,
    class_columns,
    integer_columns,
    is_hugging_face_stream,
)
from jaxpack.data._selection import Fields
from jaxpack.data._state import State, new_state, options_for, settings_of
from jaxpack.data._stream.buffer import Buffer, Position
from jaxpack.data._stream.reader import START, Reader

_log = logging.getLogger("jaxpack.data")


def pack_stream(
    examples: Iterable[object],
    *,
    buckets: Buckets | Iterable[int] | int,
    max_segments: int,
    pad_to: int | Mapping[str, int] | None = None,
    buffer_size: int = 4096,
    rows: int | None = None,
    rank: int = 0,
    num_ranks: int = 1,
    seed: int = 0,
    groups: str | None = None,
    align: int = 1,
    overlong: Overlong = "error",
    tokens: str = "input_ids",
    per_example: Iterable[str] = (),
    images: Mapping[str, Capacities] | None = None,
    ragged: Iterable[str] = (),
    targets: Mapping[str, Capacities] | None = None,
    fill: Fill | None = None,
    counts: Counts | None = None,
    fields: Fields | Iterable[str] | None = None,
    shuffle: bool = True,
    order_version: int | None = None,
) -> "PackedStream":
    """Generate the kind of batch that `PackedBatches` holds, from any iterable.

    A field widens from the first value that needs it, so a jitted step compiles again, and a
    warning says so. To find a group whose members lie apart, the stream knows its first 65,536 keys
    and its latest 65,536. After resuming, it knows its first eight and those from its buffer on.

    >>> import itertools
    >>> endless = itertools.cycle([[1, 2, 3], [4]])
    >>> stream = pack_stream(endless, buckets=[4], max_segments=2, shuffle=False)
    >>> next(stream)["input_ids"]
    array([1, 2, 3, 4])

    Args:
        examples: Token sequences, or dicts of fields. It need never end. Every rank must be given
            the same stream.
        buckets: The allowed capacities.
        max_segments: The most segments in a row, and the size of the per-example fields.
        pad_to: Gives the same examples as a padded grid, `(max_segments, pad_to)`, with an
            `attention_mask` in place of `segment_ids` and `positions`. With `targets`, it may be a
            dict with a width for `tokens` and for each target.
        buffer_size: At most this many examples wait to be packed, plus the rest of a group and one
            more. It should hold several steps, and a warning says so if it cannot fill one.
        rows: Adds a leading axis of this size.
        rank: Which of the `num_ranks` processes this is.
        num_ranks: Each keeps its own rows of every step.
        seed: Shuffles the examples that leave the buffer together.
        groups: A field. A run of examples with the same value in it shares a row. A value that
            comes back later is an error, unless it repeats a whole group of several examples.
        align: Each segment starts at a multiple of this.
        overlong: What to do with an example that fits no bucket, or is longer than `pad_to`:
            `"error"`, `"truncate"`, `"split"` or `"drop"`.
        tokens: The field whose length is the example's.
        per_example: Array fields that belong to the example as a whole.
        images: For each field of shape `(count, ...)`, the most entries in a row, or buckets.
        ragged: The image fields that hold a list of images of any sizes, each `(patches, ...)`. An
            example with two sizes in the first buffer is enough to say so.
        targets: For each token sequence of another length, such as an encoder-decoder's labels, its
            own capacity or buckets. A batch also has `<field>_segment_ids` and `<field>_positions`.
        fill: A number, or a dict by field in which omitted fields get 0. Unless a dict names them,
            `labels`, `shift_labels`, `label`, `label_ids` and a dataset's `ClassLabel` columns get
            -100. Only the first two do so if each entry is a vector, such as a one-hot one.
        counts: If given, it is added to as the stream is read.
        fields: The names of the fields to keep, or a `Fields`, which can also spread a value over
            its example's tokens. By default, all are kept.
        shuffle: With False, the examples keep their order, whatever the seed and `order_version`.
        order_version: The algorithm that mixes the examples. The default is 3, whose rows are as
            mixed as a shuffle.

    Returns:
        An iterator of dicts of NumPy arrays. `segment_ids`, `positions` and the per-token fields
        are `(capacity, ...)`. `example_ids` count from the start of the stream. It resumes exactly
        by `get_state` and `set_state`, or by `state_dict` and `load_state_dict`. After an error or
        Ctrl-C in `next`, it raises until a state is set, and its state is that of the last batch.

    Raises:
        ValueError: if an example is too long and `overlong` is `"error"`, the examples'
            fields do not match, or the members of a group lie apart.
        TypeError: if an example holds text or anything else that is not numbers.
    """
    max_segments = static_int("max_segments", max_segments, minimum=1)
    if not isinstance(groups, str | None):
        raise TypeError(f"groups must be the name of a field, got {groups!r:.60}.")
    options = Options(
        buckets,
        rows,
        rank,
        num_ranks,
        seed,
        align,
        max_segments,
        overlong,
        tokens,
        per_example,
        images,
        fill,
        ragged,
        targets,
        fields,
        groups,
        shuffle,
        order_version,
        class_columns(examples),
        pad_to,
    )
    buffer_size = static_int("buffer_size", buffer_size, minimum=options.step_rows)
    if isinstance(examples, Mapping | str):
        raise TypeError(f"examples must yield examples, got a {type(examples).__name__}.")
    if options.num_ranks > 1 and is_split_by_node(examples):
        raise ValueError(
            "the stream is already split by node, so num_ranks would drop most of each share. "
            "Give every rank the whole stream, or leave out rank and num_ranks."
        )
    return PackedStream(by_position(examples), buffer_size, options, counts or Counts())


class PackedStream(Iterator[Batch]):
    """What `pack_stream` returns. Its state holds no examples: the source gives them again."""

    def __init__(
        self, examples: Iterable[object], buffer_size: int, options: Options, counts: Counts
    ) -> None:
        self._examples = examples
        self._buffer_size = buffer_size
        self._options = options
        self._counts = counts
        self._first_counts = dataclasses.asdict(counts)
        self._settings = settings_of(options) | {
            "buffer_size": buffer_size,
            "rows * num_ranks": options.step_rows,
            "groups": options.group_field,
        }
        self._reader = Reader(examples, buffer_size)
        self._start(options)
        self._failure: BaseException | None = None
        # Where the last batch that was handed out left the stream. None while a state is half set.
        self._position: Position | None = self._buffer.position()

    def _start(self, options: Options) -> Buffer:
        integers = integer_columns(self._examples)
        self._buffer = Buffer(self._reader, self._buffer_size, options, self._counts, integers)
        self._batches = self._buffer.batches()
        return self._buffer

    def __next__(self) -> Batch:
        # A generator that has raised would go on as if its examples had ended.
        if isinstance(self._failure, Exception):
            raise self._failure
        if self._failure is not None:
            raise RuntimeError(
                f"the stream was stopped by {type(self._failure).__name__}, and may have lost the "
                "examples that it was reading. To go on, give its get_state() to the set_state() "
                "of a new pack_stream, over a source that starts again."
            ) from self._failure
        before = self._position
        try:
            batch = next(self._batches)
            self._position = self._buffer.position()
            return batch
        except StopIteration:
            raise
        except BaseException as error:
            self._failure = error
            self._position = before
            raise

    def get_state(self) -> State:
        """A small state, the same on every rank. It is JSON if the source's own state is.

        After an error or Ctrl-C in `next`, it is the state that followed the last batch.

        Raises:
            RuntimeError: if the last `set_state` did not finish.
        """
        if self._position is None:
            raise RuntimeError(
                "the last set_state did not finish, so the stream has no state. Keep the state "
                "that you gave it, and set that again."
            ) from self._failure
        saved = self._position.get_state()
        return new_state("pack_stream", self._buffer.options, self._settings, round=saved)

    def set_state(self, state: State) -> None:
        """Go on with the batch that followed `get_state`.

        A source with a state of its own is set back by a buffer or two. Any other is read from its
        start, and the examples that have been used are skipped.

        Raises:
            ValueError: if the state is from other arguments, or the source gives other examples.
        """
        options = options_for(state, "pack_stream", self._options, self._settings, ["round"])
        try:
            self._position = None
            self._restore(state["round"], options)
            self._failure = None
            self._position = self._buffer.position()
        except BaseException as error:
            self._failure = error
            raise

    state_dict = get_state
    load_state_dict = set_state

    def _restore(self, saved: State | None, options: Options) -> None:
        buffer = self._start(options)
        if saved is None:
            vars(self._counts).update(copy.deepcopy(self._first_counts))
            return
        if buffer.restore(saved, saved["source"]):
            return
        if is_hugging_face_stream(self._examples) and saved["source"]["read"]:
            _log.warning(
                "The dataset did not resume exactly, as after shuffle(), so its first %d examples "
                "are read again and skipped. To resume faster, shuffle the examples beforehand.",
                saved["first_example"],
            )
            if self._start(options).restore(saved, START):
                return
        cuts = " Any pad_to must cut or drop the same examples." * (options.overlong != "error")
        raise ValueError(
            f"examples {saved['first_example']} to {saved['examples_read'] - 1} of the stream are "
            "not those that the state was saved with. Give the same source, with the same seed "
            f"and epoch, and leave it to this stream to set the source's state.{cuts}"
        )
