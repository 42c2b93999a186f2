"""Run a language model's own output layer and loss on one row that holds only the tokens needed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxpack._core.fills import IGNORED_LABEL
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._ops.moves import filled_unless, take_rows
from torch_bridge.hf._inputs import LABELS, Batch
from torch_bridge.hf._models import Head
from torch_bridge.hf._places import Places

# With this keyword, trl's trainers get scores for each label in place of the logits.
SCORES_ONLY = "fused_lm_head"


class PackedHead:
    """The head's part of one call. It gets the usual inputs, with `inputs` in place of some."""

    def __init__(self, batch: Batch, loss_only: bool) -> None:
        given, (rows, width) = batch.given, batch.outer.shape
        labels = {name: batch.outer.take(given[name]) for name in LABELS if name in given}
        self._shifts = batch.target.head is Head.NEXT_TOKEN and "shift_labels" not in labels
        if self._shifts and labels:
            # A sequence's first label would go to the sequence before it.
            follows = from_host(batch.ranks[None] > 0, labels["labels"])
            labels["labels"] = filled_unless(follows, labels["labels"], IGNORED_LABEL)
        self._scores_only = bool(given.get(SCORES_ONLY))
        self._drops_logits = bool(labels) and (loss_only or self._scores_only)
        kept = min(given.get("logits_to_keep") or width, width)
        row, column = np.divmod(batch.cells, width)
        needed = column >= width - kept
        if self._drops_logits:
            needed = to_host(list(labels.values())[-1])[0] != IGNORED_LABEL
            needed[:-1] |= needed[1:] & self._shifts
        self._count = int(needed.sum())
        cells = row * kept + column - (width - kept)
        self._places = Places((rows, kept), cells[needed], batch.mask)
        self._sources = batch.inner.cells
        if not needed.all():
            chosen = from_host(np.flatnonzero(needed), batch.mask)
            self._sources = self._sources[chosen]
            labels = {name: take_rows(x[0], chosen)[None] for name, x in labels.items()}
        if not self._count:
            # The output layer must still run, for its gradient and for the other ranks.
            self._sources = self._sources.new_zeros(2)
            labels = {name: x.new_full((1, 2), IGNORED_LABEL) for name, x in labels.items()}
        self.inputs: dict[str, Any] = dict(labels)
        if "logits_to_keep" in given:
            self.inputs["logits_to_keep"] = 0

    def select(self, hidden: Tensor) -> Tensor:
        """From the last states on the grid to the head's row."""
        return take_rows(hidden.flatten(0, 1), self._sources)[None]

    def spread(self, output: Any) -> dict[str, Tensor | None]:
        """The outputs that came from the head's row, on the caller's grid."""
        if self._scores_only:
            scores = {k: x for k, x in output.items() if torch.is_tensor(x) and x.ndim > 1}
            return {name: self._spread_scores(x) for name, x in scores.items()}
        logits = None if self._drops_logits else output.get("logits")
        if logits is not None and logits.ndim == 3:
            logits = self._places.spread(logits[:, : self._count])
        return {"logits": logits} if "logits" in output else {}

    def _spread_scores(self, scores: Tensor) -> Tensor:
        """Shifted labels have no score for column 0."""
        if self._shifts:
            scores = torch.cat([scores.new_zeros(1, 1, *scores.shape[2:]), scores], 1)
        return self._places.spread(scores[:, : self._count])[:, int(self._shifts) :]
