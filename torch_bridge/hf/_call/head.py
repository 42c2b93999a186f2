"""Run a language model's own output layer and loss on one row that holds only the tokens needed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from jaxpack._core.fills import IGNORED_LABEL
from torch_bridge._interop.exchange import from_host
from torch_bridge._ops.moves import take_rows
from torch_bridge.hf._call.inputs import LABELS, Batch
from torch_bridge.hf._call.rows import layout_of, to_full_grid, to_grid
from torch_bridge.hf._model.packable import Head

# With this keyword, trl's trainers get scores for each label in place of the logits.
SCORES_ONLY = "fused_lm_head"


class PackedHead:
    """The head's part of one call. It gets the usual inputs, with `inputs` in place of some."""

    def __init__(self, batch: Batch, loss_only: bool, returned: np.ndarray) -> None:
        """`returned` marks the same tokens in the grid that the caller gets."""
        given = batch.given
        width = returned.shape[1]
        ignored = given.get("ignore_index", IGNORED_LABEL)
        self._shifts = batch.target.head is Head.NEXT_TOKEN and "shift_labels" not in given
        self._scores_only = bool(given.get(SCORES_ONLY))
        self._drops_logits = bool(batch.labels) and self._scores_only
        self._drops_logits |= loss_only and "labels" in given

        # What the state of each token has to predict.
        targets = np.full(batch.real.shape, ignored)
        if batch.labels:
            labels = batch.labels[LABELS["shift_labels" in given]][:, int(self._shifts) :]
            targets[:, : labels.shape[1]] = labels
        targets = targets[batch.real]
        kept = min(given.get("logits_to_keep") or width, width)
        first = width - kept
        is_needed = targets != ignored if self._drops_logits else np.nonzero(returned)[1] >= first
        needed = np.zeros_like(returned)
        needed[returned] = is_needed
        self._layout = layout_of(needed[:, first:], batch.mask)
        sources = np.flatnonzero(batch.real)[is_needed]
        self._count = len(sources)

        # The model shifts the row's labels, so its last label needs a token more. With no token at
        # all the output layer must still run, for its gradient and for the other ranks.
        row = np.concatenate([np.full(int(self._shifts), ignored), targets[is_needed]])
        length = self._count + (self._shifts and row[-1] != ignored) if self._count else 2
        row = np.pad(row, (0, 2), constant_values=ignored)[:length]
        sources = np.pad(sources, (0, length - self._count))
        self._sources, labels_in_row = from_host(np.stack([sources, row]), batch.mask)
        self.inputs: dict[str, Any] = dict.fromkeys(batch.labels, labels_in_row[None])
        if "logits_to_keep" in given:
            self.inputs["logits_to_keep"] = 0

    def select(self, hidden: Tensor) -> Tensor:
        """From the last states on the grid to the head's row."""
        return take_rows(hidden.flatten(0, 1), self._sources)[None]

    def spread(self, output: Any, *, with_zeros: bool) -> dict[str, Tensor | None]:
        """The outputs that came from the head's row, on the grid."""
        if self._scores_only:
            scores = {k: x for k, x in output.items() if isinstance(x, Tensor) and x.ndim > 1}
            return {name: self._spread_scores(x) for name, x in scores.items()}
        logits = None if self._drops_logits else output.get("logits")
        if logits is not None and logits.ndim == 3:
            move = to_grid if with_zeros else to_full_grid
            logits = move(logits[:, : self._count], self._layout)
        return {"logits": logits} if "logits" in output else {}

    def mover(self) -> Callable[[Tensor], Tensor]:
        """A function from the head's row to the grid, which keeps nothing else of this call."""
        count = self._count
        layout = self._layout
        return lambda row: to_grid(row[:, :count], layout)

    def _spread_scores(self, scores: Tensor) -> Tensor:
        """Labels that the model shifts have no score for the last column."""
        grid = to_grid(scores[:, : self._count], self._layout)
        return grid[:, :-1] if self._shifts else grid
