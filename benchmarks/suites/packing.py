"""Packing token ids"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxpack
import torch_bridge
from benchmarks import baselines
from benchmarks.baselines import pack_row_by_row
from benchmarks.batches import FILLS, THIRD, padded_batch
from benchmarks.harness import Figure, race
from tests.compilations import compilations

ALIGN = 8
LOOP = "per-row loop"
UNCHECKED = "jit, unchecked"
CHECKED = "jit"
BRIDGE = "bridge"


def compiling(device: str) -> Iterator[Figure]:
    yield _compilations(device, "compilations")
    with torch_bridge.planning("jit"):
        yield _compilations(device, "compilations, on the jitted route")


def by_size(device: str) -> Iterator[Figure]:
    for rows, width, bridge_goal in ((8, 128, 1), (8, 512, 2), (64, 1024, 8), (256, 2048, 4)):
        contenders = _contenders(device, rows, width, THIRD, with_peers=True)
        raced = race(f"preprocess_packed_seqs, {rows} x {width}", contenders, seconds=2)
        if rows >= 64:
            yield raced.speedup(UNCHECKED, LOOP, at_least=15)
            yield raced.speedup(CHECKED, LOOP, at_least=8)
            yield raced.speedup(UNCHECKED, "jnp.nonzero(size=)")
        yield raced.speedup(BRIDGE, LOOP, at_least=bridge_goal)
        for peer in ("one-pass loop", "vectorised torch", "vectorised torch, compiled"):
            yield raced.speedup(BRIDGE, peer)


def by_fill(device: str) -> Iterator[Figure]:
    for fill in FILLS:
        raced = race("preprocess_packed_seqs, 64 x 1024", _contenders(device, 64, 1024, fill))
        yield raced.speedup(UNCHECKED, LOOP, fill=fill)
        yield raced.speedup(BRIDGE, LOOP, fill=fill)


def _contenders(device: str, rows: int, width: int, fill: float, with_peers: bool = False) -> dict:
    ids, mask = padded_batch(rows, width, fill)
    capacity = jaxpack.plan(mask, align=ALIGN).capacity
    tensors = [torch.tensor(x, device=device) for x in (ids, ids + 1, mask)]
    arrays = [jnp.asarray(x) for x in (ids, ids + 1, mask)]

    def jitted(function, **options):
        return partial(
            jax.jit(lambda *x: function(*x, ALIGN, capacity=capacity, **options)), *arrays
        )

    contenders = {
        LOOP: partial(pack_row_by_row, *tensors, ALIGN),
        UNCHECKED: jitted(jaxpack.preprocess_packed_seqs, check=False),
        CHECKED: jitted(jaxpack.preprocess_packed_seqs),
        BRIDGE: partial(torch_bridge.preprocess_packed_seqs, *tensors, ALIGN),
    }
    if not with_peers:
        return contenders
    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    compiled = torch.compile(baselines.pack_vectorised, dynamic=False)
    return contenders | {
        "one-pass loop": partial(baselines.pack_in_one_pass, *tensors, ALIGN),
        "vectorised torch": partial(baselines.pack_vectorised, *tensors, ALIGN),
        "vectorised torch, compiled": partial(compiled, *tensors, ALIGN),
        "jnp.nonzero(size=)": jitted(baselines.pack_with_jnp_nonzero),
    }


def _compilations(device: str, measure: str) -> Figure:
    random = np.random.default_rng(0)
    with compilations() as seen:
        for width in random.permutation(np.arange(200, 1001))[:300]:
            batch = padded_batch(32, width, random.uniform(0.25, 0.42))
            ids, mask = (torch.tensor(x, device=device) for x in batch)
            torch_bridge.preprocess_packed_seqs(ids, ids, mask, ALIGN)
    work = "300 bridge calls, 32 rows, each of a new width from 200 to 1000"
    return Figure(work, measure, len(seen), unit="", at_most=16)


def scaling(device: str) -> Iterator[Figure]:
    small, large = (_contenders(device, rows, 2048, THIRD) for rows in (256, 2560))
    for name in (CHECKED, BRIDGE):
        limits = {"a tenth of the rows": small[name]}
        raced = race("preprocess_packed_seqs, 2560 x 2048", {name: large[name]}, limits=limits)
        yield raced.cost(name, "a tenth of the rows", at_most=12)


def fixed_cost(device: str) -> Iterator[Figure]:
    """Each contender is 100 calls, so that the harness adds nothing to either."""

    def hundred(call):
        return lambda: [call() for _ in range(100)][-1]

    _, mask = padded_batch(8, 16)
    array = jnp.asarray(mask != 0)
    tensor = torch.tensor(mask != 0, device=device)
    bare = jax.jit(jnp.logical_not)
    wrapped = torch_bridge.wrap(jnp.logical_not)
    planning = jax.jit(partial(jaxpack.plan, capacity=int(mask.sum()), check=False))
    for name, ours, theirs in (
        ("wrap", lambda: wrapped(tensor), lambda: bare(array).block_until_ready()),
        (
            "plan",
            lambda: torch_bridge.plan(tensor).indices,
            lambda: planning(array).indices.block_until_ready(),
        ),
    ):
        contenders = {"the bare jitted call": hundred(theirs), name: hundred(ours)}
        raced = race("100 bridge calls on 8 x 16", contenders)
        yield raced.cost(name, "the bare jitted call", at_most=3)


PARTS = (compiling, by_size, by_fill, scaling, fixed_cost)
