"""Running a body's operations in order."""

from jaxpack._transform.rules.calls import Call, Custom, CustomVmap
from jaxpack._transform.rules.collectives import OnShards
from jaxpack._transform.rules.kernels import FusedAttention, PerToken
from jaxpack._transform.rules.rule import is_product
from jaxpack._transform.run.attention import attend
from jaxpack._transform.run.batching import BatchingBoundary
from jaxpack._transform.run.blocks import run_per_token
from jaxpack._transform.run.calls import Boundary
from jaxpack._transform.run.chunks import ChunkBoundary
from jaxpack._transform.run.derivatives import CustomBoundary
from jaxpack._transform.run.frame import Frame
from jaxpack._transform.run.kernels import ask_before, run_kernel
from jaxpack._transform.run.shards import ShardBoundary
from jaxpack._transform.run.sharing import disagreements
from jaxpack._transform.run.taint import derive, once_packed, taint_of, worst
from jaxpack._transform.trace.graph import Body, Node, Op

DEEPEST = 24
"""A longer chain of operations is computed as it comes, since Python limits recursion."""


def interpret(frame: Frame, body: Body) -> None:
    """Find each taint, and compute what is costly or has effects. The rest waits to be read."""
    depths: dict[Node, int] = {}
    for op in body.ops:
        is_probed = isinstance(op, Call) and op.has_own_gradient and frame.is_probing
        if isinstance(op, Call) and (is_probed or op in frame.placement.rewritten):
            _call(frame, op)
        elif op in frame.analysis.attention:
            frame.give(op.outputs[0], *attend(frame, op, interpret))
        elif isinstance(op, FusedAttention) and op in frame.placement.blocks:
            run_kernel(frame, op, interpret)
        elif isinstance(op, PerToken) and op in frame.placement.blocks:
            run_per_token(frame, op, interpret)
        elif op.has_effects:
            frame.outputs(op)
        else:
            is_skipped = op in frame.analysis.in_attention
            depth = 1 + max((depths.get(x, 0) for x in op.inputs), default=0)
            for out in op.outputs:
                _find_taint(frame, op, out, is_skipped)
                if not is_skipped and (depth > DEEPEST or op.bodies or is_product(op)):
                    frame.give(out, frame.own(out), taint_of(frame, out))
                else:
                    depths[out] = depth
        for out in filter(frame.ahead.__contains__, op.outputs):
            may_be_zero = frame.placement[out].may_be_zero
            frame.taints[out] = once_packed(taint_of(frame, out), frame.ahead[out][1], may_be_zero)


def _find_taint(frame: Frame, op: Op, out: Node, is_skipped: bool) -> None:
    placed = frame.placement[out]
    tracked = frame.axes.tracked(out)
    if view := frame.packed_view(out):
        taint = worst(derive(frame, out), *disagreements(frame, out, view, tracked, op, interpret))
        if placed.starts_packing:
            taint = once_packed(taint, frame.real(view, tracked), placed.may_be_zero)
        frame.taints[out] = taint
    elif placed.is_inexact and not (is_skipped and tracked):
        taint_of(frame, out)


def _call(frame: Frame, op: Call) -> None:
    # What a body reads from outside is made there, once, and is what `remat` saves.
    for x in op.inputs:
        if frame.placement[x].is_inexact or x not in frame.axes.views:
            frame.own(x)
            taint_of(frame, x)
    if isinstance(op, Custom):
        CustomBoundary(op, interpret, frame.analysis).call(frame)
    elif isinstance(op, CustomVmap):
        BatchingBoundary(op, interpret).call(frame)
    else:
        ask_before(frame, op, interpret)
        boundary = ChunkBoundary if op in frame.analysis.chunks else Boundary
        (ShardBoundary if isinstance(op, OnShards) else boundary)(op, interpret).call(frame)
