import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from datasets import Dataset
from sentence_transformers import (
    MultiVectorEncoder,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses, modules
from transformers import DataCollatorWithFlattening

from jaxpack._cli.corpus import docstrings
from tests.jaxpack.core.columns.sentence_models import (
    COLUMNS,
    TEXTS,
    WIDTH,
    assert_close,
    loss_and_gradients,
    sentence_model,
    transformer,
)
from tests.torch_bridge.hf import tiny
from torch_bridge import embed_columns_packed
from torch_bridge.hf import _sentences, encode

PROMPTS = {"query": "q r ", "document": "d "}


def watch(model):
    return tiny.watch(model[0].model)


def assert_encodes_alike(model, sentences=TEXTS, **options):
    expected = model.encode(sentences, **options)
    shapes = watch(model)
    got = encode(model, sentences, **options)
    assert type(got) is type(expected)
    assert_close(got, expected)
    assert all(rows == 1 for rows, _ in shapes)
    assert "forward" not in vars(model[0])
    return shapes


def tokens_in(model, texts):
    return int(model.preprocess(texts)["attention_mask"].sum())


@pytest.mark.parametrize("kind", ["bert", "distilbert", "xlm-roberta", "modernbert", "qwen2"])
def test_the_backbone_sees_only_real_tokens(kind):
    model = sentence_model(kind=kind)
    assert assert_encodes_alike(model) == [(1, tokens_in(model, TEXTS))]


@pytest.mark.parametrize("mode", [*modules.Pooling.POOLING_MODES, ("cls", "mean")])
@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(("kind", "side"), [("bert", "right"), ("llama", "left")])
def test_every_pooling_mode(mode, include_prompt, kind, side):
    model = sentence_model(modules.Pooling(WIDTH, mode, include_prompt), kind=kind)
    model.tokenizer.padding_side = side
    assert_encodes_alike(model, prompt="q r ")


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_name": "query"},
        {"prompt": ""},
        {"normalize_embeddings": True, "truncate_dim": 4},
        {"convert_to_tensor": True, "device": "cpu"},
        {"convert_to_numpy": False},
        {"output_value": "token_embeddings"},
        {"precision": "ubinary"},
        {"batch_size": 5, "task": "query"},
        {"processing_kwargs": {"text": {"max_length": 4}}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_encode(options):
    assert_encodes_alike(sentence_model(prompts=PROMPTS, default_prompt_name="document"), **options)


@pytest.mark.parametrize(
    "sentences",
    ["a b c", [], ["", "a"], ["a " * 99, "b"], [("a b", "c"), ("d", "e f g")], np.array(TEXTS)],
    ids=["one", "none", "empty", "truncated", "pairs", "array"],
)
def test_the_inputs_of_encode(sentences):
    assert_encodes_alike(sentence_model(), sentences)


def test_modules_before_and_after_the_pooling():
    model = sentence_model(
        modules.WeightedLayerPooling(WIDTH, num_hidden_layers=2, layer_start=1),
        modules.Pooling(WIDTH),
        modules.Router.for_query_document([modules.Dense(WIDTH, 8)], [modules.Dense(WIDTH, 8)]),
        modules.LayerNorm(8),
        modules.Dropout(),
        modules.Normalize(),
    )
    model[0].model.config.output_hidden_states = True
    assert_encodes_alike(model, task="query")


@pytest.mark.parametrize("limit", [1, 20])
def test_a_large_batch_takes_several_passes_on_a_cpu(monkeypatch, limit):
    monkeypatch.setattr(_sentences, "_CPU_TOKENS", limit)
    model = sentence_model()
    shapes = assert_encodes_alike(model)
    assert len(shapes) > 2
    assert sum(tokens for _, tokens in shapes) == tokens_in(model, TEXTS)


def test_a_model_that_already_flattens_its_batches_is_left_to_it():
    model = sentence_model()
    model[0].can_flatten_inputs = True
    model[0]._flatten_position_offset = 0
    model[0].data_collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    assert_encodes_alike(model, batch_size=1)
    with pytest.raises(ValueError, match="unpad_inputs = False"):
        embed_columns_packed(model, [model.preprocess(TEXTS)])


def test_threads_may_share_a_model_packed_and_padded():
    model = sentence_model()
    expected = model.encode(TEXTS)
    shapes = watch(model)
    calls = [lambda: encode(model, TEXTS), lambda: model.encode(TEXTS)] * 8
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda call: call(), calls)), [expected] * 16)
    assert sorted(rows for rows, _ in shapes) == [1] * 8 + [len(TEXTS)] * 8
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_value": None}, "embeddings of padding"),
        ({"pool": {}}, "other processes"),
        ({"device": ["cpu", "cpu"]}, "other processes"),
        ({"batch_size": 0}, "batch_size"),
        ({"colour": "red"}, "colour"),
        ({"processing_kwargs": {"text": {"return_length": True}}}, "length"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, message):
    model = sentence_model()
    with pytest.raises(ValueError, match=message):
        encode(model, TEXTS, **options)
    assert "forward" not in vars(model[0])


