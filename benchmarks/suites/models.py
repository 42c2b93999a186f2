"""transformers models on real text, packed against padded."""

import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import torch_bridge
from benchmarks.harness import Figure, race
from jaxpack.demo.corpus import as_tokens, docstrings
from torch_bridge.hf import packed_forward, response_log_probs

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def run(device: str) -> Iterator[Figure]:
    texts = docstrings()
    yield from training(texts, device)
    for name, rows in ((SMOL_LM, log_probabilities), (SMOL_VLM, merged_embeddings)):
        try:
            loaded = pretrained(name, device)
        except OSError as error:
            print(f"Skipping {name}, which did not download: {error}", file=sys.stderr)
        else:
            yield from rows(texts, *loaded)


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


def log_probabilities(texts: list[str], model: Any, tokenizer: Any) -> Iterator[Figure]:
    sequences = tokenizer(texts).input_ids
    for rows, width, rounds in ((8, 192, 5), (16, 256, 3)):
        yield from score_batch(model, draw(sequences, rows, width, fill=0.4), rounds)


def score_batch(model: Any, batch: list[list[int]], rounds: int) -> Iterator[Figure]:
    ids, mask = pad(batch, model.device)
    scored = mask * (mask.cumsum(1) > 1)

    def from_logits(logits: Any) -> torch.Tensor:
        """Every contender takes the softmax of real tokens only."""
        rows = zip(logits, ids, map(len, batch), strict=True)
        return torch.cat(
            [x[: n - 1].log_softmax(-1).gather(1, y[1:n, None])[:, 0] for x, y, n in rows]
        )

    def one_at_a_time() -> Iterator[torch.Tensor]:
        for row, sequence in zip(ids, batch, strict=True):
            yield model(row[None, : len(sequence)], use_cache=False).logits[0]

    contenders = {
        "the padded batch": lambda: from_logits(model(ids, mask, use_cache=False).logits),
        "one sequence at a time": lambda: from_logits(one_at_a_time()),
        "packed_forward": lambda: from_logits(packed_forward(model, ids, mask).logits),
        "response_log_probs": lambda: response_log_probs(model, ids, mask, scored)[0][scored == 1],
    }
    shape = f"{ids.shape[0]} x {ids.shape[1]}, {mask.float().mean():.0%} real"
    work = f"SmolLM2-135M-Instruct log-probabilities, {shape}"
    results: list[torch.Tensor] = []

    def keep(result: torch.Tensor) -> torch.Tensor:
        results.append(result)
        return result

    with torch.no_grad():
        timed = race(work, contenders, view=keep, tolerance=1e-4, min_rounds=rounds)
    gap = max(float((ours - results[0]).abs().max()) for ours in results[2:])
    yield Figure(work, "largest difference from the padded batch", gap, "", at_most=1e-4)
    yield timed.speedup("response_log_probs", "the padded batch", at_least=2.2)
    yield timed.speedup("packed_forward", "the padded batch", at_least=2.2)
    yield timed.speedup("response_log_probs", "one sequence at a time")


def image_prompts(texts: list[str], processor: Any) -> Any:
    """Two padded prompts, with one image and with two."""
    noise = np.random.default_rng(0).integers(0, 256, (3, 48, 64, 3), np.uint8)
    images = [Image.fromarray(pixels) for pixels in noise]
    prompts = [f"<image>{texts[0][:100]}", f"{texts[1][:50]}<image>{texts[2][:50]}<image>?"]
    return processor(
        text=prompts, images=[images[:1], images[1:]], padding=True, return_tensors="pt"
    )


def merged_embeddings(texts: list[str], model: Any, processor: Any) -> Iterator[Figure]:
    inputs = image_prompts(texts, processor).to(model.device)
    ids, image_id = inputs.input_ids, model.config.image_token_id
    work = "SmolVLM-256M-Instruct, merging 3 images into 2 prompts"
    with torch.no_grad():
        features = model.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask)
        images, embed = features.pooler_output, model.get_input_embeddings()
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


def training(texts: list[str], device: str) -> Iterator[Figure]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    batch = draw([as_tokens(text).tolist() for text in texts], rows=16, width=512, fill=0.3)
    features = [{"input_ids": sequence} for sequence in batch]
    ids, mask = pad(batch, device)
    labels = ids.masked_fill(mask == 0, -100)

    def step(forward: Callable[..., Any], *args: Any, **inputs: Any) -> tuple[torch.Tensor, ...]:
        loss = forward(*args, **inputs).loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    def collated(collate: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        inputs = collate(features).items()
        return step(model, **{k: v.to(device) if torch.is_tensor(v) else v for k, v in inputs})

    theirs = transformers.DataCollatorWithFlattening()
    contenders = {
        "the padded batch": lambda: step(model, ids, mask, labels=labels),
        "packed_forward": lambda: step(packed_forward, model, ids, mask, labels=labels),
        "DataCollatorWithFlattening": lambda: collated(theirs),
    }
    work = "Llama of 2 layers, width 256: loss and gradients, 16 x 512, 30% real"
    timed = race(work, contenders, tolerance=1e-4, min_rounds=5)
    yield timed.speedup("packed_forward", "the padded batch")
    yield timed.speedup("packed_forward", "DataCollatorWithFlattening")
