"""Models from their own packages, unchanged. `make test-models` installs those."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxpack
from benchmarks import zoo
from tests.jaxpack.transform import harness as h

SIZE = zoo.Size(layers=2, width=32, heads=4, vocabulary=h.VOCABULARY, length=h.LENGTH)
KEY = jax.random.key(0)


def keras_models():
    pytest.importorskip("keras").utils.set_random_seed(0)
    return pytest.importorskip("keras_hub").models


def keras_bert():
    backbone = keras_models().BertBackbone(h.VOCABULARY, 2, 4, 32, 64, max_sequence_length=16)

    def inputs(ids, mask):
        return zoo.text_inputs(ids, mask) | {"segment_ids": ids % 2}

    return zoo.of_keras(backbone, inputs, lambda out: out["sequence_output"])


def keras_mixtral():
    backbone = keras_models().MixtralBackbone(h.VOCABULARY, 2, 4, 32, 64, 2, 4, sliding_window=5)
    return zoo.of_keras(backbone, zoo.text_inputs)


def keras_t5(source_length):
    backbone = keras_models().T5Backbone(h.VOCABULARY, 2, 4, 32, 64)

    def inputs(ids, mask):
        source = (ids[:, :source_length] + 1) % h.VOCABULARY
        return {
            "encoder_token_ids": source,
            "encoder_padding_mask": mask if source_length == h.LENGTH else source >= 0,
            "decoder_token_ids": ids,
            "decoder_padding_mask": mask,
        }

    return zoo.of_keras(backbone, inputs, lambda out: out["decoder_sequence_output"])


def keras_paligemma():
    vision = {"vit_patch_size": 4, "vit_num_heads": 2, "vit_hidden_dim": 8, "vit_num_layers": 1}
    backbone = keras_models().PaliGemmaBackbone(
        h.VOCABULARY, 8, 2, 4, 1, 32, 64, 8, vit_intermediate_dim=16, **vision
    )
    images = jax.random.uniform(KEY, (h.ROWS, 8, 8, 3))

    def inputs(ids, mask):
        return zoo.text_inputs(ids, mask) | {
            "images": images,
            "response_mask": (mask.cumsum(1) > 2) * mask,
        }

    return zoo.of_keras(backbone, inputs, lambda out: out[:, 4:])


def equinox_decoder():
    eqx = pytest.importorskip("equinox")
    keys = jax.random.split(KEY, 4)
    model = (
        eqx.nn.Embedding(h.VOCABULARY, 32, key=keys[0]),
        eqx.nn.RotaryPositionalEmbedding(8),
        eqx.nn.MultiheadAttention(4, 32, dropout_p=0.2, key=keys[1]),
        eqx.nn.RMSNorm(32),
        eqx.nn.MLP(32, h.VOCABULARY, 64, 2, key=keys[2]),
    )
    params, static = eqx.partition(model, eqx.is_array)

    def one_row(params, ids, mask, key):
        embed, rotary, attention, norm, head = eqx.combine(params, static)
        x = jax.vmap(embed)(ids)
        rotate = jax.vmap(rotary, 1, 1)
        seen = jnp.tri(len(ids), dtype=bool) & (mask != 0)[None]
        x += attention(
            x, x, x, seen, key=key, process_heads=lambda q, k, v: (rotate(q), rotate(k), v)
        )
        return jax.vmap(head)(jax.vmap(norm)(x))

    return zoo.Model(params, lambda *given: jax.vmap(one_row, (None, 0, 0, 0))(*given, keys))


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, mask):
        attention = linen.MultiHeadAttention(4, dropout_rate=0.2, deterministic=False)
        x += attention(linen.LayerNorm()(x), mask=mask)
        return x + linen.Dropout(0.2, deterministic=False)(linen.relu(linen.Dense(32)(x))), None


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, ids, mask):
        embed = linen.Embed(h.VOCABULARY, 32)
        x = linen.Conv(32, (3,))(linen.Dense(32)(embed(ids)) * mask[..., None])
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True, "dropout": True}}
        blocks = linen.scan(linen.remat(LinenBlock), in_axes=linen.broadcast, length=2, **options)
        return embed.attend(blocks()(x, linen.make_attention_mask(mask, mask))[0])


def linen_encoder():
    model = LinenModel()
    params = jax.jit(model.init)(KEY, *h.batch_of().values())
    return zoo.Model(params, functools.partial(model.apply, rngs={"dropout": KEY}))


def nnx_recurrent():
    rngs = nnx.Rngs(0)
    cell = nnx.GRUCell(32, 32, rngs=rngs)
    layers = [nnx.Embed(h.VOCABULARY, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)]
    layers += [nnx.RNN(cell, rngs=False), nnx.Linear(32, h.VOCABULARY, rngs=rngs)]
    structure, params = nnx.split(nnx.List(layers))

    def logits(params, ids, mask):
        embed, first, rnn, head = nnx.merge(structure, params)
        start = jnp.zeros((len(ids), 32))
        return head(rnn(first(embed(ids)), initial_carry=start, seq_lengths=mask.sum(1)))

    return zoo.Model(params, logits)


def haiku_decoder():
    hk = pytest.importorskip("haiku")

    @hk.transform
    def model(ids, mask):
        x = hk.Embed(h.VOCABULARY, 32)(ids)
        attention = hk.MultiHeadAttention(4, 8, w_init=hk.initializers.VarianceScaling())
        normed = hk.LayerNorm(-1, True, True)(x)
        x += hk.dropout(
            hk.next_rng_key(), 0.2, attention(normed, normed, normed, h.causal({"mask": mask}))
        )
        return hk.nets.MLP([64, h.VOCABULARY])(x)

    params = jax.jit(model.init)(KEY, *h.batch_of().values())
    return zoo.Model(params, lambda params, *batch: model.apply(params, KEY, *batch))


def penzai_llama():
    pz = pytest.importorskip("penzai.pz")
    common = pytest.importorskip("penzai.models.transformer.variants.llamalike_common")
    config = common.LlamalikeTransformerConfig(
        num_kv_heads=2,
        query_head_multiplier=2,
        embedding_dim=32,
        projection_dim=8,
        mlp_hidden_dim=64,
        num_decoder_blocks=2,
        vocab_size=h.VOCABULARY,
        mlp_variant="swiglu",
        tie_embedder_and_logits=True,
    )
    model, params = pz.unbind_params(common.build_llamalike_transformer(config, KEY), freeze=True)

    def logits(params, ids, mask):
        named = pz.bind_variables(model, params)(pz.nx.wrap(ids, "batch", "seq"))
        return named.unwrap("batch", "seq", "vocabulary")

    return zoo.Model(params, logits)


def from_package(name, build, *options):
    def built():
        pytest.importorskip(name)
        return build(SIZE, *options)

    return built


RIGHT = ("right", "empty")
# Each has the paddings that it is right for, and the operations that stay on the grid.
MODELS = {
    "tunix Llama 3": (from_package("tunix", zoo.tunix_llama), h.MASKS, set()),
    "tunix Llama 3, scanned": (from_package("tunix", zoo.tunix_llama, True), h.MASKS, set()),
    "tunix Qwen 3 with experts": (
        from_package("tunix", zoo.tunix_qwen_with_experts),
        h.MASKS,
        set(),
    ),
    "tunix Gemma 3": (from_package("tunix", zoo.tunix_gemma), h.MASKS, set()),
    "keras-hub GPT-2": (from_package("keras_hub", zoo.keras_gpt2), h.MASKS, set()),
    "keras-hub BERT": (keras_bert, h.MASKS, set()),
    "keras-hub Mixtral": (keras_mixtral, h.MASKS, set()),
    "keras-hub T5": (lambda: keras_t5(h.LENGTH), h.MASKS, set()),
    "keras-hub T5, a shorter source": (lambda: keras_t5(3), RIGHT, {"dot_general"}),
    "keras-hub PaliGemma": (keras_paligemma, h.MASKS, set()),
    "Equinox": (equinox_decoder, h.MASKS, set()),
    "Linen": (linen_encoder, h.MASKS, {"conv_general_dilated"}),
    "Haiku": (haiku_decoder, h.MASKS, set()),
    "Penzai Llama": (penzai_llama, RIGHT, set()),
    "NNX GRU": (nnx_recurrent, RIGHT, {"scan"}),
}


@pytest.fixture(autouse=True)
def _as_these_packages_are_run():
    with jax.numpy_rank_promotion("allow"):
        yield


def perturbed(params):
    """Some packages start with weights of 0 or 1, which would hide a fault."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: x + np.float32(rng.normal(0, 0.05, x.shape)), params)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gets_its_own_loss_and_gradients(name):
    build, paddings, on_grid = MODELS[name]
    model = build()
    params = perturbed(model.params)
    h.assert_same(model.loss, map(h.batch_of, paddings), params)
    batch = h.batch_of()
    report = jaxpack.explain(model.loss, h.layout_of(batch), argnums=1)(params, batch)
    assert {each.operation for each in report.unpacked} == on_grid, report