def test_images_are_refused_since_a_pass_would_get_those_of_other_rows():
    model = sentence_model()
    model[0].model_forward_params = None
    model[0].register_forward_pre_hook(lambda _, args: args[0].update(pixel_values=torch.ones(2)))
    with pytest.raises(ValueError, match=r"only text is packed.*pixel_values"):
        encode(model, TEXTS)


def with_replaced_forward():
    model = sentence_model()
    model[0].forward = lambda features: features
    return model


def reading_another_layer():
    model = sentence_model()
    model[0].modality_config = {
        "text": {"method": "forward", "method_output_name": ["hidden_states", 1]}
    }
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sentence_model(modules.CNN(WIDTH), modules.Pooling(768)), "CNN may read"),
        (lambda: sentence_model(modules.Router({"a": [modules.CNN(WIDTH)]})), "CNN may read"),
        (lambda: sentence_model(kind="convbert"), "convbert"),
        (lambda: SentenceTransformer(modules=[modules.BoW(["a"])]), "first module is a BoW"),
        (lambda: torch.nn.DataParallel(sentence_model()), "DistributedDataParallel"),
        (with_replaced_forward, "has been replaced"),
        (reading_another_layer, "not from the last layer"),
    ],
)
def test_models_that_are_not_known_to_be_exact_are_refused(build, message):
    model = build()
    column = sentence_model().preprocess(TEXTS)
    with pytest.raises(ValueError, match=message):
        encode(model, TEXTS)
    with pytest.raises(ValueError, match=message):
        embed_columns_packed(model, [column])


def test_other_kinds_of_model_are_refused():
    with pytest.raises(TypeError, match="must be a SentenceTransformer, got Linear"):
        encode(torch.nn.Linear(1, 1), TEXTS)
    with pytest.raises(TypeError, match="got MultiVectorEncoder"):
        embed_columns_packed(MultiVectorEncoder(modules=[transformer()]), [])


def columns_for(model):
    tasks = ["query"] + ["document"] * (len(COLUMNS) - 1)
    return [
        {**model.preprocess(texts, prompt=PROMPTS[task]), "task": task}
        for texts, task in zip(COLUMNS, tasks, strict=True)
    ]


def pack_inside(monkeypatch, loss_class):
    monkeypatch.setattr(sys.modules[loss_class.__module__], "embed_columns", embed_columns_packed)


@pytest.mark.parametrize("wrapper", [None, "matryoshka", "checkpointing"])
def test_training_takes_one_pass_for_the_same_loss_and_gradients(monkeypatch, wrapper):
    heads = modules.Router.for_query_document(*([modules.Dense(WIDTH, 8)] for _ in range(2)))
    model = sentence_model(modules.Pooling(WIDTH, include_prompt=False), heads)
    loss = losses.MultipleNegativesRankingLoss(model)
    if wrapper == "matryoshka":
        loss = losses.MatryoshkaLoss(model, loss, [8, 4])
    if wrapper == "checkpointing":
        without_dropout(model).train().gradient_checkpointing_enable()

    def step():
        return loss_and_gradients(model, lambda: loss(columns_for(model), None))

    expected = step()
    shapes = watch(model)
    pack_inside(monkeypatch, losses.MultipleNegativesRankingLoss)
    assert_close(step(), expected)
    one_pass = [(1, sum(int(each["attention_mask"].sum()) for each in columns_for(model)))]
    # An older transformers may call a layer's hooks again when it reruns the layer.
    may_repeat = tiny.IS_OLDER and wrapper == "checkpointing"
    assert shapes == one_pass or (may_repeat and shapes == one_pass * 2)


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def test_dropout_applies_in_training():
    model = sentence_model().train()
    first, second = (embed_columns_packed(model, columns_for(model))[0] for _ in range(2))
    assert not torch.allclose(first, second)


