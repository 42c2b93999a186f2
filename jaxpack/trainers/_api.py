"""`enable_packing`, after which a trainer packs the padded batches that it is given."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jaxpack._core.buckets import Buckets
from jaxpack.trainers._packing import Packing, TrainerStats
from jaxpack.trainers._patches import patched

TargetT = TypeVar("TargetT")
Adapter = Callable[[Any, Packing], contextlib.AbstractContextManager[None]]
"""Gives a context in which the target runs packed."""

_ENABLED = "_jaxpack_enabled"


class _Enabled(NamedTuple):
    packing: Packing
    patches: contextlib.ExitStack


def enable_packing(
    target: TargetT,
    *,
    buckets: Buckets | int | None = None,
    share_prefixes: bool = False,
    mask: Callable[[Any], Any] | None = None,
) -> TargetT:
    """Make a trainer run every padded batch packed. That one object is changed, in place.

    Its losses, metrics and weights stay those of the padded run. A batch that would gain nothing,
    or would give other numbers packed, runs padded, and `stats` counts it with its reason.

    Args:
        target: a tunix trainer or learner, or a Keras model on the JAX backend.
        buckets: the capacities that the packed buffer may have. By default, a few are chosen from
            the batches. Either way, a bucket that is compiled already is preferred.
        share_prefixes: run a beginning that several rows have in common, such as the prompt in DPO
            or GRPO, once.
        mask: a function from a batch to its `(batch, seq_len)` mask of real tokens, for batches in
            which the usual names do not say.

    Returns:
        `target`. A second call replaces the options of the first.

    Raises:
        TypeError: if the target is none of these kinds, or an option has the wrong type.
        NotImplementedError: if its release of tunix or Keras lacks what packing hooks into.
    """
    adapter, parts = _adapter_for(target)
    if mask is not None and not callable(mask):
        raise TypeError(
            f"mask must be a function from a batch to its mask, got {type(mask).__name__}."
        )
    if isinstance(buckets, list | tuple):
        raise TypeError(f"buckets must be Buckets or an int. Try jaxpack.Buckets({buckets}).")
    if not (buckets is None or isinstance(buckets, Buckets)):
        buckets = Buckets([buckets])
    for holder in (target, *parts):
        disable_packing(holder)
    packing = Packing(buckets, share_prefixes, mask)
    patches = contextlib.ExitStack()
    patches.enter_context(adapter(target, packing))
    for holder in (target, *parts):
        patches.enter_context(patched(holder, **{_ENABLED: _Enabled(packing, patches)}))
    return target


def disable_packing(target: TargetT) -> TargetT:
    """Undo `enable_packing`, in place. Without that call, it does nothing.

    Args:
        target: what `enable_packing` was given.

    Returns:
        `target`.
    """
    if enabled := getattr(target, "__dict__", {}).get(_ENABLED):
        enabled.patches.close()
    return target


def stats(target: object) -> TrainerStats:
    """Count the calls since `enable_packing`, to see whether they ran packed, and if not, why.

    Args:
        target: what `enable_packing` was given.

    Returns:
        The counts so far. In a job with several processes, each counts the whole batch.

    Raises:
        ValueError: if packing is not enabled on it.
    """
    if not (enabled := getattr(target, "__dict__", {}).get(_ENABLED)):
        raise ValueError(
            f"Packing is not enabled on this {type(target).__name__}. "
            "Call trainers.enable_packing first."
        )
    return enabled.packing.stats()


def _adapter_for(target: object) -> tuple[Adapter, list[Any]]:
    """With the objects inside the target that it enters. Only a loaded package can have made it."""
    keras = sys.modules.get("keras")
    if keras and isinstance(target, keras.Model):
        from jaxpack.trainers import _keras

        return _keras.packed_model, []
    if any(kind.__module__.startswith("tunix.") for kind in type(target).__mro__):
        from jaxpack.trainers._tunix import targets

        return targets.adapter_for(target)
    raise TypeError(
        "enable_packing takes a tunix trainer or learner, or a Keras model, but got "
        f"{type(target).__name__}. In a loop of your own, use jaxpack.packed. For a PyTorch "
        "model, use torch_bridge.hf.enable_packing."
    )
