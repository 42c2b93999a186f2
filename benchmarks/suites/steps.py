"""Whole models in bfloat16, with new lengths at every step, planning included

The sizes are for a GPU. On a CPU the same code runs small.
"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

import jaxpack
import torch_bridge
from benchmarks.baselines import pack_row_by_row
from benchmarks.batches import changing_lengths, in_turn, normal
from benchmarks.harness import Figure, race
from jaxpack._core.sizes import round_up
from torch_bridge import hf

PACKED = "packed"
LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def run(device: str) -> Iterator[Figure]:
    on_gpu = device == "cuda"
    for name, models, grid, small_grid in (
        ("a 1B Llama" if on_gpu else "a small Llama", _llama, (16, 1024), (8, 128)),
        ("BERT base" if on_gpu else "a small BERT", _bert, (256, 512), (16, 64)),
        ("an 8-layer decoder in JAX", _decoder, (16, 1024), (8, 128)),
    ):
        rows, width = grid if on_gpu else small_grid
        prepare = models(device)
        for fill in (0.3, 1.0):
            masks = [np.arange(width) < n[:, None] for n in changing_lengths(rows, width, fill)]
            work = f"{name}, {rows} x {width}, {fill:.0%} real"
            yield from _against_padded(work, prepare(masks), np.mean(masks), on_gpu)
    yield _preprocess(device)


def _against_padded(work: str, contenders: dict, fill: float, on_gpu: bool) -> Iterator[Figure]:
    raced = race(work, contenders, view=lambda results: results[0], tolerance=0.05, seconds=3)
    fastest = min(contenders.keys() - {PACKED}, key=lambda name: np.median(raced.rounds[name]))
    if fill == 1:
        yield raced.cost(PACKED, fastest, at_most=1.03 if on_gpu else None)
        return
    yield (gain := raced.speedup(PACKED, fastest))
    share, goal = 100 * gain.value * fill, 85 if on_gpu else None
    yield Figure(work, "share of the ratio of tokens saved", share, "%", at_least=goal)


def _ids(masks: list[np.ndarray]) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 256, masks[0].shape)


def _torch_steps(model, labels_of, padded_mask, masks) -> dict:
    """The loss and gradients, packed, and padded under each fused attention that is installed."""
    ids = torch.tensor(_ids(masks), device=model.device)
    steps = [torch.tensor(mask, device=model.device).long() for mask in masks]

    def with_gradients(loss):
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    def packed(mask):
        return with_gradients(hf.packed_forward(model, ids, mask, labels=labels_of(ids, mask)).loss)

    def padded(attention, mask):
        if model.config._attn_implementation != attention:
            model.set_attn_implementation(attention)
        inputs = {"attention_mask": padded_mask(mask), "labels": labels_of(ids, mask)}
        return with_gradients(model(ids, **inputs).loss)

    has_flash = model.device.type == "cuda" and transformers.utils.is_flash_attn_2_available()
    attentions = ["sdpa", "flash_attention_2"][: 1 + has_flash]
    contenders = {f"padded, with {a}": in_turn(partial(padded, a), steps) for a in attentions}
    return contenders | {PACKED: in_turn(packed, steps)}


def _torch_model(auto, config, device: str):
    torch.manual_seed(0)
    with torch.device(device):
        return auto.from_config(config, dtype=torch.bfloat16).train()


def _llama(device: str):
    config = transformers.LlamaConfig(**LLAMA_1B if device == "cuda" else SMALL, use_cache=False)
    model = _torch_model(transformers.AutoModelForCausalLM, config, device)
    # Right padding is hidden by causality, and with no mask SDPA takes its fastest kernel.
    return partial(
        _torch_steps, model, lambda ids, mask: ids.where(mask == 1, -100), lambda _: None
    )


def _bert(device: str):
    config = transformers.BertConfig(**{} if device == "cuda" else SMALL)
    model = _torch_model(transformers.AutoModelForSequenceClassification, config, device)
    return partial(_torch_steps, model, lambda ids, _: ids[:, 0] % 2, lambda mask: mask)


def _decoder(device: str):
    width, vocabulary, dim = (1024, 32_000, 128) if device == "cuda" else (64, 256, 32)

    def weights(seed, *shape):
        return jnp.asarray(normal(seed, *shape) * shape[-2] ** -0.5, jnp.bfloat16)

    sizes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    layers = [[weights(4 * n + i, *size) for i, size in enumerate(sizes)] for n in range(8)]
    parameters = weights(98, vocabulary, width), weights(99, 1024, width), layers

    def loss(parameters, attend, ids, positions, labels):
        tokens, places, layers = parameters
        x = tokens[ids] + places[positions]
        for into, out, up, down in layers:
            qkv = jnp.split(jax.nn.standardize(x) @ into, 3, axis=-1)
            x += attend(*(y.reshape(*x.shape[:-1], -1, dim) for y in qkv)).reshape(x.shape) @ out
            x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
        logits = (jax.nn.standardize(x) @ tokens.T).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
        return losses.mean(where=labels >= 0)

    @jax.jit(static_argnums=0)
    def padded(implementation, parameters, ids, mask):
        attend = partial(
            jax.nn.dot_product_attention, is_causal=True, implementation=implementation
        )
        labels = jnp.pad(jnp.where(mask, ids, -100)[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
        return jax.value_and_grad(loss)(parameters, attend, ids, jnp.arange(ids.shape[1]), labels)

    @jax.jit
    def packed(parameters, ids, segment_ids, positions):
        attend = partial(jaxpack.segment_attention, segment_ids=segment_ids, causal=True)
        labels = jaxpack.next_token_labels(ids, segment_ids)
        return jax.value_and_grad(loss)(parameters, attend, ids, positions, labels)

    def prepare(masks):
        ids = jnp.asarray(_ids(masks))
        capacity = round_up(max(int(mask.sum()) for mask in masks), 64)

        def plan_and_step(mask):
            layout = jaxpack.plan(mask, capacity=capacity)
            return packed(
                parameters, jaxpack.pack(ids, layout), layout.segment_ids, layout.positions
            )

        return {
            f"padded, with {name}": in_turn(partial(padded, name, parameters, ids), masks)
            for name in ["xla", "cudnn"][: 1 + (device == "cuda")]
        } | {PACKED: in_turn(plan_and_step, masks)}

    return prepare


def _preprocess(device: str) -> Figure:
    masks = [np.arange(2048) < n[:, None] for n in changing_lengths(64, 2048, 0.3)]
    ids, *steps = (torch.tensor(x, device=device).long() for x in (_ids(masks), *masks))
    loop = partial(pack_row_by_row, ids, ids, align=8)
    ours = partial(torch_bridge.preprocess_packed_seqs, ids, ids, tp_size=8)
    contenders = {"per-row loop": in_turn(loop, steps), "bridge": in_turn(ours, steps)}
    raced = race("preprocess_packed_seqs, 64 x 2048", contenders)
    return raced.speedup("bridge", "per-row loop", at_least=15 if device == "cuda" else None)
