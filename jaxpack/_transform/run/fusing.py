"""Running attention on the fused kernels of `segment_attention`, where its masks turn out to fit.

The masks are values, so the choice is made at run time. The forward and the backward pass each make
it inside one custom derivative, which saves the same arrays whichever way they go.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._core.attention import Mask
from jaxpack._core.primitives import lookup
from jaxpack._jax.arrays import Arrays
from jaxpack._jax.attention.choice import first_fused
from jaxpack._jax.attention.inputs import Inputs
from jaxpack._jax.attention.kernel import KernelOptions
from jaxpack._jax.attention.loop import Attended
from jaxpack._jax.attention.lowering import Target, chosen_when_lowered
from jaxpack._jax.attention.tiled import TILED
from jaxpack._transform.analysis.attention import Scheme
from jaxpack._transform.run.accelerators import holds_on_accelerators, on_accelerators
from jaxpack._transform.run.slots import Slotted

_KERNEL = chosen_when_lowered(lambda *call: first_fused(*call)[0] or TILED)
_CAUSAL = None, 0


class _Route(NamedTuple):
    """A kernel's mask, and the queries for which it is the program's own."""

    mask: Mask[Array]
    fits: Array


def forward(
    scheme: Scheme, otherwise: Callable[[], Attended], qkv: Arrays, common: Any, slots: Slotted
) -> Attended:
    """`common` holds the tables of the leaves that are the same for all the queries."""
    q, _, v = qkv
    wide = jnp.promote_types(q.dtype, jnp.float32)
    top: Any = jax.ShapeDtypeStruct(q.shape[:-1], wide)
    out: Any = top.update(
        shape=(*top.shape, v.shape[-1]), dtype=jnp.promote_types(v.dtype, "float32")
    )
    return _either(_forward, scheme, otherwise, Attended(out, top, top), common, slots, qkv)


def backward(
    scheme: Scheme,
    otherwise: Callable[[], Arrays],
    qkv: Arrays,
    common: Any,
    slots: Slotted,
    found: Attended,
    d_out: Array,
) -> Arrays:
    """The gradients of q, k and v."""
    return _either(_backward, scheme, otherwise, qkv, common, slots, (*qkv, *found, d_out))


def _either(
    half: Any, scheme: Scheme, otherwise: Any, like: Any, common: Any, slots: Slotted, arrays: Any
) -> Any:
    assert scheme.plain
    given = arrays, [common[leaf] for leaf, _ in scheme.plain.factors], slots
    fused = functools.partial(on_accelerators, _on_heads, (half, scheme), like, *given)
    return lax.cond(holds_on_accelerators(_has_route, scheme, *given), fused, otherwise)


def _has_route(target: Target, scheme: Scheme, arrays: Arrays, _: Any, slots: Slotted) -> Any:
    assert slots.spans and slots.limits is not None
    routes = _routes(target, scheme, arrays, slots)
    if not routes:
        return None
    # Only the loop can tell which queries see a tainted key.
    is_exact = (slots.limits == jnp.inf).all()
    is_plain = _for_all(slots, slots.spans.is_plain)
    return is_exact & is_plain & jnp.stack([_for_all(slots, x.fits) for x in routes]).any()


def _for_all(slots: Slotted, test: Array) -> Array:
    """A query that sees no key gets zeros, whatever the kernel gives it."""
    return (test | (slots.queries.stop == 0)).all()


def _routes(target: Target, scheme: Scheme, arrays: Arrays, slots: Slotted) -> list[_Route]:
    """At most two, the faster first. Each has a kernel on this platform."""
    if target.is_partitioned and _free_axes(arrays[0]):
        target = target._replace(is_partitioned=False)

    def runs(route: _Route) -> bool:
        return first_fused(target, _options(scheme), _inputs(route, slots, arrays))[0] is not None

    if slots.columns is not None:
        return list(filter(runs, [_tree(slots)]))
    causal, full = _segments(slots)
    windows = _windows(slots)
    # On a mesh, the other two would do the work or take the memory of all the keys' queries.
    is_split = not scheme.is_cross and len(slots.keys.ids) > len(slots.queries.ids)
    if is_split and runs(windows):
        return [windows]
    if all(reading.pair.query is None for reading in scheme.before.readings):
        return list(filter(runs, [full]))
    return list(filter(runs, [full, windows] if scheme.is_cross else [causal, windows, full]))[:2]


def _segments(slots: Slotted) -> tuple[_Route, _Route]:
    """Causal and full attention within segments, each of which starts at some query's first key."""
    assert slots.spans
    first, stop, own = slots.queries.first, slots.queries.stop, slots.spans.own
    ids = jnp.where(stop > 0, first + 1, 0)
    empty = jnp.zeros_like(slots.keys.ids, ids.dtype)
    starts, stops = (lax.cummax(empty.at[first].max(x, mode="drop")) for x in (ids, stop))
    key_ids = jnp.where(jnp.arange(len(empty)) < stops, starts, 0)
    is_whole = lookup(key_ids, stop - 1) == ids
    is_ended = key_ids.at[stop].get(mode="fill", fill_value=0) != ids
    return (
        _Route(Mask(key_ids, window=_CAUSAL), is_whole & (stop == own + 1)),
        _Route(Mask(ids, key_ids), is_whole & is_ended),
    )


def _windows(slots: Slotted) -> _Route:
    """Each query has a window of its own, so this fits any bounds."""
    first, stop = slots.queries.first, slots.queries.stop
    places = jnp.arange(len(first), dtype=jnp.int32)
    ids = jnp.where(stop > 0, slots.queries.ids, 0)
    sides = {"lefts": places - first, "rights": stop - 1 - places}
    return _Route(Mask(ids, slots.keys.ids, **sides), jnp.array(True))  # type: ignore[arg-type]


