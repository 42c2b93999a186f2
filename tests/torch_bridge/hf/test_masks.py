"""Reading a model's mask costs time in proportion to its tokens."""

import pytest

from tests.torch_bridge.hf import tiny
from tests.torch_bridge.hf.tiny import torch
from torch_bridge import hf
from torch_bridge.hf import _compat

masking = pytest.importorskip("transformers.masking_utils")


@pytest.mark.parametrize("kind", ["llama", "mistral", "bert", "modernbert"])
def test_causal_and_sliding_rules_are_not_tried_on_every_pair(kind, monkeypatch):
    model = tiny.model(kind)
    ids, mask = tiny.batch()
    expected = model(ids, mask).last_hidden_state[mask != 0]
    monkeypatch.delattr("torch_bridge.hf._call.masks.MaskRule._seen_pair_by_pair")
    packed = hf.enable_packing(model)(ids, mask).last_hidden_state
    tiny.assert_close(packed[mask != 0], expected)
    assert hf.stats(model).packed == 1


def test_any_other_rule_is_tried_on_every_pair():
    def causal_mask_function(batch, head, query, key):
        return (key <= query) & (key != 3)

    sliding = masking.sliding_window_causal_mask_function(4)
    assert _compat.depends_only_on_distance(sliding)
    for rule in (
        causal_mask_function,
        masking.and_masks(sliding, causal_mask_function),
        masking.chunked_causal_mask_function(4, torch.zeros(1)),
        None,
    ):
        assert not _compat.depends_only_on_distance(rule)
