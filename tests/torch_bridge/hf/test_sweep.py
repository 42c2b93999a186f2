"""The list of model types is what the sweep finds, and no other type runs."""

import pytest

from tests.processes import ROOT
from tests.torch_bridge.hf import sweep
from torch_bridge import hf
from torch_bridge.hf._model.listed import EXACT, RIGHT_PADDED_ONLY

newest = pytest.mark.skipif(sweep.tiny.IS_OLDER, reason="this transformers lacks some listed types")
PROMISED = [
    *("deepseek_v3", "gemma2", "glm4", "gpt_oss", "lfm2", "llama4_text", "olmo3", "qwen3_next"),
    *("qwen3_5_text", "deberta-v2", "eurobert", "mpnet", "t5"),
    pytest.param("embedding_gemma2_text", marks=newest),
    *("gemma3", "gemma4", "internvl", "mistral3", "qwen2_5_vl", "qwen3_vl"),
]


@pytest.mark.parametrize("kind", PROMISED)
def test_a_plain_call_is_exact_and_packed_after_one_line(kind):
    head = "ImageTextToText" if kind in sweep.pictures.OPTIONS else sweep.heads_of(kind)[0]
    model = sweep.built(kind, head)
    side = "right" if kind in RIGHT_PADDED_ONLY else "left"
    counts = sweep.compare(model, kind, head, side)
    assert counts.packed and counts.tokens < 0.8 * counts.slots


@pytest.mark.slow
@pytest.mark.parametrize("kind", sweep.KINDS)
def test_each_type_is_exact_or_refused(kind):
    if kind in EXACT:
        at_all, other_sides = sweep.reasons(kind)
        assert at_all is None
        hf.enable_packing(sweep.built(kind, sweep.heads_of(kind)[0]))
        assert other_sides is None or kind in RIGHT_PADDED_ONLY
        return
    try:
        model = sweep.built(kind, sweep.heads_of(kind)[0])
    except Exception as error:
        pytest.skip(f"no tiny model: {error}")
    with pytest.raises(ValueError, match="not known to be exact"):
        hf.enable_packing(model)


@newest
def test_the_page_lists_the_types_of_the_code():
    assert EXACT.issubset(sweep.KINDS)
    assert len(EXACT & set(sweep.HAVING["CausalLM"])) >= 175
    assert (
        (ROOT / "docs/models.md")
        .read_text()
        .endswith(sweep.section(sorted(EXACT), RIGHT_PADDED_ONLY))
    )