SEQUENCES = [np.random.default_rng(n).integers(1, h.VOCABULARY, n) for n in (10, 3, 3, 3, 10, 3)]


def full_batches():
    return jaxpack.data.PackedBatches(SEQUENCES, buckets=16, pad_to=h.LENGTH, max_segments=4)


def summed_loss_alone(model):
    loss = jax.jit(lambda ids: -model.log_probs(model.params, {"ids": ids, "mask": ids > 0}).sum())
    return sum(loss(ids[None]) for ids in SEQUENCES)


def test_keras_trains_on_full_batches_as_on_each_example_alone():
    backbone = MODELS["keras-hub GPT-2"][0]()
    keras = pytest.importorskip("keras")
    model = keras_models().GPT2CausalLM(backbone.module, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum")
    model.compile(keras.optimizers.SGD(0.0), loss, weighted_metrics=None)
    expected = summed_loss_alone(backbone)
    batches = full_batches()

    def for_keras(batch):
        ids, mask = batch["input_ids"], batch["attention_mask"]
        return zoo.text_inputs(ids[:, :-1], mask[:, :-1]), ids[:, 1:], mask[:, 1:]

    steps = pytest.importorskip("grain").MapDataset.source(batches).map(for_keras)
    (mean,) = model.fit(steps, shuffle=False, verbose=0).history["loss"]
    np.testing.assert_allclose(mean * len(batches), expected, rtol=1e-4)


def test_tunix_scores_full_batches_as_each_example_alone():
    model = MODELS["tunix Llama 3"][0]()

    @jax.jit
    def summed(batch, layout):
        mean = jaxpack.packed(model.loss, layout, argnums=1)(model.params, batch)
        return jnp.stack([mean, model.loss(model.params, batch)]) * batch["mask"][:, 1:].sum()

    grids = [{"ids": x["input_ids"], "mask": x["attention_mask"]} for x in full_batches()]
    got = sum(summed(x, jaxpack.plan(x["mask"], capacity=16)) for x in grids)
    np.testing.assert_allclose(got, [summed_loss_alone(model)] * 2, rtol=1e-4)
