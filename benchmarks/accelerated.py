"""Models on the path that they take on a GPU or a TPU, with fused kernels and sorted experts.

Each is a context, because its package looks for the accelerator whenever the model is traced.
With `published`, a model has the sizes of its published namesake, and only the shapes of its
weights. Without it, the model is tiny and has random weights.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas

import jaxpack
from benchmarks import zoo
from benchmarks.batches import padded_batch, tokens_saved
from jaxpack._core.sizes import round_up

ROWS = 16
LENGTH = 1024
FILL = 0.25
VOCABULARY = 16
"""That of the tiny models."""


def declared_per_token(layer: type) -> Any:
    """The one line that a user adds, undone on leaving."""
    return mock.patch.object(layer, "__call__", jaxpack.per_token(layer.__call__, argnums=1))


def pallas_interpreted() -> Any:
    compiled = pallas.pallas_call

    def interpreted(*args: Any, **kwargs: Any) -> Any:
        return compiled(*args, **kwargs | {"interpret": True})

    return mock.patch.object(pallas, "pallas_call", interpreted)


def seeing_a_tpu(module: Any) -> Any:
    on_tpu = SimpleNamespace(**vars(jax) | {"devices": lambda: [SimpleNamespace(platform="tpu")]})
    return mock.patch.object(module, "jax", on_tpu)


def cudnn_found() -> Any:
    return mock.patch.multiple(
        cudnn, check_cudnn_version=lambda: 91200, check_compute_capability=lambda _: True
    )


def _built(build: Callable[[], nnx.Module], published: bool) -> nnx.Module:
    with nnx.use_eager_sharding(False):
        return nnx.eval_shape(build) if published else build()


@contextlib.contextmanager
def keras_llama(published: bool = False) -> Iterator[zoo.Model]:
    """Llama 3.2 1B. In half precision, Keras takes cuDNN wherever it finds it."""
    import keras
    import keras_hub

    sizes = (128_256, 16, 32, 2048, 8192, 8) if published else (VOCABULARY, 2, 4, 32, 64, 2)
    keras.utils.set_random_seed(0)
    with keras.StatelessScope(initialize_variables=not published):
        backbone = keras_hub.models.LlamaBackbone(*sizes, dtype="mixed_bfloat16")
    model = zoo.of_keras(backbone, zoo.text_inputs, abstract=published)
    with cudnn_found():
        yield model._replace(logits=lambda *given: model.logits(*given).astype(jnp.float32))


@contextlib.contextmanager
def tunix_qwen(published: bool = False, splash: bool = False) -> Iterator[zoo.Model]:
    """Qwen3-30B-A3B. On a TPU, its experts are a `shard_map` around a sort and megablox."""
    from tunix.models.qwen3 import model as qwen

    config = qwen.ModelConfig.qwen3_30b_a3b()
    if not published:
        sizes = {"embed_dim": 128, "hidden_dim": 128, "num_heads": 2, "num_kv_heads": 1}
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "flash_attention_block_size": 128}
        config = dataclasses.replace(config, num_layers=1, vocab_size=VOCABULARY, **sizes)
    config.use_flash_attention = splash
    module = _built(lambda: qwen.Qwen3(config, rngs=nnx.Rngs(0)), published)

    def apply(model: Any, *inputs: Any) -> jax.Array:
        is_token = inputs[-1][:, -1]
        return model(*inputs, segment_ids=is_token.astype(jnp.int32))[0]

    with (
        jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp")),
        seeing_a_tpu(qwen),
        pallas_interpreted(),
        declared_per_token(qwen.MoELayer),
    ):
        yield zoo.of_tunix(module, apply)


TINY_GEMMA = {
    "num_embed": VOCABULARY,
    "embed_dim": 32,
    "hidden_dim": 32,
    "num_heads": 4,
    "head_dim": 8,
    "num_kv_heads": 2,
    "global_key_size": 16,
    "sliding_window_size": 8,
    "num_experts": 4,
    "expert_dim": 16,
    "moe_dense_hidden_dim": 32,
}


@contextlib.contextmanager
def tunix_gemma(published: bool = False) -> Iterator[zoo.Model]:
    """Gemma 4 26B-A4B, whose experts sort their tokens for `ragged_dot`."""
    from tunix.models.gemma4 import model as gemma
    from tunix.models.gemma4 import moe

    config = gemma.ModelConfig.gemma4_26b_a4b()
    if not published:
        layers = {"num_layers": 2, "attention_pattern": config.attention_pattern[-2:]}
        config = dataclasses.replace(config, num_experts_per_tok=2, **layers, **TINY_GEMMA)
    module = _built(lambda: gemma.Gemma4(config, rngs=nnx.Rngs(0)), published)
    with declared_per_token(moe.MoERagged):
        yield zoo.of_tunix(module)


@contextlib.contextmanager
def gemma(published: bool = False) -> Iterator[zoo.Model]:
    """The same model from Google's `gemma`, without its vision tower."""
    from gemma.gm.nn.gemma4 import _gemma4, _moe

    config = dataclasses.replace(_gemma4.Gemma4_26B_A4B.config, vision_encoder=None)
    if not published:
        layers = config.attention_types[-2:]
        config = dataclasses.replace(config, attention_types=layers, top_k_experts=2, **TINY_GEMMA)
    model = _gemma4.Gemma4_26B_A4B(config=config, dtype=jnp.float32)
    start = functools.partial(model.init, jax.random.key(0), jnp.ones((1, 2), jnp.int32))
    params = jax.eval_shape(start) if published else start()

    def logits(params: Any, ids: jax.Array, mask: jax.Array) -> jax.Array:
        # The model takes id 0 for padding, and makes its own mask.
        return model.apply(params, jnp.maximum(ids, 1) * mask).logits

    with declared_per_token(_moe.MoERagged):
        yield zoo.Model(params, logits)


