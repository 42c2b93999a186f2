"""Check that your own model gives the same numbers packed as padded."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from jaxpack._core.buckets import Buckets
from jaxpack._core.layout import Layout
from jaxpack._jax.arrays import as_array
from jaxpack._jax.packing import pack, unpack
from jaxpack._jax.planner import plan

__all__ = ["assert_packed_matches_padded"]

# A gradient that should be 0 is all rounding, so none counts as below this share of the largest.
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
    capacity: int | Buckets | None = None,
    tolerance: float = 1e-4,
) -> None:
    """Run a model on a padded batch and on the same batch packed, and compare them.

    It compares the outputs on real tokens, and the gradients of every float in `model` and
    `inputs`. The packed call runs as a training step does: `jit` compiles it once for a capacity,
    and it is then given several batches. The sequences lie at the start of the buffer, at its end,
    and with filler between them, because a model that mistakes a slot for a position may be right
    in the first slots. Give sequences that are longer than the model's windows, and turn dropout
    off.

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
        inputs: an array `(batch, seq_len, ...)`, or any nested container of them, for `pack`.
        mask: `(batch, seq_len)`, bool or 0/1, with tokens in at least two rows.
        capacity: the buffer's length, or `Buckets`. Give what you train with. By default three are
            tried: as many slots as the padded batch, as few as the tokens need, and twice as many
            as the padded batch. That finds a layer that depends on the buffer's length, such as a
            router that drops the tokens beyond an expert's capacity.
        tolerance: the error allowed, as a share of the largest value in an array. An output below
            -1000, such as a suppressed logit, counts only for itself. Matrix products run in full
            precision, so that rounding hides no mistake. For bfloat16, try 0.05.

    Raises:
        AssertionError: if an output or a gradient differs, or is not finite. An output may be
            `-inf` on both sides.
        ValueError: if the mask has fewer than two sequences, or does not fit `capacity`, or the
            model has no float parameter or output.
        RuntimeError: if chex's assertions are disabled.
    """
    _refuse_a_check_that_cannot_fail(model, inputs)
    real = as_array("mask", mask) != 0
    capacities = _telling_capacities(real) if capacity is None else [capacity]
    layouts = [plan(mask, capacity=each) for each in capacities]
    if np.count_nonzero(layouts[0].seqlens) < 2:
        raise ValueError("the mask must have tokens in two rows, or no sequence can see another.")
    floats, rebuilt = _split_floats((model, jax.tree.map(jnp.asarray, inputs)))

    def padded_call(floats: dict[str, Array]) -> PyTree:
        return _without_padding(padded(*rebuilt(floats), real), real)

    def packed_step(layout: Layout[Array], floats: dict[str, Array], order: Array) -> PyTree:
        call = functools.partial(_on_the_grid, packed, layout, order, expected["outputs"])
        return _results(lambda floats: call(*rebuilt(floats)), floats)

    def compare(layout: Layout[Array]) -> None:
        step = jax.jit(functools.partial(packed_step, layout))
        for place, order in _arrangements(layout).items():
            results = step(floats, order)
            for name in ("outputs", "gradients"):
                what = f"packed {name}, with the sequences {place} of {layout.capacity} slots"
                _assert_close(results[name], expected[name], tolerance, what, name == "outputs")

    with jax.default_matmul_precision("highest"):
        expected = _results(padded_call, floats)
        compare(layouts[0])
        for layout in layouts[1:]:
            try:
                compare(layout)
            except Exception as error:
                error.add_note(
                    f"The model matched in a buffer of {layouts[0].capacity} slots, but not in one "
                    f"of {layout.capacity}. Look for a layer that depends on the buffer's length, "
                    "such as a router with a capacity. If only some lengths are allowed, pass the "
                    "one that you train with as capacity."
                )
                raise


def _telling_capacities(real: Array) -> list[int]:
    """The grid's size with room for filler, then a buffer with no filler, and a far larger one."""
    tokens = int(real.sum())
    return list(dict.fromkeys([max(real.size, tokens + len(real)), max(tokens, 1), 2 * real.size]))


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


