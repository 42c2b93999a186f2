"""`jaxpack.packed` on models that know nothing of packing"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxpack
from benchmarks import accelerated, zoo
from benchmarks.batches import padded_batch, tokens_saved
from benchmarks.harness import Figure, limited, race
from jaxpack._cli.demo.baseline import along_one_axis, labelled_loss
from jaxpack._cli.demo.padding import labelled_slots
from jaxpack._core.sizes import round_up
from jaxpack._transform.flops import count_flops

ROWS = 16
SIZE = zoo.Size()
PACKED = "packed"
STOCK = "the model's own padded step"
PADDED = "the padded step"


def _projected(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Into heads. A batch axis, even of size 1, would make XLA's gradient much slower on a CPU."""
    return (x @ kernel.reshape(len(kernel), -1)).reshape(len(x), *kernel.shape[1:])


def _joined(heads: jax.Array, kernel: jax.Array) -> jax.Array:
    return heads.reshape(len(heads), -1) @ kernel.reshape(-1, kernel.shape[-1])


def _forked_llama(model: zoo.Model, params: Any, ids: jax.Array, mask: jax.Array) -> tuple:
    """tunix's weights on rows along one axis, with attention that skips the padding."""
    from tunix.models.llama3.model import apply_rope

    llama = nnx.merge(model.module, params)
    segment_ids, positions = along_one_axis(mask != 0)

    def layer(x: jax.Array, layer: Any) -> tuple[jax.Array, None]:
        attention = layer.attn
        normed = layer.input_layernorm(x)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        q, k, v = (_projected(normed, each.w[...]) for each in projections)
        q, k = (apply_rope(t[None], positions[None], attention.head_dim)[0] for t in (q, k))
        out = jaxpack.segment_attention(q, k, v, segment_ids, causal=True)
        x += _joined(out, attention.o_proj.w[...])
        normed = layer.post_attention_layernorm(x)
        mlp = layer.mlp
        return x + mlp.down_proj(nnx.silu(mlp.gate_proj(normed)) * mlp.up_proj(normed)), None

    x = llama.embedder.encode(ids.reshape(1, -1))[0]
    if isinstance(llama.layers, nnx.List):
        x = functools.reduce(lambda x, each: layer(x, each)[0], llama.layers, x)
    else:
        x = jax.lax.scan(jax.checkpoint(layer), x, llama.layers)[0]
    return llama.final_norm(x), lambda hidden: hidden @ llama.lm_head.w[...]


def _forked_gpt2(model: zoo.Model, params: Any, ids: jax.Array, mask: jax.Array) -> tuple:
    """The same with keras-hub's weights."""
    import keras

    gpt = model.module
    segment_ids, positions = along_one_axis(mask != 0)

    def normed(layer: Any, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=layer.epsilon) * layer.gamma.value + layer.beta.value

    def dense(layer: Any, x: jax.Array, product: Callable = _projected) -> jax.Array:
        return product(x, layer.kernel.value) + layer.bias.value

    with keras.StatelessScope(list(zip(gpt.trainable_variables, params, strict=True))):
        table = gpt.token_embedding.embeddings.value
        x = table[ids.ravel()] + gpt.position_embedding.position_embeddings.value[positions]
        for layer in gpt.transformer_layers:
            attention = layer._self_attention_layer
            inner = normed(layer._self_attention_layer_norm, x)
            projections = attention.query_dense, attention.key_dense, attention.value_dense
            qkv = (dense(each, inner) for each in projections)
            out = jaxpack.segment_attention(*qkv, segment_ids, causal=True)
            x += dense(attention.output_dense, out, _joined)
            inner = dense(
                layer._feedforward_intermediate_dense, normed(layer._feedforward_layer_norm, x)
            )
            x += dense(layer._feedforward_output_dense, jax.nn.gelu(inner))
        return normed(gpt.layer_norm, x), lambda hidden: hidden @ table.T


