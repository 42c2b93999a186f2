"""Finding the real tokens in a Keras batch: `x`, `(x, y)` or `(x, y, sample_weight)`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxpack._transform.trace.arguments import is_array
from jaxpack.trainers._tokens import BatchTokens

MASK_NAMES = ("padding_mask", "attention_mask", "decoder_padding_mask")
_CONTRACT = (
    "The mask= function gets the model's inputs x, after any preprocessor and without the labels, "
    "and must return an array of shape (batch, seq_len)."
)


def tokens_of(data: Any, mask_of: Callable[[Any], Any] | None) -> BatchTokens:
    import keras

    x, _, weights = keras.utils.unpack_x_y_sample_weight(data)
    mask = _named_mask(x, weights) if mask_of is None else _given_mask(x, mask_of)
    return BatchTokens(mask, jax.tree.leaves(x))


def _named_mask(x: Any, weights: Any) -> Any:
    inputs = x if isinstance(x, Mapping) else {}
    mask = next(filter(_is_grid, map(inputs.get, MASK_NAMES)), None)
    if mask is None:
        raise ValueError(
            f"Packing needs to know the real tokens, but the model's inputs, {_shapes(x)}, have no "
            f"(batch, seq_len) array under any of the names {', '.join(MASK_NAMES)}. Give "
            "enable_packing a function of those inputs, such as mask=lambda x: x != 0."
        )
    # A label may have a weight where the mask has ended, and a source as wide as its target lies
    # on the same grid. It does no harm if a layout holds tokens that the model does not use.
    for other in jax.tree.leaves([weights, inputs.get("encoder_padding_mask")]):
        if _is_grid(other) and other.shape == mask.shape:
            mask = (mask != 0) | (other != 0)
    return mask


def _given_mask(x: Any, mask_of: Callable[[Any], Any]) -> Any:
    try:
        mask = mask_of(x)
    except Exception as error:
        raise ValueError(f"{_CONTRACT} On {_shapes(x)} it raised {error!r}.") from error
    rows = {each.shape[:1] for each in jax.tree.leaves(x) if is_array(each)}
    if not _is_grid(mask) or mask.shape[:1] not in rows:
        raise ValueError(f"{_CONTRACT} On {_shapes(x)} it returned {_shapes(mask)}.")
    return mask


def _is_grid(x: Any) -> bool:
    return is_array(x) and x.ndim == 2


def _shapes(tree: Any) -> Any:
    def described(x: Any) -> str:
        return f"{x.dtype}{list(x.shape)}" if is_array(x) else type(x).__name__

    return jax.tree.map(described, tree)
