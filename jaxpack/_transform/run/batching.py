"""A function with a custom rule for `vmap`. It runs packed, but its rule runs on the grid."""

from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from jaxpack._transform.run import meshes
from jaxpack._transform.run.calls import Boundary, receive, value_like
from jaxpack._transform.run.frame import Frame


class BatchingBoundary(Boundary):
    def call(self, frame: Frame) -> None:
        op, analysis = self.op, frame.analysis
        (body,) = op.bodies

        def entered(grid: Any, given: Any) -> Frame:
            return receive(Frame(analysis, grid), body.params, given)

        @custom_vmap
        def packed(*given: Any) -> list[Array]:
            self.interpret(inner := entered(*given), body)
            return [value_like(inner, *x) for x in zip(body.results, op.outputs, strict=True)]

        def on_grid(*given: Any) -> list[Array]:
            inner = entered(*given)
            found = meshes.bind_unknown(op, list(map(inner.whole, body.params)))
            pairs = zip(found, map(inner.packed_view, op.outputs), strict=True)
            return [inner.grid.pack(x, view) if view else x for x, view in pairs]

        @packed.def_vmap
        def batched(size: int, is_batched: Any, *given: Any) -> tuple[list[Array], list[bool]]:
            axes = jax.tree.map(lambda x: 0 if x else None, tuple(is_batched))
            return jax.vmap(on_grid, axes)(*given), [True] * len(op.outputs)

        given = self.entering(frame)
        taints = [taint for _, taint in self.through(frame, body, lax.stop_gradient(given))]
        receive(frame, op.outputs, list(zip(packed(frame.grid, given), taints, strict=True)))
