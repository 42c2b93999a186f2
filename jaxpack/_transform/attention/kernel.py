"""Flash attention in plain XLA, on tiles whose scores go through the program's own steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpack._jax.arrays import vary_together
from jaxpack._jax.attention.ranges import Schedule
from jaxpack._transform.attention.match import Apply, Arrange, Program, Steps
from jaxpack._transform.grid import broadcast


class Queries(NamedTuple):
    """`(tiles, size)` each. `first` and `stop` bound the keys that a query sees."""

    ids: Array
    positions: Array
    first: Array
    stop: Array


class Keys(NamedTuple):
    """`(keys,)` each. `columns` are the keys' places in the terms."""

    ids: Array
    last_ids: Array
    positions: Array
    columns: Array


class Setting(NamedTuple):
    program: Program
    is_tree: bool


def run_steps(steps: Steps, x: Array, terms: Sequence[Array]) -> Array:
    """`x` and the terms are `(rows, *heads, queries, keys)`, and any axis may have size 1."""
    for step in steps:
        if isinstance(step, Apply):
            operands = vary_together(*(x if i is None else terms[i] for i in step.operands))
            shape = jnp.broadcast_shapes(*map(jnp.shape, operands))
            x = step.primitive.bind(
                *(broadcast(each, shape) for each in operands), **dict(step.params)
            )
        elif all(size == 1 for size in x.shape[1:-2]):
            x = x.reshape(len(x), *[1] * len(step.new), *x.shape[-2:])
        else:
            x = broadcast(x, (len(x), *step.old, *x.shape[-2:]))
            x = x.transpose(0, *(axis + 1 for axis in step.order), x.ndim - 2, x.ndim - 1)
            x = x.reshape(len(x), *step.new, *x.shape[-2:])
    return x


class _Tile:
    """One tile of queries, `(heads, groups * size, features)`, against any tile of keys."""

    def __init__(self, setting: Setting, keys: Keys, queries: Queries, wide: Any) -> None:
        self.program = setting.program
        self.is_tree = setting.is_tree
        self.keys = keys
        self.queries = queries
        self.size = len(queries.ids)
        self.wide = wide

    def read(self, x: Array, start: Array, axis: int = 1) -> Array:
        return lax.dynamic_slice_in_dim(x, start, self.size, axis, allow_negative_indices=False)

    def add(self, x: Array, start: Array, update: Array) -> Array:
        total = self.read(x, start) + update
        return lax.dynamic_update_slice_in_dim(x, total, start, 1, allow_negative_indices=False)

    def dot(self, spec: str, a: Array, b: Array, product: int) -> Array:
        precision = self.program.precisions[product]
        a = a.astype(b.dtype)
        return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=self.wide)

    def scores(
        self, raw: Array, terms: Sequence[Array], start: Array
    ) -> tuple[Array, Array | None]:
        """The input of the softmax, and what its output is multiplied by, in the values' heads."""
        program = self.program
        size = self.size
        keys = Keys(*(self.read(x, start, 0) for x in self.keys))
        terms = [_columns(x, keys.columns) for x in terms]
        x = raw.astype(program.score_dtype).reshape(1, *program.heads, size, size)
        x = run_steps(program.before, x, terms).astype(self.wide)
        ids = self.queries.ids[:, None]
        sees = (keys.ids[None] <= ids) & (ids <= keys.last_ids[None])
        if self.is_tree:
            sees &= keys.positions[None] <= self.queries.positions[:, None]
        ones = jnp.ones_like(x, program.weight_dtype, shape=[1] * x.ndim)
        x = run_steps(tuple(x for x in program.after if isinstance(x, Arrange)), x, ())[0]
        scores = jnp.where(sees[None, None], x, -jnp.inf).reshape(len(x), -1, size)
        if all(len(step.operands) == 1 for step in program.after if isinstance(step, Apply)):
            return scores, None
        factors = run_steps(program.after, ones, terms)[0].astype(self.wide)
        return scores, broadcast(factors, x.shape).reshape(scores.shape)


def _columns(term: Array, columns: Array) -> Array:
    if not term.ndim or term.shape[-1] == 1:
        return term
    return term.at[..., columns].get(mode="clip", wrap_negative_indices=False)


def _schedule(setting: Setting, queries: Queries, keys: Keys) -> Schedule:
    size = queries.ids.shape[1]
    lowest = jnp.where(queries.stop > 0, queries.ids, jnp.iinfo(jnp.int32).max).ravel()
    tests = [(lowest, keys.last_ids)] * setting.is_tree
    return Schedule(queries.first.min(1), queries.stop.max(1), size, len(keys.ids), tests)


