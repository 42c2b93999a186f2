"""`packed` with JAX's transformations and control flow, inside it and around it."""

import functools
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxpack
from jaxpack._core.runtime import compiling
from jaxpack._transform import program
from tests.compilations import compilations
from tests.jaxpack.transform import harness as h

W = h.weights_of()
BATCH = h.batch_of()


def block(w, batch, x):
    return jax.nn.relu(h.causal_attention(w, batch, x) @ w["b"])


def scanned(wrap=lambda f: f, **options):
    def layer(w, batch, x):
        def step(x, kernel):
            x = block(w | {"b": kernel}, batch, x)
            return x, (x, (x * h.on_tokens(batch)).sum())

        x, (every, sums) = lax.scan(wrap(step), x, w["kernel"], **options)
        return x + every[1] * sums.mean()

    return layer


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-0.01, 0.01),))


@jax.custom_vjp
def product(x, kernel):
    return x @ kernel


product.defvjp(
    lambda x, kernel: (product(x, kernel), (x, kernel)),
    lambda saved, g: (2 * g @ saved[1].T, 3 * jnp.einsum("btd,btf->df", saved[0], g)),
)


@jax.custom_jvp
def rounded(x):
    return jnp.round(4 * x) / 4


rounded.defjvps(lambda tangent, out, x: tangent * jnp.cos(x))


def with_its_own_backward(w, batch, x):
    attend = functools.partial(h.causal_attention, batch=batch)
    own = jax.custom_vjp(lambda w, x, mask: attend(w, batch={"mask": mask}, x=x))
    own.defvjp(
        lambda *given: (own(*given), given),
        lambda given, g: (*jax.vjp(lambda w, x: own.fun(w, x, given[2]), *given[:2])[1](g), None),
    )
    return own(w, x, batch["mask"])


SAVE_NAMED = jax.checkpoint_policies.save_only_these_names("kept")
INSIDE = {
    "jit": jax.jit(block),
    "remat": jax.checkpoint(block),
    "remat with a policy": jax.checkpoint(
        lambda w, b, x: block(w, b, checkpoint_name(x @ w["a"], "kept")), policy=SAVE_NAMED
    ),
    "scan": scanned(),
    "scan backwards": scanned(reverse=True, unroll=2),
    "scan under remat": scanned(jax.checkpoint),
    "fori_loop": lambda w, b, x: lax.fori_loop(0, 2, lambda i, x: block(w, b, x) + i, x),
    "cond": lambda w, b, x: lax.cond(
        b["mask"][0, 0] > 0, lambda: block(w, b, x), lambda: x * 0 + 1
    ),
    "cond on a loss": lambda w, b, x: lax.cond(h.masked_mean(w, b, x) > 0, jnp.sin, jnp.cos, x),
    "vmap over weights": lambda w, b, x: jax.vmap(lambda k: block(w | {"q": k}, b, x))(
        w["kernel"]
    ).sum(0),
    "clipped gradient": lambda w, b, x: clipped_gradient(x @ w["q"]),
    "custom product": lambda w, b, x: product(x, w["q"]),
    "custom jvp": lambda w, b, x: rounded(x),
    "relu at zero": lambda w, b, x: jax.nn.relu(x - lax.stop_gradient(x)),
    "custom attention": with_its_own_backward,
}


@pytest.mark.parametrize("name", INSIDE)
def test_inside(name):
    loss = h.around(INSIDE[name])
    h.assert_same(loss, map(h.batch_of, h.MASKS), tolerance=1e-4)
    assert not h.left_padded(loss)


@pytest.mark.parametrize("name", ["jit", "remat", "scan under remat", "cond", "custom product"])
def test_grad_inside(name):
    step = jax.value_and_grad(
        lambda w, b: h.next_token_loss(w, b, INSIDE[name](w, b, h.embedded(w, b)))
    )
    packed = jax.jit(lambda batch, layout: jaxpack.packed(step, layout, argnums=1)(W, batch))
    padded = jax.jit(step)
    for batch in map(h.batch_of, h.MASKS):
        h.assert_close(packed(batch, h.layout_of(batch)), padded(W, batch))


def test_grad_inside_packs_the_backward_pass():
    step = jax.grad(lambda w, b: h.next_token_loss(w, b, h.embedded(w, b)))
    assert not h.left_padded(step)


@pytest.mark.heavy
def test_grad_on_both_sides():
    def penalty(w, batch):
        return sum((x**2).sum() for x in jax.grad(h.language_model)(w, batch).values())

    h.assert_same(penalty, [BATCH])


def test_forward_mode_without_attention():
    loss = h.around(lambda w, b, x: jax.nn.relu(x @ w["q"]))
    got, expected = (
        jax.jvp(lambda w, f=f: f(w, BATCH), (W,), (W,))
        for f in (jaxpack.packed(loss, h.layout_of(BATCH), argnums=1), loss)
    )
    h.assert_close(got, expected)