def _forked_loss(fork: Callable, model: zoo.Model, params: Any, batch: dict, slots: Any) -> Any:
    hidden, head = fork(model, params, batch["ids"], batch["mask"])
    following = jnp.where(batch["mask"], batch["ids"], -100)[:, 1:]
    labels = jnp.pad(following, ((0, 0), (0, 1)), constant_values=-100)
    return labelled_loss(head, hidden, labels.ravel(), slots)


def _packed_step(loss: Callable) -> Any:
    def step(params: Any, batch: dict, layout: Any) -> Any:
        return jax.value_and_grad(jaxpack.packed(loss, layout, argnums=1))(params, batch)

    return step


def _batch(fill: float) -> dict[str, np.ndarray]:
    ids, mask = (x.astype(np.int32) for x in padded_batch(ROWS, SIZE.length, fill))
    return {"ids": ids, "mask": mask}


def _against_padded(work: str, model: zoo.Model, fork: Callable, fill: float) -> Iterator[Figure]:
    batch = _batch(fill)
    mask = batch["mask"]
    capacity = round_up(int(mask.sum()), 64)
    forked = functools.partial(_forked_loss, fork, model)
    steps = {
        STOCK: (jax.value_and_grad(model.loss), ()),
        PADDED: (jax.value_and_grad(forked), (labelled_slots(mask, capacity),)),
        PACKED: (_packed_step(model.loss), (jaxpack.plan(mask, capacity=capacity),)),
    }
    calls = {name: (step, model.params, batch, *more) for name, (step, more) in steps.items()}
    jitted = {
        name: functools.partial(jax.jit(step), *given) for name, (step, *given) in calls.items()
    }
    contenders = jitted | {
        PACKED: lambda: jitted[PACKED].func(
            model.params, batch, jaxpack.plan(mask, capacity=capacity)
        )
    }
    timed = race(work, contenders, tolerance=1e-4)
    saved = tokens_saved(mask)
    if fill == 1:
        yield timed.cost(PACKED, STOCK, fill=fill, tokens_saved=saved, at_most=1.05)
        yield timed.cost(PACKED, PADDED, fill=fill, tokens_saved=saved, at_most=1.05)
        return
    flops = {name: count_flops(*call) for name, call in calls.items()}
    held = {
        name: each.func.lower(*each.args).compile().memory_analysis().temp_size_in_bytes
        for name, each in jitted.items()
    }
    for rival in (STOCK, PADDED):
        fields = {"fill": fill, "tokens_saved": saved}
        yield timed.speedup(PACKED, rival, **fields)
        fewer = flops[rival] / flops[PACKED]
        yield Figure(
            work,
            f"{PACKED}: operations saved against {rival}",
            fewer,
            at_least=0.9 * saved,
            **fields,
        )
        yield Figure(
            work,
            f"{PACKED}: memory against {rival}",
            held[PACKED] / held[rival],
            at_most=0.5,
            **fields,
        )


def llama(device: str) -> Iterator[Figure]:
    for fill in (0.3, 1.0):
        yield from _against_padded("tunix Llama 3", zoo.tunix_llama(SIZE), _forked_llama, fill)


def scanned(device: str) -> Iterator[Figure]:
    model = zoo.tunix_llama(SIZE, scanned=True)
    yield from _against_padded("tunix Llama 3 in a scan under remat", model, _forked_llama, 0.3)


def gpt2(device: str) -> Iterator[Figure]:
    for fill in (0.3, 1.0):
        yield from _against_padded("keras-hub GPT-2", zoo.keras_gpt2(SIZE), _forked_gpt2, fill)


