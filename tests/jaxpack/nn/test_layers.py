import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxpack
from jaxpack.nn import MultimodalEmbed, SegmentMask, attention, enable_packing
from tests import reference
from tests.backends import ints, normal

IDS = ints([[1, 1, 1, 2, 2, 0]])
X = normal(0, 1, 6, 8)


def layer(**options):
    return nnx.MultiHeadAttention(4, 8, **{"decode": False} | options, rngs=nnx.Rngs(0))


def test_nnx_keeps_its_parameters_and_its_dense_results():
    options = {"num_kv_heads": 2, "normalize_qk": True, "dropout_rate": 0.5, "deterministic": True}
    stock = layer(**options)
    packed = enable_packing(layer(**options))
    dense = jaxpack.segment_mask(IDS, window=(1, 1))
    expected = stock(X, mask=dense, is_causal=True)
    chex.assert_trees_all_equal(packed(X, mask=dense, is_causal=True), expected)
    got = nnx.jit(lambda m, mask: m(X, mask=mask, is_causal=True))(
        packed, SegmentMask(IDS, window=(1, 1))
    )
    np.testing.assert_allclose(got[:, :5], expected[:, :5], atol=1e-5)


def test_linen_runs_packed_with_stock_parameters():
    stock = linen.MultiHeadAttention(2)
    packed = linen.MultiHeadAttention(2, attention_fn=attention)
    parameters = stock.init(jax.random.key(0), X)
    dense = jaxpack.segment_mask(IDS, causal=True)

    def run(module, mask):
        return jax.value_and_grad(lambda p: jnp.sin(module.apply(p, X, mask=mask)[:, :5]).sum())(
            parameters
        )

    chex.assert_trees_all_equal(run(packed, dense), run(stock, dense))
    chex.assert_trees_all_close(
        run(packed, SegmentMask(IDS, causal=True)), run(stock, dense), atol=1e-5
    )


def decode(mask):
    decoder = enable_packing(layer(decode=True))
    decoder.init_cache((1, 6, 8))
    return decoder(X[:, :1], mask=mask)


def test_decoding_still_works_without_a_segment_mask():
    np.testing.assert_allclose(decode(None), layer()(X[:, :1]), atol=1e-5)


def linen_call(mask, **options):
    module = linen.MultiHeadAttention(2, attention_fn=attention, **options)
    variables = module.init(jax.random.key(0), X, mask=mask)
    return module.apply(variables, X[:, :1], mask=mask, mutable=True)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda m: enable_packing(layer())(X, mask=m, sow_weights=True), "sow_weights"),
        (lambda m: enable_packing(layer())(X, X[:, :3], mask=m), "k has shape"),
        (lambda m: attention(*[X[..., None]] * 3, bias=X, mask=m), "a bias"),
        (decode, "cannot be decoded"),
        (lambda m: layer()(X, mask=m), "enable_packing"),
        (lambda m: linen.MultiHeadAttention(2).init(jax.random.key(0), X, mask=m), "SegmentMask"),
        (lambda m: linen_call(m, decode=True), "cannot be decoded"),
        (lambda m: linen_call(m, qk_attn_weights_einsum_cls=lambda: jnp.einsum), "custom einsum"),
        (lambda m: enable_packing(layer(attention_fn=print)), "its own attention_fn"),
        (lambda m: enable_packing(nnx.Linear(1, 1, rngs=nnx.Rngs(0))), "holds no"),
    ],
)
def test_what_the_packed_path_cannot_honour_is_refused(call, match):
    with pytest.raises((TypeError, ValueError), match=match):
        call(SegmentMask(IDS))


