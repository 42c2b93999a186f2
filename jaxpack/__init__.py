"""Pack, unpad and merge token batches under `jit`. Importing this starts no JAX backend."""

import importlib
import sys
from types import ModuleType

from jaxpack._core.buckets import Buckets
from jaxpack._core.columns.switch import column_merging_disabled
from jaxpack._core.layout import Layout
from jaxpack._core.micro_batches import MicroBatch, MicroBatches
from jaxpack._core.shared_layout import SharedLayout
from jaxpack._jax.accumulation.update import accumulate
from jaxpack._jax.attention.api import segment_attention
from jaxpack._jax.attention.mask import segment_mask
from jaxpack._jax.columns import (
    chunked_padded_forward,
    embed_columns,
    embed_columns_packed,
    embed_columns_padded,
    merge_feature_batches,
)
from jaxpack._jax.log_probs import token_log_probs
from jaxpack._jax.losses import loss_sum_and_count, mean_loss
from jaxpack._jax.micro_batches import plan_micro_batches
from jaxpack._jax.multimodal import flatten_bn, merge_multimodal_embeddings
from jaxpack._jax.packed_seqs import postprocess_packed_seqs, preprocess_packed_seqs
from jaxpack._jax.packing import pack, unpack
from jaxpack._jax.planner import plan
from jaxpack._jax.prefixes import plan_shared
from jaxpack._jax.segments import (
    next_token_labels,
    segment_ids_from_cu_seqlens,
    segment_ids_from_positions,
    segment_pool,
    segment_positions,
)
from jaxpack._jax.unpadding import pad_input, unpad_input
from jaxpack._jax.zigzag import zigzag_join, zigzag_split
from jaxpack._transform.api import packed
from jaxpack._transform.explain import explain
from jaxpack._transform.trace.promises import attention_kernel, per_token

__version__ = "0.1.0"

# Stored pickles of Buckets may name this module.
sys.modules["jaxpack._buckets"] = sys.modules[__name__]

__all__ = [  # noqa: RUF022
    # Any padded function, without its padding.
    "packed",
    "explain",
    "attention_kernel",
    "per_token",
    # Plan once, move anything.
    "Buckets",
    "Layout",
    "plan",
    "pack",
    "unpack",
    # Hold a common beginning once.
    "SharedLayout",
    "plan_shared",
    # A batch that is too large for one step.
    "MicroBatch",
    "MicroBatches",
    "plan_micro_batches",
    "accumulate",
    # Compute on segments.
    "segment_attention",
    "segment_pool",
    "segment_positions",
    "segment_mask",
    "segment_ids_from_cu_seqlens",
    "segment_ids_from_positions",
    "next_token_labels",
    # Losses.
    "token_log_probs",
    "mean_loss",
    "loss_sum_and_count",
    # Context parallelism.
    "zigzag_split",
    "zigzag_join",
    # Familiar functions.
    "preprocess_packed_seqs",
    "postprocess_packed_seqs",
    "unpad_input",
    "pad_input",
    "flatten_bn",
    "merge_multimodal_embeddings",
    # Columns.
    "merge_feature_batches",
    "chunked_padded_forward",
    "embed_columns",
    "embed_columns_padded",
    "embed_columns_packed",
    "column_merging_disabled",
]


def __getattr__(name: str) -> ModuleType:
    """Import a submodule on first use, since Flax and matplotlib are slow to load."""
    if name in ("data", "nn", "plot", "testing", "trainers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