def compiling(device: str) -> Iterator[Figure]:
    model = zoo.tunix_llama(SIZE._replace(layers=30))
    batch = _batch(0.3)
    layout = jaxpack.plan(batch["mask"])
    slots = labelled_slots(batch["mask"], layout.capacity)
    forked = functools.partial(_forked_loss, _forked_llama, model)
    steps = {
        STOCK: (jax.value_and_grad(model.loss),),
        PADDED: (jax.value_and_grad(forked), slots),
        PACKED: (_packed_step(model.loss), layout),
    }
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(limited(3)):
        for name, (step, *more) in steps.items():
            jax.clear_caches()
            start = time.perf_counter()
            jax.jit(step).lower(model.params, batch, *more).compile()
            seconds[name].append(time.perf_counter() - start)
    for rival in (STOCK, PADDED):
        medians = {name: float(np.median(seconds[name])) for name in (PACKED, rival)}
        measure = f"{PACKED}: time to trace and compile against {rival}"
        ratio = medians[PACKED] / medians[rival]
        fields = {"seconds": medians, "tokens_saved": tokens_saved(batch["mask"])}
        yield Figure("tunix Llama 3, 30 layers", measure, ratio, at_most=1.5, **fields)


def grpo(device: str) -> Iterator[Figure]:
    """Two prompts of 400 tokens, with 8 responses each."""
    model = zoo.tunix_llama(SIZE)
    rng = np.random.default_rng(0)
    prompts = rng.integers(1, SIZE.vocabulary, (2, 400)).repeat(8, 0)
    ids = np.int32(np.c_[prompts, rng.integers(1, SIZE.vocabulary, (ROWS, 112))])
    mask = np.int32(np.arange(512) < 400 + rng.integers(16, 113, (ROWS, 1)))
    scored = mask * (np.arange(512) >= 400)
    batch = {
        "ids": ids,
        "mask": mask,
        "scored": scored,
        "advantages": np.float32(rng.normal(size=ROWS)),
    }
    batch["old"] = np.asarray(jax.jit(model.log_probs)(model.params, batch))

    def surrogate(log_probs: jax.Array, batch: dict) -> jax.Array:
        ratios = jnp.exp(log_probs - batch["old"])
        gains = (x * batch["advantages"][:, None] for x in (ratios, ratios.clip(0.8, 1.2)))
        return -(jnp.minimum(*gains) * batch["scored"][:, 1:]).sum() / batch["scored"].sum()

    def loss(params: Any, batch: dict) -> jax.Array:
        return surrogate(model.log_probs(params, batch), batch)

    def forked(params: Any, batch: dict) -> jax.Array:
        hidden, head = _forked_llama(model, params, batch["ids"], batch["mask"])
        logits = head(hidden.reshape(ROWS, 512, -1)[:, 399:-1].reshape(ROWS * 112, -1))
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits, batch["ids"][:, 400:].ravel()
        )
        return surrogate(jnp.pad(-losses.reshape(ROWS, -1), ((0, 0), (399, 0))), batch)

    distinct = jaxpack.plan_shared(ids, mask).capacity
    capacity = round_up(distinct, 64)
    step = jax.jit(_packed_step(loss))
    contenders = {
        STOCK: functools.partial(jax.jit(jax.value_and_grad(loss)), model.params, batch),
        PADDED: functools.partial(jax.jit(jax.value_and_grad(forked)), model.params, batch),
        PACKED: lambda: step(
            model.params, batch, jaxpack.plan_shared(ids, mask, capacity=capacity)
        ),
    }
    timed = race("tunix Llama 3, a GRPO step", contenders, tolerance=1e-4)
    saved = mask.size / distinct
    for rival in (STOCK, PADDED):
        yield timed.speedup(PACKED, rival, tokens_saved=saved, at_least=0.8 * saved)


def operations(device: str) -> Iterator[Figure]:
    """Counted at the models' published sizes, on the path that they take on an accelerator."""
    for name, fewer, saved in accelerated.counted(accelerated.MODELS):
        has_experts = any(word in name for word in ("Qwen", "Gemma", "Mixtral"))
        fields = {"tokens_saved": saved, "at_least": 0.85 * saved if has_experts else None}
        measure = f"{PACKED}: operations saved against {STOCK}"
        yield Figure(name, measure, fewer, fill=accelerated.FILL, **fields)


PARTS = (llama, scanned, gpt2, compiling, grpo, operations)