class OwnConv(nnx.Conv):
    pass


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(nnx.Conv, 8, 8, 4, padding="CAUSAL"),
        functools.partial(nnx.Conv, 8, 8, 1, strides=2),
        functools.partial(OwnConv, 8, 8, 3),
        functools.partial(nnx.ConvTranspose, 8, 8, 3),
        functools.partial(nnx.BatchNorm, 8),
        functools.partial(nnx.GroupNorm, 8, 2),
        functools.partial(nnx.InstanceNorm, 8),
        functools.partial(nnx.LayerNorm, 8, reduction_axes=(-2, -1)),
        functools.partial(nnx.LinearGeneral, 6, 6, axis=1),
        lambda rngs: nnx.RNN(nnx.GRUCell(8, 8, rngs=rngs)),
        lambda rngs: nnx.WeightNorm(nnx.Conv(8, 8, 3, rngs=rngs), rngs=rngs),
        lambda rngs: nnx.bridge.ToNNX(linen.Conv(8, 3), rngs),
        lambda rngs: functools.partial(nnx.avg_pool, window_shape=(2,), padding="SAME"),
    ],
)
def test_a_layer_that_may_mix_sequences_is_refused_before_anything_changes(make):
    model = nnx.Sequential(layer(), nnx.Sequential(make(rngs=nnx.Rngs(0))))
    with pytest.raises(ValueError, match=r"model\.layers\.1\.layers.* may mix"):
        enable_packing(model)
    assert model.layers[0].attention_fn is nnx.dot_product_attention


@pytest.mark.heavy
def test_the_layers_that_are_accepted_keep_tokens_apart():
    rngs = nnx.Rngs(0)
    others = nnx.Sequential(
        nnx.Conv(8, 8, 1, rngs=rngs),
        nnx.LayerNorm(8, rngs=rngs),
        nnx.RMSNorm(8, rngs=rngs),
        nnx.GroupNorm(8, 2, reduction_axes=-1, rngs=rngs),
        nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs),
        nnx.WeightNorm(nnx.Linear(8, 8, rngs=rngs), rngs=rngs),
        nnx.Einsum("btd,de->bte", (8, 8), rngs=rngs),
        nnx.Dropout(0.5, deterministic=True),
        nnx.PReLU(),
        nnx.gelu,
    )
    enable_packing(nnx.Dict(attention=layer(normalize_qk=True), others=others))
    with jax.numpy_rank_promotion("allow"):
        np.testing.assert_allclose(others(X)[:, 3:5], others(X[:, 3:5]), atol=1e-5)


def test_embedding_two_modalities():
    embed = MultimodalEmbed(5, 1, placeholder_token_id=(-200, 4), rngs=nnx.Rngs(0))
    got = embed(ints([4, 2, -200]), {4: [[7.0]], -200: [[8.0]]})
    assert got.ravel().tolist() == [7, embed.embedding[2, 0], 8]
    for embeddings, match in [
        ((), "to 2 placeholders"),
        ({4: [[7.0]]}, "to 1 placeh"),
        ({3: []}, "keys"),
    ]:
        with pytest.raises(ValueError, match=match):
            embed(ints([4, 2, -200]), embeddings)


def in_linen(queries, keys, mask):
    module = linen.MultiHeadAttention(2, attention_fn=attention)
    return module.apply(module.init(jax.random.key(0), X), queries, keys, mask=mask)


def in_nnx(queries, keys, mask):
    return enable_packing(layer())(queries, keys, mask=mask)


@pytest.mark.parametrize("call", [in_nnx, in_linen])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_keys_from_another_buffer_are_refused_but_equal_ones_are_not(call, transform):
    run = transform(call)
    mask = SegmentMask(IDS)
    np.testing.assert_allclose(run(X, X.copy(), mask), call(X, None, mask), atol=1e-6)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="keys from another array"):
        run(X, X[:, ::-1], mask).block_until_ready()


@pytest.mark.heavy
def test_keys_are_compared_under_vmap_remat_and_grad():
    def loss(queries, keys):
        return jax.vmap(jax.remat(in_nnx), (0, 0, None))(queries, keys, SegmentMask(IDS[0])).sum()

    expected = jax.grad(lambda x: in_nnx(x, None, SegmentMask(IDS)).sum())(X)
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: loss(x, x)))(X), expected, atol=1e-5)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="keys from another array"):
        jax.jit(jax.grad(loss))(X, X[:, ::-1]).block_until_ready()


