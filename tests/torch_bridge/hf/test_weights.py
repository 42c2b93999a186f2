"""Pretrained models on real text."""

import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

import torch_bridge
from jaxpack._cli.corpus import docstrings
from tests.torch_bridge.hf import tiny
from tests.torch_bridge.hf.tiny import torch
from torch_bridge.hf import check_packed, enable_packing, packed_forward, response_log_probs

suite = pytest.importorskip("benchmarks.suites.models")
pytestmark = pytest.mark.weights


def pretrained(name):
    try:
        return suite.pretrained(name, tiny.DEVICE)
    except OSError as error:
        pytest.skip(f"{name} did not download: {error}")


@pytest.fixture(scope="module")
def texts():
    return docstrings()


@torch.no_grad()
def test_smol_lm_log_probabilities_equal_the_padded_batch(texts):
    model, tokenizer = pretrained(suite.SMOL_LM)
    ids, mask = suite.pad(suite.draw(tokenizer(texts).input_ids, 4, 64, 0.4), tiny.DEVICE)
    scored = mask * (mask.cumsum(1) > 1)

    def log_probs(logits):
        return (
            logits.roll(1, 1)[scored == 1].log_softmax(-1).gather(1, ids[scored == 1, None])[:, 0]
        )

    expected = log_probs(model(ids, mask).logits)
    for got in (
        log_probs(packed_forward(model, ids, mask).logits),
        response_log_probs(model, ids, mask, scored).log_probs[scored == 1],
    ):
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_smol_vlm_gets_the_same_embeddings_from_our_merge_and_runs_packed(texts):
    if tiny.IS_OLDER:
        pytest.importorskip("torchvision", reason="its processor needs torchvision")
    model, processor = pretrained(suite.SMOL_VLM)
    inputs = suite.image_prompts(texts, processor).to(tiny.DEVICE)
    ids = inputs.input_ids
    mask = inputs.attention_mask
    images = model.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask)
    seen = []
    model.model.text_model.register_forward_pre_hook(
        lambda _, args, keywords: seen.append(keywords["inputs_embeds"]), with_kwargs=True
    )
    model(ids, mask, mm_encoder_outputs={"image": images}, logits_to_keep=1)
    text = model.get_input_embeddings()(ids)
    assert not torch.equal(text, seen[0])
    ours = torch_bridge.merge_multimodal_embeddings(
        ids, text, images.pooler_output, model.config.image_token_id
    )
    assert torch.equal(ours, seen[0])
    assert check_packed(model, ids, mask, mm_encoder_outputs={"image": images})["logits"] < 1e-4


def assert_same_after_the_line(model, run):
    expected = run()
    shapes = tiny.watch(getattr(model, "transformers_model", model))
    enable_packing(model)
    torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)
    assert {rows for rows, _ in shapes} == {1}


def loaded(load, name):
    try:
        return load(name)
    except OSError as error:
        pytest.skip(f"{name} did not download: {error}")


def test_mpnet_embeds_alike(texts):
    model = loaded(SentenceTransformer, "sentence-transformers/all-mpnet-base-v2")
    assert_same_after_the_line(model, lambda: model.encode([x[:400] for x in texts[:8]]))


def test_the_minilm_reranker_scores_alike(texts):
    model = loaded(CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2")
    assert_same_after_the_line(model, lambda: model.predict([(x[:40], x) for x in texts[:8]]))


@torch.no_grad()
def test_t5_gives_the_same_logits(texts):
    model = loaded(tiny.transformers.AutoModelForSeq2SeqLM.from_pretrained, "google-t5/t5-small")
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    inputs = tokenizer([x[:400] for x in texts[:8]], padding=True, return_tensors="pt")
    labels = inputs.input_ids[:, :4].clone()
    assert_same_after_the_line(model, lambda: model(**inputs, labels=labels).logits)
