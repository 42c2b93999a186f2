"""The benchmarks' report, their padded programs, and their calls of kernels that only a GPU has."""

import dataclasses
import re
import shutil
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from benchmarks import headlines, padded, report
from benchmarks.batches import lengths_that_fill, pairs, tokens_saved
from benchmarks.harness import Figure
from benchmarks.suites import kernels
from tests.stand_ins import STAND_IN

STEPS = lengths_that_fill(128, 20)
each_work = pytest.mark.parametrize("work", kernels.WORKS, ids=lambda work: work.name)


@each_work
@pytest.mark.skipif(STAND_IN != "gpu", reason="runs in the stand-in's process")
def test_the_bare_flash_operator_agrees_on_its_stand_in(work):
    figure = kernels.in_torch("attention", work, STEPS, "gpu", has_flash=True)
    assert figure.measure.endswith("the bare flash operator")


@each_work
def test_cudnns_packed_kernel_takes_its_arguments(work):
    arrays = [jnp.asarray(x, jnp.bfloat16) for x in work.inputs(128)]
    step = jax.jit(partial(kernels.with_gradients, partial(kernels.cudnn, work.causal)))
    hopper = {
        "check_cudnn_version": lambda: 91_000,
        "check_compute_capability": lambda _: True,
        "is_cuda_compute_capability_equal": lambda capability: capability == "9.0",
    }
    with mock.patch.multiple(cudnn, **hopper):
        traced = step.trace(*arrays, kernels.cudnn_spans(40, STEPS[0]))
        assert "__cudnn$fmha" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_page_shows_the_stored_figures_in_at_most_sixty_rows():
    page = (report.DOCS / "performance.md").read_text("utf-8")
    assert page.partition(report.MARKER)[2].strip() == report.tables(report.stored()).strip()
    assert sum(map(len, headlines.TABLES.values())) <= 60


def test_each_row_finds_one_figure_in_a_part_that_was_measured():
    parts = report.stored()["cpu"]
    rows = [x for table in headlines.TABLES.values() for x in table if x.part in parts]
    assert {len(row.find(parts)) for row in rows} == {1}


def test_a_figure_against_padding_has_its_ratio_of_tokens():
    parts = [record for device in report.stored().values() for record in device.values()]
    rivals = r"against .*(padded|sorted|without sharing|whole rows|dense|SDPA|encode|Flattening)"
    found = [x for part in parts for x in part["figures"] if re.search(rivals, x["measure"])]
    assert found
    assert [x["work"] for x in found if not x["tokens_saved"]] == []


def test_a_run_replaces_its_own_part_and_no_other(tmp_path, monkeypatch):
    before = report.stored()["cpu"]
    for name in ("performance.md", "performance.json"):
        shutil.copy(report.DOCS / name, tmp_path)
    monkeypatch.setattr(report, "DOCS", tmp_path)
    figure = Figure("a step", "packed: speed against it", 2.0, tokens_saved=2.5, seconds={"": 3})
    record = {"machine": "a machine", "figures": [dataclasses.asdict(figure)]}
    report.update("cpu", "finetune.one_step", record)
    assert report.stored()["cpu"] == before | {"finetune.one_step": record}
    assert "| **2x** as fast, in 3 s | 2.5x |" in (tmp_path / "performance.md").read_text("utf-8")


def test_the_ratios_count_slots_and_pairs():
    assert tokens_saved(np.array([[1, 1, 1], [1, 0, 0]]), torch.tensor([[True, False]])) == 8 / 5
    assert pairs([3, 1], causal=True) == 7
    assert pairs([3, 1], causal=False) == 10


SMALL = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
MASK = (torch.arange(5) < torch.tensor([[5], [1], [3]])).long()
IDS = torch.arange(15).reshape(3, 5) % 9


@pytest.mark.parametrize("attention", ["sdpa", padded.BY_ROW])
def test_a_fast_padded_decoder_gives_the_stock_loss_and_gradients(attention):
    config = transformers.LlamaConfig(**SMALL, num_hidden_layers=1, num_key_value_heads=1)
    model = transformers.LlamaForCausalLM(config)
    twin = padded.with_each_attention(model)[f"padded, with {attention}"]
    stock = model(IDS, MASK, labels=IDS.masked_fill(MASK == 0, -100)).loss
    got, expected = (
        (loss, *torch.autograd.grad(loss, list(model.parameters())))
        for loss in (padded.causal_loss(twin, IDS, MASK), stock)
    )
    torch.testing.assert_close(got, expected)
    assert twin.config._attn_implementation == attention
    assert model.config._attn_implementation == "sdpa"


def test_attention_by_row_hides_the_padding_from_an_encoder():
    config = transformers.BertConfig(**SMALL, num_hidden_layers=1, initializer_range=1.0)
    model = transformers.BertModel(config).eval()
    twin = padded.with_each_attention(model)[f"padded, with {padded.BY_ROW}"]
    got = twin(IDS, **padded.mask_inputs(twin, MASK, causal=False)).last_hidden_state
    torch.testing.assert_close(got[MASK == 1], model(IDS, MASK).last_hidden_state[MASK == 1])
