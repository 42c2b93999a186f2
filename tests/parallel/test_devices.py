"""Eight virtual CPU devices, in a process of their own."""

import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxpack
from tests.backends import normal
from tests.parallel import job
from tests.parallel.meshes import COLLECTIVE, HAS_EIGHT, axis_types, on_eight, within
from tests.processes import assert_suite_passes


@pytest.mark.skipif(HAS_EIGHT, reason="this is that process")
@pytest.mark.parametrize(
    "names",
    [
        ["micro_batches"],
        pytest.param(["devices"], marks=pytest.mark.heavy),
        pytest.param(["packed", "fusing", "faults"], marks=pytest.mark.slow),
        pytest.param(["shard_map"], marks=pytest.mark.slow),
        pytest.param(["log_probs", "long_rows", "columns"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_on_eight_devices(names):
    options = {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    paths = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    assert_suite_passes(*paths, "-k", "not test_on_eight_devices", **options)


def sharded(kind, *arrays):
    mesh = jax.make_mesh((8,), ("rows",), axis_types=(kind,))
    return mesh, jax.device_put(arrays, NamedSharding(mesh, jax.P("rows")))


@on_eight
@axis_types
@pytest.mark.parametrize("mapped", [False, True], ids=["jit", "shard_map"])
def test_uneven_rows_give_one_devices_loss_and_gradients(kind, mapped):
    expected = job.on_one_device()
    too_many, lost = job.overflowing()
    mesh, (ids, masks, too_many) = sharded(kind, job.IDS, job.MASKS, too_many)
    step = job.step(job.mapped_loss(mesh) if mapped else job.loss)
    with within(mesh):
        parameters = jax.device_put(job.PARAMETERS, NamedSharding(mesh, jax.P()))
        chex.assert_trees_all_close(step(parameters, ids, masks), expected, atol=1e-5)
        assert step(parameters, ids, too_many)[0][1] == lost


@on_eight
@axis_types
@pytest.mark.parametrize("mapped", [False, True], ids=["jit", "shard_map"])
def test_each_device_shares_prefixes_within_its_own_rows(kind, mapped):
    def attend(x, ids, masks, sinks, window):
        layouts = jax.vmap(functools.partial(jaxpack.plan_shared, capacity=96, check=False))(
            ids, masks
        )
        packed = jax.vmap(functools.partial(jaxpack.pack, check=False))(x, layouts)
        options = {"causal": True, "sinks": sinks, "window": window}
        out = jaxpack.segment_attention(packed, packed, packed, layouts.branches, **options)
        return jax.vmap(jaxpack.unpack)(out, layouts)

    def program(attend, x, ids, masks):
        out, pull = jax.vjp(
            lambda x, s: attend(x, ids, masks, s, jnp.array([9, 0])), x, jnp.ones(2)
        )
        return out, pull(jnp.sin(out))

    arrays = normal(0, 8, 3, 40, 2, 4), job.IDS * (np.arange(40) > 9), job.MASKS
    expected = jax.jit(functools.partial(program, attend))(*arrays)
    mesh, arrays = sharded(kind, *arrays)
    if mapped:
        rows = jax.P("rows")
        whole = jax.P()
        attend = jax.shard_map(
            attend, mesh=mesh, in_specs=(rows,) * 3 + (whole,) * 2, out_specs=rows
        )
    with within(mesh):
        got = jax.jit(functools.partial(program, attend))(*arrays)
    chex.assert_trees_all_close(got, expected, atol=1e-4)


@on_eight
@axis_types
@pytest.mark.parametrize("style", ["leading axis", "vmap", "shard_map"])
def test_packing_and_attention_add_no_collective(kind, style):
    def program(x, masks):
        def forward(x):
            layouts = jax.vmap(functools.partial(jaxpack.plan, capacity=96, check=False))(masks)
            packed = jax.vmap(jaxpack.pack)(x, layouts)
            ids = layouts.segment_ids
            attend = (
                jax.vmap(jaxpack.segment_attention)
                if style == "vmap"
                else jaxpack.segment_attention
            )
            out = attend(packed, packed, packed, ids)
            out *= jaxpack.segment_positions(ids)[..., None, None]
            pooled = jaxpack.segment_pool(out, ids, num_segments=3, check=False)
            return jax.vmap(jaxpack.unpack)(out, layouts) + pooled[:, :, None]

        out, pull = jax.vjp(forward, x)
        return out, pull(jnp.sin(out))[0]

    arrays = normal(0, 8, 3, 40, 2, 4) / 40, job.MASKS
    expected = jax.jit(program)(*arrays)
    mesh, arrays = sharded(kind, *arrays)
    if style == "shard_map":
        program = jax.shard_map(program, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    with within(mesh):
        compiled = jax.jit(program).lower(*arrays).compile()
        assert not COLLECTIVE.search(compiled.as_text())
        assert COLLECTIVE.search(jax.jit(jnp.sum).lower(arrays[0]).compile().as_text())
        chex.assert_trees_all_close(compiled(*arrays), expected, atol=1e-4)


@on_eight
@axis_types
def test_rows_and_heads_on_two_mesh_axes(kind):
    def gradient(q, k, ids):
        out, pull = jax.vjp(lambda q, k: jaxpack.segment_attention(q, k, k, ids), q, k)
        return pull(out)

    arrays = (
        normal(0, 4, 70, 4, 3),
        normal(1, 4, 70, 2, 3),
        np.sort(job.IDS.reshape(4, -1)[:, :70] % 3),
    )
    mesh = jax.make_mesh((4, 2), ("rows", "heads"), axis_types=(kind, kind))
    specs = jax.P("rows", None, "heads"), jax.P("rows", None, "heads"), jax.P("rows")
    placed = jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in specs))
    expected = gradient(*arrays)
    with within(mesh):
        compiled = jax.jit(gradient).lower(*placed).compile()
        assert not COLLECTIVE.search(compiled.as_text())
        chex.assert_trees_all_close(compiled(*placed), expected, atol=1e-4)


@on_eight
def test_a_concrete_sharded_mask_is_checked_on_the_host():
    _, (mask,) = sharded(AxisType.Auto, job.MASKS[:, 0])
    assert jaxpack.plan(mask).seqlens.tolist() == job.LENGTHS[:, 0].tolist()
    with pytest.raises(ValueError, match="capacity is 8"):
        jaxpack.plan(mask, capacity=8)


@on_eight
@axis_types
@pytest.mark.parametrize("mapped", [False, True], ids=["jit", "shard_map"])
def test_segments_with_gaps_are_found_within_each_devices_rows(kind, mapped):
    def program(x, ids):
        def by_row(x):
            labels = jaxpack.next_token_labels(x, ids)
            largest = jaxpack.segment_pool(x, ids, num_segments=3, mode="max", check=False)
            mean = functools.partial(jaxpack.mean_loss, weights=None, by="sequence")
            owners = {"segment_ids": ids, "embedding_segment_ids": ids[:, :3], "check": False}
            text = x[..., None]
            merged = jaxpack.merge_multimodal_embeddings(ids, text, 2 * text[:, :3], 1, **owners)
            return labels, largest, merged, jax.vmap(mean)(x, ids)

        out, pull = jax.vjp(by_row, x)
        return jaxpack.segment_positions(ids), out, pull(out)

    arrays = normal(0, 8, 12), np.random.default_rng(0).integers(-1, 4, (8, 12), np.int32)
    expected = jax.jit(program)(*arrays)
    mesh, arrays = sharded(kind, *arrays)
    if mapped:
        program = jax.shard_map(program, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    with within(mesh):
        compiled = jax.jit(program).lower(*arrays).compile()
        chex.assert_trees_all_close(compiled(*arrays), expected, atol=1e-5)
    assert not COLLECTIVE.search(compiled.as_text())


@on_eight
@axis_types
def test_values_on_shared_tokens_are_checked(kind):
    layout = jaxpack.plan_shared(np.ones((8, 2), int), np.ones((8, 2)))
    mesh, (x,) = sharded(AxisType.Auto, normal(0, 8, 2))
    with pytest.raises(ValueError, match="differs between rows"):
        jaxpack.pack(x, layout)
    stack = jax.tree.map(lambda leaf: np.stack([leaf] * 8), layout)
    mesh, arrays = sharded(kind, normal(0, 8, 8, 2), stack)
    with within(mesh), pytest.raises(jax.errors.JaxRuntimeError, match="differs between rows"):
        jax.jit(jax.vmap(jaxpack.pack))(*arrays).block_until_ready()


@on_eight
@pytest.mark.parametrize(
    ("other", "spec"),
    [(AxisType.Explicit, jax.P()), (AxisType.Auto, jax.P()), (AxisType.Auto, jax.P("other"))],
    ids=str,
)
def test_arrays_that_no_explicit_axis_of_the_current_mesh_splits(other, spec):
    def program(x, ids):
        out = jaxpack.segment_attention(x, x, x, ids, causal=True)
        return jaxpack.token_log_probs(out[:, :, 0], normal(1, 4, 3), ids, check=False).sum()

    step = jax.jit(jax.value_and_grad(program))
    arrays = normal(0, 2, 6, 1, 4), np.int32([[1, 1, 2, 2, 2, 0], [1, 2, 2, 2, 2, 2]])
    expected = step(*arrays)
    mesh = jax.make_mesh((4, 2), ("unused", "other"), (AxisType.Explicit, other))
    with jax.set_mesh(mesh):
        got = step(*jax.device_put(arrays, NamedSharding(mesh, spec)))
    chex.assert_trees_all_close(jax.device_get(got), jax.device_get(expected), atol=1e-5)