def _forward(
    setting: Setting, q: Array, k: Array, v: Array, terms: list[Array], queries: Queries, keys: Keys
) -> tuple[Array, Array]:
    schedule = _schedule(setting, queries, keys)
    wide = jnp.promote_types(q.dtype, jnp.float32)
    heads, groups = setting.program.after[-1].new  # type: ignore[union-attr]

    def attend(of_tile: tuple[Any, ...]) -> tuple[Array, Array]:
        q, terms, queries, entry = of_tile
        tile = _Tile(setting, keys, queries, wide)
        steps, first_key = schedule.visits(entry)

        def step(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            out, top, total = carry
            start = first_key(i)
            raw = tile.dot("hqd,hkd->hqk", q, tile.read(k, start), 0)
            scores, factors = tile.scores(raw, terms, start)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_top)
            decay = jnp.exp(top - new_top)
            kept = weights if factors is None else weights * factors
            out = out * decay + tile.dot("hqk,hkd->hqd", kept, tile.read(v, start), 1)
            return out, new_top, total * decay + weights.sum(-1, keepdims=True)

        out = jnp.zeros_like(q, wide, shape=(heads, groups * tile.size, v.shape[-1]))
        total = out[..., :1]
        out, top, total = lax.fori_loop(
            jnp.int32(0), steps, step, (out, total + jnp.finfo(wide).min, total)
        )
        total = jnp.where(total == 0, 1, total)
        return out / total, jnp.concatenate([top, jnp.log(total)], -1)

    return lax.map(attend, (q, terms, queries, schedule.entries))


flash = jax.custom_vjp(_forward, nondiff_argnums=(0,))
"""The output, and each query's highest score beside the log of its total, which have no gradient.

The two stay apart, since a score that a mask has lowered would swallow the log.
"""


def _saving(setting: Setting, *given: Any) -> tuple[tuple[Array, Array], Any]:
    is_varied = [True if term.perturbed else None for term in given[3]]
    inputs = jax.custom_derivatives.custom_vjp_primal_tree_values(given)
    results = _forward(setting, *inputs)
    return results, (inputs, results, [each and () for each in is_varied])


def _backward(setting: Setting, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    (q, k, v, terms, queries, keys), (out, logs), marks = saved
    varied = [i for i, mark in enumerate(marks) if mark is not None]
    d_out = cotangents[0]
    if isinstance(d_out, jax.custom_derivatives.SymbolicZero):
        return (None,) * 6
    schedule = _schedule(setting, queries, keys)
    wide = out.dtype

    def attend(gradients: list[Array], of_tile: tuple[Any, ...]) -> tuple[list[Array], Any]:
        q, terms, queries, entry, d_out, logs, d_total = of_tile
        tile = _Tile(setting, keys, queries, wide)
        steps, first_key = schedule.visits(entry)

        def step(i: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            dq, d_terms, dk, dv = carry
            start = first_key(i)
            some_k = tile.read(k, start)

            def scored(raw: Array, some: dict[int, Array]) -> tuple[Array, Array | None]:
                return tile.scores(raw, [some.get(i, x) for i, x in enumerate(terms)], start)

            raw = tile.dot("hqd,hkd->hqk", q, some_k, 0)
            (scores, factors), pull = jax.vjp(scored, raw, {i: terms[i] for i in varied})
            weights = jnp.exp(scores - logs[..., :1] - logs[..., 1:])
            d_kept = tile.dot("hqd,hkd->hqk", d_out, tile.read(v, start), 1)
            kept, d_weights = (x if factors is None else x * factors for x in (weights, d_kept))
            d_factors = None if factors is None else d_kept * weights
            d_raw, more = pull((weights * (d_weights - d_total), d_factors))
            return (
                dq + tile.dot("hqk,hkd->hqd", d_raw, some_k, 0),
                {i: d_terms[i] + more[i].astype(wide) for i in varied},
                tile.add(dk, start, tile.dot("hqk,hqd->hkd", d_raw, q, 0)),
                tile.add(dv, start, tile.dot("hqk,hqd->hkd", kept, d_out, 1)),
            )

        zeros = jnp.zeros_like(q, wide), {i: jnp.zeros_like(terms[i], wide) for i in varied}
        dq, d_terms, *gradients = lax.fori_loop(jnp.int32(0), steps, step, (*zeros, *gradients))
        return gradients, (dq.astype(q.dtype), d_terms)

    d_totals = (out * d_out).sum(-1, keepdims=True)
    by_tile = q, terms, queries, schedule.entries, d_out.astype(v.dtype), logs, d_totals
    (dk, dv), (dq, d_terms) = lax.scan(attend, [jnp.zeros_like(x, wide) for x in (k, v)], by_tile)
    of_terms = [d_terms[i].astype(x.dtype) if i in varied else None for i, x in enumerate(terms)]
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), of_terms, None, None


flash.defvjp(_saving, _backward, symbolic_zeros=True)
