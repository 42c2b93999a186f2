"""keras-hub's tasks, called as its guides call them."""

import jax
import numpy as np
import pytest

import jaxpack
from jaxpack import trainers
from jaxpack._transform.attempts import Attempt
from jaxpack._transform.flops import count_flops
from jaxpack.trainers._keras.steps import packed_step
from tests.jaxpack.trainers import keras_runs as k

keras = pytest.importorskip("keras")
as_keras_is_run = k.as_keras_is_run
models = pytest.importorskip("keras_hub").models
pytestmark = pytest.mark.filterwarnings("error:.*(runs padded|packed packs|not shared)")

SIZES = {"num_layers": 1, "hidden_dim": 16, "intermediate_dim": 32}
SENTENCES = ["the fox", "the quick brown fox jumped", "fox", "the brown fox"] * 2
LABELS = np.array([0, 1, 1, 0, 1, 0, 0, 1])


def gpt2(preprocessor=None, dropout=0.1):
    backbone = models.GPT2Backbone(
        k.VOCABULARY, num_heads=2, max_sequence_length=k.WIDTH, dropout=dropout, **SIZES
    )
    return models.GPT2CausalLM(backbone, preprocessor=preprocessor)


def llama():
    backbone = models.LlamaBackbone(k.VOCABULARY, num_query_heads=2, num_key_value_heads=1, **SIZES)
    return models.LlamaCausalLM(backbone)


def gemma():
    backbone = models.GemmaBackbone(
        k.VOCABULARY, num_query_heads=2, num_key_value_heads=1, head_dim=8, **SIZES
    )
    return models.GemmaCausalLM(backbone)


def encoder(kind):
    return kind(k.VOCABULARY, num_heads=2, max_sequence_length=k.WIDTH, **SIZES)


def classifier(name):
    backbone = encoder(getattr(models, f"{name}Backbone"))
    return getattr(models, f"{name}TextClassifier")(backbone, num_classes=2)


def bert_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "quick", "brown", "fox"]
    return models.BertTokenizer(vocabulary=words)


def gpt2_with_preprocessor():
    letters = ["!", *"abcdefghijklmnopqrstuvwxyzĠ", "th", "the", "Ġf", "Ġfo", "Ġfox"]
    vocabulary = {word: i for i, word in enumerate([*letters, "<|endoftext|>"])}
    tokenizer = models.GPT2Tokenizer(vocabulary, ["t h", "th e", "Ġ f", "Ġf o", "Ġfo x"])
    return gpt2(models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=k.WIDTH))


@pytest.mark.parametrize("make", [gpt2, llama, gemma])
def test_a_causal_lm_trains_with_its_default_compile(make):
    stats = k.stats_of_same_run(make, lambda model: k.fit(model, *k.next_tokens()))
    k.assert_all_packed(stats, 2)
    assert stats.compilations == 1


def test_a_causal_lm_takes_strings_and_generates_as_before():
    def run(model):
        history = k.fit(model, SENTENCES, validation_data=(SENTENCES[:4],))
        model.compile(sampler="greedy")
        prompt = model.preprocessor.generate_preprocess(["the fox"])
        model.preprocessor = None
        return history, model.generate(prompt, stop_token_ids=None)

    k.assert_all_packed(k.stats_of_same_run(gpt2_with_preprocessor, run), 3)


def test_lora_trains_only_its_own_weights():
    def make():
        model = gemma()
        model.backbone.enable_lora(rank=2)
        return k.compiled(model)

    stats = k.stats_of_same_run(make, lambda model: k.fit(model, *k.next_tokens(), epochs=2))
    k.assert_all_packed(stats, 4)


def test_a_classifier_takes_strings_and_class_weights():
    def make():
        preprocessor = models.BertTextClassifierPreprocessor(bert_tokenizer(), k.WIDTH)
        return models.BertTextClassifier(encoder(models.BertBackbone), 2, preprocessor)

    def run(model):
        history = k.fit(model, SENTENCES, LABELS, class_weight={0: 1.0, 1: 3.0})
        return history, model.predict(SENTENCES, batch_size=k.ROWS, verbose=0)

    k.assert_all_packed(k.stats_of_same_run(make, run), 4)


