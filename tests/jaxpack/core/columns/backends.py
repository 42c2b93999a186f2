"""One way to call the column functions on either backend, and models that see every mistake."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxpack


@dataclasses.dataclass(frozen=True)
class Backend:
    api: Any
    array: Callable[[np.ndarray], Any]

    def features(self, **entries):
        return {
            key: self.array(np.asarray(value)) if isinstance(value, list | np.ndarray) else value
            for key, value in entries.items()
        }

    def text(self, ids, **entries):
        """A column whose ids are masked where they are 0."""
        ids = np.asarray(ids, np.int64)
        return self.features(input_ids=ids, attention_mask=(ids != 0).astype(np.int64), **entries)


def backend_named(name):
    if name == "torch":
        import torch

        import torch_bridge

        return Backend(torch_bridge, torch.tensor)
    return Backend(jaxpack, jnp.asarray if name == "jax" else np.asarray)


class Recorder:
    """Embeds a token as its id, and a sentence as its masked sum. Keeps what it was called with."""

    def __init__(self):
        self.calls = []
        self.keywords = []

    def __call__(self, features, **keywords):
        self.calls.append(features)
        self.keywords.append(keywords)
        ids = features["input_ids"]
        mask = features.get("attention_mask", ids != 0)
        return {
            "token_embeddings": ids[..., None] * 1.0,
            "attention_mask": mask,
            "sentence_embedding": (ids * mask).sum(1)[:, None] * 1.0,
        }

    def seen(self, key):
        return [plain(call.get(key)) for call in self.calls]

    def shapes(self, key="input_ids"):
        return [tuple(call[key].shape) for call in self.calls]


def plain(value):
    """`value` with every array as nested lists."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def notes(caplog):
    return [
        record.getMessage()
        for record in caplog.records
        if record.name == "jaxpack.columns" and record.levelno == logging.WARNING
    ]


def padded(rows, width=None, left=False):
    width = max(map(len, rows), default=0) if width is None else width
    grid = np.zeros((len(rows), width), np.int64)
    for line, row in zip(grid, rows, strict=True):
        start = width - len(row) if left else 0
        line[start : start + len(row)] = row
    return grid
