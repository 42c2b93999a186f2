"""Moving hidden states, and the torch drop-ins"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import torch
from transformers import modeling_flash_attention_utils as theirs

import jaxpack
import torch_bridge
from benchmarks import baselines
from benchmarks.batches import FILLS, THIRD, normal, padded_batch
from benchmarks.harness import Figure, race
from torch_bridge import bert_padding

BASELINE = "the torch baseline"
COPY = "a plain copy"
JIT_COPY = "a plain jitted copy"
UNCHECKED = "jit, unchecked"


def large(device: str) -> Iterator[Figure]:
    for name, contenders, limits in _works(device, 32, 512, (768,), THIRD):
        raced = race(f"{name}, 32 x 512 x 768", contenders, limits=limits, seconds=2)
        is_merge = name == "merge_multimodal_embeddings"
        yield raced.cost("bridge", COPY, at_most=1.3 if is_merge else 1.25)
        yield raced.cost("jit", JIT_COPY, at_most=1.25)
        if UNCHECKED in contenders:
            yield raced.cost(UNCHECKED, JIT_COPY, at_most=1.25)
        yield raced.speedup("bridge", BASELINE, at_least=1)
        yield raced.speedup("jit", BASELINE)
        if "transformers" in contenders:
            yield raced.speedup("bridge", "transformers")


def other_sizes(device: str) -> Iterator[Figure]:
    for rows, width, features in ((8, 128, ()), (8, 128, (768,)), (256, 2048, ())):
        for name, contenders, _ in _works(device, rows, width, features, THIRD):
            shape = " x ".join(map(str, (rows, width, *features)))
            raced = race(f"{name}, {shape}", {n: contenders[n] for n in (BASELINE, "bridge")})
            yield raced.speedup("bridge", BASELINE, at_least=1)
    x = torch.ones(8, 128, 768, device=device)
    calls = {BASELINE: lambda: _flatten(x), "bridge": lambda: torch_bridge.flatten_bn(x)}
    yield race("flatten_bn, 8 x 128 x 768", calls).speedup("bridge", BASELINE, at_least=1)


def by_fill(device: str) -> Iterator[Figure]:
    for fill in FILLS:
        name, contenders, _ = next(_works(device, 32, 512, (768,), fill))
        raced = race(f"{name}, 32 x 512 x 768", {n: contenders[n] for n in (BASELINE, "bridge")})
        yield raced.speedup("bridge", BASELINE, fill=fill)


def as_bert_padding(device: str) -> Iterator[Figure]:
    for rows, width in ((8, 128), (16, 256), (32, 512)):
        yield from _bert_padding(device, rows, width)


def _bert_padding(device: str, rows: int, width: int) -> Iterator[Figure]:
    mask = torch.tensor(padded_batch(rows, width, THIRD)[1], device=device)
    x = torch.tensor(normal(0, rows, width, 768), device=device)
    tokens, indices, *_ = baselines.unpad_with_nonzero(x, mask)
    unpad = {
        "nonzero and gather": lambda: baselines.unpad_with_gather(x, mask),
        "nonzero and indexing": lambda: baselines.unpad_with_nonzero(x, mask),
        "bridge": lambda: bert_padding.unpad_input(x, mask)[:4],
    }
    pad = {
        "indexing": lambda: baselines.pad_by_indexing(tokens, indices, rows, width),
        "bridge": lambda: bert_padding.pad_input(tokens, indices, rows, width),
    }
    for name, contenders in (("unpad_input", unpad), ("pad_input", pad)):
        raced = race(f"bert_padding.{name}, {rows} x {width} x 768", contenders, seconds=2)
        yield from (raced.speedup("bridge", rival, at_least=1) for rival in list(contenders)[:-1])


def _flatten(x):
    return x.flatten(0, 1) if isinstance(x, torch.Tensor) else torch.cat(x)


def _works(device: str, rows: int, width: int, features: tuple, fill: float) -> Iterator[tuple]:
    """For each function: its name, its contenders, and copies of the bytes that it writes."""
    mask = torch.tensor(padded_batch(rows, width, fill)[1], device=device)
    x = torch.tensor(normal(0, rows, width, *features), device=device)
    packed, indices, offsets, _ = baselines.unpad_with_nonzero(x, mask)
    spans = offsets.diff(), offsets

    def jitted(function, *tensors):
        return partial(jax.jit(function), *map(_array, tensors))

    def copies(tensor):
        return {COPY: tensor.clone, JIT_COPY: jitted(jnp.copy, tensor)}

    unpad = partial(jaxpack.unpad_input, capacity=len(packed))
    yield (
        "unpad_input",
        {
            BASELINE: lambda: baselines.unpad_with_nonzero(x, mask)[:3],
            "bridge": lambda: torch_bridge.unpad_input(x, mask)[:3],
            "jit": jitted(lambda x, mask: unpad(x, mask)[:3], x, mask),
            UNCHECKED: jitted(lambda x, mask: unpad(x, mask, check=False)[:3], x, mask),
            "transformers": lambda: theirs._unpad_input(x, mask)[:3],
        },
        copies(packed),
    )
    yield (
        "pad_input",
        {
            BASELINE: lambda: baselines.pad_by_indexing(packed, indices, rows, width),
            "bridge": lambda: torch_bridge.pad_input(packed, indices, rows, width)[0],
            "jit": jitted(lambda *x: jaxpack.pad_input(*x, rows, width)[0], packed, indices),
            "transformers": lambda: theirs._pad_input(packed, indices, rows, width),
        },
        copies(x),
    )
    output = packed[None]
    yield (
        "postprocess_packed_seqs",
        {
            BASELINE: lambda: baselines.restore_row_by_row(output, *spans, width),
            "bridge": lambda: torch_bridge.postprocess_packed_seqs(output, *spans, width),
            "jit": jitted(lambda *x: jaxpack.postprocess_packed_seqs(*x, width), output, *spans),
        },
        copies(x),
    )
    if not features:
        return
    images = packed + 1
    target = packed.clone()

    def merge(x, ids, images, check=True):
        return jaxpack.merge_multimodal_embeddings(ids, x, images, 1, check=check)

    yield (
        "merge_multimodal_embeddings",
        {
            BASELINE: partial(baselines.merge_by_boolean_assignment, mask, x.clone(), images, 1),
            "bridge": partial(torch_bridge.merge_multimodal_embeddings, mask, x.clone(), images, 1),
            "jit": _donating(merge, x, mask, images),
            UNCHECKED: _donating(partial(merge, check=False), x, mask, images),
        },
        {
            COPY: lambda: target.copy_(images),
            JIT_COPY: _donating(lambda _, images: jnp.copy(images), target, images),
        },
    )


def _array(tensor: torch.Tensor) -> jax.Array:
    return jnp.array(tensor.cpu().numpy())


def _donating(function, *tensors):
    jitted = jax.jit(function, donate_argnums=0, keep_unused=True)
    arrays = list(map(_array, tensors))

    def call():
        arrays[0] = jitted(*arrays)
        return arrays[0]

    return call


def scratch_memory(device: str) -> Iterator[Figure]:
    mask = jnp.asarray(padded_batch(32, 512)[1])
    unpad = jax.jit(partial(jaxpack.unpad_input, capacity=int(mask.sum())))
    compiled = unpad.lower(jnp.zeros((32, 512, 768)), mask).compile()
    scratch = compiled.memory_analysis().temp_size_in_bytes / mask.size
    measure = "jit: memory besides the output, for each slot of 3,072 B"
    yield Figure("unpad_input, 32 x 512 x 768", measure, scratch, unit=" B")


PARTS = (large, other_sizes, by_fill, as_bert_padding, scratch_memory)
