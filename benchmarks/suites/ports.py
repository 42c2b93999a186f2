"""`jaxpack.packed` against the same model ported by hand, and against itself on a wider grid

The functions named `*_steps` build a pair of steps, which give the loss and its gradients. Each is
a `partial` whose `func` is jitted and whose `args` are on the device, ready to lower or to profile.
Against a port, neither `jaxpack.plan` nor the port's packing on the host is timed. Between two
grids, planning is timed on both sides.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxpack
from benchmarks.batches import normal, pairs, skewed_lengths
from benchmarks.harness import Figure, race
from benchmarks.ported import pack_batch, packed_loss
from jaxpack._cli.corpus import read_sequences
from jaxpack._cli.demo import training
from jaxpack._cli.demo.model import LanguageModel, padded_loss
from jaxpack._cli.demo.padding import pad_batch
from jaxpack._core.sizes import round_up

PACKED = "packed"
PORT = "the port"
NARROW = "the narrow grid"
WIDE = "packed on a grid 16 times as wide"
TOLERANCE = 1e-5

Steps = dict[str, partial]
Weights = dict[str, jax.Array]


def _step(loss: Callable[..., jax.Array], *arguments: Any, backward: bool = True) -> partial:
    step = jax.jit(jax.value_and_grad(loss) if backward else loss)
    return partial(step, *jax.device_put(arguments))


def _packed_step(
    loss: Callable[..., jax.Array],
    weights: Any,
    ids: np.ndarray,
    mask: np.ndarray,
    capacity: int,
    backward: bool = True,
) -> partial:
    def unchanged(weights: Any, ids: jax.Array, mask: jax.Array, layout: Any) -> jax.Array:
        return jaxpack.packed(loss, layout, argnums=(1, 2))(weights, ids, mask)

    layout = jaxpack.plan(mask, capacity=capacity)
    return _step(unchanged, weights, ids, mask, layout, backward=backward)


def demo_steps(width: int) -> Steps:
    """The demo's model on one of its 20 full batches: the median one by attention's work."""
    examples, vocabulary = training.draw(read_sequences(None), 20 * training.ROWS)
    by_work = sorted(training.full_batches(examples), key=lambda x: pairs(x[2].sum(1), causal=True))
    layout, *grid = by_work[len(by_work) // 2]
    row = pack_batch(*grid, layout.capacity)
    model = LanguageModel(vocabulary, training.MAX_LENGTH, width, rngs=nnx.Rngs(0))
    structure, weights = nnx.split(model)

    def of_weights(loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda weights, *batch: loss(nnx.merge(structure, weights), *batch)

    return {
        PORT: _step(of_weights(packed_loss), weights, *row),
        PACKED: _packed_step(of_weights(padded_loss), weights, *grid, layout.capacity),
    }


def _layer_weights(features: int) -> Weights:
    shapes = dict.fromkeys(("q", "k", "v", "out"), (features, features))
    shapes |= {"up": (features, 4 * features), "down": (4 * features, features)}
    weights = {
        name: normal(seed, *shape) * shape[0] ** -0.5
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return jax.device_put(weights | {"embed": normal(99, 256, features)})


def _layer(weights: Weights, ids: jax.Array, heads: int, attend: Callable) -> jax.Array:
    """A loss for each slot, from one transformer layer."""
    x = weights["embed"][ids]
    normed = jax.nn.standardize(x)
    qkv = ((normed @ weights[name]).reshape(*ids.shape, heads, -1) for name in "qkv")
    x += attend(*qkv).reshape(x.shape) @ weights["out"]
    x += jax.nn.gelu(jax.nn.standardize(x) @ weights["up"]) @ weights["down"]
    return jnp.square(x).mean(-1)


def _padded_layer(heads: int, weights: Weights, ids: jax.Array, mask: jax.Array) -> jax.Array:
    sees = jnp.tri(mask.shape[1], dtype=bool)[None] & mask[:, None, :]

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        shares = jax.nn.softmax(jnp.where(sees[:, None], scores, -1e30))
        return jnp.einsum("bhqk,bkhd->bqhd", shares, v)

    return _layer(weights, ids, heads, attend).mean(where=mask)


def _ported_layer(
    heads: int, weights: Weights, ids: jax.Array, segment_ids: jax.Array
) -> jax.Array:
    attend = partial(jaxpack.segment_attention, segment_ids=segment_ids, causal=True)
    return _layer(weights, ids, heads, attend).mean(where=segment_ids != 0)


def _examples(lengths: np.ndarray) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.integers(1, 256, length, np.int32) for length in lengths]


def layer_steps(features: int = 128, heads: int = 4, fill: float = 0.05) -> Steps:
    """One layer with a causal and a padding mask, on a grid of 32 x 1,024 with one full row."""
    ids, mask = pad_batch(_examples(skewed_lengths(32, 1024, fill)), 32, 1024)
    layout = jaxpack.plan(mask, capacity=round_up(int(mask.sum()), 64))
    weights = _layer_weights(features)
    row = jaxpack.pack(ids, layout), layout.segment_ids
    return {
        PORT: _step(partial(_ported_layer, heads), weights, *row),
        PACKED: _packed_step(partial(_padded_layer, heads), weights, ids, mask, layout.capacity),
    }


def grid_steps(
    features: int = 16, heads: int = 1, narrow: int = 512, backward: bool = True
) -> Steps:
    """That layer on 16 rows of 128 tokens, packed from two grids. `backward` adds gradients."""
    examples = _examples(np.full(16, 128))
    step = partial(_packed_step, partial(_padded_layer, heads), _layer_weights(features))
    widths = {NARROW: narrow, WIDE: 16 * narrow}
    return {name: step(*pad_batch(examples, 16, n), 2048, backward) for name, n in widths.items()}


def _against_port(model: str, steps: Steps) -> Figure:
    *_, mask, layout = steps[PACKED].args
    tokens = f"{int(mask.sum()):,} tokens in {layout.capacity:,} slots"
    work = f"{model}, {tokens}, from a grid of {layout.batch} x {layout.seq_len}"
    raced = race(work, steps, tolerance=TOLERANCE, seconds=10)
    return raced.speedup(PACKED, PORT, at_least=0.95)


def demo(device: str) -> Iterator[Figure]:
    for width in (128, 384):
        yield _against_port(f"the demo's model of width {width}", demo_steps(width))


def layer(device: str) -> Iterator[Figure]:
    yield _against_port("one layer with a causal and a padding mask", layer_steps())


def _with_planning(step: partial) -> Callable[[], Any]:
    *arguments, mask, layout = step.args
    on_host = np.asarray(mask)
    return lambda: step.func(*arguments, mask, jaxpack.plan(on_host, capacity=layout.capacity))


def _against_narrow(passes: str, steps: Steps) -> Iterator[Figure]:
    work = f"one small layer, {passes}, 2,048 tokens from a grid of 16 x 512"
    contenders = {name: _with_planning(step) for name, step in steps.items()}
    yield race(work, contenders, tolerance=TOLERANCE, seconds=5).cost(WIDE, NARROW, at_most=2)
    held = {
        name: step.func.lower(*step.args).compile().memory_analysis().temp_size_in_bytes
        for name, step in steps.items()
    }
    yield Figure(work, f"{WIDE}: memory against {NARROW}", held[WIDE] / held[NARROW], at_most=2)


def grid(device: str) -> Iterator[Figure]:
    yield from _against_narrow("forward", grid_steps(backward=False))
    yield from _against_narrow("forward and backward", grid_steps())


PARTS = (demo, layer, grid)
