"""Check that your own model gives the same numbers packed as padded."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from jaxpack._core.layout import Layout
from jaxpack._jax.arrays import as_array
from jaxpack._jax.packing import pack, unpack
from jaxpack._jax.planner import plan

__all__ = ["assert_packed_matches_padded"]

# A gradient that should be 0 is all rounding, so each also gets this share of the largest.
_SHARED_SLACK = 0.01
# Models suppress a logit with -1e4 or less, which must not widen the error allowed to the others.
_SUPPRESSED = -1e3


def assert_packed_matches_padded(
    padded: Callable[[Any, Any, Array], PyTree],
    packed: Callable[[Any, Any, Array, Array], PyTree],
    model: PyTree,
    inputs: PyTree,
    mask: Shaped[ArrayLike, "batch seq_len"],
    *,
    capacity: int | None = None,
    tolerance: float = 1e-4,
) -> None:
    """Run a model on a padded batch and on the same batch packed, and compare them.

    It compares the outputs on real tokens, and the gradients of every float in `model` and
    `inputs`. The packed call runs twice, with the sequences at the start of the buffer and then at
    its end, because a model that mistakes a slot for a position may be right in the first slots.
    Give sequences that are longer than the model's windows, and turn dropout off.

    >>> def padded(table, ids, mask):
    ...     return table[ids] * (mask.cumsum(1) - 1)
    >>> def packed(table, ids, segment_ids, positions):
    ...     return table[ids] * positions
    >>> ids = np.array([[1, 2, 3], [4, 5, 0]])
    >>> assert_packed_matches_padded(padded, packed, jnp.arange(6.0), ids, ids > 0)

    Args:
        padded: called as `padded(model, inputs, mask)`, with a bool mask. It returns an array, or
            any nested container of them. One that starts with `(batch, seq_len)` is per token.
        packed: called as `packed(model, inputs, segment_ids, positions)`, with each array as
            `(capacity, ...)`. What is per token must come back as `(capacity, ...)`, and anything
            else, such as a loss or a vector for each sequence, in its padded shape.
        model: an NNX module, or any nested container of parameters.
        inputs: an array `(batch, seq_len, ...)`, or any nested container of them. Filler holds 0.
        mask: `(batch, seq_len)`, bool or 0/1, with tokens in at least two rows.
        capacity: the buffer's length. Give the one that you train with. By default it has as many
            slots as the padded batch.
        tolerance: the error allowed, as a share of a value's own size plus its array's largest. An
            output below -1000, such as a suppressed logit, counts only for itself. Matrix products
            run in full precision. For bfloat16, try 0.05.

    Raises:
        AssertionError: if an output or a gradient differs, or is not finite. An output may be
            `-inf` on both sides.
        ValueError: if the mask has fewer than two sequences, or does not fit `capacity`, or the
            model has no float parameter or output.
        RuntimeError: if chex's assertions are disabled.
    """
    _refuse_a_check_that_cannot_fail(model, inputs)
    layout = plan(mask, capacity=np.size(mask) if capacity is None else capacity)
    if np.count_nonzero(layout.seqlens) < 2:
        raise ValueError("the mask must have tokens in two rows, or no sequence can see another.")
    real, arguments = as_array("mask", mask) != 0, (model, jax.tree.map(jnp.asarray, inputs))
    spare = layout.capacity - int(layout.seqlens.sum())
    places = {0: "start"} | ({spare: "end"} if spare else {})
    with jax.default_matmul_precision("highest"):
        expected = _results(lambda *x: _without_padding(padded(x[0], x[1], real), real), arguments)
        for shift, place in places.items():
            call = _on_the_grid(packed, layout, shift, expected["outputs"])
            for name, got in _results(call, arguments).items():
                what = f"packed {name}, with the sequences at the {place} of the buffer"
                _assert_close(got, expected[name], tolerance, what, are_outputs=name == "outputs")


def _refuse_a_check_that_cannot_fail(model: PyTree, inputs: PyTree) -> None:
    if not any(map(_is_float, jax.tree.leaves(model) or jax.tree.leaves(inputs))):
        raise ValueError(
            "model holds no float array that JAX can see, so no gradient would be compared. Pass "
            "the parameters as model, for example the state that nnx.split gives."
        )
    try:
        chex.assert_equal(0, 1)
    except AssertionError:
        return
    raise RuntimeError("chex's assertions are disabled. Call chex.enable_asserts() first.")


def _is_float(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)


def _without_padding(outputs: PyTree, real: Array) -> PyTree:
    def cleared(x: Array) -> Array:
        if jnp.shape(x)[:2] != real.shape:
            return jnp.asarray(x)
        return jnp.where(jnp.expand_dims(real, range(2, x.ndim)), x, jnp.zeros((), x.dtype))

    return jax.tree.map(cleared, outputs)


def _on_the_grid(
    packed: Callable[..., PyTree], layout: Layout[Array], shift: int, expected: PyTree
) -> Callable[..., PyTree]:
    """`packed` as a function of padded inputs, with its tokens `shift` slots along the buffer."""

    def restored(x: Array, like: Array) -> Array:
        is_per_token = like.shape[:2] == (layout.batch, layout.seq_len)
        wanted = (layout.capacity, *like.shape[2:]) if is_per_token else like.shape
        why = " Its padded one starts with (batch, seq_len), so it is per token." * is_per_token
        chex.assert_shape(x, wanted, custom_message=f"A packed output has the wrong shape.{why}")
        return unpack(jnp.roll(x, -shift, 0), layout) if is_per_token else jnp.asarray(x)

    def call(model: PyTree, inputs: PyTree) -> PyTree:
        buffers = pack(inputs, layout), layout.segment_ids, layout.positions
        outputs = packed(model, *jax.tree.map(lambda x: jnp.roll(x, shift, 0), buffers))
        chex.assert_trees_all_equal_structs(outputs, expected)
        return jax.tree.map(restored, outputs, expected)

    return call


def _results(function: Callable[..., PyTree], arguments: tuple[PyTree, PyTree]) -> dict[str, Any]:
    """The outputs, and the gradients of a fixed random mix of them, by each float's path."""
    found, structure = jax.tree.flatten_with_path(arguments)
    names = [("model", "inputs")[path[0].idx] + jax.tree_util.keystr(path[1:]) for path, _ in found]
    leaves = dict(zip(names, (leaf for _, leaf in found), strict=True))

    def mixed(floats: dict[str, Array]) -> tuple[Array, PyTree]:
        outputs = function(*jax.tree.unflatten(structure, (leaves | floats).values()))
        random = np.random.default_rng(0)
        parts = [
            (x * random.standard_normal(x.shape).astype(x.dtype)).sum().astype(float)
            for x in filter(_is_float, jax.tree.leaves(outputs))
        ]
        if not parts:
            raise ValueError("the model returns no floats, so it has no gradients to compare.")
        return jnp.stack(parts).sum(), outputs

    floats = {name: leaf for name, leaf in leaves.items() if _is_float(leaf)}
    gradients, outputs = jax.grad(mixed, has_aux=True)(floats)
    return {"outputs": outputs, "gradients": gradients}


def _assert_close(
    got: PyTree, expected: PyTree, tolerance: float, what: str, *, are_outputs: bool
) -> None:
    floats = [np.asarray(x, np.float64) * _is_float(x) for x in jax.tree.leaves(expected)]
    if are_outputs:
        floats = [np.where(x < _SUPPRESSED, 0, x) for x in floats]
    chex.assert_tree_all_finite(floats, custom_message="The padded model is at fault.")
    sizes = [float(abs(x).max(initial=0)) for x in floats]
    slack = 0 if are_outputs else _SHARED_SLACK * max(sizes)
    found = zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), sizes, strict=True)
    for (path, ours), theirs, size in found:
        chex.assert_trees_all_close(
            *(np.asarray(x, np.float64) for x in (ours, theirs)),
            rtol=tolerance * _is_float(theirs),
            atol=tolerance * (size + slack) * _is_float(theirs),
            custom_message=f"The {what}, differ from the padded{jax.tree_util.keystr(path)}.",
        )
