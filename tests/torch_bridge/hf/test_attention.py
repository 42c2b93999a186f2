"""Packed attention beside checkpointing, threads and wrappers, and the model left as it was."""

import copy
import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.torch_bridge.hf import tiny
from tests.torch_bridge.hf.tiny import assert_close, torch
from torch_bridge.hf import packed_forward, response_log_probs

TASKS = [
    ("llama", "CausalLM"),
    ("mistral", "CausalLM"),
    ("gpt2", "CausalLM"),
    ("bert", "SequenceClassification"),
    ("modernbert", "SequenceClassification"),
]


def packed_loss(model, head, seed=0, lengths=tiny.LENGTHS):
    ids, mask = tiny.batch("left", lengths, seed)
    labels = ids if head == "CausalLM" else ids[:, 0] % 3
    return packed_forward(model, ids, mask, labels=labels).loss


def loss_alone(model, head, seed=0, lengths=tiny.LENGTHS):
    ids, mask = tiny.batch("left", lengths, seed)
    alone = tiny.alone(model, mask, input_ids=ids)
    if head == "CausalLM":
        return tiny.next_token_loss(alone, ids, mask)
    logits = torch.cat([one.logits for one in alone])
    return torch.nn.functional.cross_entropy(logits, ids[:, 0] % 3)


def response_sum(model):
    ids, mask = tiny.batch("left")
    return response_log_probs(model, ids, mask, mask * (mask.cumsum(1) > 2)).log_probs.sum()


def state(model):
    """Every attribute of every module, with the contents of its dicts, and the config."""
    modules = {
        (name, key): list(value) if isinstance(value, dict) else id(value)
        for name, module in model.named_modules()
        for key, value in vars(module).items()
    }
    return modules, copy.deepcopy(vars(model.config))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("kind", "head"), TASKS)
def test_checkpointing_reruns_attention_after_other_calls(kind, head, reentrant):
    model = tiny.model(kind, head).train()
    other = {"seed": 1, "lengths": tiny.LENGTHS[::-1]}
    expected = tiny.gradients(model, loss_alone(model, head) + loss_alone(model, head, **other))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = packed_loss(model, head) + packed_loss(model, head, **other)
    model(*tiny.batch()[:1])
    reruns = []
    for module in model.modules():
        if hasattr(module, "is_causal"):
            module.register_forward_pre_hook(lambda *_: reruns.append(1))
    assert_close(tiny.gradients(model, loss), expected)
    assert len(reruns) == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_images(reentrant):
    model = tiny.model("llava", "ImageTextToText").train()
    ids, mask, pixels, _ = tiny.image_batch("llava", "left")
    run = functools.partial(packed_forward, model, ids, mask, pixel_values=pixels, labels=ids)
    expected = tiny.gradients(model, run().loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    got = tiny.gradients(model, run().loss)
    assert_close({name: got[name] for name in expected}, expected)


def test_checkpointing_applied_by_torch():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = tiny.model("llama", "CausalLM").train()
    expected = tiny.gradients(model, loss_alone(model, "CausalLM"))
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = checkpoint_wrapper(layer)
    got = tiny.gradients(model, packed_loss(model, "CausalLM"))
    assert_close(list(got.values()), list(expected.values()))


def test_attention_dropout_applies_in_training_only_and_is_replayed():
    model = tiny.model("llama", "CausalLM", attention_dropout=0.5)
    calm = packed_loss(model, "CausalLM")
    assert_close(calm, loss_alone(model, "CausalLM"))
    model.train()
    torch.manual_seed(1)
    dropped = packed_loss(model, "CausalLM")
    assert abs(dropped - calm) > 1e-3
    expected = tiny.gradients(model, dropped)
    model.gradient_checkpointing_enable()
    torch.manual_seed(1)
    assert_close(tiny.gradients(model, packed_loss(model, "CausalLM")), expected)


@pytest.mark.parametrize(("kind", "head"), [TASKS[0], TASKS[3]])
def test_model_is_left_as_found_even_after_an_exception(kind, head):
    model = tiny.model(kind, head, problem_type="single_label_classification")
    ids, mask = tiny.batch()
    expected = model(ids, attention_mask=mask).logits
    before = state(model)
    runs = [lambda: packed_loss(model, head)] + [lambda: response_sum(model)] * (head == "CausalLM")

    def fail(*_):
        raise KeyboardInterrupt

    for run in runs:
        run().backward()
        assert state(model) == before
        attention = [module for module in model.modules() if hasattr(module, "is_causal")]
        with attention[-1].register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
            run()
        assert state(model) == before
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids, attention_mask=mask).logits, expected)


