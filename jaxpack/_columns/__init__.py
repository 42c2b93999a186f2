"""Embed the columns of a batch (query, positive, negatives) in few forward passes.

Every decision is made once, against `_features.Backend`. `_jax` and `torch_bridge._columns`
supply only the array operations.
"""

from jaxpack._columns._jax import (
    chunked_padded_forward,
    embed_columns,
    embed_columns_packed,
    embed_columns_padded,
    merge_feature_batches,
)
from jaxpack._columns._switch import column_merging_disabled

__all__ = [
    "chunked_padded_forward",
    "column_merging_disabled",
    "embed_columns",
    "embed_columns_packed",
    "embed_columns_padded",
    "merge_feature_batches",
]
