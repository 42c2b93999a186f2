"""`packed` on functions that hold a `shard_map`."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxpack
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform import test_experts, test_kernels, test_sharing
from tests.parallel import meshes

pytestmark = meshes.on_eight


def mesh_of(rows):
    devices = jax.devices()[: 2 * rows]
    return jax.make_mesh((rows, 2), ("rows", "model"), (AxisType.Auto,) * 2, devices=devices)


def split(body, *of_weights, rows=2, check_vma=True):
    """A layer that gives `body` some rows, their mask, and the weights `q` and `k`."""
    specs = P("rows"), P("rows"), *(of_weights or (P(), P()))

    def layer(w, batch, x):
        options = {"in_specs": specs, "out_specs": P("rows"), "check_vma": check_vma}
        on_shards = jax.shard_map(body, mesh=mesh_of(rows), **options)
        return x + on_shards(x, batch["mask"], w["q"], w["k"])

    return layer


def dense(x, mask, up, down):
    return jax.nn.relu(x @ up) @ down


def tensor_parallel(x, mask, up, down):
    return lax.psum(dense(x, mask, up, down), "model")


def gathered_weights(x, mask, up, down):
    return dense(x, mask, lax.all_gather(up, "rows", tiled=True), down)


def scattered_features(x, mask, up, down):
    part = lax.psum_scatter(dense(x, mask, up, down), "model", scatter_dimension=2, tiled=True)
    whole = lax.all_gather(jnp.sin(part), "model", axis=2, tiled=True)
    return whole * lax.pmax(lax.stop_gradient(part).max(-1, keepdims=True), "model")


def scanned(x, mask, up, down):
    step = jax.checkpoint(lambda x, _: (tensor_parallel(x, mask, up, down), None))
    return lax.scan(step, x, length=2)[0]


def normalised(x, mask, up, down):
    x = x @ up
    return x @ down / lax.psum((x * x * mask[..., None]).sum(), "rows")


def with_kernel(x, mask, up, down):
    heads = (x @ up).reshape(*x.shape[:2], 2, -1)
    return test_kernels.ours(heads, heads, heads, mask).reshape(x.shape) @ down


def with_experts(x, mask, up, down):
    return jaxpack.per_token(lambda x: jnp.sort(x @ up) @ down)(x)


def experts_on_shards(w, batch, x):
    options = {"in_specs": (P(), P("rows")), "out_specs": P("rows"), "check_vma": False}
    block = jax.shard_map(test_experts.sorted_experts, mesh=mesh_of(2), **options)
    return jaxpack.per_token(block, argnums=1)(w, x)


BY_FEATURES = P(None, "model"), P("model")
PACKED = {
    "dense": split(dense),
    "one row on each device": split(dense, rows=4, check_vma=False),
    "tensor parallel": split(tensor_parallel, *BY_FEATURES),
    "tensor parallel, unchecked": split(tensor_parallel, *BY_FEATURES, check_vma=False),
    "gathered weights": split(gathered_weights, P("rows"), P()),
    "scattered features": split(scattered_features, *BY_FEATURES, check_vma=False),
    "scan": split(scanned, *BY_FEATURES),
    "a sum over all rows": split(normalised),
    "a kernel": split(with_kernel, check_vma=False),
    "per_token inside": split(with_experts),
    "per_token around": experts_on_shards,
}


@pytest.mark.parametrize("name", PACKED)
def test_the_body_is_packed(name):
    h.assert_same(h.around(PACKED[name]), map(h.batch_of, h.MASKS))
    assert h.left_padded(h.around(PACKED[name])) <= {"attention_kernel"}


@pytest.mark.parametrize("check_vma", [False, True])
def test_layers_that_each_have_a_shard_map_share_one_probe(check_vma):
    layer = split(with_kernel, check_vma=check_vma)
    loss = h.around(lambda w, b, x: test_kernels.scanned(layer)(w, b, layer(w, b, x)))
    given = h.weights_of(), h.batch_of()
    traced = jax.make_jaxpr(jaxpack.packed(loss, h.layout_of(given[1]), argnums=1))(*given)
    assert test_kernels.calls_of(traced.jaxpr, "segment_attention") == 2 + 1
    h.assert_same(loss, [h.batch_of("holes")])


def by_device(x, mask, up, down):
    return dense(x, mask, up * lax.axis_index("rows"), down)


def by_own_rows(x, mask, up, down):
    return dense(x, mask, up, down) * mask.sum()


def from_other_rows(x, mask, up, down):
    return lax.psum(x @ up * mask[..., None], "rows") @ down


def by_branch(x, mask, up, down):
    x = x @ up
    # Inside a branch, this cast's gradient would wait for devices that take the other.
    down = lax.pcast(down, "rows", to="varying")
    return lax.cond(mask.sum() > 6, lambda: jnp.tanh(x @ down), lambda: x * 2)


def declared_by_device(x, mask, up, down):
    return jaxpack.per_token(lambda x: x @ up * lax.axis_index("rows"))(x)


def with_attention(x, mask, up, down):
    return h.causal_attention({"q": up, "k": down, "v": up, "o": down}, {"mask": mask}, x)


@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
@pytest.mark.parametrize(
    "body", [by_device, by_own_rows, from_other_rows, by_branch, declared_by_device, with_attention]
)
@pytest.mark.parametrize("rows", [2, 4])
def test_a_token_never_gets_the_values_of_another_device(body, rows):
    h.assert_same(h.around(split(body, rows=rows)), [h.batch_of(), h.batch_of("holes")])


def test_padding_that_another_device_reads_is_refused():
    loss = h.around(split(lambda x, mask, up, down: x + lax.psum(x @ up, "rows")))
    with pytest.raises(h.ERRORS, match="depends on its padding"):
        jaxpack.packed(loss, h.layout_of(h.batch_of()), argnums=1)(h.weights_of(), h.batch_of())


@pytest.mark.parametrize("name", ["tensor parallel", "a kernel", "one row on each device"])
def test_shared_prompts_on_a_mesh(name):
    loss = test_sharing.policy_loss(PACKED[name])
    batches = map(test_sharing.batch_of, test_sharing.ROLLOUTS)
    with jax.set_mesh(mesh_of(4 if "one row" in name else 2)):
        h.assert_same(loss, batches, plan=test_sharing.plan)


@pytest.mark.parametrize("name", ["a kernel", "per_token around", "tensor parallel"])
def test_a_mesh_with_explicit_axes(name):
    explicit = jax.make_mesh((2, 2), ("rows", "model"), devices=jax.devices()[:4])

    def loss(w, batch):
        x = jnp.tanh(jax.nn.one_hot(batch["ids"], h.WIDTH) @ w["a"])
        last = jnp.arange(h.ROWS, out_sharding=P("rows")), batch["mask"].sum(1) - 1
        x += x.at[last].get(out_sharding=P("rows"))[:, None]
        if name == "per_token around":
            options = {"in_specs": (P(), P("rows")), "out_specs": P("rows"), "check_vma": False}
            block = jax.shard_map(test_experts.sorted_experts, **options)
            return h.masked_mean(w, batch, jaxpack.per_token(block, argnums=1)(w, x))
        body, specs = (
            (with_kernel, (P(), P())) if name == "a kernel" else (tensor_parallel, BY_FEATURES)
        )
        weights = map(jax.sharding.reshard, (w["q"], w["k"]), specs)
        on_shards = jax.shard_map(
            body, in_specs=(P("rows"), P("rows"), *specs), out_specs=P("rows")
        )
        return h.masked_mean(w, batch, on_shards(x, batch["mask"], *weights))

    with jax.set_mesh(explicit):
        batch = jax.device_put(h.batch_of(), P("rows"))
        h.assert_same(loss, [batch], plan=lambda _: h.layout_of(h.batch_of()))
        assert h.left_padded(loss, batch, lambda _: h.layout_of(h.batch_of())) <= {
            "attention_kernel"
        }
