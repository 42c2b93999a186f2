"""The demo's first half: pack every batch under `jit`, and check it."""

import importlib
import importlib.util

import jax
import numpy as np

import jaxpack
from jaxpack._cli.demo.padding import pad_batch
from jaxpack._core.sizes import power_of_two

ROWS = 64
BUCKETS = 4


def report(sequences: list[np.ndarray]) -> None:
    batches = [sequences[start : start + ROWS] for start in range(0, len(sequences), ROWS)]
    totals = [sum(map(len, batch)) for batch in batches]
    widths = [max(map(len, batch)) for batch in batches]
    buckets = jaxpack.Buckets.fit(totals, count=BUCKETS)
    has_torch = importlib.util.find_spec("torch") is not None
    traces = []

    @jax.jit(static_argnums=2)
    def pack(
        ids: jax.Array, mask: jax.Array, capacity: int
    ) -> tuple[jax.Array, jax.Array, jax.Array | None, jax.Array, jax.Array]:
        traces.append(capacity)
        return jaxpack.preprocess_packed_seqs(ids, ids, mask, 1, capacity=capacity)

    for number, (batch, total, width) in enumerate(zip(batches, totals, widths, strict=True)):
        # jit compiles for each shape, so the padded width is rounded up too.
        ids, mask = pad_batch(batch, ROWS, power_of_two(width))
        packed, _, _, lengths, offsets = pack(ids, mask, buckets.size_for(total))
        restored = jaxpack.postprocess_packed_seqs(packed, lengths, offsets, ids.shape[1])
        _check(np.array_equal(restored, ids), f"batch {number} changed on its round trip")
        if has_torch:
            bridge = importlib.import_module("torch_bridge")
            bridged = bridge.preprocess_packed_seqs(ids, None, mask, 1)[0]
            same = np.array_equal(bridged, np.asarray(packed)[:, :total])
            _check(same, f"torch and JAX packed batch {number} differently")

    tokens = sum(totals)
    capacities = [buckets.size_for(total) for total in totals]
    padded = sum(len(batch) * width for batch, width in zip(batches, widths, strict=True))
    lines = {
        "padding before": f"{1 - tokens / padded:.1%} of slots, padding to each batch's longest",
        "padding after": f"{1 - tokens / sum(capacities):.1%} of slots",
        "buckets used": ", ".join(map(str, sorted(set(capacities)))),
        "compilations": f"{len(traces)}, one for each pair of padded width and bucket",
        "round trip": "exact",
        "torch parity": "exact" if has_torch else "not checked: torch is not installed",
    }
    print(f"Packing {len(sequences):,} sequences ({tokens:,} tokens), {ROWS} to a batch")
    for name, value in lines.items():
        print(f"  {name:16}{value}")


def _check(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(f"{fault}. This is a fault in jaxpack: please report it.")
