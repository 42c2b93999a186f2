import copy
import subprocess
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpack
from tests.torch_bridge.hf import pictures, shrink, tiny
from tests.torch_bridge.hf.tiny import assert_close, torch, transformers
from torch_bridge.collate import FlatteningCollator

BUCKETS = jaxpack.Buckets([32, 96])


def examples(count=16):
    random = np.random.default_rng(0)
    rows = [random.integers(4, tiny.VOCAB, random.integers(2, 16)).tolist() for _ in range(count)]
    return [{"input_ids": row, "labels": [x if x % 4 else -100 for x in row]} for row in rows]


def pad(features):
    def grid(rows, fill):
        rows = [torch.tensor(row) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)

    ids = grid([one["input_ids"] for one in features], tiny.PAD)
    labels = grid([one["labels"] for one in features], -100)
    return {"input_ids": ids, "labels": labels, "attention_mask": (ids != tiny.PAD).long()}


def on_device(batch):
    return {k: v.to(tiny.DEVICE) if torch.is_tensor(v) else v for k, v in batch.items()}


@given(
    rows=st.lists(st.lists(st.integers(0, 2**40), max_size=6), min_size=1, max_size=5).filter(any),
    container=st.sampled_from([list, np.array, torch.tensor]),
    labelled=st.booleans(),
    options=st.fixed_dictionaries(
        {},
        optional={
            "return_position_ids": st.booleans(),
            "return_flash_attn_kwargs": st.booleans(),
            "return_seq_idx": st.booleans(),
            "separator_id": st.just(-1),
            "position_ids_start": st.just(2),
            "return_tensors": st.sampled_from(["pt", "np"]),
        },
    ),
)
def test_keys_and_values_are_transformers(rows, container, labelled, options):
    if tiny.IS_OLDER:
        # Its collator gives a label to an empty example, which shifts all later ones.
        rows = list(filter(None, rows))
    features = [
        {"input_ids": container(row), **({"labels": container(row[::-1])} if labelled else {})}
        for row in rows
    ]
    got = FlatteningCollator(**options)(features)
    expected = transformers.DataCollatorWithFlattening(**options)(features)
    assert {k: type(v) for k, v in got.items()} == {k: type(v) for k, v in expected.items()}
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


def test_filler_forms_short_segments_without_labels():
    collate = FlatteningCollator(
        capacity=10, pad_token_id=9, return_flash_attn_kwargs=True, return_seq_idx=True
    )
    batch = collate([{"input_ids": [1, 2, 3]}, {"input_ids": []}, {"input_ids": [4, 5]}])
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 5, 9, 9, 9, 9, 9]]
    assert batch["labels"].tolist() == [[-100, 2, 3, -100, 5] + [-100] * 5]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0, 1, 2, 0, 1]]
    assert batch["seq_idx"].tolist() == [[0, 0, 0, 1, 1, 2, 2, 2, 3, 3]]
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 3, 5, 8, 10]
    assert batch["max_length_q"] == batch["max_length_k"] == 3


def test_padding_inside_examples_is_removed_and_examples_are_kept():
    ids = torch.tensor([0, 0, 7, 8])
    features = [
        {"input_ids": ids, "attention_mask": ids != 0},
        {"input_ids": [0], "attention_mask": [0]},
        {"input_ids": [5, 6], "attention_mask": [1, 1]},
    ]
    batch = FlatteningCollator()(features)
    assert batch["input_ids"].tolist() == [[7, 8, 5, 6]]
    assert batch["labels"].tolist() == [[-100, 8, -100, 6]]
    assert ids.tolist() == [0, 0, 7, 8]


def test_unread_columns_are_reported():
    with pytest.warns(UserWarning, match="completion_mask"):
        FlatteningCollator()([{"input_ids": [1], "completion_mask": [1]}])


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([], "every example"),
        ([{"input_ids": []}], "every example"),
        ([{"text": "a"}], "example 0 is not a dict with input_ids"),
        ([{"input_ids": [[1, 2]]}], r"flat list of integers, got int64 of shape \(1, 2\)"),
        ([{"input_ids": [1.5]}], "flat list of integers, got float64"),
        ([{"input_ids": [1, 2], "labels": 1}], "labels of example 0 must be a flat list"),
        ([{"input_ids": [1, 2], "labels": [1]}], "has 1 values, but its input_ids has 2"),
        ([{"input_ids": [1]}, {"input_ids": [1], "labels": [1]}], "example 1 has labels"),
        ([{"input_ids": [1, 2], "attention_mask": [1, 2]}], "other than 0 and 1"),
        ([{"input_ids": [1] * 97}], "97 slots are needed, but the largest bucket is 96"),
    ],
)
def test_bad_examples(features, message):
    with pytest.raises(ValueError, match=message):
        FlatteningCollator(capacity=BUCKETS)(features)


