"""Pictures of your own data. Each function returns a matplotlib figure. Needs the `plot` extra."""

from operator import itemgetter
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxpack._core.layout import Layout, check_layout
from jaxpack._core.runtime.extras import require
from jaxpack._core.segments import is_start
from jaxpack._core.shared_layout import PrefixTree, SharedLayout, check_any_layout
from jaxpack._core.sizes import (
    static_count,
    static_int,
)
from jaxpack._jax.attention.mask import make_jax_mask
from jaxpack._jax.attention.ranges import schedule_of
from jaxpack.data._waste import waste_curve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = [
    "attention_tiles",
    "bucket_waste",
    "length_histogram",
    "padded_and_packed",
    "prefix_tree",
]

_MOST_PIXELS = 1024


def length_histogram(lengths: ArrayLike) -> "Figure":
    """The lengths of a dataset, and how much padding to the longest would waste.

    >>> length_histogram([1, 2, 2, 3]).axes[0].get_title()
    '4 sequences; padded to the longest, 33% is padding'

    Args:
        lengths: the number of tokens in each sequence.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: if `lengths` is not a list of ints from 0 up, or all are 0.
    """
    values = _read_lengths(lengths)
    figure, axes = _canvas(figsize=(7, 3))
    axes.hist(values, bins=min(60, int(np.ptp(values)) + 1), log=True)
    axes.axvline(values.mean(), color="black", linestyle="--", label=f"mean {values.mean():.0f}")
    waste = 1 - values.mean() / values.max()
    title = f"{len(values):,} sequences; padded to the longest, {waste:.0%} is padding"
    axes.set(xlabel="tokens", ylabel="sequences", title=title)
    axes.legend()
    return figure


def padded_and_packed(layout: Layout[Any]) -> "Figure":
    """A batch's padded grid above its packed buffer. Each sequence has a colour, and waste is grey.

    >>> [axes.get_title() for axes in padded_and_packed(jaxpack.plan([[1, 0], [1, 1]])).axes]
    ['padded: 4 slots, 75% real', 'packed: 3 slots, 100% real']

    Args:
        layout: the result of `plan`, on either backend.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: if the layout has no slots.
    """
    check_layout(layout)
    slots = layout.batch * layout.seq_len
    if not slots or not layout.capacity:
        raise ValueError(f"{layout} has no slots to draw.")
    ids = np.array(layout.segment_ids.tolist())
    grid = np.zeros(slots + 1, int)
    grid[layout.indices.tolist()] = ids
    padded = grid[:-1].reshape(layout.batch, layout.seq_len)
    figure, both = _canvas(2, 1, figsize=(8, 3.5), height_ratios=(4, 1))
    for axes, name, rows in zip(both, ("padded", "packed"), (padded, ids[None]), strict=True):
        pixels = _colours(rows - 1)
        pixels[rows == 0] = 0.88, 0.88, 0.88, 1
        axes.imshow(pixels, aspect="auto", interpolation="nearest")
        axes.set(title=f"{name}: {rows.size:,} slots, {np.mean(rows != 0):.0%} real", yticks=[])
    return figure


def prefix_tree(layout: SharedLayout[Any]) -> "Figure":
    """A batch's rows, sorted, as a tree. Each block is computed once, for all the rows it spans.

    >>> layout = jaxpack.plan_shared([[5, 6, 7], [5, 6, 8]], np.ones((2, 3)))
    >>> prefix_tree(layout).axes[0].get_title()
    '6 tokens, of which 4 are distinct'

    Args:
        layout: the result of `plan_shared`, on either backend.

    Returns:
        A matplotlib figure.

    Raises:
        TypeError: if `layout` is not a `SharedLayout`.
    """
    if not isinstance(layout, SharedLayout):
        raise TypeError(f"layout must come from plan_shared, got {type(layout).__name__}.")
    check_any_layout(layout)
    first, last, positions = (np.array(x.tolist(), int) for x in jax.tree.leaves(layout.branches))
    distinct = np.count_nonzero(first)
    starts = np.flatnonzero((is_start(first) | is_start(last))[:distinct])
    figure, axes = _canvas(figsize=(8, 3.5))
    axes.barh(
        (first[starts] + last[starts]) / 2,
        np.diff(starts, append=distinct),
        height=last[starts] - first[starts] + 0.8,
        left=positions[starts],
        color=_colours(np.arange(len(starts))),
        edgecolor="white",
    )
    title = f"{sum(layout.seqlens.tolist()):,} tokens, of which {distinct:,} are distinct"
    axes.set(
        xlabel="position", ylabel="rows", title=title, yticks=[], ylim=(layout.batch + 0.6, 0.4)
    )
    return figure


