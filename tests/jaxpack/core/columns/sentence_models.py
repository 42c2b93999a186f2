"""Tiny random sentence-transformers models, built without a download."""

import copy
import functools
import tempfile

import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

WIDTH = 16
COLUMNS = [
    ["a b", "c", "d e f"],
    ["g h i j", "k l", "m"],
    ["n", "o p q r s t u v w x y z", "a c e"],
    ["b d f h j", "l n", "p r t"],
]
TEXTS = [text for column in COLUMNS for text in column]


@functools.cache
def _transformer(kind):
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if kind == "bert" else [])]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", mask_token="[MASK]", model_input_names=names
    )
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(words),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=64,
        initializer_range=0.3,
        pad_token_id=1,
        bos_token_id=2,
        eos_token_id=3,
    )
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModel.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return copy.deepcopy(modules.Transformer(folder, max_seq_length=32))


def transformer(kind="bert"):
    return copy.deepcopy(_transformer(kind))


def sentence_model(*rest, kind="bert", **options):
    rest = rest or [modules.Pooling(WIDTH)]
    return SentenceTransformer(modules=[transformer(kind), *rest], device="cpu", **options).eval()


def loss_and_gradients(model, compute):
    model.zero_grad()
    loss = compute()
    loss.backward()
    # A pooler that nothing reads has no gradient.
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    assert any(gradient.abs().max() > 1e-3 for gradient in gradients.values())
    return loss.detach(), gradients


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)
