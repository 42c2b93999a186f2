"""Positions, labels and masks from segment ids, on tensors."""

from collections.abc import Callable

import jax
import numpy as np
import torch
from torch import Tensor

from jaxpack._core import segments as core
from jaxpack._core.attention import make_mask
from jaxpack._core.checks import check_same_shape, raise_first
from jaxpack._core.fills import IGNORED_LABEL, Scalar
from jaxpack._core.masks import fixed_capacity
from jaxpack._core.shared_layout import PrefixTree
from jaxpack._core.sizes import power_of_two
from torch_bridge._interop.exchange import adopt, from_host, reachable, share, to_host
from torch_bridge._interop.operators import opaque
from torch_bridge._ops.arrays import fill_for, integers, tensor
from torch_bridge._ops.attention.known_ids import remember
from torch_bridge._ops.moves import filled_unless, on_device_of, take_rows
from torch_bridge._ops.planner import uses_jit


def read_ids(value: object, name: str = "segment_ids") -> Tensor:
    ids = integers(name, value)
    core.check_tokens_axis(name, ids.shape)
    return ids


def segment_positions(segment_ids: Tensor) -> Tensor:
    """Each token's rank in its segment, to use as position ids.

    >>> segment_positions(torch.tensor([1, 1, 0, 2, 2]))
    tensor([0, 1, 0, 0, 1], dtype=torch.int32)

    Args:
        segment_ids: `(*rows, tokens)` integers. Each segment has its own id, and 0 or less
            marks filler.

    Returns:
        `(*rows, tokens)` int32, with 0 on filler.

    Raises:
        TypeError: if `segment_ids` does not hold integers.
    """
    return _ranks(read_ids(segment_ids))[0]


def next_token_labels(
    tokens: Tensor, segment_ids: Tensor, *, ignore_index: Scalar = IGNORED_LABEL
) -> Tensor:
    """Each token's successor in its segment, as labels for a language model.

    >>> next_token_labels(torch.tensor([1, 2, 4, 5]), torch.tensor([1, 1, 2, 2]))
    tensor([   2, -100,    5, -100])

    Args:
        tokens: `(*rows, tokens)`.
        segment_ids: `(*rows, tokens)` integers. Each segment has its own id, and 0 or less
            marks filler.
        ignore_index: the label of a segment's last token, and of filler.

    Returns:
        An array with the shape and dtype of `tokens`.

    Raises:
        ValueError: if the shapes differ, or the dtype cannot hold `ignore_index`.
    """
    tokens = tensor("tokens", tokens)
    ids = read_ids(segment_ids)
    check_same_shape("tokens", tokens.shape, "segment_ids", ids.shape)
    ignored = fill_for("ignore_index", ignore_index, tokens.dtype)
    following = on_device_of(_successors(ids)[0], tokens)
    row_starts = torch.arange(ids.numel(), device=tokens.device).view(ids.shape)[..., :1]
    labels = take_rows(tokens.flatten(), (row_starts + following).flatten()).view(ids.shape)
    return filled_unless(following > 0, labels, ignored)


def segment_ids_from_positions(positions: Tensor) -> Tensor:
    """Start a new segment wherever a position is not the one before it plus 1.

    A negative position marks filler. A 0 starts a segment, so a tail of zeros becomes segments of
    one token each.

    >>> segment_ids_from_positions(torch.tensor([2, 3, 4, 2, 3]))
    tensor([1, 1, 1, 2, 2], dtype=torch.int32)

    Args:
        positions: `(*rows, tokens)` integers, as a flattening collator gives them.

    Returns:
        `(*rows, tokens)` int32 segment ids, from 1.

    Raises:
        TypeError: if `positions` does not hold integers.
    """
    return _ids_from_positions(read_ids(positions, "positions"))[0]


def _for_each_token(
    function: Callable[[np.ndarray], np.ndarray], dtype: torch.dtype
) -> Callable[[Tensor], list[Tensor]]:
    """One of jaxpack's functions on segment ids, for tensors. A tail of filler changes none."""
    jitted = jax.jit(function)

    @opaque(function.__name__, "(Tensor ids)", lambda ids: [ids.new_empty(ids.shape, dtype=dtype)])
    def run(ids: Tensor) -> list[Tensor]:
        if not uses_jit():
            values = np.ascontiguousarray(function(to_host(ids)))
            result = from_host(values, ids).to(dtype)
            if function is core.ids_from_positions:
                remember(result, values)
            return [result]
        tokens = ids.shape[-1]
        missing = power_of_two(tokens) - tokens
        widened = torch.nn.functional.pad(reachable(ids, allow_host_copy=True), (0, missing))
        with jax.enable_x64(ids.dtype == torch.int64):
            return [adopt(jitted(share(widened)))[..., :tokens].to(ids.device, dtype).contiguous()]

    return run


