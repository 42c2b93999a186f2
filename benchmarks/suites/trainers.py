"""Whole steps of stock trainers on real text, with and without `hf.enable_packing`."""

import ctypes
import functools
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import sentence_transformers as st
import torch
import transformers
import trl
from datasets import Dataset
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

from benchmarks.batches import tokens_saved
from benchmarks.harness import Figure, Race, limited, wait
from benchmarks.padded import check_ran_packed, watching
from benchmarks.suites.models import SMOL_LM, draw, pretrained
from jaxpack._cli.corpus import docstrings
from torch_bridge import hf

PADDED = "the padded step"
PACKED = "enable_packing"
FOLDER = tempfile.TemporaryDirectory()


def settings(device: str) -> dict[str, Any]:
    return {
        **{"output_dir": FOLDER.name, "use_cpu": device == "cpu", "bf16": False, "max_steps": 1},
        **{"gradient_checkpointing": False, "learning_rate": 0.0, "logging_steps": 1},
        **{"save_strategy": "no", "report_to": [], "disable_tqdm": True},
    }


class Steps(transformers.TrainerCallback):
    """Runs a trainer for one step at a time, and notes that step's seconds and peak memory."""

    def __init__(self, trainer: Any, prepare: Callable[[Any], Any], packs: bool = False) -> None:
        self.trainer = trainer
        self.prepare = prepare
        self.packs = packs
        self.seconds: list[float] = []

    def step(self) -> float:
        """Returns the norm of the gradient."""
        self.prepare(self.trainer.model)
        self.trainer.remove_callback(transformers.PrinterCallback)
        self.trainer.add_callback(self)
        # Only on a GPU does trl's output layer skip the slots with no label. Here it always does.
        with mock.patch("trl.trainer.utils._use_triton", lambda device: True):
            self.trainer.train()
        self.trainer.remove_callback(self)
        if self.packs:
            check_ran_packed(self.trainer.model)
        return self.trainer.state.log_history[0]["grad_norm"]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.before = _reset_peak()
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        wait(None)
        self.seconds.append(time.perf_counter() - self.start)
        self.peak = _peak()


def _reset_peak() -> int:
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _peak()


def _peak() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def both_ways(trainer: Any, packs: bool = True, **options: Any) -> dict[str, Steps]:
    enable = functools.partial(hf.enable_packing, **options)
    return {PADDED: Steps(trainer, hf.disable_packing), PACKED: Steps(trainer, enable, packs)}


def race(work: str, contenders: Mapping[str, Steps], rounds: int) -> Race:
    """The first round only warms up. Every round checks that the gradients have one norm."""
    for turn in range(limited(rounds) + 1):
        norms = [x.step() for x in list(contenders.values())[:: -1 if turn % 2 else 1]]
        np.testing.assert_allclose(norms, norms[0], rtol=2e-3, err_msg=work)
    first = {name: x.seconds[0] for name, x in contenders.items()}
    return Race(work, first, {name: np.array(x.seconds[1:]) for name, x in contenders.items()})


def without_dropout(model: Any) -> Any:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def sft(device: str) -> Iterator[Figure]:
    model, tokenizer = pretrained(SMOL_LM, device)
    sequences = tokenizer(docstrings()).input_ids
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)

    def trainer(batch: list[list[int]], **options: Any) -> Any:
        config = trl.SFTConfig(
            per_device_train_batch_size=len(batch), max_length=None, **settings(device), **options
        )
        data = Dataset.from_dict({"input_ids": batch})
        return trl.SFTTrainer(
            model, config, None, data, None, tokenizer, optimizers=(optimizer, None)
        )

    batch = draw(sequences, 12, 256, fill=0.3)
    theirs = "trl's padding_free"
    ratio = 12 * 256 / sum(map(len, batch))
    contenders = both_ways(trainer(batch))
    contenders[theirs] = Steps(trainer(batch, padding_free=True), hf.disable_packing)
    work = "SFTTrainer, SmolLM2-135M, 12 x 256, 30% real"
    timed = race(work, contenders, 2)
    ours = contenders[PACKED]
    padded = contenders[PADDED]
    yield timed.speedup(PACKED, PADDED, tokens_saved=ratio, at_least=0.8 * ratio)
    yield timed.speedup(PACKED, theirs, tokens_saved=1.0, at_least=1)
    peak = ours.peak / padded.peak
    yield Figure(work, "peak memory against the padded step", peak, tokens_saved=ratio, at_most=0.5)
    own = (ours.peak - ours.before) / (padded.peak - padded.before)
    yield Figure(work, "the step's own memory against the padded step", own, tokens_saved=ratio)
    full = [x[:128] for x in sequences if len(x) >= 128][:2]
    contenders = both_ways(trainer(full), packs=False)
    timed = race("SFTTrainer, SmolLM2-135M, 2 x 128, no padding", contenders, 7)
    yield timed.cost(PACKED, PADDED, tokens_saved=1.0, at_most=1.03)


def _prompt_and_responses(
    sequences: list[list[int]], rows: int
) -> tuple[list[list[int]], list[list[int]]]:
    return [x[:160] for x in sequences if len(x) >= 160], draw(sequences, rows, 96, fill=0.5)