def _tree(slots: Slotted) -> _Route:
    queries, keys, spans, *_ = slots
    assert spans
    reach = queries.positions - lookup(keys.positions, queries.first)
    lefts = _among_keys(slots, jnp.where(queries.stop > 0, reach, 0))
    tree = {"last_ids": jnp.maximum(keys.stop_ids - 1, 0), "positions": keys.positions}
    mask = Mask(keys.ids, **tree, lefts=lefts, rights=jnp.zeros_like(lefts))  # type: ignore[arg-type]
    return _Route(mask, queries.stop == spans.own + 1)


def _among_keys(slots: Slotted, x: Array) -> Array:
    """A value for each query at its own key, and zeros at the keys from other devices."""
    assert slots.spans
    if len(x) == len(slots.keys.ids):
        return x
    zeros = jnp.zeros((len(slots.keys.ids), *x.shape[1:]), x.dtype)
    return lax.dynamic_update_slice_in_dim(zeros, x, slots.spans.own[0], 0)


def _asking(slots: Slotted, x: Array) -> Array:
    return jnp.where(jnp.expand_dims(slots.queries.stop > 0, range(1, x.ndim)), x, 0)


def _to_kernel(route: _Route, slots: Slotted, x: Array) -> Array:
    """A mask with no `key_ids` has one buffer for the queries and the keys."""
    x = _asking(slots, x)
    return (_among_keys(slots, x) if route.mask.key_ids is None else x)[None]


def _from_kernel(slots: Slotted, x: Array) -> Array:
    assert slots.spans
    own = slots.spans.own
    x = x[0] if x.shape[1] == len(own) else lax.dynamic_slice_in_dim(x[0], own[0], len(own))
    return _asking(slots, x)


def _options(scheme: Scheme) -> KernelOptions:
    assert scheme.plain
    is_fast = all(x == lax.Precision.DEFAULT for x in jax.tree.leaves(scheme.precisions))
    precision = lax.Precision.DEFAULT if is_fast else lax.Precision.HIGHEST
    return KernelOptions(scheme.plain.scale, precision, scheme.plain.soft_cap)


def _inputs(route: _Route, slots: Slotted, arrays: Arrays) -> Inputs:
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*arrays[:3])
    q, k, v = (x.astype(dtype) for x in arrays[:3])
    mask = jax.tree.map(lambda x: x[None], route.mask)
    return Inputs(_to_kernel(route, slots, q), k[None], v[None], mask)


def _free_axes(x: Array) -> tuple[str, ...]:
    """The axes of the mesh over which the compiler may still split an array."""
    return tuple(jax.typeof(x).sharding.mesh.auto_axes)


def _on_heads(target: Target, static: Any, arrays: Arrays, *others: Any) -> Any:
    """The compiler cannot split a kernel, so the mesh's other axes share out the heads here."""
    half, scheme = static
    if not _routes(target, scheme, arrays, others[-1]):
        return None
    local = functools.partial(_by_route, target._replace(is_partitioned=False), half, scheme)
    if not target.is_partitioned:
        return local(arrays, *others)
    mesh = jax.typeof(arrays[0]).sharding.mesh
    axes = _free_axes(arrays[0])
    is_even = arrays[0].shape[1] % math.prod(mesh.shape[axis] for axis in axes) == 0
    heads = jax.P(None, axes if is_even else None)
    specs: Any = {"in_specs": (heads, jax.P(), jax.P()), "out_specs": heads}
    split = jax.shard_map(local, mesh=mesh, axis_names={*axes}, check_vma=False, **specs)
    return split(arrays, *others)


def _by_route(
    target: Target, half: Any, scheme: Scheme, arrays: Arrays, factors: Arrays, slots: Slotted
) -> Any:
    assert scheme.plain
    powers = (power for _, power in scheme.plain.factors)
    factor = math.prod(
        jnp.float32(x).reshape(()) ** n for x, n in zip(factors, powers, strict=True)
    )

    def scaled(x: Array) -> Array:
        return (jnp.float32(x) * factor).astype(x.dtype) if factors else x

    routes = _routes(target, scheme, arrays, slots)
    branches = [
        functools.partial(half, _options(scheme), scaled, x, slots, *arrays) for x in routes
    ]
    return lax.switch(jnp.int32(~_for_all(slots, routes[0].fits)), branches)


def _forward(
    options: KernelOptions, scaled: Any, route: _Route, slots: Slotted, *qkv: Array
) -> Attended:
    q, k, v = qkv
    found = _KERNEL.forward(options, _inputs(route, slots, (scaled(q), k, v)))
    out, logsumexp = (_from_kernel(slots, x) for x in found)
    return Attended(jnp.float32(out), logsumexp, jnp.zeros_like(logsumexp))


def _backward(
    options: KernelOptions, scaled: Any, route: _Route, slots: Slotted, *arrays: Array
) -> Arrays:
    q, k, v, out, top, log_total, d_out = arrays
    inputs = _inputs(route, slots, (scaled(q), k, v))
    saved = out.astype(inputs.q.dtype), top + log_total, d_out.astype(inputs.q.dtype)
    dq, dk, dv = _KERNEL.backward(options, inputs, *(_to_kernel(route, slots, x) for x in saved))
    dq = scaled(_from_kernel(slots, dq))
    return dq.astype(q.dtype), dk[0].astype(k.dtype), dv[0].astype(v.dtype)
