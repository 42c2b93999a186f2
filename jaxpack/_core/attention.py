"""The arguments of `segment_attention`, and `Mask`, the one description that every kernel reads."""

import dataclasses
import math
from collections.abc import Callable
from typing import Generic

import jax
import numpy as np

from jaxpack._core.arrays import ArrayOrTensorT, HasShape
from jaxpack._core.checks import check_same_shape
from jaxpack._core.shared_layout import Branches, SharedLayout

Window = tuple[int | None, int | None]
"""How far a query sees to its left and to its right; `None` for no limit."""
MAX_WINDOW = 2**30
"""A window is cut to this, so that adding it to a slot stays within int32."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mask(Generic[ArrayOrTensorT]):
    """A query sees a key if the key is in the query's segment, and is near enough.

    The arrays are `(*rows, tokens)`. Only `ids` is always there.

    Attributes:
        ids: each query's segment, and 0 on filler.
        key_ids: each key's segment, if the keys lie in a buffer of their own.
        last_ids: in a prefix tree, a key is in every segment from its id to this one.
        positions: what nearness counts in a prefix tree. Elsewhere it counts slots.
        block_ids: a query sees any distance to its right within its block. 0 is no block.
        lefts: how far each query sees to its left, where a traced window replaces `window`.
        rights: the same to its right.
        window: how far "near" is. A causal mask is a window with 0 on its right.
    """

    ids: ArrayOrTensorT
    key_ids: ArrayOrTensorT | None = None
    last_ids: ArrayOrTensorT | None = None
    positions: ArrayOrTensorT | None = None
    block_ids: ArrayOrTensorT | None = None
    lefts: ArrayOrTensorT | None = None
    rights: ArrayOrTensorT | None = None
    window: Window = dataclasses.field(default=(None, None), metadata={"static": True})

    @property
    def ids_of_keys(self) -> ArrayOrTensorT:
        return self.ids if self.key_ids is None else self.key_ids

    def window_of(
        self, of_queries: Callable[[ArrayOrTensorT], ArrayOrTensorT]
    ) -> tuple[ArrayOrTensorT | int | None, ArrayOrTensorT | int | None]:
        if self.lefts is None or self.rights is None:
            return self.window
        return of_queries(self.lefts), of_queries(self.rights)

    def sees(
        self,
        of_queries: Callable[[ArrayOrTensorT], ArrayOrTensorT],
        of_keys: Callable[[ArrayOrTensorT], ArrayOrTensorT],
        queries: ArrayOrTensorT,
        keys: ArrayOrTensorT,
    ) -> ArrayOrTensorT:
        """Whether the slots `queries` see the slots `keys`, which broadcast. Filler sees filler.

        `of_queries` and `of_keys` take those same slots from an array with a value for each token.
        """
        ids = of_queries(self.ids)
        key_ids = of_keys(self.ids_of_keys)
        if self.last_ids is None:
            together = ids == key_ids
        else:
            together = (key_ids <= ids) & (ids <= of_keys(self.last_ids))
        if self.positions is not None:
            queries = of_queries(self.positions)
            keys = of_keys(self.positions)
        in_block = None
        if self.block_ids is not None:
            in_block = in_one_block(of_queries(self.block_ids), of_keys(self.block_ids))
        return together & in_window(queries, keys, *self.window_of(of_queries), in_block)

    def dense_mask(self, arange: Callable[[int], ArrayOrTensorT]) -> ArrayOrTensorT:
        """`(*rows, 1, queries, keys)`. Filler sees only itself, and no key of another buffer."""

        def of_queries(x: ArrayOrTensorT) -> ArrayOrTensorT:
            return x[..., None, :, None]

        def of_keys(x: ArrayOrTensorT) -> ArrayOrTensorT:
            return x[..., None, None, :]

        rows = (None,) * (self.ids.ndim - 1)
        queries = of_queries(arange(self.ids.shape[-1])[rows])
        keys = of_keys(arange(self.ids_of_keys.shape[-1])[rows])
        allowed = of_queries(self.ids) != 0
        if self.key_ids is None:
            allowed = allowed | (queries == keys)
        return self.sees(of_queries, of_keys, queries, keys) & allowed


def in_window(
    queries: ArrayOrTensorT,
    keys: ArrayOrTensorT,
    left: ArrayOrTensorT | int | None,
    right: ArrayOrTensorT | int | None,
    in_block: ArrayOrTensorT | None = None,
) -> ArrayOrTensorT | bool:
    """Whether a query at one slot may see a key at another. The two broadcast.

    Being in one block lifts the limit on the right alone, as in Gemma 3's mask.
    """
    if right is None:
        return left is None or queries - keys <= left
    seen = keys - queries <= right
    if in_block is not None:
        seen = seen | in_block
    return seen if left is None else seen & (queries - keys <= left)


def in_one_block(query_blocks: ArrayOrTensorT, key_blocks: ArrayOrTensorT) -> ArrayOrTensorT:
    return (query_blocks == key_blocks) & (query_blocks != 0)


def read_window(window: object, causal: bool) -> Window:
    left = right = None
    if window is not None:
        sides = window if isinstance(window, tuple | list) else ()
        if len(sides) != 2 or not all(isinstance(n, int | np.integer) and n >= 0 for n in sides):
            raise ValueError(f"window must be (left, right), two ints from 0 up, got {window!r}.")
        left, right = (min(int(n), MAX_WINDOW) for n in sides)
    return left, 0 if causal else right


def make_mask(
    read_ids: Callable[[object, str], ArrayOrTensorT],
    segment_ids: object,
    key_segment_ids: object,
    block_ids: object,
    causal: bool,
    window: object,
) -> Mask[ArrayOrTensorT]:
    """From the arguments of `segment_attention`. `read_ids(value, name)` is the backend's own."""
    sides = read_window(window, causal)
    tree = segment_ids.branches if isinstance(segment_ids, SharedLayout) else segment_ids
    if isinstance(tree, Branches):
        if not causal or key_segment_ids is not None or block_ids is not None:
            raise ValueError(
                "a shared prefix cannot depend on what follows it, nor on its row. So branches "
                "need causal=True, and no block_ids or key_segment_ids. Otherwise use plan."
            )
        ids, last_ids, positions = (
            read_ids(x, "branches") for x in (tree.ids, tree.last_ids, tree.positions)
        )
        return Mask(ids, last_ids=last_ids, positions=positions, window=sides)
    ids = read_ids(segment_ids, "segment_ids")
    if key_segment_ids is not None:
        if sides != (None, None) or block_ids is not None:
            raise ValueError(
                "with key_segment_ids the keys lie in another buffer, so they are neither before "
                "nor after a query. Leave out causal, window and block_ids."
            )
        key_ids = read_ids(key_segment_ids, "key_segment_ids")
        if key_ids.shape[:-1] != ids.shape[:-1]:
            raise ValueError(
                f"key_segment_ids has shape {tuple(key_ids.shape)} and segment_ids has "
                f"{tuple(ids.shape)}, but only their last axes may differ."
            )
        return Mask(ids, key_ids)
    if block_ids is None:
        return Mask(ids, window=sides)
    blocks = read_ids(block_ids, "block_ids")
    check_same_shape("block_ids", blocks.shape, "segment_ids", ids.shape)
    return Mask(ids, block_ids=blocks, window=sides)


