"""Which keys each real query sees. The program's masks tell, when they act on scores of zero.

Each query goes through its row a block of keys at a time. Bounds on the masks' leaves in a block
show most of the blocks that are hidden or seen as a whole, and only the others are evaluated.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpack._core.primitives import true_indices
from jaxpack._jax.arrays import tree_varying_together
from jaxpack._jax.attention.loop import with_tile_size
from jaxpack._jax.attention.lowering import Target
from jaxpack._transform.analysis.attention import Scheme
from jaxpack._transform.rules.rule import hull, limits
from jaxpack._transform.run import masks
from jaxpack._transform.run.accelerators import on_accelerators
from jaxpack._transform.run.faults import HIDING, is_constant
from jaxpack._transform.run.grid import Grid, at_cells, scrambled, split_cells

QUERIES_PER_KEY = 4
"""How many queries go together, for each key of a block."""
PAIRS_AT_ONCE = 2**23


class Sight(NamedTuple):
    """What a query sees.

    Attributes:
        first: the first real key that it sees. `last` is the last, or -1.
        top: for each head, the highest score that the masks give.
        margin: for a soft mask, the largest score beside which it still hides.
        fingerprint: a hash of its masks and biases, on which rows that share it must agree.
        is_plain: nothing touches the scores of its real keys from the first to the last. Only a
            platform with fused kernels finds out.
    """

    first: Array
    last: Array
    sees_padding: Array
    top: Array
    margin: Array | None
    fingerprint: Array
    is_plain: Array | None = None


def survey(
    scheme: Scheme, grid: Grid, leaves: Sequence[Any], changes: Sequence[Any]
) -> tuple[Sight, Array | None]:
    """Each slot's sight, and the cells that cannot share theirs. `changes` are sensitivities."""
    both = (masks.tables_of(scheme, lax.stop_gradient(x)) for x in (leaves, changes))
    tables = dict(enumerate(zip(*both, strict=True)))
    late = leaves[len(scheme.before.readings) :] if scheme.has_late_mask else []
    # A factor that is being differentiated hides nothing, even if it is 0.
    is_fixed = functools.reduce(operator.and_, map(is_constant, late), np.True_)
    view = scheme.queries
    is_shared = grid.sizes.is_shared
    rows, columns = grid.cells(view)
    is_query, is_key = grid.real(view), grid.real(scheme.keys)
    if not (is_shared or grid.sizes.axes):
        cells = jnp.where(grid.is_token(view), rows * view.width + columns, is_query.size)
        return _sights(scheme, False, cells, is_key, tables, is_fixed), None

    def of_rows(is_query: Array, is_key: Array, by_row: Any, others: Any, is_fixed: Array) -> Sight:
        """Each device takes its own rows, so no mask has to move."""
        size = is_query.size
        cells = true_indices(is_query, size if is_shared else min(size, len(rows)))

        def on_grid(x: Array) -> Array:
            empty = jnp.zeros_like(x, shape=(size, *x.shape[1:]))
            return empty.at[cells].set(x, mode="drop").reshape(*is_query.shape, *x.shape[1:])

        found = _sights(scheme, is_shared, cells, is_key, by_row | others, is_fixed)
        return jax.tree.map(on_grid, found)

    by_row = {i: pair for i, pair in tables.items() if len(pair[0]) > 1}
    others = {i: pair for i, pair in tables.items() if i not in by_row}
    found = grid.on_devices(of_rows, is_query, is_key, by_row, whole=[others, is_fixed])
    by_slot = jax.tree.map(lambda x: at_cells(x, rows, columns), found)
    if not is_shared:
        return by_slot, None
    slots = grid.slots(view)
    looks_ahead = found.last > jnp.arange(view.width)[None]
    differs = (found.fingerprint != by_slot.fingerprint[slots]) | ~grid.is_inside(view)[slots]
    return by_slot, looks_ahead | differs | (found.sees_padding != by_slot.sees_padding[slots])


def _sights(scheme: Scheme, is_shared: bool, *given: Any) -> Sight:
    cells, is_key, tables, is_fixed = tree_varying_together(given)

    def in_blocks(size: int) -> Sight:
        keys = _KeyBlocks(scheme, is_shared, is_key, list(tables.values()), size)
        count = min(QUERIES_PER_KEY * size, len(cells))
        tiles = jnp.pad(cells, (0, -len(cells) % count), "edge").reshape(-1, count)
        found = lax.map(jax.vmap(lambda cell: keys.sight(cell, is_fixed)), tiles)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(cells)], found)

    found = with_tile_size(in_blocks, scheme.keys.width)
    if scheme.plain is None:
        return found
    given = (cells, found.first, found.last), is_key, [x for x, _ in tables.values()]
    return found._replace(is_plain=on_accelerators(_are_plain, scheme, found.sees_padding, *given))