@pytest.mark.parametrize(("kind", "head"), [TASKS[1], TASKS[3]])
def test_threads_share_a_model_packed_and_padded(kind, head):
    model = tiny.model(kind, head)
    ids, mask = tiny.batch()
    jobs = [
        lambda: packed_loss(model, head),
        lambda: packed_loss(model, head, 1, (9, 2)),
        lambda: model(ids, attention_mask=mask).logits,
    ]
    expected = [job() for job in jobs]
    together = threading.Barrier(len(jobs), timeout=60)

    def meet(*_):
        together.wait()

    for module in model.modules():
        if hasattr(module, "is_causal"):
            module.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert_close(list(pool.map(lambda job: job(), jobs)), expected)


@pytest.mark.parametrize("kind", ["llama", "modernbert"])
def test_autocast_and_inference_mode(kind):
    model = tiny.model(kind, initializer_range=0.1)
    ids, mask = tiny.batch()
    with torch.inference_mode(), torch.autocast(tiny.DEVICE, torch.bfloat16):
        got = packed_forward(model, ids, mask).last_hidden_state[mask == 1]
        expected = model(ids, attention_mask=mask).last_hidden_state[mask == 1]
    torch.testing.assert_close(got, expected, atol=0.05, rtol=0)


@pytest.mark.heavy
@pytest.mark.parametrize(("kind", "head"), [TASKS[0], TASKS[3]])
def test_compiled_model(kind, head):
    model = tiny.model(kind, head, num_hidden_layers=1)
    compiled = torch.compile(model, backend="eager")
    for lengths in (tiny.LENGTHS, tiny.LENGTHS[::-1]):
        expected = loss_alone(model, head, lengths=lengths)
        tiny.assert_same_training(model, packed_loss(compiled, head, lengths=lengths), expected)
        if head == "CausalLM":
            assert_close(response_sum(compiled), response_sum(model))


def test_padded_calls_still_compile_whole():
    model = tiny.model("llama", num_hidden_layers=1)
    ids, mask = tiny.batch()
    expected = packed_forward(model, ids, mask).last_hidden_state
    got = torch.compile(model, backend="eager", fullgraph=True)(ids, mask, use_cache=False)
    assert_close(got.last_hidden_state[mask == 1], expected[mask == 1])


@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize("head", ["CausalLM", "SequenceClassification", "responses"])
def test_distributed_data_parallel_reduces_the_gradients(head, find_unused, tmp_path, monkeypatch):
    model = tiny.model(*(TASKS[3] if head == "SequenceClassification" else TASKS[0]))
    run = response_sum if head == "responses" else functools.partial(packed_loss, head=head)
    expected = {name: 2 * value for name, value in tiny.gradients(model, run(model)).items()}

    def double(_, bucket):
        future = torch.futures.Future()
        future.set_result(2 * bucket.buffer())
        return future

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(
            model, find_unused_parameters=find_unused
        )
        wrapped.register_comm_hook(None, double)
        for _ in range(2):
            assert_close(tiny.gradients(model, run(wrapped)), expected)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("kind", "head", "task"), [(*TASKS[0], "CAUSAL_LM"), (*TASKS[3], "SEQ_CLS")]
)
@pytest.mark.parametrize("adapter", ["lora", "ia3"])
def test_peft_adapters(kind, head, task, adapter):
    peft = pytest.importorskip("peft")
    config = {
        "lora": peft.LoraConfig(task_type=task, init_lora_weights=False),
        "ia3": peft.IA3Config(task_type=task, init_ia3_weights=False),
    }[adapter]
    model = peft.get_peft_model(tiny.model(kind, head), config).eval()
    tiny.assert_same_training(model, packed_loss(model, head), loss_alone(model, head))
    if head == "CausalLM":
        assert_close(response_sum(model), response_sum(model.merge_and_unload()))


def test_prompt_tuning_is_refused():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(tiny.model("llama", "CausalLM"), config)
    with pytest.raises(ValueError, match="not plain LoRA"):
        packed_loss(model, "CausalLM")