@contextlib.contextmanager
def maxtext_mixtral(published: bool = False, sparse: bool = False) -> Iterator[zoo.Model]:
    """Mixtral 8x7B, in a scan under remat. Dense, it runs every expert on every token."""
    import maxtext
    from maxtext.layers import moe

    options = {"sparse_matmul": sparse, "max_target_length": LENGTH, "attention": "dot_product"}
    options |= {"skip_jax_distributed_system": True, "enable_checkpointing": False}
    if not published:
        options |= {"base_emb_dim": 128, "base_mlp_dim": 128, "base_moe_mlp_dim": 128}
        options |= {"base_num_query_heads": 2, "base_num_kv_heads": 1, "head_dim": 16}
        options |= {"base_num_decoder_layers": 2, "num_experts": 4, "vocab_size": VOCABULARY}
        options |= {"dtype": "float32", "override_model_config": True}
    base = Path(maxtext.__file__).parent / "configs" / "base.yml"
    config = maxtext.pyconfig.initialize(
        ["", str(base)], model_name="mixtral-8x7b", log_config=False, **options
    )
    module = _built(lambda: maxtext.from_config(config, rngs=nnx.Rngs(0)), published)
    structure, params, rest = nnx.split(module, nnx.Param, ...)
    if published:
        rest = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), rest)

    def logits(params: Any, ids: jax.Array, mask: jax.Array) -> jax.Array:
        model = nnx.merge(structure, params, rest, copy=True)
        return model(ids, (mask.cumsum(1) - 1) * mask, mask, enable_dropout=False)

    with (
        jax.set_mesh(module.mesh),
        nnx.logical_axis_rules(config.logical_axis_rules),
        declared_per_token(moe.RoutedMoE) if sparse else contextlib.nullcontext(),
    ):
        yield zoo.Model(params, logits)


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    halves = (x.astype(jnp.bfloat16) for x in (q, k, v))
    seen = (mask != 0)[:, None, None, :].repeat(q.shape[1], 2)
    out = jax.nn.dot_product_attention(*halves, mask=seen, is_causal=True, implementation="cudnn")
    return out.astype(q.dtype)


