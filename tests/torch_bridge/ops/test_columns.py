"""The drop-ins, beside and inside sentence-transformers."""

import inspect
import sys

import pytest
import torch
from sentence_transformers import MultiVectorEncoder
from sentence_transformers.base.losses import merged_forward as theirs
from sentence_transformers.multi_vector_encoder.losses import (
    MultiVectorMultipleNegativesRankingLoss,
)
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.sentence_transformer.losses import (
    AdaptiveLayerLoss,
    MultipleNegativesRankingLoss,
)

import torch_bridge
from tests.jaxpack.core.columns.backends import Recorder, backend_named, plain
from tests.jaxpack.core.columns.on_device import assert_matches_cpu, embed_all
from tests.jaxpack.core.columns.sentence_models import (
    COLUMNS,
    assert_close,
    loss_and_gradients,
    sentence_model,
    transformer,
)
from tests.processes import output_of

TORCH = backend_named("torch")


def assert_same_step(monkeypatch, model, loss, inner, name, ours):
    def step():
        columns = [dict(model.preprocess(texts)) for texts in COLUMNS]
        return loss_and_gradients(model, lambda: loss(columns, None))

    def spy(*args, **kwargs):
        calls.append(args)
        return ours(*args, **kwargs)

    expected = step()
    calls = []
    monkeypatch.setattr(sys.modules[type(inner).__module__], name, spy)
    assert_close(step(), expected)
    assert calls


def test_the_ranking_loss_and_its_gradients_are_the_same(monkeypatch):
    model = sentence_model()
    loss = MultipleNegativesRankingLoss(model)
    assert_same_step(monkeypatch, model, loss, loss, "embed_columns", torch_bridge.embed_columns)


@pytest.mark.parametrize("size", [None, 2])
def test_a_multi_vector_loss_and_its_gradients_are_the_same(monkeypatch, size):
    model = MultiVectorEncoder(modules=[transformer(), MultiVectorMask()], device="cpu").eval()
    loss = MultiVectorMultipleNegativesRankingLoss(model, mini_batch_size=size)
    ours = torch_bridge.embed_columns_padded
    assert_same_step(monkeypatch, model, loss, loss, "embed_columns_padded", ours)


@pytest.mark.parametrize("ours", [torch_bridge.embed_columns, torch_bridge.embed_columns_packed])
def test_a_loss_that_keeps_state_in_the_columns_is_the_same(monkeypatch, ours):
    model = sentence_model()
    inner = MultipleNegativesRankingLoss(model)
    loss = AdaptiveLayerLoss(model, inner, n_layers_per_step=-1)
    assert_same_step(monkeypatch, model, loss, inner, "embed_columns", ours)


def test_each_library_honours_the_switch_of_the_other():
    columns = [TORCH.text([[1]])] * 2
    with theirs.column_merging_disabled():
        assert torch_bridge.merge_feature_batches(columns) is None
    with torch_bridge.column_merging_disabled():
        assert theirs.merge_feature_batches(columns) is None
    assert plain(torch_bridge.merge_feature_batches(columns)) == plain(
        theirs.merge_feature_batches(columns)
    )


@pytest.mark.parametrize(
    "name",
    ["merge_feature_batches", "chunked_padded_forward", "embed_columns", "embed_columns_padded"],
)
def test_the_arguments_are_theirs(name):
    ours = inspect.signature(getattr(torch_bridge, name)).parameters
    wanted = inspect.signature(getattr(theirs, name)).parameters
    assert list(ours)[: len(wanted)] == list(wanted)
    assert all(p.default in (p.empty, ours[key].default) for key, p in wanted.items())


@pytest.mark.heavy
def test_activations_stay_on_an_npu_and_sentence_transformers_is_not_needed():
    output_of("-m", "tests.jaxpack.core.columns.on_device")


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="there is no accelerator")
def test_a_real_accelerator_gives_the_results_of_the_cpu():
    assert_matches_cpu(torch.accelerator.current_accelerator())


def test_64_bit_ids_and_odd_strides_stay_exact():
    big = 2**62 + 1
    strided = torch.tensor([[7, big], [0, 0], [big, 8]]).T[:, ::2]
    wide = {"input_ids": strided, "attention_mask": torch.ones(1, 1, dtype=torch.long).expand(2, 2)}
    merged = torch_bridge.merge_feature_batches([TORCH.text([[1], [2]]), wide], pad_token_id=big)
    assert merged["input_ids"].tolist() == [[1, big], [2, big], [7, big], [big, 8]]


def test_gradients_are_right():
    table = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(embed_all, [table])


@pytest.mark.heavy
def test_a_compiled_caller_gets_the_same_results():
    columns = [TORCH.text([[1, 0], [2, 3]]), TORCH.text([[3, 2, 1], [1, 0, 0]])]

    def embed():
        merged = torch_bridge.embed_columns(Recorder(), columns, False)
        return merged, torch_bridge.embed_columns_padded(Recorder(), columns, 1)

    assert plain(torch.compile(embed, backend="eager")()) == plain(embed())
