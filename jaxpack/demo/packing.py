"""The demo's first half: pack every batch under `jit`, check it, and time it."""

import functools
import importlib
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxpack
from jaxpack._core.sizes import power_of_two
from jaxpack.demo.padding import pad_batch
from jaxpack.demo.row_loop import pack_row_by_row

ROWS = 64
BUCKETS = 4


def report(sequences: list[np.ndarray]) -> None:
    batches = [sequences[start : start + ROWS] for start in range(0, len(sequences), ROWS)]
    totals = [sum(map(len, batch)) for batch in batches]
    widths = [max(map(len, batch)) for batch in batches]
    buckets = jaxpack.Buckets.fit(totals, count=BUCKETS)
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    xp, traces = torch or np, []

    @jax.jit(static_argnums=2)
    def pack(
        ids: jax.Array, mask: jax.Array, capacity: int
    ) -> tuple[jax.Array, jax.Array, jax.Array | None, jax.Array, jax.Array]:
        traces.append(capacity)
        return jaxpack.preprocess_packed_seqs(ids, ids, mask, 1, capacity=capacity)

    seconds = np.zeros(2)
    for number, (batch, total, width) in enumerate(zip(batches, totals, widths, strict=True)):
        # jit compiles for each shape, so the padded width is rounded up too.
        ids, mask = pad_batch(batch, ROWS, power_of_two(width))
        jitted = functools.partial(pack, *jax.device_put((ids, mask)), buckets.size_for(total))
        packed, _, _, lengths, offsets = jitted()
        restored = jaxpack.postprocess_packed_seqs(packed, lengths, offsets, ids.shape[1])
        _check(np.array_equal(restored, ids), f"batch {number} changed on its round trip")
        grids = [ids, ids, mask]
        if torch is not None:
            grids = [torch.from_numpy(grid) for grid in grids]
            bridged = importlib.import_module("torch_bridge").preprocess_packed_seqs(*grids, 1)
            same = np.array_equal(bridged[0], np.asarray(packed)[:, :total])
            _check(same, f"torch and JAX packed batch {number} differently")
        seconds += (
            _best(jitted),
            _best(functools.partial(pack_row_by_row, xp, grids[0], grids[1], grids[2], 1)),
        )

    tokens, capacities = sum(totals), [buckets.size_for(total) for total in totals]
    padded = sum(len(batch) * width for batch, width in zip(batches, widths, strict=True))
    lines = {
        "padding before": f"{1 - tokens / padded:.1%} of slots, padding to each batch's longest",
        "padding after": f"{1 - tokens / sum(capacities):.1%} of slots",
        "buckets used": ", ".join(map(str, sorted(set(capacities)))),
        "compilations": f"{len(traces)}, one for each pair of padded width and bucket",
        "round trip": "exact",
        "torch parity": "exact" if torch else "not checked: torch is not installed",
        "speed-up": f"{seconds[1] / seconds[0]:.1f}x a per-row loop in {xp.__name__}"
        f" ({seconds[0] / len(batches) * 1e6:.0f} microseconds a batch)",
    }
    print(f"Packing {len(sequences):,} sequences ({tokens:,} tokens), {ROWS} to a batch")
    for name, value in lines.items():
        print(f"  {name:16}{value}")


def _check(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(f"{fault}. This is a fault in jaxpack: please report it.")


def _best(call: Callable[[], Any]) -> float:
    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - start

    return min(once() for _ in range(3))
