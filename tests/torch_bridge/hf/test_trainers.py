"""After one line, stock trainers log the padded run's numbers, from fewer tokens."""

import copy
import functools
import re

import numpy as np
import peft
import pytest
import sentence_transformers as st
import trl
from datasets import Dataset
from sentence_transformers.cross_encoder import losses as cross_losses
from sentence_transformers.sentence_transformer import losses, modules

from tests.jaxpack.core.columns import sentence_models
from tests.torch_bridge.hf import tiny
from tests.torch_bridge.hf.tiny import torch, transformers
from torch_bridge import hf
from torch_bridge.hf._patches import PatchedForward

ROWS = 24
SETTINGS = {
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 5,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.02,
    "optim": "sgd",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "use_cpu": tiny.DEVICE == "cpu",
    "bf16": False,
}


def texts(seed, longest=7):
    random = np.random.default_rng(seed)
    words = (
        random.choice(list("abcdefghijklmnop"), random.integers(1, longest)) for _ in range(ROWS)
    )
    return [" " + " ".join(text) for text in words]


def tokenizer():
    made = copy.deepcopy(sentence_models.transformer("llama").tokenizer)
    made.eos_token = "[SEP]"
    made.backend_tokenizer.post_processor = None
    return made


def language_model(kind="llama", head="CausalLM", **options):
    return tiny.model(kind, head, max_position_embeddings=64, **options)


def trained(make, directory, packing):
    """The trainer after three steps, the numbers that it logged, and the tokens that it ran."""
    transformers.set_seed(0)
    model, make_trainer = make()
    if packing is not None:
        hf.enable_packing(model, **packing)
    shapes = tiny.watch(getattr(model, "transformers_model", model))
    trainer = make_trainer(model, {"output_dir": str(directory), **SETTINGS})
    transformers.set_seed(0)
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    logged = [
        {k: x for k, x in entry.items() if not re.search("time|second", k)} for entry in steps
    ]
    return trainer, logged, sum(rows * width for rows, width in shapes)


def assert_trains_alike(make, directory, **packing):
    (padded, expected, slots), (packed, got, tokens) = (
        trained(make, directory, x) for x in (None, packing)
    )
    assert len(got) == 3 and all(entry["grad_norm"] > 1e-3 for entry in got)
    for ours, theirs in zip(got, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    assert tokens < 0.9 * slots
    return padded, packed, tokens


@pytest.mark.parametrize("task", ["causal", "loss only", "masked", "classifying"])
def test_trainer_trains_evaluates_and_predicts(task, tmp_path):
    reader = tokenizer()
    rows = [dict(reader(text + " a a")) for text in texts(0, 12)]
    kind, head = {
        "masked": ("bert", "MaskedLM"),
        "classifying": ("roberta", "SequenceClassification"),
    }.get(task, ("llama", "CausalLM"))
    collate = transformers.DataCollatorForLanguageModeling(
        reader, task == "masked", mlm_probability=0.5
    )
    if task == "classifying":
        rows = [row | {"label": row["input_ids"][0] % 3} for row in rows]
        collate = transformers.DataCollatorWithPadding(reader)

    def make_trainer(model, settings):
        # The noise is a hook on the embeddings, and depends on their shape.
        noisy = {"neftune_noise_alpha": 5, "include_num_input_tokens_seen": "non_padding"}
        arguments = transformers.TrainingArguments(**settings, **noisy)
        return transformers.Trainer(model, arguments, collate, rows)

    trainers = assert_trains_alike(
        lambda: (language_model(kind, head), make_trainer), tmp_path, loss_only=task == "loss only"
    )[:2]
    results = []
    for trainer in trainers:
        transformers.set_seed(0)
        loss = trainer.evaluate(rows)["eval_loss"]
        scores, labels, _ = trainer.predict(rows)
        results.append((loss, scores.shape, labels, scores[labels != -100]))
    tiny.assert_close(*results)


def tuning(kind="llama", lora=False, **options):
    def make_trainer(model, settings):
        data = Dataset.from_dict({"prompt": texts(0), "completion": texts(1)})
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False) if lora else None
        config = trl.SFTConfig(**settings, **options)
        return trl.SFTTrainer(model, config, None, data, None, tokenizer(), peft_config=adapter)

    return language_model(kind), make_trainer


@pytest.mark.parametrize(
    "options",
    [{}, {"lora": True}, {"kind": "mixtral", "router_aux_loss_coef": 0.1}],
    ids=["plain", "lora", "experts"],
)
def test_sft_trainer(options, tmp_path):
    assert_trains_alike(functools.partial(tuning, **options), tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("lora", [False, True])
def test_the_sft_trainers_own_forward_packs_every_call_and_is_then_patched(lora, tmp_path):
    trainer, _, _ = trained(functools.partial(tuning, lora=lora), tmp_path, {})
    counts = hf.stats(trainer.model)
    assert counts.packed == 6 and not counts.padded
    model = trainer.model.get_base_model() if lora else trainer.model
    assert isinstance(model.forward, PatchedForward)


@pytest.mark.heavy
@pytest.mark.parametrize("trainer", ["Trainer", "smoothing", "SFTTrainer"])
@pytest.mark.filterwarnings("ignore:This call runs padded")
def test_labels_on_padding_give_the_stock_loss(trainer, tmp_path):
    ids, mask = (x.cpu() for x in tiny.batch())
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids}
    data = Dataset.from_dict({"input_ids": [[5, 6]] * ROWS})

    def make_trainer(model, settings):
        if trainer != "SFTTrainer":
            smoothing = 0.1 * (trainer == "smoothing")
            arguments = transformers.TrainingArguments(**settings, label_smoothing_factor=smoothing)
            return transformers.Trainer(model, arguments, lambda _: dict(batch), data)
        config = trl.SFTConfig(**settings)
        return trl.SFTTrainer(model, config, lambda _: dict(batch), data, None, tokenizer())

    if trainer == "smoothing":
        # The trainer then keeps the labels from the model, and computes the loss itself.
        with pytest.raises(ValueError, match="The loss reads logits on padding"):
            trained(lambda: (language_model(), make_trainer), tmp_path, {})
        batch["labels"] = ids.masked_fill(mask == 0, -100)
    expected, got = (
        trained(lambda: (language_model(), make_trainer), tmp_path, x)[1] for x in (None, {})
    )
    assert [x["loss"] for x in got] == pytest.approx([x["loss"] for x in expected], rel=1e-4)


