"""A Llama decoder in Flax NNX, which reads the weights of transformers' `LlamaForCausalLM`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import safetensors.flax
import transformers
from flax import nnx

causal_attention = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def rotated(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.outer(positions, base ** (-jnp.arange(half) / half))
    cos, sin = (f(angles).reshape(*positions.shape, 1, half) for f in (jnp.cos, jnp.sin))
    first = x[..., :half]
    second = x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Layer(nnx.Module):
    def __init__(self, config: transformers.LlamaConfig, rngs: nnx.Rngs) -> None:
        self.dim = config.head_dim
        self.base = config.rope_parameters["rope_theta"]
        width = config.hidden_size
        inner = config.intermediate_size
        queries = config.num_attention_heads * self.dim
        keys = config.num_key_value_heads * self.dim
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        norm = functools.partial(nnx.RMSNorm, width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.input_layernorm = norm()
        self.post_attention_layernorm = norm()
        self.q_proj = linear(width, queries)
        self.o_proj = linear(queries, width)
        self.k_proj = linear(width, keys)
        self.v_proj = linear(width, keys)
        self.gate_proj = linear(width, inner)
        self.up_proj = linear(width, inner)
        self.down_proj = linear(inner, width)

    def __call__(self, x: jax.Array, positions: jax.Array, attention: Callable) -> jax.Array:
        normed = self.input_layernorm(x)
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (each(normed).reshape(*x.shape[:-1], -1, self.dim) for each in projections)
        q = rotated(q, positions, self.base)
        k = rotated(k, positions, self.base)
        attended = attention(q, k, v)
        x += self.o_proj(attended.reshape(*x.shape[:-1], -1))
        normed = self.post_attention_layernorm(x)
        return x + self.down_proj(nnx.silu(self.gate_proj(normed)) * self.up_proj(normed))


class Llama(nnx.Module):
    """Gives hidden states. The output layer is the embedding table, transposed."""

    def __init__(self, config: transformers.LlamaConfig, rngs: nnx.Rngs) -> None:
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        stacked = nnx.vmap(lambda rngs: Layer(config, rngs))
        self.layers = stacked(rngs.split(config.num_hidden_layers))
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)

    def __call__(
        self, ids: jax.Array, positions: jax.Array, attention: Callable = causal_attention
    ) -> jax.Array:
        def step(x: jax.Array, layer: Layer) -> tuple[jax.Array, None]:
            return layer(x, positions, attention), None

        return self.norm(jax.lax.scan(step, self.embed_tokens(ids), self.layers)[0])


def load(name: str) -> Llama:
    """From a folder or a name on the Hugging Face hub, in float32."""
    config = transformers.AutoConfig.from_pretrained(name)
    if not (config.model_type == "llama" and config.tie_word_embeddings) or (
        config.rope_parameters["rope_type"] != "default" or config.attention_bias or config.mlp_bias
    ):
        raise ValueError(
            f"{name} must be a Llama with tied embeddings, plain rotary and no biases."
        )
    stored = safetensors.flax.load_file(transformers.utils.cached_file(name, "model.safetensors"))

    def weight(path: jax.tree_util.KeyPath, _: object) -> jax.Array:
        *_, owner, kind, _ = jax.tree_util.keystr(path, simple=True, separator=" ").split()
        keys = [key for key in stored if key.endswith(f".{owner}.weight")]
        arrays = [stored[key] for key in sorted(keys, key=lambda key: (len(key), key))]
        array = jnp.stack(arrays) if "layers" in keys[0] else arrays[0]
        return (array.mT if kind == "kernel" else array).astype(jnp.float32)

    return jax.tree.map_with_path(weight, nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0))))