def _splash(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, dim = q.shape
    rule = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    kernel = jax.vmap(splash.make_splash_mha_single_device(rule))
    by_head = (x.swapaxes(1, 2) for x in (q * dim**-0.5, k, v))
    return kernel(*by_head, splash.SegmentIds(mask, mask)).swapaxes(1, 2)


def _flash_for_gpu(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.gpu.attention import mha

    return mha(q, k, v, mask, sm_scale=q.shape[-1] ** -0.5, causal=True)


def _flash_for_tpu(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import flash_attention as flash

    by_head = (x.swapaxes(1, 2) for x in (q, k, v))
    options = {"segment_ids": flash.SegmentIds(mask, mask), "sm_scale": q.shape[-1] ** -0.5}
    return flash.flash_attention(*by_head, causal=True, **options).swapaxes(1, 2)


def _tokamax(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    import tokamax
    from absl import flags

    # tokamax would otherwise parse the command line, and refuse the options of any other program.
    flags.FLAGS.mark_as_parsed()
    return tokamax.dot_product_attention(q, k, v, mask=(mask != 0)[:, None, None], is_causal=True)


KERNELS = {
    "cuDNN": _cudnn,
    "splash": _splash,
    "Pallas' flash attention for GPUs": _flash_for_gpu,
    "Pallas' flash attention for TPUs": _flash_for_tpu,
    "tokamax": _tokamax,
    "segment_attention": functools.partial(jaxpack.segment_attention, causal=True),
}


@contextlib.contextmanager
def decoder(kernel: str, published: bool = False) -> Iterator[zoo.Model]:
    """A plain decoder around one of `KERNELS`. Its full size is 8 layers of Llama 2 7B."""
    layers, width, wide, vocabulary = (8, 4096, 11008, 32000) if published else (2, 128, 64, 16)
    layer = dict.fromkeys("qkvo", (width, width))
    layer |= {"gate": (width, wide), "up": (width, wide), "down": (wide, width)}
    rng = np.random.default_rng(0)

    def weights(*shape: int) -> Any:
        if published:
            return jax.ShapeDtypeStruct(shape, jnp.float32)
        return jnp.float32(rng.normal(0, 1 / math.sqrt(shape[0]), shape))

    params = {
        "embed": weights(vocabulary, width),
        "layers": [{name: weights(*shape) for name, shape in layer.items()} for _ in range(layers)],
        "head": weights(width, vocabulary),
    }

    def logits(params: Any, ids: jax.Array, mask: jax.Array) -> jax.Array:
        x = params["embed"][ids]
        for w in params["layers"]:
            normed = jax.nn.standardize(x)
            q, k, v = ((normed @ w[name]).reshape(*ids.shape, -1, 128) for name in "qkv")
            x += KERNELS[kernel](q, k, v, mask).reshape(x.shape) @ w["o"]
            normed = jax.nn.standardize(x)
            x += (jax.nn.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]
        return jax.nn.standardize(x) @ params["head"]

    with cudnn_found() if kernel == "cuDNN" else pallas_interpreted():
        yield zoo.Model(params, logits)


MODELS = {
    "keras-hub's Llama with cuDNN": ("keras_hub", keras_llama),
    "tunix's Qwen 3 with megablox": ("tunix", tunix_qwen),
    "tunix's Qwen 3 with megablox and splash": (
        "tunix",
        functools.partial(tunix_qwen, splash=True),
    ),
    "tunix's Gemma 4": ("tunix", tunix_gemma),
    "gemma's Gemma 4": ("gemma", gemma),
    "MaxText's Mixtral, dense": ("maxtext", maxtext_mixtral),
    "MaxText's Mixtral, sparse": ("maxtext", functools.partial(maxtext_mixtral, sparse=True)),
} | {
    f"a decoder with {x}": ("tokamax" if x == "tokamax" else "jax", functools.partial(decoder, x))
    for x in KERNELS
}
"""For each model, the package that it needs and its context."""


def operations_saved(model: zoo.Model, batch: dict, layout: Any) -> float:
    """In the forward pass. The weights are made inside it, so counting never allocates them."""

    def loss(weight: jax.Array, batch: dict) -> jax.Array:
        params = jax.tree.map(lambda x: jnp.full(x.shape, weight, x.dtype), model.params)
        return model.loss(params, batch)

    report = jaxpack.explain(loss, layout, argnums=1)(jnp.float32(0.01), batch)
    return report.flops_padded / report.flops_packed


def counted(names: Iterable[str]) -> Iterator[tuple[str, float, float]]:
    """Each model that is installed, with the operations and the tokens that `packed` saves."""
    ids, mask = (x.astype(np.int32) for x in padded_batch(ROWS, LENGTH, FILL))
    # megablox takes only whole tiles of tokens.
    layout = jaxpack.plan(mask, capacity=round_up(int(mask.sum()), 128))
    for name in names:
        package, build = MODELS[name]
        if importlib.util.find_spec(package):
            with build(published=True) as model:
                fewer = operations_saved(model, {"ids": ids, "mask": mask}, layout)
            yield name, fewer, tokens_saved(mask)


if __name__ == "__main__":
    # gemma and MaxText need an environment of their own, which may lack the suites' torch.
    chosen = [x for x in MODELS if any(word in x for word in sys.argv[1:] or [""])]
    for name, fewer, saved in counted(chosen):
        print(f"{name}: {fewer:.3g}x fewer operations, {fewer / saved:.0%} of {saved:.3g}x")
