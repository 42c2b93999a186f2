"""One traced call: its graph, the choice of what is packed, and the run."""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpack._core import masks
from jaxpack._core.shared_layout import SharedLayout
from jaxpack._transform import axes, choice, faults, meshes, results, rules, states
from jaxpack._transform.arguments import Traced
from jaxpack._transform.graph import Body, Builder, Node, Op
from jaxpack._transform.grid import AnyLayout, Grid, Sizes, real_cells
from jaxpack._transform.interpreter import Interpreter
from jaxpack._transform.labels import ROWS, Extent, Tokens

MOST_KEPT = 16
_COMPILED: collections.OrderedDict[Hashable, Callable[..., Any]] = collections.OrderedDict()
"""The latest programs by what they compute, so that calls outside `jit` compile once too."""


class Program:
    def __init__(self, traced: Traced, layout: AnyLayout, is_split: bool = True) -> None:
        self.layout = layout
        self.arrays = traced.constants + traced.marked
        mesh, split = meshes.split_of_rows(traced.marked, layout.batch)
        split = split if is_split else ()
        is_shared = isinstance(layout, SharedLayout)
        self.sizes = Sizes(layout.batch, layout.seq_len, layout.capacity, is_shared, mesh, split)
        builder = Builder()
        body = builder.top(traced.jaxpr)
        self.key = (self.sizes, len(traced.marked), traced.returned, *builder.key)
        self.graph = Graph(body, builder.ops, self.sizes, len(traced.marked), traced.returned)

    def why_all_is_padded(self) -> str | None:
        ops = list(self.graph.body.walk())
        if any(op.is_rewritten or op.outputs[0].is_packed for op in ops if op.outputs):
            return None
        reasons = (reason_for(op.padded_for) for op in reversed(ops) if op.padded_for)
        is_full = self.sizes.capacity >= self.sizes.batch * self.sizes.seq_len
        is_costly = any(map(rules.is_product, ops)) and not is_full
        return next(reasons, "no product works on each token alone" if is_costly else None)

    def run(self) -> list[Array]:
        compiled = _COMPILED.pop(self.key, None) or jax.jit(self.graph.run)
        _COMPILED[self.key] = compiled
        if len(_COMPILED) > MOST_KEPT:
            _COMPILED.popitem(last=False)
        values, *fault = compiled(self.layout, self.arrays)
        message = functools.partial(_message, self.graph.ops, self.sizes.capacity)
        at_risk = {i: values[i] for i in results.at_risk(self.graph.body)}
        checked = faults.guarded(at_risk, message, *fault)
        return [checked.get(i, x) for i, x in enumerate(values)]


def reason_for(reader: Op | str | None) -> str:
    if isinstance(reader, Op):
        return f"{reader.name} at {faults.line_of(reader)} has no rule, and may read the padding"
    return str(reader)


def _message(ops: Sequence[Op], capacity: int, code: int, lost: int, tokens: int) -> str:
    if code != faults.OVERFLOW:
        return faults.message_for(ops, code)
    return next(masks.capacity_faults(np.array([max(tokens, capacity) + lost]), 1, capacity))[1]()


class Graph:
    """The analysed program. It holds none of the call's arrays."""

    def __init__(self, body: Body, ops: list[Op], sizes: Sizes, marked: int, returned: int) -> None:
        self.body = body
        self.ops = ops
        self.sizes = sizes
        self.extent = Extent(0, sizes.seq_len)
        batch = body.params[len(body.params) - marked :]
        for node in batch:
            node.labels[0] = ROWS if sizes.batch > 1 else None
            if node.shape[1:2] == (sizes.seq_len,):
                node.labels[1] = Tokens(self.extent)
        follower = axes.Follower(sizes.batch, may_widen=not sizes.is_shared)
        follower.follow(body)
        grids = [x for x in batch if x.shape[1:2] == (sizes.seq_len,)]
        _check_is_reached(body, grids)
        self.on_grid, moved = results.find_grids(body, returned, grids, sizes)
        follower.finish(body)
        for node in body.params:
            node.is_argument = True
            choice.flag_as_given(node)
        whole = [x for i, x in enumerate(body.results) if i not in self.on_grid]
        choice.Chooser(sizes.batch, sizes.slots, sizes.is_shared).choose(body, whole, moved)
        self.with_added_masks = {i for i in self.on_grid if results.mark_masks(body.results[i])}

    def run(
        self, layout: AnyLayout, arrays: list[Array]
    ) -> tuple[list[Array], Array, Array, Array]:
        """The results, and the fault with the numbers for its message."""
        mesh = self.sizes.mesh
        explicit = meshes.explicit_mesh(self.body.nodes())
        if explicit is None:
            return self._run(layout, arrays)
        with jax.sharding.use_abstract_mesh(mesh):
            given = jax.tree.map(functools.partial(meshes.moved_to, mesh), (layout, arrays))
            values, *fault = self._run(*given)
        pairs = zip(values, self.body.results, strict=True)
        values = [meshes.moved_to(explicit, x, meshes.spec_of(node)) for x, node in pairs]
        return values, *(meshes.moved_to(explicit, x) for x in fault)  # type: ignore[return-value]

    def _run(
        self, layout: AnyLayout, arrays: list[Array]
    ) -> tuple[list[Array], Array, Array, Array]:
        homes = (
            x.home for x in self.body.nodes() if x.home and self.sizes.batch * self.sizes.seq_len
        )
        grid = Grid.of(layout, self.sizes, sorted({home.tokens.extent for home in homes}))
        run = Interpreter(grid, self.ops)
        for node, array in zip(self.body.params, arrays, strict=True):
            run.give(node, array)
        run.run(self.body)
        real = real_cells(layout)
        values = []
        fault = jnp.where(layout.overflow > 0, jnp.int32(faults.OVERFLOW), faults.EXACT)
        for i, node in enumerate(self.body.results):
            value = jnp.asarray(run.whole(node))
            state = run.state(node) if node.is_inexact else faults.EXACT
            if node.op and node.is_inexact:
                if i in self.on_grid:
                    has_masks = i in self.with_added_masks
                    value, state = results.with_padding(run, node, value, real, has_masks)
                state = states.blamed(state, faults.reads_padding(node.op))
                fault = jnp.maximum(fault, states.fault_in(state))
            values.append(value)
        tokens = layout.capacity if self.sizes.is_shared else layout.seqlens.sum()
        return values, fault, layout.overflow, jnp.int32(tokens)


def _check_is_reached(body: Body, batch: list[Node]) -> None:
    reached = set(batch)
    readers = []
    for op in body.ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
            readers.append(op)

    def has_product(op: Op) -> bool:
        return any(map(rules.is_product, Body([], [op], []).walk()))

    if not readers or (any(map(has_product, body.ops)) and not any(map(has_product, readers))):
        raise ValueError(
            "the marked arguments reach no operation that can be packed. If the function closes "
            "over the batch, pass the batch as an argument instead, and name it in argnums."
        )