def _arrangements(layout: Layout[Array]) -> dict[str, np.ndarray]:
    """Ways to lay the sequences out. Each says which slot of `layout` goes to each of its own."""
    lengths = np.asarray(layout.seqlens)
    lengths = lengths[lengths > 0]
    tokens = np.arange(lengths.sum())
    filler = np.arange(len(tokens), layout.capacity)
    ends = lengths.cumsum()
    filler_before = {"at the start of a buffer": np.full_like(filler, len(tokens))}
    if len(filler):
        filler_before["at the end of a buffer"] = np.zeros_like(filler)
        filler_before["apart, with filler between them, in a buffer"] = np.resize(ends, len(filler))
    return {place: np.insert(tokens, at, filler) for place, at in filler_before.items()}


def _on_the_grid(
    packed: Callable[..., PyTree],
    layout: Layout[Array],
    order: Array,
    expected: PyTree,
    model: PyTree,
    inputs: PyTree,
) -> PyTree:
    """`packed` as a function of padded inputs, with the buffer's slots in `order`."""

    def restored(x: Array, like: Array) -> Array:
        is_per_token = like.shape[:2] == (layout.batch, layout.seq_len)
        wanted = (layout.capacity, *like.shape[2:]) if is_per_token else like.shape
        why = " Its padded one starts with (batch, seq_len), so it is per token." * is_per_token
        chex.assert_shape(x, wanted, custom_message=f"A packed output has the wrong shape.{why}")
        x = jnp.asarray(x)
        return unpack(x[jnp.argsort(order)], layout, fill=0) if is_per_token else x

    buffers = pack(inputs, layout), layout.segment_ids, layout.positions
    outputs = packed(model, *jax.tree.map(lambda x: x[order], buffers))
    chex.assert_trees_all_equal_structs(outputs, expected)
    return jax.tree.map(restored, outputs, expected)


def _split_floats(
    arguments: tuple[PyTree, PyTree],
) -> tuple[dict[str, Array], Callable[[dict[str, Array]], tuple[PyTree, PyTree]]]:
    """The floats of the model and the inputs by their paths, and a function that puts them back."""
    found, structure = jax.tree.flatten_with_path(arguments)
    names = [("model", "inputs")[path[0].idx] + jax.tree_util.keystr(path[1:]) for path, _ in found]
    leaves = dict(zip(names, (leaf for _, leaf in found), strict=True))
    floats = {name: leaf for name, leaf in leaves.items() if _is_float(leaf)}
    return floats, lambda floats: jax.tree.unflatten(structure, (leaves | floats).values())


def _results(function: Callable[..., PyTree], floats: dict[str, Array]) -> dict[str, Any]:
    """The outputs, and the gradients of a fixed random mix of them."""

    def mixed(floats: dict[str, Array]) -> tuple[Array, PyTree]:
        outputs = function(floats)
        random = np.random.default_rng(0)
        parts = [
            (x * random.standard_normal(x.shape).astype(x.dtype)).sum().astype(float)
            for x in filter(_is_float, jax.tree.leaves(outputs))
        ]
        if not parts:
            raise ValueError("the model returns no floats, so it has no gradients to compare.")
        return jnp.stack(parts).sum(), outputs

    gradients, outputs = jax.grad(mixed, has_aux=True)(floats)
    return {"outputs": outputs, "gradients": gradients}


def _assert_close(
    got: PyTree, expected: PyTree, tolerance: float, what: str, are_outputs: bool
) -> None:
    floats = [np.asarray(x, np.float64) * _is_float(x) for x in jax.tree.leaves(expected)]
    if are_outputs:
        floats = [np.where(x < _SUPPRESSED, 0, x) for x in floats]
    chex.assert_tree_all_finite(floats, custom_message="The padded model is at fault.")
    sizes = [float(abs(x).max(initial=0)) for x in floats]
    floor = 0 if are_outputs else _SHARED_SLACK * max(sizes)
    found = zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), sizes, strict=True)
    for (path, ours), theirs, size in found:
        own = np.nan_to_num(abs(np.asarray(theirs, np.float64)), posinf=0)
        scale = np.maximum(own, max(size, floor) or 1.0)
        chex.assert_trees_all_close(
            *(np.asarray(x, np.float64) / scale for x in (ours, theirs)),
            rtol=0,
            atol=tolerance * _is_float(theirs),
            custom_message=(
                f"The {what}, differ from the padded{jax.tree_util.keystr(path)}. "
                "Below, both are shares of the largest value."
            ),
        )
