"""transformers models on real text, packed against padded."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import torch_bridge
from benchmarks import padded
from benchmarks.batches import pairs, tokens_saved
from benchmarks.harness import Figure, race
from jaxpack._cli.corpus import as_tokens, docstrings
from torch_bridge.hf import enable_packing, packed_forward, response_log_probs

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def pretrained(name: str, device: str) -> tuple[Any, Any]:
    """A float32 model, and what turns text into its inputs."""
    if name == SMOL_VLM:
        reader = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
        auto: Any = transformers.AutoModelForImageTextToText
    else:
        reader = transformers.AutoTokenizer.from_pretrained(name)
        auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(name, dtype=torch.float32).to(device), reader


def draw(sequences: list[list[int]], rows: int, width: int, fill: float) -> list[list[int]]:
    """The first random batch that is `width` wide and has `fill` of its slots real."""
    sampler = random.Random(0)
    while True:
        batch = [sequence[:width] for sequence in sampler.sample(sequences, rows)]
        lengths = [len(sequence) for sequence in batch]
        if max(lengths) == width and 0 <= sum(lengths) / (rows * width) - fill < 0.005:
            return batch


def pad(batch: list[list[int]], device: Any) -> tuple[torch.Tensor, torch.Tensor]:
    rows = [torch.tensor(sequence, device=device) for sequence in batch]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    return ids.clamp(min=0), (ids >= 0).long()


def scoring(device: str) -> Iterator[Figure]:
    model, tokenizer = pretrained(SMOL_LM, device)
    batch = draw(tokenizer(docstrings()).input_ids, 16, 256, fill=0.4)
    ids, mask = pad(batch, model.device)
    scored = mask * (mask.cumsum(1) > 1)

    def from_logits(logits: Any) -> torch.Tensor:
        rows = zip(logits, ids, map(len, batch), strict=True)
        return torch.cat(
            [x[: n - 1].log_softmax(-1).gather(1, y[1:n, None])[:, 0] for x, y, n in rows]
        )

    def one_at_a_time() -> Iterator[torch.Tensor]:
        for row, sequence in zip(ids, batch, strict=True):
            yield model(row[None, : len(sequence)], use_cache=False).logits[0]

    rivals = {
        name: functools.partial(padded.log_probs, twin, ids, mask, scored)
        for name, twin in padded.with_each_attention(model).items()
    }
    contenders = rivals | {
        "one sequence at a time": lambda: from_logits(one_at_a_time()),
        "response_log_probs": lambda: response_log_probs(model, ids, mask, scored)[0][scored == 1],
    }
    shape = f"{ids.shape[0]} x {ids.shape[1]}, {mask.float().mean():.0%} real"
    work = f"SmolLM2-135M-Instruct log-probabilities, {shape}"
    results: list[torch.Tensor] = []

    def keep(result: torch.Tensor) -> torch.Tensor:
        results.append(result)
        return result

    with torch.no_grad():
        timed = race(work, contenders, view=keep, tolerance=1e-4, min_rounds=3)
    gap = float((results[-1] - results[0]).abs().max())
    yield Figure(work, "largest difference from the padded batch", gap, "", at_most=1e-4)
    saved = tokens_saved(mask)
    fastest = timed.fastest(rivals)
    yield timed.speedup("response_log_probs", fastest, tokens_saved=saved, at_least=0.8 * saved)
    yield timed.speedup("response_log_probs", "one sequence at a time", tokens_saved=1.0)


def image_prompts(texts: list[str], processor: Any) -> Any:
    """Two padded prompts, with one image and with two."""
    noise = np.random.default_rng(0).integers(0, 256, (3, 48, 64, 3), np.uint8)
    images = [Image.fromarray(pixels) for pixels in noise]
    prompts = [f"<image>{texts[0][:100]}", f"{texts[1][:50]}<image>{texts[2][:50]}<image>?"]
    return processor(
        text=prompts, images=[images[:1], images[1:]], padding=True, return_tensors="pt"
    )


def merging(device: str) -> Iterator[Figure]:
    model, processor = pretrained(SMOL_VLM, device)
    inputs = image_prompts(docstrings(), processor).to(model.device)
    ids = inputs.input_ids
    image_id = model.config.image_token_id
    work = "SmolVLM-256M-Instruct, merging 3 images into 2 prompts"
    with torch.no_grad():
        features = model.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask)
        images = features.pooler_output
        embed = model.get_input_embeddings()
        contenders = {
            "the model's own": lambda: model.model.inputs_merger(
                ids, embed(ids), torch.cat(images)
            ),
            "merge_multimodal_embeddings": lambda: torch_bridge.merge_multimodal_embeddings(
                ids, embed(ids), images, image_id
            ),
        }
        timed = race(work, contenders)
        theirs, ours = (merge() for merge in contenders.values())
    gap = float((ours - theirs).abs().max())
    yield Figure(work, "largest difference from the model's own", gap, "", at_most=0)
    yield timed.speedup("merge_multimodal_embeddings", "the model's own")


def training(device: str) -> Iterator[Figure]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    sequences = [as_tokens(text).tolist() for text in docstrings()]
    ragged = draw(sequences, rows=16, width=512, fill=0.3)
    yield _against_padded(model, ragged)
    yield _against_padded(model, [x[:512] for x in sequences if len(x) >= 512][:16])
    yield _against_flattening(model, ragged)


def _step(model: Any, loss_of: Callable[[], torch.Tensor]) -> Callable[[], tuple]:
    return lambda: (loss := loss_of(), *torch.autograd.grad(loss, list(model.parameters())))


def _title(mask: torch.Tensor) -> str:
    real = mask.float().mean()
    return f"Llama of 2 layers, width 256: loss and gradients, 16 x 512, {real:.0%} real"


def _against_padded(model: Any, batch: list[list[int]]) -> Figure:
    ids, mask = pad(batch, model.device)
    inputs = {"labels": ids.masked_fill(mask == 0, -100), "use_cache": False}
    rivals = {
        name: _step(model, functools.partial(padded.causal_loss, twin, ids, mask))
        for name, twin in padded.with_each_attention(model).items()
    }
    ours = _step(model, lambda: packed_forward(model, ids, mask, **inputs).loss)
    timed = race(_title(mask), rivals | {"packed_forward": ours}, tolerance=1e-4, min_rounds=5)
    saved = tokens_saved(mask)
    goals = {"at_least": 0.8 * saved} if saved > 1 else {"at_least": 0.9, "at_most": 1.1}
    return timed.speedup("packed_forward", timed.fastest(rivals), tokens_saved=saved, **goals)


def _against_flattening(model: Any, batch: list[list[int]]) -> Figure:
    """Collating is timed too. Under SDPA, transformers masks all the pairs of a flattened row."""
    flatten = transformers.DataCollatorWithFlattening()
    packing = enable_packing(padded.twin(model))

    def theirs() -> torch.Tensor:
        inputs = flatten([{"input_ids": sequence} for sequence in batch])
        inputs = {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in inputs.items()}
        return model(**inputs, use_cache=False).loss

    def ours() -> torch.Tensor:
        ids, mask = pad(batch, model.device)
        labels = ids.masked_fill(mask == 0, -100)
        return packing(ids, attention_mask=mask, labels=labels, use_cache=False).loss

    rival = "DataCollatorWithFlattening"
    contenders = {rival: _step(model, theirs), "enable_packing": _step(model, ours)}
    timed = race(_title(pad(batch, "cpu")[1]), contenders, tolerance=1e-4, min_rounds=5)
    padded.check_ran_packed(packing)
    lengths = list(map(len, batch))
    saved = sum(lengths) ** 2 / pairs(lengths, causal=True)
    return timed.speedup("enable_packing", rival, tokens_saved=1.0, pairs_saved=saved, at_least=1)


PARTS = (training, scoring, merging)