def attention_tiles(
    segment_ids: ArrayLike | PrefixTree[jax.Array],
    *,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    tile: int = 64,
    key_segment_ids: ArrayLike | None = None,
    block_ids: ArrayLike | None = None,
) -> "Figure":
    """The query-key pairs that count in one packed row, under the tiles that the XLA path visits.

    >>> attention_tiles([1, 1, 2, 2], tile=2).axes[0].get_title()
    '2 of 4 tiles visited'

    Args:
        segment_ids: `(tokens,)` integers, with 0 on filler, or a `SharedLayout` or its `branches`.
        causal: hide the tokens to a query's right.
        window: how many slots a query sees to its `(left, right)`, besides its own.
        tile: the tokens on each side of a tile.
        key_segment_ids: `(key_tokens,)`, for cross-attention.
        block_ids: `(tokens,)`. Tokens with the same one, other than 0, see each other.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: if `segment_ids` is not one row.
    """
    tile = static_int("tile", tile, minimum=1)
    mask = make_jax_mask(segment_ids, key_segment_ids, block_ids, causal, window)
    if mask.ids.ndim != 1 or not mask.ids.size or not mask.ids_of_keys.size:
        raise ValueError(f"segment_ids must be one row, of shape (tokens,), got {mask.ids.shape}.")
    height = len(mask.ids)
    width = len(mask.ids_of_keys)
    queries, keys = (jnp.arange(0, n, -(-n // _MOST_PIXELS)) for n in (height, width))
    queries = queries[:, None]
    keys = keys[None]
    seen = mask.sees(lambda x: x[queries], lambda x: x[keys], queries, keys)
    figure, axes = _canvas(figsize=(4.5, 4.5))
    style = {"cmap": "Blues", "interpolation": "nearest", "vmin": 0, "vmax": 1.5}
    axes.imshow(seen & (mask.ids[queries] != 0), extent=(0, width, height, 0), **style)
    rectangle = require("matplotlib.patches", "plot").Rectangle
    schedule = schedule_of(mask, tile)
    for row, query in enumerate(range(0, height, tile)):
        steps, first_key = schedule.visits(jax.tree.map(itemgetter(row), schedule.entries))
        for key in first_key(jnp.arange(width // tile + 1)).tolist()[: int(steps)]:
            axes.add_patch(rectangle((key, query), tile, tile, fill=False, color="C1", lw=0.5))
    title = f"{len(axes.patches):,} of {-(-height // tile) * -(-width // tile):,} tiles visited"
    axes.set(xlabel="key", ylabel="query", title=title)
    return figure


def bucket_waste(lengths: ArrayLike, *, batch_size: int, align: int = 1) -> "Figure":
    """Filler against compilations, for the best 1 to 8 buckets on shuffled batches.

    >>> bucket_waste([8] * 10, batch_size=4).axes[0].lines[0].get_xydata()
    array([[1., 0.]])

    Args:
        lengths: the number of tokens in each sequence.
        batch_size: the sequences in a batch.
        align: each length is rounded up to a multiple of this.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: if `lengths` is not a list of ints from 0 up, or all are 0.
    """
    size = static_int("batch_size", batch_size, minimum=1)
    curve = waste_curve(_read_lengths(lengths), size, align=static_count("align", align))
    counts = [choice.compilations for choice in curve]
    figure, axes = _canvas(figsize=(7, 3))
    axes.plot(counts, [100 * choice.waste for choice in curve], marker="o")
    axes.set(xlabel="compilations (buckets)", ylabel="filler (% of slots)", xticks=counts)
    axes.set(title=f"Batches of {size} sequences", ylim=(0, None))
    return figure


def _colours(numbers: np.ndarray) -> np.ndarray:
    # The palette's eighth colour is a grey, which would read as waste.
    palette = require("matplotlib", "plot").colormaps["tab10"]
    return palette(np.array([0, 1, 2, 3, 4, 5, 6, 8, 9])[numbers % 9])


def _read_lengths(lengths: ArrayLike) -> np.ndarray:
    values = np.asarray(lengths)
    if values.ndim != 1 or values.dtype.kind not in "iu" or not values.any() or values.min() < 0:
        raise ValueError("lengths must be a list of ints from 0 up, and not all 0.")
    return values.astype(np.int64)


def _canvas(*grid: int, **options: object) -> tuple["Figure", Any]:
    pyplot = require("matplotlib.pyplot", "plot")
    figure, axes = pyplot.subplots(*grid, layout="constrained", dpi=80, **options)
    # Left open, a notebook would show it twice and a loop would keep every one.
    pyplot.close(figure)
    return figure, axes
