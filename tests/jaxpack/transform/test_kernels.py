"""Models that call a fused attention kernel. It stays their own call, and all else is packed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

import jaxpack
from tests.jaxpack.jax.attention import cudnn_stand_in
from tests.jaxpack.transform import harness as h
from tests.jaxpack.transform import test_sharing


def layer_of(kernel):
    return lambda w, b, x: x + kernel(*h.heads_of(w, x), b["mask"]).reshape(x.shape) @ w["o"]


def ours(q, k, v, mask, causal=True, **options):
    return jaxpack.segment_attention(q, k, v, mask, causal=causal, **options)


def plain(q, k, v, mask, bias=None, causal=True):
    seen = None if mask is None else mask[:, None, None] != 0
    return jax.nn.dot_product_attention(q, k, v, bias, seen, is_causal=causal)


declared = jaxpack.attention_kernel(plain)


def heads_first(q, k, v, mask):
    def attend(*qkv):
        return plain(*(x.swapaxes(1, 2) for x in qkv), mask).swapaxes(1, 2)

    kernel = jaxpack.attention_kernel(attend, token_axis=2)
    return kernel(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)


def row_by_row(q, k, v, mask):
    def attend(*given):
        return plain(*(x[None] for x in given))[0]

    return jax.vmap(jaxpack.attention_kernel(attend, token_axis=0))(q, k, v, mask)


def normalising(q, k, v, mask):
    def attend(q, k, v):
        return plain(*(x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k)), v, mask)

    return jaxpack.attention_kernel(attend)(q, k, v)


def scanned(layer):
    def layers(w, batch, x):
        return lax.scan(jax.checkpoint(lambda x, _: (layer(w, batch, x), None)), x, length=2)[0]

    return layers


LAYERS = {
    "ours": layer_of(ours),
    "ours, with dropout": layer_of(lambda *x: ours(*x, dropout=0.5, dropout_key=jax.random.key(0))),
    "ours, with sinks": layer_of(lambda *x: ours(*x, sinks=jnp.ones(2), causal=False)),
    "declared": layer_of(declared),
    "declared, heads first": layer_of(heads_first),
    "declared, with norms": layer_of(normalising),
    "declared, under vmap": layer_of(row_by_row),
    "declared, under scan and remat": scanned(layer_of(declared)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_around_a_kernel_are_packed(name):
    h.assert_same(h.around(LAYERS[name]), map(h.batch_of, h.MASKS))
    assert h.left_padded(h.around(LAYERS[name])) == {"attention_kernel"}


def splash(q, k, v, mask):
    from jax.experimental.pallas.ops.tpu import splash_attention as package

    rule = package.MultiHeadMask([package.CausalMask((128, 128))])
    kernel = package.make_splash_mha_single_device(rule, interpret=mask.size < 1000)
    qkv = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.vmap(kernel)(*qkv, package.SegmentIds(mask, mask)).swapaxes(1, 2)


def flash_for_gpus(q, k, v, mask):
    package = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention")
    return package.mha(q, k, v, mask, causal=True, interpret=mask.size < 1000)


def flash_for_tpus(q, k, v, mask):
    from jax.experimental.pallas.ops.tpu import flash_attention as package

    qkv = (x.swapaxes(1, 2) for x in (q, k, v))
    return package.flash_attention(*qkv, None, package.SegmentIds(mask, mask)).swapaxes(1, 2)


def cudnn(q, k, v, mask):
    qkv = (x.astype(jnp.float16) for x in (q, k, v))
    seen = jnp.broadcast_to(mask[:, None, None] != 0, (len(mask), 1, 128, 128))
    return jax.nn.dot_product_attention(*qkv, mask=seen, is_causal=True, implementation="cudnn")


def wide_model(kernel, rows):
    def layer(w, batch, x):
        return x + kernel(*h.heads_of(w, x, 1), batch["mask"]).reshape(x.shape)

    mask = np.int32(np.arange(128) < np.resize([[50], [9]], (rows, 1)))
    batch = {"ids": np.arange(mask.size).reshape(mask.shape) % h.VOCABULARY, "mask": mask}
    w = jax.tree.map(lambda x: x / 8, h.weights_of(128))
    return h.around(layer), w, batch


@pytest.mark.heavy
@pytest.mark.parametrize("kernel", [splash, flash_for_gpus, cudnn])
def test_a_well_known_kernel_gives_its_own_numbers(kernel):
    loss, w, batch = wide_model(kernel, 2)
    with cudnn_stand_in.found(), jax.numpy_rank_promotion("allow"):
        h.assert_same(loss, [batch], w, lambda b: jaxpack.plan(b["mask"], capacity=64), 1e-3)


@pytest.mark.parametrize("kernel", [splash, flash_for_gpus, flash_for_tpus, cudnn])
def test_explain_counts_a_kernel_that_cannot_run_here(kernel):
    loss, w, batch = wide_model(kernel, 8)
    with cudnn_stand_in.found(), jax.numpy_rank_promotion("allow"):
        report = jaxpack.explain(loss, jaxpack.plan(batch["mask"]), argnums=1)(w, batch)
    assert {x.operation for x in report.unpacked} == {"attention_kernel"}
    calls = sorted(x.flops / (4 * 8 * 128**3) for x in report.unpacked)
    assert calls == [1, 2 if kernel is cudnn else 1]
    assert abs(report.gap.other) < 0.1 * sum(report.gap)
    assert not report.promises


def calls_of(jaxpr, name):
    own = sum(x.primitive.name == name for x in jaxpr.eqns)
    ordinary = (x for x in jaxpr.eqns if x.primitive.name != "cond")
    return own + sum(calls_of(each, name) for x in ordinary for each in jaxprs_in_params(x.params))


def test_layers_with_one_mask_share_one_probe():
    def layers(w, batch, x):
        for _ in range(3):
            x = jax.checkpoint(layer_of(ours))(w, batch, x)
        return x

    def closed_over(w, batch, x):
        for _ in range(3):
            x = jax.checkpoint(lambda x: layer_of(ours)(w, batch, x))(x)
        return x

    batch = h.batch_of()
    for each in (layers, closed_over):
        packed = jaxpack.packed(h.around(each), h.layout_of(batch), argnums=1)
        traced = jax.make_jaxpr(packed)(h.weights_of(), batch)
        assert calls_of(traced.jaxpr, "segment_attention") == 3 + 1


FADED = np.float32(np.arange(h.LENGTH) < 2)[None, None, None] * 120 - 120
SEE_PADDING = {
    "a bias that it makes itself": lambda q, k, v, mask: jaxpack.attention_kernel(
        lambda *qkv: plain(*qkv, None, jnp.arange(h.LENGTH)[None, None, None] * -120.0, False)
    )(30 * q, 30 * k, v),
    "no mask": lambda q, k, v, mask: declared(q, k, v, None, causal=False),
    "a bias that large scores outweigh": lambda q, k, v, mask: declared(
        30 * q, 30 * k, v, None, jnp.asarray(FADED) * (1 - mask[:, None, None]), causal=False
    ),
}


@pytest.mark.parametrize("name", SEE_PADDING)
def test_a_kernel_that_sees_padding_is_refused(name):
    batch = h.batch_of()
    packed = jaxpack.packed(h.around(layer_of(SEE_PADDING[name])), h.layout_of(batch), argnums=1)
    with pytest.raises(h.ERRORS, match=rf"attention_kernel at {__file__}.* reads it"):
        packed(h.weights_of(), batch)


@pytest.mark.heavy
def test_a_token_that_only_the_layout_holds_may_see_padding():
    def two(w, batch, x):
        return layer_of(ours)(w, batch, layer_of(ours)(w, batch, x))

    def plan(batch):
        return jaxpack.plan(batch["mask"] | (np.arange(h.LENGTH) == 8), capacity=h.CAPACITY)

    def in_own_segment(w, batch, x):
        return two(w, batch | {"mask": batch["mask"] + 1}, x)

    h.assert_same(h.around(in_own_segment), [h.batch_of()], plan=plan)


@pytest.mark.heavy
def test_the_zeros_that_a_kernel_gives_on_padding_need_no_mask():
    def loss(w, batch):
        return jnp.cos(ours(*h.heads_of(w, h.embedded(w, batch)), batch["mask"])).sum()

    h.assert_same(loss, [h.batch_of("holes")])


@pytest.mark.parametrize("name", ["ours", "declared, under scan and remat"])
def test_shared_prompts_run_once_around_a_kernel(name):
    loss = test_sharing.policy_loss(LAYERS[name])
    h.assert_same(loss, map(test_sharing.batch_of, test_sharing.ROLLOUTS), plan=test_sharing.plan)
    assert h.left_padded(loss, test_sharing.batch_of(), test_sharing.plan) == {"attention_kernel"}


def by_row(q, k, v, mask):
    bias = jnp.arange(float(h.ROWS))[:, None, None, None] * jnp.arange(h.LENGTH)[None, None, None]
    return declared(q, k, 0 * v, mask, bias / 4)


@pytest.mark.parametrize("kernel", [lambda q, k, v, m: ours(q, k, 0 * v, m, causal=False), by_row])
@pytest.mark.heavy
def test_rows_that_see_a_shared_prompt_differently_are_refused_though_their_values_agree(kernel):
    batch = test_sharing.batch_of()
    loss = test_sharing.policy_loss(layer_of(kernel))
    with pytest.raises(h.ERRORS, match="rows that share a token"):
        jaxpack.packed(loss, test_sharing.plan(batch), argnums=1)(h.weights_of(), batch)


def test_a_declared_kernel_is_only_called_outside_packed_and_is_listed_inside():
    loss = jax.jit(h.around(layer_of(declared)))
    given = h.weights_of(), h.batch_of()
    same = jax.jit(h.around(layer_of(plain)))
    assert str(loss.trace(*given).jaxpr) == str(same.trace(*given).jaxpr)
    (promise,) = h.report_of(loss).promises
    assert promise.startswith(__file__) and promise.endswith("attention_kernel")


def test_a_declaration_with_the_wrong_axis_is_refused():
    wrong = jaxpack.attention_kernel(lambda *x: plain(*x).swapaxes(1, 2))
    with pytest.raises(ValueError, match="token_axis=1 got q"):
        h.report_of(h.around(layer_of(wrong)))


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:jaxpack.packed packs")
def test_a_gradient_inside_gives_the_padded_numbers():
    step = jax.grad(h.around(layer_of(declared)))
    given = h.weights_of(), h.batch_of()
    h.assert_close(jaxpack.packed(step, h.layout_of(given[1]), argnums=1)(*given), step(*given))
