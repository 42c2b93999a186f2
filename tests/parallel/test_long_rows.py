"""Context parallelism: the tokens of one row on several devices."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxpack
from tests.backends import normal
from tests.parallel import meshes
from tests.parallel.meshes import axis_types, mesh_of, placed, within

pytestmark = meshes.on_eight

# A device's 100 tokens are no whole number of tiles, and the long segment lies on three devices.
IDS = np.repeat(np.int32([1, 2, 0, 3, 4, 0]), [30, 220, 3, 1, 120, 26])
PROMPTS = np.concatenate([np.ones((3, 130), int), np.arange(2, 5).repeat(85).reshape(3, -1)], 1)
OPTIONS = {
    "plain": lambda: {},
    "causal with all that changes the scores": lambda: {
        "causal": True,
        "soft_cap": 3.0,
        "sinks": jnp.arange(8.0),
        "dropout": 0.3,
        "dropout_key": jax.random.key(0),
    },
    "a window and blocks": lambda: {"window": (70, 2), "block_ids": np.arange(400) // 90 % 2},
    "a traced window": lambda: {"window": jnp.array([70, 2]) + 0},
    "another buffer": lambda: {"key_segment_ids": IDS[::-1]},
}
each_way = pytest.mark.parametrize("key_heads", [4, 2], ids=["all-to-all", "gathered keys"])


def with_gradients(options, q, k, v, ids):
    out, pull = jax.vjp(lambda *qkv: jaxpack.segment_attention(*qkv, ids, **options()), q, k, v)
    return out, pull(jnp.cos(out))


def inputs(key_heads, shape=IDS.shape, dim=4):
    return [normal(i, *shape, heads, dim) for i, heads in enumerate((8, key_heads, key_heads))]


def assert_as_on_one_device(function, mesh, arrays, specs):
    expected = jax.jit(function)(*arrays)
    with within(mesh):
        arrays = placed(mesh, arrays, specs)
        program = jax.jit(function).lower(*arrays).compile()
        got = program(*arrays)
    chex.assert_trees_all_close(got, expected, atol=1e-4)
    return program, got


@axis_types
@each_way
@pytest.mark.parametrize("name", OPTIONS)
def test_split_attention_gives_one_devices_results(kind, key_heads, name):
    function = functools.partial(with_gradients, OPTIONS[name])
    mesh = mesh_of(kind, tokens=4)
    arrays = *inputs(key_heads), IDS
    program, got = assert_as_on_one_device(function, mesh, arrays, [P("tokens")] * 4)
    assert ("all-to-all" in meshes.collectives(program)) == (key_heads == 4)
    assert {x.addressable_shards[0].data.shape[0] for x in jax.tree.leaves(got)} == {100}


@axis_types
@each_way
def test_a_prefix_tree(kind, key_heads):
    branches = jaxpack.plan_shared(PROMPTS, PROMPTS > 0, capacity=400).branches
    function = functools.partial(with_gradients, lambda: {"causal": True, "window": (150, 0)})
    arrays = *inputs(key_heads), branches
    assert_as_on_one_device(function, mesh_of(kind, tokens=4), arrays, [P("tokens")] * 4)


@axis_types
@each_way
def test_rows_tokens_and_heads_at_once(kind, key_heads):
    mesh = mesh_of(kind, rows=2, tokens=2, heads=2)
    ids = np.stack([IDS, IDS[::-1]] * 2)
    specs = [P("rows", "tokens", "heads")] * 3 + [P("rows")]
    function = functools.partial(with_gradients, lambda: {"causal": True})
    assert_as_on_one_device(function, mesh, (*inputs(key_heads, ids.shape), ids), specs)


@axis_types
@pytest.mark.parametrize("sharded", ["q", "k", "i"])
def test_only_some_arrays_are_sharded(kind, sharded):
    specs = [P("tokens") if name == sharded else P() for name in "qkki"]
    function = functools.partial(with_gradients, lambda: {"sinks": jnp.arange(8.0)})
    assert_as_on_one_device(function, mesh_of(kind, tokens=4), (*inputs(2), IDS), specs)


@axis_types
@pytest.mark.parametrize("spec", [P("rows", "other"), P("rows", None, "other")], ids=str)
def test_rows_under_vmap_with_tokens_or_heads_split(kind, spec):
    mesh = mesh_of(kind, rows=2, other=2)
    ids = np.stack([IDS, IDS[::-1]])
    function = jax.vmap(functools.partial(with_gradients, dict))
    assert_as_on_one_device(function, mesh, (*inputs(2, ids.shape), ids), [spec] * 3 + [P("rows")])


def test_query_heads_on_more_devices_than_there_are_key_heads():
    mesh = mesh_of(jax.sharding.AxisType.Auto, a=4)
    function = functools.partial(with_gradients, dict)
    assert_as_on_one_device(function, mesh, (*inputs(2), IDS), [P(None, "a"), P(), P(), P()])


@axis_types
@pytest.mark.parametrize(("key_heads", "share"), [(8, 0.65), (1, 0.75)])
def test_each_devices_memory_falls_with_their_number(kind, key_heads, share):
    def held(devices):
        mesh = mesh_of(kind, tokens=devices)
        arrays = *inputs(key_heads, (4096,), 16), np.arange(4096, dtype=np.int32) // 1000
        function = functools.partial(with_gradients, lambda: {"causal": True})
        with within(mesh):
            lowered = jax.jit(function).lower(*placed(mesh, arrays, [P("tokens")] * 4))
            return meshes.bytes_held(lowered.compile())

    sizes = np.array([held(devices) for devices in (1, 2, 4, 8)])
    assert (sizes[1:] < share * sizes[:-1]).all(), sizes


@axis_types
@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: jaxpack.segment_positions(ids),
        lambda x, ids: jaxpack.segment_ids_from_positions(ids),
        lambda x, ids: jaxpack.next_token_labels(x[:, 0], ids),
        lambda x, ids: jaxpack.mean_loss(x[:, 0], ids, weights=None),
        lambda x, ids: jaxpack.mean_loss(x[:, 0], ids, weights=None, by="sequence"),
        lambda x, ids: [
            jaxpack.segment_pool(x, ids, num_segments=5, mode=mode, check=False)
            for mode in ("sum", "mean", "max", "first", "last")
        ],
    ],
    ids=["positions", "ids", "labels", "mean by token", "mean by sequence", "pooling"],
)
def test_the_rest_of_a_step_takes_a_split_row(kind, function):
    def run(x, ids):
        def total(x):
            return sum(jnp.sin(1.0 * y).sum() for y in jax.tree.leaves(function(x, ids)))

        return function(x, ids), jax.grad(total)(x)

    assert_as_on_one_device(
        run, mesh_of(kind, tokens=4), (normal(0, 400, 3), IDS), [P("tokens")] * 2
    )