@pytest.mark.heavy
def test_distillation_trainer(tmp_path):
    def run(enable):
        student = language_model()
        teacher = language_model(initializer_range=0.2)
        config = trl.DistillationConfig(str(tmp_path), **SETTINGS, max_completion_length=3)
        data = Dataset.from_dict({"prompt": texts(0, 30)})
        transformers.set_seed(0)
        trainer = trl.DistillationTrainer(
            enable(student), enable(teacher), config, data, processing_class=tokenizer()
        )
        return trainer.train().training_loss, student, teacher

    loss, student, teacher = run(hf.enable_packing)
    assert loss == pytest.approx(run(lambda model: model)[0], rel=1e-3)
    assert hf.stats(student).packed == hf.stats(teacher).packed == 6


def pairs():
    return Dataset.from_dict({"prompt": texts(0, 12), "chosen": texts(1), "rejected": texts(2)})


def preferring():
    def make_trainer(model, settings):
        config = trl.DPOConfig(**settings)
        reference = copy.deepcopy(model)
        return trl.DPOTrainer(model, reference, config, None, pairs(), None, tokenizer())

    return language_model(), make_trainer


def reinforcing():
    def make_trainer(model, settings):
        def reward(completions, **_):
            return [float(sum(map(ord, text)) % 7) for text in completions]

        config = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=3)
        data = Dataset.from_dict({"prompt": texts(0, 30)})
        return trl.GRPOTrainer(model, reward, config, data, None, tokenizer())

    return language_model(), make_trainer


@pytest.mark.heavy
@pytest.mark.parametrize("make", [preferring, reinforcing])
def test_dpo_and_grpo_trainers_with_and_without_shared_prefixes(make, tmp_path):
    shared, apart = (assert_trains_alike(make, tmp_path, share_prefixes=x) for x in (True, False))
    assert shared[2] < apart[2]
    if make is preferring:
        counts = [hf.stats(x) for x in (apart[1].model, apart[1].ref_model)]
        assert [(x.packed, x.padded.total()) for x in counts] == [(6, 0)] * 2


@pytest.mark.heavy
def test_reward_trainer(tmp_path):
    def make_trainer(model, settings):
        return trl.RewardTrainer(
            model, trl.RewardConfig(**settings), None, pairs(), None, tokenizer()
        )

    model = functools.partial(language_model, "llama", "SequenceClassification", num_labels=1)
    assert_trains_alike(lambda: (model(), make_trainer), tmp_path)


@pytest.mark.parametrize(
    "loss",
    [
        losses.MultipleNegativesRankingLoss,
        functools.partial(losses.CachedMultipleNegativesRankingLoss, mini_batch_size=3),
    ],
    ids=["plain", "cached"],
)
def test_sentence_transformer_trainer(loss, tmp_path):
    def make_trainer(model, settings):
        data = Dataset.from_dict({"query": texts(0), "document": texts(1, 25)})
        arguments = st.SentenceTransformerTrainingArguments(**settings)
        return st.SentenceTransformerTrainer(model, arguments, data, loss=loss(model))

    language_model("mpnet", "").save_pretrained(tmp_path / "saved")
    tokenizer().save_pretrained(tmp_path / "saved")

    def model():
        parts = [modules.Transformer(str(tmp_path / "saved")), modules.Pooling(16)]
        return st.SentenceTransformer(modules=parts)

    padded, packed, _ = assert_trains_alike(lambda: (model(), make_trainer), tmp_path)
    tiny.assert_close(packed.model.encode(texts(3)), padded.model.encode(texts(3)))


@pytest.mark.heavy
def test_cross_encoder_trainer(tmp_path):
    def make_trainer(model, settings):
        data = Dataset.from_dict({"a": texts(0), "b": texts(1, 25), "label": [0.0, 1.0] * 12})
        arguments = st.CrossEncoderTrainingArguments(**settings)
        loss = cross_losses.BinaryCrossEntropyLoss(model)
        return st.CrossEncoderTrainer(model, arguments, data, loss=loss)

    language_model("bert", "SequenceClassification", num_labels=1).save_pretrained(
        tmp_path / "saved"
    )
    sentence_models.transformer("bert").tokenizer.save_pretrained(tmp_path / "saved")
    trainers = assert_trains_alike(
        lambda: (st.CrossEncoder(str(tmp_path / "saved")), make_trainer), tmp_path
    )
    scores = (x.model.predict(list(zip(texts(3), texts(4), strict=True))) for x in trainers[:2])
    tiny.assert_close(*map(torch.tensor, scores))