@pytest.mark.heavy
def test_vmap_over_batches_with_plans_made_inside():
    batches = jax.tree.map(lambda *x: np.stack(x), *map(h.batch_of, h.MASKS))

    def packed(w, batch):
        return jaxpack.packed(h.language_model, h.layout_of(batch), argnums=1)(w, batch)

    got, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(f), (None, 0)))(W, batches)
        for f in (packed, h.language_model)
    )
    h.assert_close(got, expected)


def test_vmap_over_weights():
    stacked = jax.tree.map(lambda x: jnp.stack([x, -x]), W)
    packed = jaxpack.packed(h.language_model, h.layout_of(BATCH), argnums=1)
    got, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(f), (0, None)))(stacked, BATCH)
        for f in (packed, h.language_model)
    )
    h.assert_close(got, expected)


def test_remat_and_scan_around():
    def summed(f):
        def step(total, _):
            return total + jax.checkpoint(f)(W | {"a": total * W["a"]}, BATCH), None

        return jax.jit(jax.grad(lambda start: lax.scan(step, start, length=2)[0]))(1.0)

    packed = jaxpack.packed(h.language_model, h.layout_of(BATCH), argnums=1)
    h.assert_close(summed(packed), summed(h.language_model))


def temporary_bytes(loss, pack=True, rows=8, length=128):
    mask = np.int32(np.arange(length) < np.c_[[length] + [16] * (rows - 1)])
    batch = {"ids": mask, "mask": mask}
    loss = jaxpack.packed(loss, jaxpack.plan(mask), argnums=1) if pack else loss
    compiled = jax.jit(jax.grad(loss)).lower(h.weights_of(64), batch).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.heavy
def test_remat_still_saves_memory():
    def deep(wrap):
        def layer(w, batch, x):
            step = wrap(lambda x, _: (block(w, batch, x), None))
            return lax.scan(step, x, length=12)[0]

        return h.around(layer)

    assert temporary_bytes(deep(jax.checkpoint)) < 0.4 * temporary_bytes(deep(lambda f: f))


def test_no_logits_are_formed_for_padding():
    def loss(w, batch):
        return h.next_token_loss(
            {"head": jnp.tile(w["head"], (1, 300))}, batch, h.embedded(w, batch)
        )

    assert temporary_bytes(loss) < 0.35 * temporary_bytes(loss, pack=False)


def test_sizes_that_are_all_alike():
    rng = np.random.default_rng(0)
    mask = np.int32(np.arange(16) < rng.integers(0, 12, (16, 1)))
    batch = {"ids": rng.integers(0, h.VOCABULARY, (16, 16), np.int32), "mask": mask}
    w = h.weights_of(16, 16)

    def results(w, batch):
        x = h.causal_attention(w, batch, h.embedded(w, batch) + w["positions"][None])
        masked = x * h.on_tokens(batch)
        return x, masked.sum(1), masked.sum(0), w["a"] @ w["b"]

    x, *others = jax.jit(results)(w, batch)
    layout = jaxpack.plan(mask)
    h.assert_close(
        jaxpack.packed(results, layout, argnums=1)(w, batch), (x * mask[..., None], *others)
    )
    assert not jaxpack.explain(results, layout, argnums=1)(w, batch).unpacked


@pytest.mark.parametrize(
    "mask",
    [
        [[1, 1, 1, 0, 0]],
        [[1], [0], [1]],
        [[0, 0, 0], [0, 0, 0]],
        [[0, 1], [1, 0]],
        np.zeros((0, 3)),
    ],
    ids=str,
)
def test_the_smallest_batches(mask):
    mask = np.int32(mask)
    batch = {"ids": np.arange(mask.size, dtype=np.int32).reshape(mask.shape), "mask": mask}

    def loss(w, batch):
        return h.masked_mean(w, batch, h.embedded(w, batch)) + (
            h.language_model(w, batch) if mask.size else 0
        )

    h.assert_same(loss, [batch], plan=lambda batch: jaxpack.plan(batch["mask"]))


def test_it_takes_and_returns_what_the_function_does():
    def fn(name, ids, by_row, scale=1, *, mask):
        x = h.embedded(W, {"ids": ids}) * scale + by_row["offsets"][:, None, None]
        return {name: x, "ids": ids, "size": ids.size, "nothing": None, "count": mask.sum()}

    given = "hidden", BATCH["ids"], {"offsets": np.arange(4.0), "note": "any leaf"}
    got = jaxpack.packed(fn, h.layout_of(BATCH), argnums=(1, -1))(*given, mask=BATCH["mask"])
    expected = fn(*given, mask=BATCH["mask"])
    expected["hidden"] *= h.on_tokens(BATCH)
    chex.assert_trees_all_close(got, expected, atol=1e-6)


