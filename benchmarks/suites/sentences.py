"""The column functions and `hf.encode`, against sentence-transformers' own, on real text."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.losses import merged_forward as theirs
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import torch_bridge
from benchmarks import padded
from benchmarks.batches import tokens_saved
from benchmarks.harness import Figure, race
from jaxpack._cli.corpus import docstrings
from torch_bridge import hf

THEIRS = "sentence-transformers"


def encoding(device: str) -> Iterator[Figure]:
    return encode(*model_and_texts(device), 64)


def encoding_more(device: str) -> Iterator[Figure]:
    """encode sorts by length, so the more sentences a call has, the less padding there is."""
    model, texts = model_and_texts(device)
    for count in (128, 512):
        yield from encode(model, texts, count)


def model_and_texts(device: str) -> tuple[SentenceTransformer, list[str]]:
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device).eval()
    return model, sample_texts(model)


def saved_against(model: SentenceTransformer, rival: Callable[[], object]) -> float:
    with padded.watching(model.transformers_model.get_input_embeddings()) as masks:
        rival()
    return tokens_saved(*masks)


def sample_texts(model: SentenceTransformer) -> list[str]:
    """Docstrings of at least 5 tokens in a seeded order. The model cuts them at 256."""
    texts = docstrings()
    ids = model.tokenizer(texts, truncation=True)["input_ids"]
    return [texts[i] for i in np.random.default_rng(0).permutation(len(texts)) if len(ids[i]) >= 5]


def encode(model: SentenceTransformer, texts: list[str], count: int) -> Iterator[Figure]:
    """Against `model.encode` at the best of several batch sizes."""
    texts = texts[:count]
    sizes = (4, 8, 16, 32) if model.device.type == "cpu" else (16, 32, 64, 128, 256)
    rivals = {
        f"encode in batches of {size}": functools.partial(model.encode, texts, batch_size=size)
        for size in sizes
    }
    contenders = rivals | {"hf.encode": lambda: hf.encode(model, texts)}
    work = f"all-MiniLM-L6-v2, {count} sentences of 5 to 256 tokens"
    result = race(work, contenders, tolerance=1e-5, min_rounds=3 if count > 128 else 5)
    best = result.fastest(rivals)
    saved = saved_against(model, rivals[best])
    yield result.speedup("hf.encode", best, tokens_saved=saved, at_least=1)


def training(device: str, rows: int = 8) -> Iterator[Figure]:
    """Forward, backward and AdamW, with dropout off so that the losses can be compared."""
    model, texts = model_and_texts(device)
    documents = [texts[i * rows : (i + 1) * rows] for i in range(5)]
    queries = [" ".join(text.split()[:8]) for text in documents[0]]
    columns = [
        {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in model.preprocess(c).items()}
        for c in (queries, *documents)
    ]
    ranking = MultipleNegativesRankingLoss(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step(embed: Any) -> torch.Tensor:
        embeddings = embed(model, [dict(column) for column in columns])
        loss = ranking.compute_loss_from_embeddings(embeddings, None)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def by_length(size: int, model: Any, columns: Any) -> list[torch.Tensor]:
        """All the rows sorted by length, in batches that are each cut to their longest."""
        merged = theirs.merge_feature_batches(columns)
        lengths, order = merged["attention_mask"].sum(1).sort()
        embeddings = []
        for chosen, longest in zip(order.split(size), lengths.split(size), strict=True):
            width = int(longest[-1])
            batch = {k: v[chosen, :width] if torch.is_tensor(v) else v for k, v in merged.items()}
            embeddings.append(model(batch)["sentence_embedding"])
        return list(torch.cat(embeddings)[order.argsort()].split(rows))

    in_order = {f"sorted batches of {n}": functools.partial(by_length, n) for n in (4, 8, 16)}
    ways = {
        THEIRS: theirs.embed_columns,
        **in_order,
        "embed_columns": torch_bridge.embed_columns,
        "embed_columns_packed": torch_bridge.embed_columns_packed,
    }
    contenders = {name: functools.partial(step, embed) for name, embed in ways.items()}
    work = f"all-MiniLM-L6-v2 training step, {rows} x (query, positive, 4 negatives)"
    result = race(work, contenders, tolerance=1e-5, min_rounds=5)
    for rival, goal in ((THEIRS, 2), (result.fastest(in_order), 1)):
        saved = saved_against(model, contenders[rival])
        yield result.speedup("embed_columns_packed", rival, tokens_saved=saved, at_least=goal)
    yield result.speedup("embed_columns", THEIRS, tokens_saved=1.0, at_least=0.95)


def drop_ins(device: str) -> Iterator[Figure]:
    """The functions alone: the model only looks its tokens up, so it hides none of their cost."""
    table = torch.randn(1000, 32, device=device)

    def model(features: Any) -> dict[str, torch.Tensor]:
        tokens = torch.nn.functional.embedding(features["input_ids"], table)
        return {**features, "token_embeddings": tokens, "sentence_embedding": tokens[:, 0]}

    for rows, width in ((8, 128), (64, 512), (256, 1024)):
        ragged = [_column(rows, width - i * width // 16, device) for i in range(5)]
        even = [_column(rows, width, device)] * 5
        cases = [
            ("merge_feature_batches", "5 columns of different widths", (ragged,)),
            ("merge_feature_batches", "5 columns of one width", (even,)),
            ("chunked_padded_forward", "4 chunks", (model, ragged[0], None, rows // 4)),
            ("embed_columns", "5 columns", (model, ragged)),
            ("embed_columns_padded", "5 columns in 10 chunks", (model, ragged, rows // 2)),
        ]
        for name, what, arguments in cases:
            contenders = {
                label: functools.partial(getattr(library, name), *arguments)
                for label, library in ((THEIRS, theirs), (name, torch_bridge))
            }
            result = race(f"{rows} x {width}, {what}", contenders, view=_tensors, seconds=0.6)
            yield result.speedup(name, THEIRS, at_least=0.95 if name == "embed_columns" else 1)


def _column(rows: int, width: int, device: str) -> dict[str, Any]:
    """About a third of the tokens are real, and the first row is full."""
    random = np.random.default_rng(width)
    lengths = np.clip(random.exponential(width / 3, rows), 1, width)
    mask = torch.tensor(np.arange(width) < np.append(width, lengths[1:])[:, None]).long()
    ids = torch.tensor(random.integers(1, 1000, (rows, width))) * mask
    tensors = {"input_ids": ids, "token_type_ids": torch.zeros_like(ids), "attention_mask": mask}
    return {**{key: value.to(device) for key, value in tensors.items()}, "modality": "text"}


def _tensors(result: Any) -> Any:
    if isinstance(result, dict):
        return {key: value for key, value in result.items() if key != "modality"}
    return result


PARTS = (training, encoding, encoding_more, drop_ins)
