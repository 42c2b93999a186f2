"""What each of several virtual CPU devices holds, as XLA allots it, forward and backward"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

import jaxpack
from benchmarks.harness import Figure

TOKENS = 2**16
HEADS = 8
DIM = 64
WIDTH = 1024
VOCABULARY = 2**17
COUNTS = (2, 4, 8)


def memory(device: str) -> Iterator[Figure]:
    jax.config.update("jax_num_cpu_devices", max(COUNTS))
    along = jax.P("devices")
    across = jax.P(None, "devices")
    whole = jax.P()
    for key_heads in (HEADS, 1):
        keys = (TOKENS, key_heads, DIM), along
        yield from _against_one_device(
            f"a row of 65,536 tokens, {HEADS} heads and {key_heads} for keys",
            lambda ids, *qkv: jaxpack.segment_attention(*qkv, ids, causal=True),
            [((TOKENS,), along), ((TOKENS, HEADS, DIM), along), keys, keys],
        )
    for name, spec in (("vocabulary", across), ("width", along)):
        yield from _against_one_device(
            f"log-probabilities of 4,096 tokens, {WIDTH:,} x {VOCABULARY:,} split by {name}",
            lambda labels, *floats: jaxpack.token_log_probs(*floats, labels, check=False),
            [((4096,), whole), ((4096, WIDTH), whole), ((WIDTH, VOCABULARY), spec)],
        )


def _against_one_device(work: str, function, arrays: list[tuple]) -> Iterator[Figure]:
    """`arrays` are shapes with their specs. The first holds integers, and the rest floats."""

    def with_gradients(integers, *floats):
        out, pull = jax.vjp(lambda *floats: function(integers, *floats), *floats)
        return pull(jnp.cos(out))

    def held(count: int) -> int:
        mesh = jax.make_mesh((count,), ("devices",), devices=jax.devices("cpu")[:count])
        arguments = [
            jax.ShapeDtypeStruct(shape, float if i else int, sharding=jax.NamedSharding(mesh, spec))
            for i, (shape, spec) in enumerate(arrays)
        ]
        with jax.set_mesh(mesh):
            sizes = jax.jit(with_gradients).lower(*arguments).compile().memory_analysis()
        return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes

    alone = held(1)
    for count in COUNTS:
        yield Figure(work, f"memory on each of {count} devices, against one", held(count) / alone)


PARTS = (memory,)