def _are_plain(_: Target, scheme: Scheme, queries: Any, is_key: Array, tables: Any) -> Array:
    """Every key is evaluated, since an accelerator would wait for the host to skip a block."""
    keys = jnp.arange(scheme.keys.width, dtype=jnp.int32)

    def is_plain(query: tuple[Array, Array, Array]) -> Array:
        cell, first, last = query
        row, column = split_cells(cell, scheme.queries.width)
        counts = at_cells(is_key[:, None], row, 0) & (first <= keys) & (keys <= last)
        pieces = [at_cells(x, row, column) for x in tables]
        return (masks.is_untouched(scheme, pieces) | ~counts).all()

    return lax.map(is_plain, queries, batch_size=max(PAIRS_AT_ONCE // len(keys), 1))


class _KeyBlocks:
    def __init__(
        self, scheme: Scheme, is_shared: bool, is_key: Array, tables: list[Any], size: int
    ) -> None:
        self.scheme = scheme
        self.is_key = is_key[:, None]
        self.weights = scrambled(self.is_key.cumsum(-1, jnp.uint32)) | 1 if is_shared else None
        self.tables = tables
        self.width = scheme.keys.width
        self.size = min(size, self.width)
        self.starts = np.arange(0, self.width, self.size, dtype=np.int32)
        self.masking = [x for x, _ in tables[: len(scheme.before.readings)]]
        self.bounds = list(map(self._bounds, self.masking))
        self.is_all_real = self._bounds(self.is_key)[0]

    def _bounds(self, x: Array) -> tuple[Array, Array]:
        if x.shape[-1] == 1:
            return x, x
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -self.width % self.size)], "edge")
        x = x.reshape(*x.shape[:-1], -1, self.size)
        return hull(_extremes([x], [x]))

    def sight(self, cell: Array, is_fixed: Array) -> Sight:
        """`is_fixed` says that no factor after the softmax is being differentiated."""
        scheme, size, width = self.scheme, self.size, self.width
        row, query = split_cells(cell, scheme.queries.width)

        def read(x: Array, start: Any = 0, count: int = len(self.starts)) -> Array:
            wanted = [row, query, *[0] * (x.ndim - 3), start]
            starts = [jnp.int32(i if n > 1 else 0) for i, n in zip(wanted, x.shape, strict=True)]
            sizes = 1, 1, *x.shape[2:-1], min(count, x.shape[-1])
            return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)[0, 0]

        def scores_at(start: Array, count: int = size) -> Array:
            return masks.mask_scores(scheme, [read(x, start, count) for x in self.masking])

        def over_blocks(is_passed: Array, step: Callable[..., Any], carry: Any) -> Any:
            starts = jnp.where(is_passed | (row >= len(self.is_key)), width, self.starts)

            def visit(state: tuple[Array, Any]) -> tuple[Array, Any]:
                return jnp.where(starts > state[0], starts, width).min(), step(*state)

            first = tree_varying_together((starts.min(), carry))
            return lax.while_loop(lambda state: state[0] < width, visit, first)[1]

        bounds = [(read(x),) * 2 if x is high else (read(x), read(high)) for x, high in self.bounds]
        lowest, highest = masks.mask_score_bounds(scheme, bounds)
        own = scores_at(query + scheme.queries.tokens.offset - scheme.keys.tokens.offset, 1)
        # Only a block that may hold more than the query's own key can raise its highest score.
        top = over_blocks(
            _for_all_heads(highest <= own),
            lambda start, top: jnp.maximum(top, scores_at(start).max(-1, keepdims=True)),
            own,
        )

        def nearest_hidden(scores: Array) -> Array:
            return jnp.where(scores - top < -HIDING, scores - top, -jnp.inf).max()

        def step(start: Array, carry: Any) -> Any:
            first, last, sees_padding, nearest, fingerprint = carry
            # The last block may overlap the one before it.
            keys = jnp.minimum(start, width - size) + jnp.arange(size, dtype=jnp.int32)
            scores = scores_at(start)
            # With `softmax(where=)`, one head may see no key at all while the others see some.
            is_void = scheme.has_late_mask & (scores == -jnp.inf)
            is_visible = ~_for_all_heads((scores - top < -HIDING) | is_void)
            is_real = read(self.is_key, start, size)
            is_seen = is_visible & is_real & (keys >= start)
            if self.weights is not None:
                pieces = jax.tree.map(lambda x: read(x, start, size), (self.weights, self.tables))
                fingerprint += jnp.where(is_seen, _hashes(scheme, *pieces), 0).sum(dtype="uint32")
            found = _extremes(
                [jnp.where(is_seen, keys, width)],
                [jnp.where(is_seen, keys, -1), is_visible & ~is_real],
            )
            return (
                jnp.minimum(first, found[0]),
                jnp.maximum(last, found[1]),
                sees_padding | found[2],
                jnp.maximum(nearest, nearest_hidden(scores)) if scheme.has_soft_mask else nearest,
                fingerprint,
            )

        # A block that is seen as a whole need not be evaluated, but for the fingerprint.
        is_open = _for_all_heads(lowest - top >= -HIDING) & read(self.is_all_real)
        is_open &= self.weights is None
        ends = np.minimum(self.starts + size, width) - 1
        first, last = _extremes(
            [jnp.where(is_open, self.starts, width)], [jnp.where(is_open, ends, -1)]
        )
        first, last, sees_padding, nearest, fingerprint = over_blocks(
            is_open | _for_all_heads(highest - top < -HIDING),
            step,
            (first, last, np.False_, nearest_hidden(highest), np.uint32(0)),
        )
        margin = jnp.abs(top).max() - nearest / 4 if scheme.has_soft_mask else None
        sight = Sight(first, last, sees_padding, top, margin, fingerprint)
        if not scheme.has_late_mask:
            return sight

        def stays_zero(start: Array, is_zero: Array) -> Array:
            late = self.tables[len(self.masking) :]
            factors = masks.late_factors(scheme, [read(x, start, size) for x, _ in late])
            return is_zero & (factors == 0).all()

        # A query whose masks hide every key sees them all, unless its weights are then zeroed.
        is_in_doubt = sees_padding if self.weights is None else sees_padding | (last > query)
        is_in_doubt = (is_in_doubt | (top.max() < -HIDING)) & is_fixed
        is_muted = over_blocks(~is_in_doubt, stays_zero, is_in_doubt)
        blind = Sight(width, -1, False, top, None if margin is None else np.inf, 0)  # type: ignore[arg-type]
        return jax.tree.map(functools.partial(jnp.where, is_muted), blind, sight)


