"""Whole models in bfloat16, with new lengths at every step, planning included

The sizes are for a GPU. On a CPU the same code runs small.
"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import jaxpack
import torch_bridge
from benchmarks import padded
from benchmarks.baselines import pack_row_by_row
from benchmarks.batches import changing_lengths, in_turn, normal, tokens_saved
from benchmarks.harness import Figure, race
from jaxpack._cli.demo import baseline
from jaxpack._cli.demo.padding import labelled_slots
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


def llama(device: str) -> Iterator[Figure]:
    size = ("a 1B Llama", 16, 1024) if device == "cuda" else ("a small Llama", 8, 512)
    return _against_padded(*size, _llama(device), device)


def bert(device: str) -> Iterator[Figure]:
    size = ("BERT base", 256, 512) if device == "cuda" else ("a small BERT", 8, 512)
    return _against_padded(*size, _bert(device), device)


def jax_decoder(device: str) -> Iterator[Figure]:
    size = (16, 1024) if device == "cuda" else (8, 512)
    return _against_padded("an 8-layer decoder in JAX", *size, _decoder(device), device)


def short_rows(device: str) -> Iterator[Figure]:
    """Steps so short that fixed costs show."""
    yield from _against_padded("Llama", 8, 128, _llama(device), device)
    yield from _against_padded("BERT", 16, 64, _bert(device), device)
    yield from _against_padded("the decoder in JAX", 8, 128, _decoder(device), device)


def _against_padded(name: str, rows: int, width: int, prepare, device: str) -> Iterator[Figure]:
    for fill in (0.3, 1.0):
        masks = [np.arange(width) < n[:, None] for n in changing_lengths(rows, width, fill)]
        work = f"{name}, {rows} x {width}, {fill:.0%} real"
        contenders = prepare(masks)
        raced = race(work, contenders, view=lambda results: results[0], tolerance=0.05, seconds=3)
        fastest = raced.fastest(contenders.keys() - {PACKED})
        saved = tokens_saved(*masks)
        if fill == 1:
            goal = 1.03 if device == "cuda" else 1.1
            yield raced.cost(PACKED, fastest, tokens_saved=saved, at_least=0.9, at_most=goal)
        else:
            goal = 0.85 * saved if device == "cuda" else None
            yield raced.speedup(PACKED, fastest, tokens_saved=saved, at_least=goal)


def _ids(masks: list[np.ndarray]) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 256, masks[0].shape)


def _torch_steps(model, packed_loss, padded_loss, masks) -> dict:
    """The loss and gradients, packed, and padded under each attention that is installed."""
    ids = torch.tensor(_ids(masks), device=model.device)
    steps = [torch.tensor(mask, device=model.device).long() for mask in masks]

    def contender(loss_of, model):
        def step(mask):
            loss = loss_of(model, ids, mask)
            return loss, torch.autograd.grad(loss, list(model.parameters()))

        return in_turn(step, steps)

    twins = padded.with_each_attention(model)
    contenders = {name: contender(padded_loss, twin) for name, twin in twins.items()}
    return contenders | {PACKED: contender(packed_loss, model)}


def _torch_model(auto, config, device: str):
    torch.manual_seed(0)
    with torch.device(device):
        return auto.from_config(config, dtype=torch.bfloat16).train()


def _llama(device: str):
    config = transformers.LlamaConfig(**LLAMA_1B if device == "cuda" else SMALL, use_cache=False)
    model = _torch_model(transformers.AutoModelForCausalLM, config, device)

    def packed_loss(model, ids, mask):
        labels = ids.where(mask == 1, -100)
        return hf.packed_forward(model, ids, mask, labels=labels, use_cache=False).loss

    return partial(_torch_steps, model, packed_loss, padded.causal_loss)


def _bert(device: str):
    config = transformers.BertConfig(**{} if device == "cuda" else SMALL)
    model = _torch_model(transformers.AutoModelForSequenceClassification, config, device)

    def packed_loss(model, ids, mask):
        return hf.packed_forward(model, ids, mask, labels=ids[:, 0] % 2).loss

    def padded_loss(model, ids, mask):
        return model(ids, labels=ids[:, 0] % 2, **padded.mask_inputs(model, mask, False)).loss

    return partial(_torch_steps, model, packed_loss, padded_loss)


def _decoder(device: str):
    width, vocabulary, dim = (1024, 32_000, 128) if device == "cuda" else (64, 256, 32)

    def weights(seed, *shape):
        return jnp.asarray(normal(seed, *shape) * shape[-2] ** -0.5, jnp.bfloat16)

    sizes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    layers = [[weights(4 * n + i, *size) for i, size in enumerate(sizes)] for n in range(8)]
    parameters = weights(98, vocabulary, width), weights(99, 1024, width), layers

    def loss(parameters, attend, ids, positions, labels, slots):
        tokens, places, layers = parameters
        x = tokens[ids] + places[positions]
        for into, out, up, down in layers:
            qkv = jnp.split(jax.nn.standardize(x) @ into, 3, axis=-1)
            x += attend(*(y.reshape(*x.shape[:-1], -1, dim) for y in qkv)).reshape(x.shape) @ out
            x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down

        def head(x):
            return (jax.nn.standardize(x) @ tokens.T).astype(jnp.float32)

        return baseline.labelled_loss(head, x, labels, slots)

    @jax.jit(static_argnums=0)
    def padded_step(attention, parameters, ids, mask, slots):
        segment_ids, positions = baseline.along_one_axis(mask)

        def cudnn(*qkv):
            lengths = mask.sum(1, dtype=jnp.int32)
            return jax.nn.dot_product_attention(
                *(x.reshape(*mask.shape, -1, dim) for x in qkv),
                is_causal=True,
                query_seq_lengths=lengths,
                key_value_seq_lengths=lengths,
                implementation="cudnn",
            )

        attend = {
            "dense": partial(baseline.dense_causal_attention, mask.shape[1]),
            "tiled": partial(jaxpack.segment_attention, segment_ids=segment_ids, causal=True),
            "cudnn": cudnn,
        }[attention]
        labels = jnp.pad(jnp.where(mask, ids, -100)[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
        inputs = ids.ravel(), positions, labels.ravel(), slots
        return jax.value_and_grad(loss)(parameters, attend, *inputs)

    @jax.jit
    def packed(parameters, ids, segment_ids, positions):
        attend = partial(jaxpack.segment_attention, segment_ids=segment_ids, causal=True)
        labels = jaxpack.next_token_labels(ids, segment_ids)
        slots = jnp.arange(len(ids))
        return jax.value_and_grad(loss)(parameters, attend, ids, positions, labels, slots)

    def prepare(masks):
        ids = jnp.asarray(_ids(masks))
        capacity = round_up(max(int(mask.sum()) for mask in masks), 64)

        def plan_and_step(mask):
            layout = jaxpack.plan(mask, capacity=capacity)
            return packed(
                parameters, jaxpack.pack(ids, layout), layout.segment_ids, layout.positions
            )

        def pad_and_step(attention, mask):
            return padded_step(attention, parameters, ids, mask, labelled_slots(mask, capacity))

        return {
            f"padded, with {name}": in_turn(partial(pad_and_step, name), masks)
            for name in ("cudnn" if device == "cuda" else "dense", "tiled")
        } | {PACKED: in_turn(plan_and_step, masks)}

    return prepare


def preprocessing(device: str) -> Iterator[Figure]:
    masks = [np.arange(2048) < n[:, None] for n in changing_lengths(64, 2048, 0.3)]
    ids, *steps = (torch.tensor(x, device=device).long() for x in (_ids(masks), *masks))
    loop = partial(pack_row_by_row, ids, ids, align=8)
    ours = partial(torch_bridge.preprocess_packed_seqs, ids, ids, tp_size=8)
    contenders = {"per-row loop": in_turn(loop, steps), "bridge": in_turn(ours, steps)}
    raced = race("preprocess_packed_seqs, 64 x 2048", contenders)
    yield raced.speedup("bridge", "per-row loop", at_least=15 if device == "cuda" else None)


PARTS = (llama, bert, jax_decoder, short_rows, preprocessing)