def _distinct(rows: list[list[int]]) -> int:
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def dpo(device: str) -> Iterator[Figure]:
    model, tokenizer = pretrained(SMOL_LM, device)
    prompts, responses = _prompt_and_responses(tokenizer(docstrings()).input_ids, 6)
    columns = {"prompt": prompts[:3], "chosen": responses[:3], "rejected": responses[3:]}
    data = Dataset.from_dict({name: tokenizer.batch_decode(x) for name, x in columns.items()})
    config = trl.DPOConfig(per_device_train_batch_size=3, **settings(device))
    reference = pretrained(SMOL_LM, device)[0]
    trainer = trl.DPOTrainer(model, reference, config, None, data, None, tokenizer)
    batch = next(iter(trainer.get_train_dataloader()))
    ids = batch["input_ids"]
    mask = batch["attention_mask"]
    ratio = ids.numel() / _distinct(
        [x[real == 1].tolist() for x, real in zip(ids, mask, strict=True)]
    )

    def on_both(change: Callable[[Any], Any], packs: bool = False) -> Steps:
        return Steps(trainer, lambda model: (change(model), change(reference)), packs)

    enable = functools.partial(hf.enable_packing, share_prefixes=True)
    contenders = {PADDED: on_both(hf.disable_packing), PACKED: on_both(enable, packs=True)}
    work = f"DPOTrainer, SmolLM2-135M, 3 pairs, {1 / ratio:.0%} distinct"
    yield race(work, contenders, 2).speedup(
        PACKED, PADDED, tokens_saved=ratio, at_least=0.8 * ratio
    )


def grpo(device: str) -> Iterator[Figure]:
    """The responses are given, so that a step is the update alone."""
    model, tokenizer = pretrained(SMOL_LM, device)
    (prompt, *_), responses = _prompt_and_responses(tokenizer(docstrings()).input_ids, 8)

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        return {"prompt_ids": [prompt] * 8, "completion_ids": responses, "logprobs": None}

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [float(len(text)) for text in completions]

    config = trl.GRPOConfig(per_device_train_batch_size=8, num_generations=8, **settings(device))
    data = Dataset.from_dict({"prompt": [tokenizer.decode(prompt)]})
    trainer = trl.GRPOTrainer(model, reward, config, data, None, tokenizer, rollout_func=rollout)
    ratio = 8 * (160 + 96) / _distinct([prompt + response for response in responses])
    work = f"GRPOTrainer's update, SmolLM2-135M, 8 responses, {1 / ratio:.0%} distinct"
    timed = race(work, both_ways(trainer, share_prefixes=True), 2)
    yield timed.speedup(PACKED, PADDED, tokens_saved=ratio, at_least=0.8 * ratio)


def _a_third_real(tokenizer: Any, rows: int, width: int) -> list[str]:
    sequences = tokenizer(docstrings(), add_special_tokens=False).input_ids
    return tokenizer.batch_decode(draw(sequences, rows, width, fill=0.32))


def _with_share_of_real(work: str, trainer: Any, rounds: int) -> Figure:
    """sentence-transformers pads and trims by itself, so the share is read at the model."""
    contenders = both_ways(trainer)
    step = contenders[PADDED].step
    masks = []

    def watched_step() -> float:
        with watching(trainer.model.transformers_model.get_input_embeddings()) as seen:
            norm = step()
        masks.extend(seen)
        return norm

    contenders[PADDED].step = watched_step
    timed = race(work, contenders, rounds)
    return timed.speedup(PACKED, PADDED, tokens_saved=tokens_saved(*masks), at_least=1.5)


def embedding(device: str) -> Iterator[Figure]:
    model = without_dropout(
        st.SentenceTransformer("sentence-transformers/all-mpnet-base-v2", device=device)
    )
    both = _a_third_real(model.tokenizer, 32, 160)
    data = Dataset.from_dict({"anchor": both[:16], "positive": both[16:]})
    arguments = st.SentenceTransformerTrainingArguments(
        per_device_train_batch_size=16, **settings(device)
    )
    loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=16)
    trainer = st.SentenceTransformerTrainer(model, arguments, data, loss=loss)
    yield _with_share_of_real("all-mpnet-base-v2 with the cached loss, 16 pairs", trainer, 2)


def reranking(device: str) -> Iterator[Figure]:
    model = without_dropout(st.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device=device))
    documents = _a_third_real(model.tokenizer, 16, 256)
    queries = [" ".join(text.split()[:4]) for text in documents]
    data = Dataset.from_dict({"query": queries, "document": documents, "label": [0.0, 1.0] * 8})
    arguments = st.CrossEncoderTrainingArguments(per_device_train_batch_size=16, **settings(device))
    trainer = st.CrossEncoderTrainer(model, arguments, data, loss=BinaryCrossEntropyLoss(model))
    yield _with_share_of_real("the MiniLM reranker, 16 pairs", trainer, 5)


def hybrid(device: str) -> Iterator[Figure]:
    """Three of its four layers have linear attention."""
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", vocab_size=256, num_hidden_layers=4, hidden_size=256, intermediate_size=896,
        num_attention_heads=4, num_key_value_heads=1, head_dim=128, linear_num_key_heads=4,
        linear_num_value_heads=4,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    batch = draw([list(text.encode()) for text in docstrings()], 16, 256, fill=1 / 3)

    def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        labels = torch.tensor([x["input_ids"] + [-100] * (256 - len(x["input_ids"])) for x in rows])
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    arguments = transformers.TrainingArguments(per_device_train_batch_size=16, **settings(device))
    trainer = transformers.Trainer(model, arguments, collate, [{"input_ids": x} for x in batch])
    timed = race("Qwen3.5 of 4 layers, width 256, 16 x 256, 33% real", both_ways(trainer), 5)
    ratio = 16 * 256 / sum(map(len, batch))
    yield timed.speedup(PACKED, PADDED, tokens_saved=ratio, at_least=1.5)


PARTS = (sft, dpo, grpo, embedding, reranking, hybrid)