def check_attention_shapes(
    q: HasShape, k: HasShape, v: HasShape, ids: HasShape, key_ids: HasShape | None
) -> None:
    queries = "segment_ids", tuple(ids.shape)
    keys = queries if key_ids is None else ("key_segment_ids", tuple(key_ids.shape))
    for name, x, (source, tokens) in (("q", q, queries), ("k", k, keys), ("v", v, keys)):
        if tuple(x.shape[:-2]) != tokens:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but must be (..., tokens, heads, dim) with "
                f"(..., tokens) = {tokens}, the shape of {source}."
            )
    if q.shape[-1] != k.shape[-1] or not q.shape[-1]:
        raise ValueError(f"q and k must have one dim above 0, got {q.shape[-1]} and {k.shape[-1]}.")
    heads = q.shape[-2]
    key_heads = k.shape[-2]
    value_heads = v.shape[-2]
    if key_heads != value_heads or not key_heads or heads % key_heads:
        raise ValueError(
            "k and v must have one number of heads, which divides that of q; "
            f"got {heads} in q, {key_heads} in k and {value_heads} in v."
        )


def check_sinks(sinks: HasShape, q: HasShape) -> None:
    if tuple(sinks.shape) != (q.shape[-2],):
        raise ValueError(
            f"sinks must hold one logit for each of q's {q.shape[-2]} heads, "
            f"got shape {tuple(sinks.shape)}."
        )


def read_dropout(dropout: float) -> float:
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}.")
    return float(dropout)


def read_soft_cap(soft_cap: float | None) -> float | None:
    if getattr(soft_cap, "requires_grad", False):
        raise TypeError("soft_cap needs a gradient, which it does not get. Pass a number.")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"soft_cap must be above 0 and finite, or None, got {soft_cap}.")
    return None if soft_cap is None else float(soft_cap)
