"""The model of the third notebook, trained as it is there."""

import jax
import matplotlib.pyplot as plt
import nbformat
import numpy as np
import optax
import pytest
from flax import nnx

from tests.processes import ROOT


@pytest.mark.slow
def test_it_compiles_once_for_each_pair_of_buckets_and_matches_each_example_alone(monkeypatch):
    monkeypatch.setattr(plt, "show", plt.close)
    names = {"__name__": "__main__"}
    for cell in nbformat.read(ROOT / "notebooks/3-text-with-images.ipynb", 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
    steps = list(names["batches"][:100])
    losses = names["losses"]
    model = names["model"]
    pairs = {(len(batch["input_ids"]), len(batch["patches"])) for batch in steps}
    assert sorted(names["compiled"]) == sorted(pairs) and len(pairs) > 1
    assert len(losses) == 100 and np.mean(losses[-10:]) < losses[0] / 5
    assert len({int(batch["num_patches"]) for batch in steps}) > 20

    def loss_alone(model, examples):
        parts = []
        for example in examples:
            logits = names["alone"](model, np.array(example["input_ids"]), example["patches"])
            labels = np.array(example["labels"][1:])
            scored = np.flatnonzero(labels != -100)
            parts.append(
                optax.softmax_cross_entropy_with_integer_labels(logits[scored], labels[scored])
            )
        return jax.numpy.concatenate(parts).mean()

    for batch in {len(batch["patches"]): batch for batch in steps}.values():
        examples = [names["examples"][at] for at in batch["example_ids"] if at >= 0]
        got = nnx.jit(nnx.value_and_grad(names["loss_of"]))(model, batch)
        expected = nnx.value_and_grad(loss_alone)(model, examples)
        for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5)
