"""Refusing cross-attention under a `SegmentMask` that has no `key_segment_ids`.

Another packed buffer has its own boundaries, even if it is as long as the queries'.
"""

import jax.numpy as jnp

from jaxpack._core.arrays import AnyArray
from jaxpack._core.checks import Faults
from jaxpack._core.runtime import compat
from jaxpack._jax.checks import verify

_INSTEAD = (
    "For cross-attention, give the mask key_segment_ids: those of the keys' buffer, or the "
    "segment_ids again if both are packed alike."
)
_ADVICE = (
    "Here it compares the two arrays from which a layer under a SegmentMask makes its queries and "
    f"its keys. If they are the same, pass only the first. {_INSTEAD}"
)


def check_is_self_attention() -> None:
    """Raise unless the calling layer made its queries and its keys from equal arrays."""
    inputs = compat.inputs_of_calling_layer()
    if inputs is not None and inputs[0] is not inputs[1]:
        verify(_faults, jnp.array_equal(*inputs, equal_nan=True), advice=_ADVICE)


def _faults(are_equal: AnyArray) -> Faults:
    yield (
        ~are_equal,
        lambda: (
            "this SegmentMask describes only the queries' buffer, but the layer takes its keys "
            f"from another array. {_INSTEAD}"
        ),
    )