@pytest.mark.parametrize("name", ["Roberta", "DistilBert"])
def test_a_classifier_takes_token_ids(name):
    x, *_ = k.next_tokens()
    stats = k.stats_of_same_run(lambda: classifier(name), lambda model: k.fit(model, x, LABELS))
    k.assert_all_packed(stats, 2)


def test_a_masked_lm_trains():
    preprocessor = models.BertMaskedLMPreprocessor(
        bert_tokenizer(), k.WIDTH, mask_selection_rate=0.5, mask_selection_length=3
    )
    data = preprocessor(SENTENCES)
    stats = k.stats_of_same_run(
        lambda: models.BertMaskedLM(encoder(models.BertBackbone)), lambda model: k.fit(model, *data)
    )
    k.assert_all_packed(stats, 2)


@pytest.mark.parametrize("source_width", [k.WIDTH, 5])
def test_a_seq2seq_model_trains(source_width):
    target, y, weights = k.next_tokens()
    ids, mask = k.text([2, 5, 3, 4] * 2, source_width)
    x = {f"decoder_{name}": array for name, array in target.items()}
    x |= {"encoder_token_ids": ids, "encoder_padding_mask": mask}
    stats = k.stats_of_same_run(
        lambda: models.BartSeq2SeqLM(encoder(models.BartBackbone)),
        lambda model: k.fit(model, x, y, weights),
    )
    k.assert_all_packed(stats, 2)


@pytest.mark.parametrize(
    "make", [gpt2, llama, gemma, lambda: classifier("Bert"), lambda: classifier("Roberta")]
)
def test_a_step_does_the_work_of_its_tokens_and_holds_no_logits_on_the_grid(make, monkeypatch):
    monkeypatch.setitem(SIZES, "hidden_dim", 256)
    monkeypatch.setitem(SIZES, "intermediate_dim", 1024)
    model = make()
    x, *_ = data = k.next_tokens(k.LENGTHS * 8)
    if isinstance(model, models.TextClassifier):
        data = {name: x.get(name, 0 * x["token_ids"]) for name in model.input}, np.tile(LABELS, 8)
    model._symbolic_build(data_batch=data)
    state = model._get_jax_state(True, True, True, True)
    layout = jaxpack.plan(x["padding_mask"])

    def packed(state, data):
        return packed_step(model, "train", Attempt(layout))(state, data)

    share = count_flops(packed, state, data) / count_flops(model.train_step, state, data)
    assert share < 1.2 * x["padding_mask"].mean()
    if isinstance(model, models.CausalLM):
        logits = f"<{layout.batch}x{k.WIDTH}x{k.VOCABULARY}xf32>"
        assert logits in jax.jit(model.train_step).lower(state, data).as_text()
        assert logits not in jax.jit(packed).lower(state, data).as_text()


def test_a_prompt_that_rows_share_runs_once():
    x, y, weights = k.next_tokens([13, 14, 15, 16])
    x["token_ids"][:, :12] = x["token_ids"][0, :12]
    stats = k.stats_of_same_run(
        lambda: k.compiled(llama()), lambda model: k.fit(model, x, y, weights), share_prefixes=True
    )
    k.assert_all_packed(stats, 1)
    assert stats.tokens < 0.6 * x["padding_mask"].sum()


def test_a_preset_holds_no_trace_of_packing(tmp_path):
    model = gpt2_with_preprocessor()

    def files(name):
        model.save_to_preset(tmp_path / name)
        paths = sorted(x for x in (tmp_path / name).rglob("*.*") if x.name != "metadata.json")
        return {x.name: x.read_bytes() for x in paths}

    stock = files("stock")
    trainers.enable_packing(model)
    assert "model.weights.h5" in stock
    assert files("packed") == stock