def test_the_pass_runs_inside_the_wrappers_of_the_model():
    model = sentence_model()
    states = []
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    table = model[0].model.get_input_embeddings()
    table.register_forward_pre_hook(lambda *_: states.append(torch.is_autocast_enabled("cpu")))
    embed_columns_packed(model, columns_for(model))
    assert states == [True]


def test_distributed_data_parallel_reduces_the_gradients(tmp_path, monkeypatch):
    def halve(_, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer() / 2)
        return future

    def step(runner):
        embeddings = embed_columns_packed(runner, columns_for(model))
        return torch.stack(embeddings).square().mean()

    model = sentence_model()
    _, local = loss_and_gradients(model, lambda: step(model))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        wrapped.register_comm_hook(None, halve)
        _, reduced = loss_and_gradients(model, lambda: step(wrapped))
    finally:
        torch.distributed.destroy_process_group()
    assert_close(reduced, {name: gradient / 2 for name, gradient in local.items()})


@pytest.mark.heavy
def test_a_compiled_model_runs_packed():
    model = sentence_model()
    expected = [model(column)["sentence_embedding"] for column in columns_for(model)]
    compiled = torch.compile(model, backend="eager")
    compiled(columns_for(model)[0])
    shapes = watch(model)
    assert_close(embed_columns_packed(compiled, columns_for(model)), expected)
    assert len(shapes) == 1


@pytest.mark.heavy
def test_the_trainer_learns_the_same_weights(tmp_path):
    class PackedRankingLoss(losses.MultipleNegativesRankingLoss):
        def forward(self, columns, labels):
            return self.compute_loss_from_embeddings(
                embed_columns_packed(self.model, columns), labels
            )

    def train(loss_class):
        model = without_dropout(sentence_model())
        arguments = SentenceTransformerTrainingArguments(
            tmp_path,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        data = Dataset.from_dict({f"text{i}": texts for i, texts in enumerate(COLUMNS)})
        SentenceTransformerTrainer(model, arguments, data, loss=loss_class(model)).train()
        return model.encode(TEXTS)

    expected = train(losses.MultipleNegativesRankingLoss)
    assert not np.allclose(expected, sentence_model().encode(TEXTS), atol=1e-3)
    assert_close(train(PackedRankingLoss), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda column: column.update(pixel_values=torch.ones(3, 2)), "pixel_values"),
        (lambda column: column.pop("token_type_ids"), "only some of the columns"),
    ],
)
def test_columns_that_would_give_other_numbers_are_refused(change, message):
    model = sentence_model()
    columns = columns_for(model)
    change(columns[1])
    with pytest.raises(ValueError, match=message):
        embed_columns_packed(model, columns)


@pytest.mark.parametrize("kind", ["bert", "llama"])
@pytest.mark.parametrize("change", ["left", "hole", "token types"])
def test_columns_get_the_models_own_numbers(change, kind):
    model = sentence_model(kind=kind)
    model.tokenizer.padding_side = "left" if change == "left" else "right"
    columns = columns_for(model)
    for column in columns:
        if change == "hole":
            column["attention_mask"][:, 1] = 0
        if change == "token types":
            column["token_type_ids"] = column["input_ids"] % 2
    expected = [model(dict(column))["sentence_embedding"] for column in columns]
    shapes = watch(model)
    assert_close(embed_columns_packed(model, columns), expected)
    assert [rows for rows, _ in shapes] == [1]


def test_a_hook_that_changes_the_ids_is_refused():
    model = sentence_model()
    model.register_forward_pre_hook(lambda _, a: ({**a[0], "input_ids": a[0]["input_ids"] + 1},))
    with pytest.raises(ValueError, match="'input_ids' is changed"):
        embed_columns_packed(model, columns_for(model))


@pytest.mark.weights
def test_minilm_on_real_text():
    try:
        model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    except OSError as error:
        pytest.skip(f"all-MiniLM-L6-v2 could not be downloaded: {error}")
    texts = docstrings()[:24]
    np.testing.assert_allclose(encode(model, texts), model.encode(texts), rtol=0, atol=1e-5)