def test_bad_models():
    with pytest.raises(ValueError, match="not known to be exact"):
        FlatteningCollator(model=tiny.model("rwkv", "CausalLM"))
    with pytest.raises(ValueError, match="must be a decoder"):
        FlatteningCollator(model=tiny.model("bert", "MaskedLM"))
    with pytest.raises(ValueError, match="must keep their defaults"):
        FlatteningCollator(model=tiny.model("gpt2", "CausalLM"), return_position_ids=False)
    rope = {"rope_type": "dynamic", "factor": 2.0}
    collate = FlatteningCollator(model=tiny.model("llama", "CausalLM", rope_parameters=rope))
    with pytest.raises(ValueError, match="depends on the longest sequence"):
        collate([{"input_ids": [5] * 20}])


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "gpt2", "llava"])
def test_with_a_model_a_plain_call_is_exact_though_the_cache_is_on(kind):
    model = tiny.model(kind, "ImageTextToText" if kind == "llava" else "CausalLM")
    assert model.config.get_text_config().use_cache
    collate = FlatteningCollator(model=model, capacity=96, return_flash_attn_kwargs=True)
    loss = model(**on_device(collate(examples(4)))).loss
    tiny.assert_same_training(model, loss, model(**on_device(pad(examples(4)))).loss)


def train(kind, collator_for, directory, **options):
    model = tiny.model(kind, "CausalLM")
    # GPT-2 declares no loss type, and Trainer would then count first labels as targets.
    model.loss_type = "ForCausalLM"
    arguments = transformers.TrainingArguments(
        directory,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        learning_rate=0.1,
        optim="sgd",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **options,
    )
    trainer = transformers.Trainer(model, arguments, collator_for(model), examples())
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, trainer.evaluate(examples(4))["eval_loss"], model.state_dict()


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_trainer_run_equals_the_padded_run(kind, tmp_path):
    pytest.importorskip("accelerate")
    expected = train(kind, lambda model: pad, tmp_path)
    assert len(expected[0]) == 4
    for collator_for, options in [
        (lambda model: FlatteningCollator(), {}),
        (lambda model: FlatteningCollator(capacity=BUCKETS), {}),
        (lambda model: FlatteningCollator(model=model), {"use_cache": True}),
        (
            lambda model: FlatteningCollator(model=model, capacity=BUCKETS),
            {"gradient_checkpointing": True},
        ),
    ]:
        assert_close(train(kind, collator_for, tmp_path, **options), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_after_the_parent_has_used_jax(start):
    jaxpack.plan(np.ones((2, 3), bool)).indices.block_until_ready()
    model = tiny.model("llama", "CausalLM")
    loader = torch.utils.data.DataLoader(
        examples(8),
        batch_size=4,
        collate_fn=FlatteningCollator(model=model, capacity=BUCKETS),
        num_workers=1,
        multiprocessing_context=start,
        timeout=120,
    )
    losses = [model(**on_device(batch)).loss for batch in loader]
    halves = examples(8)[:4], examples(8)[4:]
    assert_close(losses, [model(**on_device(pad(half))).loss for half in halves])


def test_collating_starts_no_jax_backend():
    code = (
        "import jax._src.xla_bridge, jaxpack, torch_bridge.collate\n"
        "collate = torch_bridge.collate.FlatteningCollator(capacity=jaxpack.Buckets([8]))\n"
        "assert collate([{'input_ids': [1, 2]}])['input_ids'].shape == (1, 8)\n"
        "assert not jax._src.xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("kind", ["llava", "smolvlm", "qwen2_5_vl", "mistral3", "gemma3", "gemma4"])
def test_images_and_token_types_are_carried(kind):
    model, rows = shrink.model(kind, "ImageTextToText"), pictures.examples(kind)
    per_token = ("input_ids", "token_type_ids", "mm_token_type_ids")
    features = [{k: x[0] if k in per_token else x for k, x in row.items()} for row in rows]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        batch = FlatteningCollator(model=model, capacity=64)(features)
    expected = torch.cat([model(**row).logits[0] for row in rows])
    assert_close(model(**batch).logits[batch["attention_mask"] == 1], expected)


def test_images_of_shapes_that_the_model_cannot_take_together_are_refused():
    collate = FlatteningCollator(model=tiny.model("llava", "ImageTextToText"))
    with pytest.raises(ValueError, match="pixel_values has the shapes"):
        collate([{"input_ids": [1], "pixel_values": torch.ones(3, n, n)} for n in (4, 8)])


def test_a_trainer_counts_the_tokens_and_is_warned_of_the_rows(tmp_path):
    model, rows = tiny.model("llama", "CausalLM"), examples(6)
    collate = FlatteningCollator(model=model, capacity=96)
    assert all(torch.is_tensor(x.to("cpu")) for x in collate(rows).values())
    arguments = transformers.TrainingArguments(
        tmp_path, num_train_epochs=1, include_num_input_tokens_seen="non_padding",
        per_device_eval_batch_size=4, save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, collate, rows)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == sum(len(row["input_ids"]) for row in rows)
    expected = transformers.Trainer(model, arguments, pad).evaluate(rows)["eval_loss"]
    with pytest.warns(UserWarning, match="a row for each batch.*enable_packing"):
        assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_a_batch_serves_a_copy_of_the_model_too():
    model = tiny.model("llama", "CausalLM")
    other, batch = copy.deepcopy(model), FlatteningCollator(model=model)(examples(4))
    assert_close(other(**on_device(batch)).loss, model(**on_device(pad(examples(4)))).loss)


def test_positions_that_the_caller_changed_are_kept():
    model, rows = tiny.model("gpt2", "CausalLM", max_position_embeddings=32), examples(2)
    batch, padded = on_device(FlatteningCollator(model=model)(rows)), on_device(pad(rows))
    batch["position_ids"] += 3
    positions = padded["attention_mask"].cumsum(1) + 2
    assert_close(model(**batch).loss, model(**padded, position_ids=positions).loss)
