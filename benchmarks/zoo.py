"""Models from their own packages, unchanged, with random weights. `make test-models` has them.

Each comes as its parameters and a function from those, the ids and the mask to the logits.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

os.environ["KERAS_BACKEND"] = "jax"


class Size(NamedTuple):
    layers: int = 2
    width: int = 256
    heads: int = 4
    vocabulary: int = 256
    length: int = 512


class Model(NamedTuple):
    params: Any
    logits: Callable[..., jax.Array]
    module: Any = None

    def log_probs(self, params: Any, batch: dict) -> jax.Array:
        logits = self.logits(params, batch["ids"], batch["mask"])
        return -optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], batch["ids"][:, 1:])

    def loss(self, params: Any, batch: dict) -> jax.Array:
        counts = batch["mask"][:, 1:] * batch["mask"][:, :-1]
        return -(self.log_probs(params, batch) * counts).sum() / counts.sum()


def tunix_config(package: Any, size: Size, **options: Any) -> Any:
    return package.ModelConfig(
        num_layers=size.layers,
        embed_dim=size.width,
        hidden_dim=4 * size.width,
        num_heads=size.heads,
        head_dim=size.width // size.heads,
        num_kv_heads=size.heads // 2,
        **options,
    )


def of_tunix(module: nnx.Module, apply: Callable[..., jax.Array] | None = None) -> Model:
    from tunix.sft.utils import build_positions_from_mask, make_causal_attn_mask

    structure, params = nnx.split(module)

    def logits(params: Any, ids: jax.Array, mask: jax.Array) -> jax.Array:
        model = nnx.merge(structure, params)
        inputs = ids, build_positions_from_mask(mask), None, make_causal_attn_mask(mask != 0)
        return apply(model, *inputs) if apply else model(*inputs)[0]

    return Model(params, logits, structure)


def tunix_llama(size: Size, scanned: bool = False) -> Model:
    from tunix.models.llama3 import model as llama

    config = tunix_config(llama, size, vocab_size=size.vocabulary, rope_theta=10_000, norm_eps=1e-5)
    with nnx.use_eager_sharding(False):
        module = llama.Llama3(config, rngs=nnx.Rngs(0))
    if not scanned:
        return of_tunix(module)
    module.layers = jax.tree.map(lambda *x: jnp.stack(x), *module.layers)

    def apply(model: Any, ids: jax.Array, *inputs: Any) -> jax.Array:
        step = jax.checkpoint(lambda x, layer: (layer(x, *inputs)[1], None))
        hidden = jax.lax.scan(step, model.embedder.encode(ids), model.layers)[0]
        return model.lm_head(model.final_norm(hidden))

    return of_tunix(module, apply)


def tunix_qwen_with_experts(size: Size) -> Model:
    from tunix.models.qwen3 import model as qwen

    options = {"rope_theta": 10_000, "norm_eps": 1e-5, "num_experts": 4, "num_experts_per_tok": 2}
    config = tunix_config(qwen, size, vocab_size=size.vocabulary, **options)
    with nnx.use_eager_sharding(False):
        return of_tunix(qwen.Qwen3(config, rngs=nnx.Rngs(0)))


def tunix_gemma(size: Size) -> Model:
    from tunix.models.gemma3 import model as gemma

    options = {"sliding_window_size": 4, "param_dtype": jnp.float32}
    config = tunix_config(gemma, size, num_embed=size.vocabulary, **options)
    with nnx.use_eager_sharding(False):
        return of_tunix(gemma.Gemma3(config, rngs=nnx.Rngs(0)))


def of_keras(
    backbone: Any,
    inputs: Callable[..., dict],
    output: Callable = lambda x: x,
    abstract: bool = False,
) -> Model:
    import keras

    def logits(params: Any, ids: jax.Array, mask: jax.Array) -> jax.Array:
        with keras.StatelessScope(list(zip(backbone.trainable_variables, params, strict=True))):
            return backbone.token_embedding(output(backbone(inputs(ids, mask))), reverse=True)

    variables = backbone.trainable_variables
    params = [jax.ShapeDtypeStruct(x.shape, x.dtype) if abstract else x.value for x in variables]
    return Model(params, logits, backbone)


def text_inputs(ids: jax.Array, mask: jax.Array) -> dict:
    return {"token_ids": ids, "padding_mask": mask}


def keras_gpt2(size: Size) -> Model:
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)
    sizes = size.vocabulary, size.layers, size.heads, size.width, 4 * size.width
    backbone = keras_hub.models.GPT2Backbone(*sizes, dropout=0.0, max_sequence_length=size.length)
    return of_keras(backbone, text_inputs)