def test_calls_outside_jit_compile_once_for_each_bucket_and_see_each_change():
    w = dict(W)

    def loss(batch):
        return h.masked_mean(w, batch, block(w, batch, h.embedded(w, batch)))

    def call(batch):
        return jaxpack.packed(loss, layouts.pop(), argnums=0)(batch)

    layouts = [h.layout_of(h.batch_of(name)) for name in ("holes", "right")]
    call(BATCH)
    w["a"] = 2 * w["a"]
    with compilations() as seen:
        got = call(h.batch_of("holes"))
    assert not seen
    h.assert_close(got, loss(h.batch_of("holes")))


def test_a_call_outside_jit_is_analysed_once(monkeypatch):
    analyses = []
    analyse = program.analyse
    monkeypatch.setattr(program, "analyse", lambda *x: analyses.append(analyse(*x)) or analyses[-1])
    loss = h.around(lambda w, batch, x: x * 0.8125)
    for batch in map(h.batch_of, ("left", "holes")):
        h.assert_close(
            jaxpack.packed(loss, h.layout_of(batch), argnums=1)(W, batch), loss(W, batch)
        )
    (analysis,) = analyses
    for table in (analysis.axes.labels, analysis.placement.nodes, analysis.attention):
        with pytest.raises(TypeError, match="does not support item assignment"):
            table[None] = None


def test_a_python_float_that_keeps_changing_gets_a_warning(monkeypatch):
    def loss(w, batch, scale):
        return jnp.arctan(h.masked_mean(w, batch, h.embedded(w, batch)) * scale)

    monkeypatch.setattr(compiling, "MANY_COMPILATIONS", 3)
    packed = jaxpack.packed(loss, h.layout_of(BATCH), argnums=1)
    with warnings.catch_warnings(action="error"):
        for scale in [*jnp.arange(4.0), 0.5]:
            packed(W, BATCH, scale)
    with pytest.warns(UserWarning, match="Pass numbers that change as arrays"):
        packed(W, BATCH, 1.5)


def test_a_printed_loss_is_printed_once_and_leaves_the_rest_packed():
    seen = []

    def loss(w, batch):
        value = h.language_model(w, batch)
        jax.debug.callback(seen.append, value)
        return value

    value = jaxpack.packed(loss, h.layout_of(BATCH), argnums=1)(W, BATCH)
    jax.effects_barrier()
    assert not h.left_padded(loss)
    assert seen == [value]


def test_a_chain_longer_than_pythons_stack():
    def layer(w, batch, x):
        return functools.reduce(lambda x, _: jnp.sin(x), range(1200), x)

    packed = jaxpack.packed(h.around(layer), h.layout_of(BATCH), argnums=1)
    assert jax.eval_shape(packed, W, BATCH).shape == ()


@pytest.mark.heavy
def test_under_strict_settings():
    def loss(w, batch):
        x = h.causal_attention(w, batch, h.embedded(w, batch))
        return jnp.where(h.on_tokens(batch) != 0, x, 0).sum()

    with jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        h.assert_same(loss, [BATCH])
    with jax.enable_x64():
        h.assert_same(scanned_model, [BATCH], jax.tree.map(jnp.float64, W))


scanned_model = h.around(scanned())


class TestMistakes:
    def test_a_batch_that_is_closed_over(self):
        layout = h.layout_of(BATCH)
        with pytest.raises(ValueError, match="marks no array whose shape begins with"):
            jaxpack.packed(lambda w: h.language_model(w, BATCH), layout, argnums=0)(W)
        with pytest.raises(ValueError, match="reach no operation that can be packed"):
            jaxpack.packed(lambda w, _: h.language_model(w, BATCH), layout, argnums=1)(W, BATCH)
        with pytest.raises(ValueError, match="reach no operation that can be packed"):
            jaxpack.packed(lambda mask: h.language_model(W, BATCH) * mask.sum(), layout, argnums=0)(
                BATCH["mask"]
            )

    def test_argnums(self):
        with pytest.raises(TypeError, match="argnums must be an int or a tuple"):
            jaxpack.packed(h.language_model, h.layout_of(BATCH), argnums="batch")
        with pytest.raises(TypeError, match="names argument 1, but the call has 1 positional"):
            jaxpack.packed(h.language_model, h.layout_of(BATCH), argnums=1)(W, batch=BATCH)

    def test_a_mask_in_place_of_a_layout(self):
        with pytest.raises(TypeError, match=r"Call plan\(mask\)"):
            jaxpack.packed(h.language_model, BATCH["mask"], argnums=1)
