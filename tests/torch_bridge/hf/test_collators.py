"""A padding collator and `enable_packing` keep what a flattened batch would lose."""

import sys

import pytest
import trl
from datasets import Dataset

from tests.processes import output_of
from tests.torch_bridge.hf import shrink, tiny
from tests.torch_bridge.hf.test_trainers import (
    SETTINGS,
    assert_trains_alike,
    language_model,
    texts,
    tokenizer,
)
from tests.torch_bridge.hf.tiny import torch, transformers
from torch_bridge import hf


@pytest.mark.heavy
def test_a_completion_mask_and_neftunes_noise_act_as_they_do_padded(tmp_path):
    rows = [tokenizer()(text + " a a a")["input_ids"] for text in texts(0, 12)]
    marks = [[0] * (len(row) - 2) + [1, 1] for row in rows]

    def losses(**options):
        def make_trainer(model, settings):
            data = Dataset.from_dict({"input_ids": rows, "completion_mask": marks})
            config = trl.SFTConfig(**settings, **options)
            return trl.SFTTrainer(model, config, None, data, None, tokenizer())

        _, packed, _ = assert_trains_alike(lambda: (language_model(), make_trainer), tmp_path)
        return packed.state.log_history[0]["loss"]

    plain = losses(completion_only_loss=True)
    assert abs(losses(completion_only_loss=False) - plain) > 1e-2
    assert abs(losses(completion_only_loss=True, neftune_noise_alpha=15) - plain) > 1e-2


@pytest.mark.heavy
def test_padding_to_a_fixed_width_leaves_the_auxiliary_loss_as_it_is(tmp_path):
    def make_trainer(model, settings):
        reader = tokenizer()
        collate = transformers.DataCollatorForLanguageModeling(reader, False, pad_to_multiple_of=32)
        rows = [dict(reader(text + " a")) for text in texts(0, 12)]
        return transformers.Trainer(
            model, transformers.TrainingArguments(**settings), collate, rows
        )

    options = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    assert_trains_alike(lambda: (language_model("mixtral", **options), make_trainer), tmp_path)


def test_ragged_audio_features():
    audio = transformers.Gemma4UnifiedAudioConfig(audio_embed_dim=8)
    model = shrink.model("gemma4_unified", "ImageTextToText", audio_config=audio).to(tiny.DEVICE)
    model.config.audio_token_id = 50
    ids, mask = tiny.batch("right", (4, 12, 7))
    frames = torch.arange(5, device=ids.device) < ids.new_tensor([[2], [5], [0]])
    ids[:, 1:6][frames] = 50
    batch = {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": ids.masked_fill((mask == 0) | (ids == 50), -100),
        "input_features": torch.randn(3, 5, 8).to(ids.device),
        "input_features_mask": frames,
    }
    expected = model(**batch).loss
    tiny.assert_same_training(model, hf.enable_packing(model)(**batch).loss, expected)
    assert hf.stats(model).packed == 1


def evaluate_on_this_rank(folder):
    reader = tokenizer()
    rows = [dict(reader(text + " a")) for text in texts(0, 12)[:13]]
    collate = transformers.DataCollatorForLanguageModeling(reader, False)
    settings = SETTINGS | {"use_cpu": True, "ddp_backend": "gloo"}
    found = []
    for model in (language_model().cpu(), hf.enable_packing(language_model().cpu())):
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(folder, **settings),
            collate,
            compute_metrics=lambda scored: {"rows": len(scored.predictions)},
        )
        metrics = trainer.evaluate(rows)
        found.append((metrics["eval_rows"], metrics["eval_loss"]))
    assert trainer.args.world_size == 2 and hf.stats(model).packed
    assert found[1] == pytest.approx(found[0], rel=1e-5) and found[1][0] == len(rows)


@pytest.mark.slow
def test_two_ranks_evaluate_each_example_once(tmp_path):
    launch = (
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    output_of("-m", *launch, "-m", __name__, str(tmp_path), GLOO_SOCKET_IFNAME=loopback)


if __name__ == "__main__":
    evaluate_on_this_rank(sys.argv[1])