def _extremes(lowest_of: list[Array], highest_of: list[Array]) -> list[Array]:
    """Along the last axis, in one kernel."""
    picks = [lax.min] * len(lowest_of) + [lax.max] * len(highest_of)
    arrays = lowest_of + highest_of
    starts = [limits(x.dtype)[int(pick is lax.min)] for x, pick in zip(arrays, picks, strict=True)]
    last = [arrays[0].ndim - 1]
    return lax.reduce(arrays, starts, lambda a, b: list(map(operator.call, picks, a, b)), last)


def _for_all_heads(test: Array) -> Array:
    return test.reshape(-1, test.shape[-1]).all(0)


def _hashes(scheme: Scheme, weights: Array, pieces: list[tuple[Array, Any]]) -> Array:
    """One for each key, of each term and its sensitivity. `weights` are the positions' hashes."""

    def terms(varied: dict[int, Array]) -> list[Array]:
        unread = (varied.get(i, x) for i, (x, _) in enumerate(pieces))
        found = []
        for formula in (scheme.before, scheme.after):
            for step, operands in zip(formula.path, masks.terms_of(formula, unread), strict=True):
                found += [masks.to_table(x, step.pair) for x in jax.tree.leaves(operands) if x.ndim]
        return [x.reshape(-1, x.shape[-1]) for x in found]

    changes = {i: change for i, (_, change) in enumerate(pieces) if change is not None}
    found, changed = jax.jvp(terms, ({i: pieces[i][0] for i in changes},), (changes,))
    found += [x for x in changed if changes and x.dtype != jax.dtypes.float0]
    total = jnp.uint32(1)
    for number, x in enumerate(found):
        salts = np.random.default_rng(number).integers(2**32, size=(len(x), 1), dtype=np.uint32)
        bits = lax.bitcast_convert_type(jnp.float32(x), jnp.uint32)
        hashes = salts if x.dtype == bool else scrambled(bits ^ salts)
        total += jnp.where(x.astype(bool), hashes, 0).sum(0, dtype=jnp.uint32)
    return weights * total
