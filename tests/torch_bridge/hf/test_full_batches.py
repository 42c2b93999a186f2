"""The grids of `PackedBatches(pad_to=...)` give the loss of each example alone, and run packed."""

import numpy as np
import pytest

from jaxpack.data import PackedBatches
from tests.torch_bridge.hf import tiny
from tests.torch_bridge.hf.tiny import torch, transformers
from torch_bridge import hf

SEQUENCES = [np.random.default_rng(n).integers(4, tiny.IMAGE, n) for n in (11, 2, 7, 3, 12, 4, 5)]
TEXTS = [{"input_ids": ids, "labels": ids} for ids in SEQUENCES]
CLASSES = [{"input_ids": ids, "labels": len(ids) % 2} for ids in SEQUENCES]
SHAPE = {"buckets": 24, "pad_to": 12, "max_segments": 6, "fill": {"input_ids": tiny.PAD}}


def loss_alone(model, examples):
    """The mean over all labels, from one call for each example."""
    losses = [
        model(**{k: torch.tensor(v, device=tiny.DEVICE)[None] for k, v in x.items()}).loss
        for x in examples
    ]
    counts = [max(np.size(x["labels"]) - 1, 1) for x in examples]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize(
    ("kind", "head", "examples"),
    [
        ("llama", "CausalLM", TEXTS),
        ("gpt2", "CausalLM", TEXTS),
        ("llama", "SequenceClassification", CLASSES),
        ("bert", "SequenceClassification", CLASSES),
    ],
)
def test_a_loaders_batch_goes_straight_into_the_model(kind, head, examples):
    model = tiny.model(kind, head)
    batches = PackedBatches(examples, overlong="split", **SHAPE)
    for batch in torch.utils.data.DataLoader(batches, batch_size=None):
        ids = batch["example_ids"].tolist()
        assert -1 in ids
        expected = loss_alone(model, [examples[at] for at in ids if at >= 0])
        hf.enable_packing(model)
        loss = model(**{name: x.to(tiny.DEVICE) for name, x in batch.items()}).loss
        assert hf.stats(model).packed == 1
        tiny.assert_same_training(model, loss, expected)
        hf.disable_packing(model)


def test_an_empty_row_counts_in_a_regression_so_it_runs_padded():
    model = tiny.model("bert", "SequenceClassification", num_labels=1)
    scores = [x | {"labels": np.float32(0.5)} for x in CLASSES]
    batch = PackedBatches(scores, **SHAPE)[0]
    with pytest.warns(UserWarning, match="a row of attention_mask is empty"):
        hf.enable_packing(model)(**{k: torch.tensor(x).to(tiny.DEVICE) for k, x in batch.items()})


@pytest.mark.heavy
def test_a_trainer_takes_the_steps_of_a_plain_loop(tmp_path):
    batches = PackedBatches(TEXTS, order_version=3, **SHAPE)
    assert len(batches) == 2
    model = hf.enable_packing(tiny.model("llama", "CausalLM"))
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.5,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        use_cpu=tiny.DEVICE == "cpu",
    )

    def collate(one):
        return {name: torch.as_tensor(x) for name, x in one[0].items()}

    transformers.Trainer(model, arguments, collate, batches).train()
    assert (hf.stats(model).packed, hf.stats(model).tokens) == (2, batches.counts.tokens)

    plain = tiny.model("llama", "CausalLM")
    losses = [loss_alone(plain, [x]) * (len(x["labels"]) - 1) for x in TEXTS]
    (sum(losses) / sum(len(x["labels"]) - 1 for x in TEXTS)).backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    tiny.assert_close(model.state_dict(), plain.state_dict())
