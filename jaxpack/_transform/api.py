"""`packed`: a padded function, run without its padding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from jaxpack._core.shared_layout import check_any_layout
from jaxpack._jax.unpacked import unpacked
from jaxpack._transform.nesting import WRAPPINGS, Wrapping, belongs_outside
from jaxpack._transform.program import graph_of, run_packed
from jaxpack._transform.run.grid import AnyLayout
from jaxpack._transform.trace.arguments import read_argnums

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def packed(fn: FunctionT, layout: AnyLayout, *, argnums: int | Sequence[int]) -> FunctionT:
    """Run a function of a padded batch without the padding. The function stays as it is.

    >>> def loss(weights, batch):
    ...     errors = jnp.tanh(batch["x"] @ weights).sum(-1)
    ...     return (errors * batch["mask"]).sum() / batch["mask"].sum()
    >>> batch = {"x": jnp.ones((2, 3, 4)), "mask": jnp.array([[1, 1, 1], [1, 0, 0]])}
    >>> layout = jaxpack.plan(batch["mask"])
    >>> weights = jnp.eye(4)
    >>> bool(jnp.allclose(packed(loss, layout, argnums=1)(weights, batch), loss(weights, batch)))
    True

    Args:
        fn: any function that `jax.jit` can trace. It may take and update NNX modules.
        layout: the result of `plan` or `plan_shared` for this batch. It may be traced.
        argnums: the positional arguments that hold the batch. In those, each array whose shape
            begins with `(batch, seq_len)` lies on the grid, and any other that begins with
            `(batch,)` has one entry for each row. The grid may also arise inside `fn`, where it
            first joins, cuts or strides those arrays to that shape.

    Returns:
        A function that takes and returns what `fn` does. Every entry of every result equals `fn`'s,
        except that one on padding that was not computed is 0.

    Raises:
        ValueError: when it is called, if the marked arguments reach nothing that can be packed, the
            layout has lost tokens or lacks some that the function's mask keeps, a result depends on
            the padding, or rows disagree on a token that they share. Under `jit` all but the first
            come at run time, and in an exported program they make the results NaN.
    """
    check_any_layout(layout)
    wrapping = Wrapping(fn, layout, read_argnums(argnums))

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if unpacked.value:
            return fn(*args, **kwargs)
        if inner := belongs_outside(wrapping, args, kwargs):
            inside = functools.partial(_call, wrapping._replace(fn=inner.fn))
            return _call(inner._replace(fn=inside), *args, **kwargs)
        return _call(wrapping, *args, **kwargs)

    WRAPPINGS[call] = wrapping
    return cast(FunctionT, call)


def _call(wrapping: Wrapping, /, *args: Any, **kwargs: Any) -> Any:
    fn, layout, argnums = wrapping
    traced, graph, sizes = graph_of(fn, args, kwargs, argnums, layout)
    return traced.finish(run_packed(traced, graph, sizes, layout))
