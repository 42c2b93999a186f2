"""Choosing the code that runs an attention call."""

from typing import Literal, get_args

from jaxtyping import Array

from jaxpack._attention import kernel
from jaxpack._attention.dense import dense
from jaxpack._attention.tiled import TILED
from jaxpack._boundaries import check_choice

Implementation = Literal["xla", "dense"]


def attend(name: Implementation | None, options: kernel.Options, *arrays: Array) -> Array:
    """`arrays` are `segment_ids, q, k, v` as a kernel takes them, with any leading axes."""
    check_choice("implementation", name, (None, *get_args(Implementation)))
    if name == "dense":
        return dense(options, *arrays)
    return kernel.run(TILED, options, *arrays)
