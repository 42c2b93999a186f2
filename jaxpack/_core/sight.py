"""Who sees whom: the one description that every mask and attention kernel reads."""

import dataclasses
from collections.abc import Callable
from typing import Generic

import jax
import numpy as np

from jaxpack._core.arrays import ArrayOrTensorT
from jaxpack._core.checks import check_same_shape
from jaxpack._core.shared_layout import Branches, SharedLayout

Reach = tuple[int | None, int | None]
"""How far a query sees to its left and to its right; `None` for no limit."""
FARTHEST = 2**30
"""A window is cut to this, so that adding it to a slot stays within int32."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sight(Generic[ArrayOrTensorT]):
    """A query sees a key if the key is in the query's segment, and is near enough.

    The arrays are `(*rows, tokens)`. Only `ids` is always there.

    Attributes:
        ids: each query's segment, and 0 on filler.
        key_ids: each key's segment, if the keys lie in a buffer of their own.
        last_ids: in a prefix tree, a key is in every segment from its id to this one.
        positions: what nearness counts in a prefix tree. Elsewhere it counts slots.
        block_ids: a query sees any distance to its right within its block. 0 is no block.
        lefts: how far each query sees to its left, where a traced window replaces `reach`.
        rights: the same to its right.
        reach: how far "near" is.
    """

    ids: ArrayOrTensorT
    key_ids: ArrayOrTensorT | None = None
    last_ids: ArrayOrTensorT | None = None
    positions: ArrayOrTensorT | None = None
    block_ids: ArrayOrTensorT | None = None
    lefts: ArrayOrTensorT | None = None
    rights: ArrayOrTensorT | None = None
    reach: Reach = dataclasses.field(default=(None, None), metadata={"static": True})

    @property
    def ids_of_keys(self) -> ArrayOrTensorT:
        return self.ids if self.key_ids is None else self.key_ids

    def reach_of(
        self, of_queries: Callable[[ArrayOrTensorT], ArrayOrTensorT]
    ) -> tuple[ArrayOrTensorT | int | None, ArrayOrTensorT | int | None]:
        if self.lefts is None or self.rights is None:
            return self.reach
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
        ids, key_ids = of_queries(self.ids), of_keys(self.ids_of_keys)
        if self.last_ids is None:
            together = ids == key_ids
        else:
            together = (key_ids <= ids) & (ids <= of_keys(self.last_ids))
        if self.positions is not None:
            queries, keys = of_queries(self.positions), of_keys(self.positions)
        in_block = None
        if self.block_ids is not None:
            in_block = in_one_block(of_queries(self.block_ids), of_keys(self.block_ids))
        return together & within_reach(queries, keys, *self.reach_of(of_queries), in_block)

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


def within_reach(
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


def read_window(window: object, causal: bool) -> Reach:
    left = right = None
    if window is not None:
        sides = window if isinstance(window, tuple | list) else ()
        if len(sides) != 2 or not all(isinstance(n, int | np.integer) and n >= 0 for n in sides):
            raise ValueError(f"window must be (left, right), two ints from 0 up, got {window!r}.")
        left, right = (min(int(n), FARTHEST) for n in sides)
    return left, 0 if causal else right


def read_sight(
    read_ids: Callable[[object, str], ArrayOrTensorT],
    segment_ids: object,
    key_segment_ids: object,
    block_ids: object,
    causal: bool,
    window: object,
) -> Sight[ArrayOrTensorT]:
    """From the arguments of `segment_attention`. `read_ids(value, name)` is the backend's own."""
    reach = read_window(window, causal)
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
        return Sight(ids, last_ids=last_ids, positions=positions, reach=reach)
    ids = read_ids(segment_ids, "segment_ids")
    if key_segment_ids is not None:
        if reach != (None, None) or block_ids is not None:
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
        return Sight(ids, key_ids)
    if block_ids is None:
        return Sight(ids, reach=reach)
    blocks = read_ids(block_ids, "block_ids")
    check_same_shape("block_ids", blocks.shape, "segment_ids", ids.shape)
    return Sight(ids, block_ids=blocks, reach=reach)