def test_an_exported_layer_cannot_compare_two_arrays_and_refuses_them():
    with pytest.raises(ValueError, match="pass only the first"):
        jax.export.export(jax.jit(lambda q, k: in_nnx(q, k, SegmentMask(IDS))))(X, X)
    exported = jax.export.export(jax.jit(lambda x: in_nnx(x, x, SegmentMask(IDS))))(X)
    np.testing.assert_allclose(exported.call(X), in_nnx(X, None, SegmentMask(IDS)), atol=1e-6)


@pytest.mark.parametrize("call", [in_nnx, in_linen])
def test_cross_attention_under_the_mask_that_the_error_suggests(call):
    keys = normal(1, 1, 6, 8)
    mask = SegmentMask(IDS, key_segment_ids=ints([[1, 2, 2, 2, 2, 0]]))
    got = jax.jit(call)(X, keys, mask)
    np.testing.assert_allclose(got[:, 3:5], call(X[:, 3:5], keys[:, 1:5], None), atol=1e-5)


def test_a_mask_hands_on_every_option_through_jit():
    qkv = [normal(seed, 1, 6, 2, 4) for seed in range(3)]
    options = {"causal": True, "block_ids": ints([[4, 4, 4, 0, 0, 0]]), "soft_cap": 0.5}
    options["sinks"] = np.float32([1, -1])
    expected = reference.segment_attention(*qkv, IDS, window=(0, 0), **options)
    for window in ((0, 0), (jnp.array(0), 0), jnp.zeros(2, int)):
        got = jax.jit(attention)(*qkv, mask=SegmentMask(IDS, window=window, **options))
        np.testing.assert_allclose(got, expected, atol=1e-5)
    assert len(jax.tree.leaves(SegmentMask(IDS, window=(3, 0), soft_cap=1.0))) == 1


def test_a_mask_with_an_array_for_its_window_can_be_mapped():
    mask = SegmentMask(np.stack([IDS, IDS]), window=jnp.array([[0, 0], [9, 9]]))
    got = jax.vmap(lambda m: in_nnx(X, None, m), (jax.tree.map(lambda _: 0, mask),))(mask)
    np.testing.assert_allclose(got[1], in_nnx(X, None, SegmentMask(IDS)), atol=1e-6)


def test_a_layer_on_branches_gives_each_row_alone():
    ids = ints([[1, 2, 3], [1, 2, 4]])
    layout = jaxpack.plan_shared(ids, ids != 0)
    x = X[0][ids]
    got = in_nnx(
        jaxpack.pack(x, layout)[None], None, SegmentMask(layout.branches[None], causal=True)
    )
    np.testing.assert_allclose(
        jaxpack.unpack(got[0], layout), layer()(x, is_causal=True), atol=1e-5
    )


@pytest.mark.parametrize("broadcast", [False, True])
def test_dropout_is_shared_between_heads_if_flax_says_so(broadcast):
    v = jnp.broadcast_to(jnp.eye(40)[:, None], (40, 2, 40))
    options = {
        "dropout_rate": 0.5,
        "dropout_rng": jax.random.key(0),
        "broadcast_dropout": broadcast,
    }
    kept = attention(v, v, v, mask=SegmentMask(np.ones(40, np.int32)), **options) != 0
    assert 0.45 < kept.mean() < 0.55 and (kept[:, 0] == kept[:, 1]).all() == broadcast


def test_a_layer_with_dropout_draws_anew_at_each_call():
    model = enable_packing(layer(dropout_rate=0.5, deterministic=False))
    mask = SegmentMask(IDS)
    assert not np.allclose(model(X, mask=mask), model(X, mask=mask))