_ranks = _for_each_token(core.ranks, torch.int32)
_successors = _for_each_token(core.successors, torch.int64)
_ids_from_positions = _for_each_token(core.ids_from_positions, torch.int32)


def segment_ids_from_cu_seqlens(cu_seqlens: Tensor, *, capacity: int) -> Tensor:
    """Segment ids from the running totals of lengths that flash-attn uses.

    >>> segment_ids_from_cu_seqlens(torch.tensor([0, 3, 5]), capacity=6)
    tensor([1, 1, 1, 2, 2, 0], dtype=torch.int32)

    Args:
        cu_seqlens: `(segments + 1,)` integers that start at 0 and never fall.
        capacity: the length of the result. Slots past the last total are filler.

    Returns:
        `(capacity,)` int32 segment ids.

    Raises:
        ValueError: if the totals do not start at 0, fall, or end past `capacity`.
    """
    offsets = integers("cu_seqlens", cu_seqlens)
    core.check_cu_seqlens_shape(offsets.shape)
    return _ids_from_cu_seqlens(offsets, fixed_capacity(capacity))[0]


@opaque(
    "ids_from_offsets",
    "(Tensor offsets, SymInt capacity)",
    lambda offsets, capacity: [offsets.new_empty(capacity, dtype=torch.int32)],
)
def _ids_from_cu_seqlens(offsets: Tensor, capacity: int) -> list[Tensor]:
    values = to_host(offsets)
    raise_first(core.cu_seqlens_faults(capacity, values))
    found = core.ids_from_cu_seqlens(values, capacity)
    ids = from_host(found, offsets)
    remember(ids, found)
    return [ids]


def segment_mask(
    segment_ids: Tensor | PrefixTree[Tensor],
    *,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    key_segment_ids: Tensor | None = None,
    block_ids: Tensor | None = None,
) -> Tensor:
    """A dense attention mask, for models that take nothing else. It gives up packing's speed.

    True means seen, as `scaled_dot_product_attention` and transformers read it. But
    `nn.MultiheadAttention` and `nn.Transformer` read true as hidden, so give them its inverse.

    >>> mask = segment_mask(torch.tensor([1, 1, 2]), causal=True)
    >>> mask.int().tolist()
    [[[1, 0, 0], [1, 1, 0], [0, 0, 1]]]
    >>> layer = torch.nn.MultiheadAttention(4, 2)
    >>> x = torch.randn(3, 4)
    >>> packed, _ = layer(x, x, x, attn_mask=~mask[0])
    >>> torch.allclose(packed[2:], layer(x[2:], x[2:], x[2:])[0], atol=1e-6)
    True

    Args:
        segment_ids: `(*rows, tokens)` integers. Each segment has its own id, and 0 marks filler. Or
            a `SharedLayout` or its `branches`, with `causal`.
        causal: hide the tokens to a query's right.
        window: how many slots a query sees to its `(left, right)`, besides its own. On branches it
            counts positions.
        key_segment_ids: `(*rows, key_tokens)`, for cross-attention to another packed buffer.
        block_ids: `(*rows, tokens)`. Tokens of one segment that have the same id, other than 0,
            see each other both ways, but no further to the left than `window` allows.

    Returns:
        `(*rows, 1, tokens, key_tokens)` bool, true where the query may see the key. Filler sees
        only itself, so no row is empty. With `key_segment_ids`, filler and a query whose segment
        has no key see nothing, and the model decides what that gives.

    Raises:
        ValueError: if `window` is not two ints from 0 up, or the options do not fit together.
    """

    def read(value: object, name: str) -> Tensor:
        ids = read_ids(value, name)
        return ids.clamp(min=0) if ids.dtype.is_signed else ids

    mask = make_mask(read, segment_ids, key_segment_ids, block_ids, causal, window)
    return mask.dense_mask(lambda size: torch.arange(size, device=mask.ids.device))
