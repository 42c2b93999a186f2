"""An embedding layer for text with images."""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Integer, PyTree

from jaxpack._jax.arrays import integers
from jaxpack._jax.multimodal import merge_multimodal_embeddings


class MultimodalEmbed(nnx.Embed):
    """An `nnx.Embed` that writes image embeddings over placeholder tokens, padded or packed.

    >>> from flax import nnx
    >>> embed = MultimodalEmbed(10, 2, placeholder_token_id=99, rngs=nnx.Rngs(0))
    >>> embed(jnp.array([3, 99]), jnp.array([[7.0, 8.0]]))[1]
    Array([7., 8.], dtype=float32)

    Args:
        num_embeddings: the size of the vocabulary.
        features: the width of an embedding.
        placeholder_token_id: an id, or a collection of them. They may lie outside the vocabulary.
        **kwargs: the other arguments of `nnx.Embed`, such as `rngs`.
    """

    __module__ = "jaxpack.nn"

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        placeholder_token_id: int | Collection[int],
        **kwargs: Any,
    ) -> None:
        super().__init__(num_embeddings, features, **kwargs)
        ids = placeholder_token_id
        ids = list(ids) if isinstance(ids, set | frozenset) else ids
        self.placeholder_ids = tuple(integers("placeholder_token_id", ids).ravel().tolist())

    def __call__(  # type: ignore[override]
        self,
        input_ids: Integer[ArrayLike, "*rows tokens"],
        multimodal_embeddings: PyTree = (),
        **options: Any,
    ) -> Float[Array, "*rows tokens features"]:
        """Embed the tokens, and replace the placeholders.

        Args:
            input_ids: `(*rows, tokens)`.
            multimodal_embeddings: an array `(..., features)`, nested lists of them, or a dict of
                those by placeholder id.
            **options: the keywords of `merge_multimodal_embeddings`. For a packed batch, give
                `segment_ids` and `embedding_segment_ids`.

        Returns:
            `(*rows, tokens, features)`.

        Raises:
            ValueError: if the numbers of embeddings and placeholders differ.
        """
        ids = jnp.asarray(integers("input_ids", input_ids))
        wanted = self.placeholder_ids
        # nnx.Embed answers an id past the table with NaN, and a negative one with another row.
        outside = [token for token in wanted if not 0 <= token < self.num_embeddings]
        in_table = jnp.where(jnp.isin(ids, jnp.array(outside)), 0, ids) if outside else ids
        if isinstance(multimodal_embeddings, Mapping):
            if not set(multimodal_embeddings) <= set(wanted):
                raise ValueError(
                    f"multimodal_embeddings has the keys {list(multimodal_embeddings)}, but the "
                    f"placeholder ids are {list(wanted)}."
                )
            multimodal_embeddings = {key: multimodal_embeddings.get(key, ()) for key in wanted}
        text = super().__call__(in_table)
        token_ids = None if isinstance(multimodal_embeddings, Mapping) else wanted
        return merge_multimodal_embeddings(
            input_ids, text, multimodal_embeddings, token_ids, **options
        )
