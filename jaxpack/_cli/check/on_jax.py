"""The check of jaxpack's own kernels and routes."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpack
from jaxpack._cli.check import cases
from jaxpack._cli.check.results import Errors, Result, errors, measure, speed_up
from jaxpack._jax.attention.choice import PLATFORMS, Implementation

OTHER_OPTIONS: dict[str, Callable[[], dict[str, Any]]] = {
    "sinks": lambda: {"segment_ids": cases.SEGMENT_IDS[:, -200:], "sinks": cases.normal(0, 4) + 3},
    "branches": lambda: {
        "segment_ids": jaxpack.plan_shared(cases.ROLLOUTS, cases.ROLLOUTS != 0).branches
    },
    "blocks": lambda: {"segment_ids": cases.SEGMENT_IDS, "block_ids": cases.BLOCK_IDS},
    "cross": lambda: {"segment_ids": cases.SEGMENT_IDS, "key_segment_ids": cases.KEY_SEGMENT_IDS},
}
"""The arguments that the plain loop lacks. Sinks alone show whether a logsumexp is right."""


def sections() -> Iterator[tuple[str, Iterator[Result]]]:
    for device in dict.fromkeys([jax.local_devices()[0], jax.local_devices(backend="cpu")[0]]):
        yield f"JAX {jax.__version__} on {device.device_kind}", results(device)


def results(device: jax.Device) -> Iterator[Result]:
    platform = {"gpu": "cuda"}.get(device.platform, device.platform)
    names: list[Implementation] = [name for name in PLATFORMS if PLATFORMS[name] == platform]
    with jax.default_device(device):
        for mode, compile_ in (("eager", lambda function: function), ("under jit", jax.jit)):
            yield measure(f"plan, pack, unpack, {mode}", "float32", [partial(_packing, compile_)])
        for name in (*names, "xla", "dense"):
            for dtype in cases.DTYPES[:1] if name == "dense" else cases.DTYPES:
                trials = [partial(_attention, name, dtype, masking) for masking in cases.MASKINGS]
                if name != "dense":
                    # Each costs seconds to compile, and the tests vouch for "xla" on a CPU.
                    others = ["sinks"] if (name, platform) == ("xla", "cpu") else OTHER_OPTIONS
                    trials += [partial(_against_dense, name, dtype, x) for x in others]
                speed = None if name == "dense" else partial(_speed, name, dtype, platform)
                yield measure(f'attention, "{name}"', dtype, trials, speed)


def _on_host(arrays: Sequence[jax.Array]) -> list[np.ndarray]:
    return [np.asarray(x, np.float64) for x in arrays]


def _packing(compile_: Callable[..., Callable[..., list[jax.Array]]]) -> Errors:
    def program(grid: jax.Array, mask: jax.Array) -> list[jax.Array]:
        layout = jaxpack.plan(mask, capacity=cases.CAPACITY, align=cases.ALIGN)
        packed, pull = jax.vjp(lambda grid: jaxpack.pack(grid, layout), grid)
        return [packed, layout.segment_ids, jaxpack.unpack(packed, layout), *pull(packed)]

    got = compile_(program)(jnp.asarray(cases.GRID), jnp.asarray(cases.MASK))
    return errors(_on_host(got), cases.packing_answer(), values=3)


def _with_gradients(attend: Callable[..., jax.Array], *arrays: jax.Array) -> list[jax.Array]:
    q, k, v, d_out, *others = arrays
    out, pull = jax.vjp(lambda *qkv: attend(*qkv, *others), q, k, v)
    return [out, *pull(d_out)]


def _attention(name: Implementation, dtype: str, masking: cases.Masking) -> Errors:
    attend = partial(jaxpack.segment_attention, implementation=name, **masking._asdict())
    arrays = [jnp.asarray(x, dtype) for x in cases.attention_inputs(cases.SEGMENT_IDS)]
    with jax.default_matmul_precision("highest"):
        got = jax.jit(partial(_with_gradients, attend))(*arrays, cases.SEGMENT_IDS)
    return errors(_on_host(got), cases.attention_answer(masking))


def _with_option(name: Implementation, dtype: str, option: str) -> list[np.ndarray]:
    options = OTHER_OPTIONS[option]()
    ids = np.asarray(getattr(options["segment_ids"], "ids", options["segment_ids"]))
    q, _, _, d_out = cases.attention_inputs(ids)
    _, k, v, _ = cases.attention_inputs(options.get("key_segment_ids", ids))
    causal = option in ("branches", "blocks")

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, options: dict[str, Any]) -> jax.Array:
        return jaxpack.segment_attention(q, k, v, causal=causal, implementation=name, **options)

    arrays = [jnp.asarray(x, dtype) for x in (q, k, v, d_out)]
    with jax.default_matmul_precision("highest"):
        return _on_host(jax.jit(partial(_with_gradients, attend))(*arrays, options))


@cache
def _dense_answer(option: str) -> list[np.ndarray]:
    return _with_option("dense", "float32", option)


def _against_dense(name: Implementation, dtype: str, option: str) -> Errors:
    return errors(_with_option(name, dtype, option), _dense_answer(option))


def _speed(name: Implementation, dtype: str, platform: str) -> float:
    mask = cases.timed_mask(platform == "cpu")
    grid = jnp.asarray(cases.timed_inputs(mask, platform == "cpu"), dtype)
    layout = jaxpack.plan(mask)
    attend = partial(jaxpack.segment_attention, causal=True, implementation=name)
    packed = _timed(attend, *[jaxpack.pack(grid, layout)] * 4, layout.segment_ids)
    return speed_up(packed, _padded(grid))


def _padded(grid: jax.Array) -> Callable[[], object]:
    """cuDNN where it can run. It needs half precision, and Ampere or a later card."""
    attend = partial(jax.nn.dot_product_attention, is_causal=True)
    (device,) = grid.devices()
    is_fused = "NVIDIA" in device.device_kind and grid.dtype == jnp.bfloat16
    if is_fused and float(device.compute_capability) >= 8:
        attend = partial(attend, implementation="cudnn")
    return _timed(attend, *[grid] * 4)


def _timed(attend: Callable[..., jax.Array], *arrays: jax.Array) -> Callable[[], object]:
    jitted = jax.jit(partial(_with_gradients, attend))
    return lambda: jax.block_until_ready(jitted(*arrays))
