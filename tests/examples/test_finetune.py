"""The fine-tuning example: on a tiny model, and against transformers on the real one."""

import chex
import numpy as np
import optax
import pytest
import safetensors.numpy
import tokenizers
import transformers
from flax import nnx

import jaxpack
from benchmarks.ported import llama_states
from examples import finetune, llama
from jaxpack.data import PackedBatches
from tests.processes import output_of

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES = [np.random.default_rng(n).integers(1, 256, n) for n in (9, 70, 2, 31, 5, 17)]
EXAMPLES = [{"input_ids": x, "labels": np.r_[-100, -100, x[2:]]} for x in SEQUENCES if len(x) > 2]
LAYER = {
    "input_layernorm": (16,),
    "self_attn.q_proj": (16, 16),
    "self_attn.k_proj": (8, 16),
    "self_attn.v_proj": (8, 16),
    "self_attn.o_proj": (16, 16),
    "post_attention_layernorm": (16,),
    "mlp.gate_proj": (8, 16),
    "mlp.up_proj": (8, 16),
    "mlp.down_proj": (16, 8),
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Eleven layers, so that layer 10 must be sorted after layer 2."""
    folder = tmp_path_factory.mktemp("tiny")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: i for i, letter in enumerate([*letters, "<|endoftext|>"])}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, [])
    tokenizer.chat_template = "{{ messages[0].content[-12:] }} "
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 11, "vocab_size": 257}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(tie_word_embeddings=True, **sizes, **heads)
    config.save_pretrained(folder)
    shapes = {"embed_tokens": (257, 16), "norm": (16,)}
    for layer in range(11):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in LAYER.items()}
    rng = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": np.float32(rng.normal("norm" in name, 0.2, shape))
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def in_torch(name):
    import torch

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def logits_in_torch(model, sequences):
    import torch

    with torch.no_grad():
        return np.concatenate([model(torch.tensor(ids)[None]).logits[0] for ids in sequences])


def packed_logits(name, sequences):
    model = llama.load(name)
    batch = jaxpack.data.pack_sequences(sequences, buckets=256, max_segments=8)
    hidden = nnx.jit(llama_states)(model, batch)
    return model.embed_tokens.attend(hidden)[batch["segment_ids"] > 0]


def test_packed_logits_are_those_of_transformers(tiny):
    expected = logits_in_torch(in_torch(tiny), SEQUENCES)
    np.testing.assert_allclose(packed_logits(tiny, SEQUENCES), expected, rtol=0, atol=1e-4)


@pytest.mark.weights
def test_smollm2s_packed_logits_are_those_of_transformers():
    import torch

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    except OSError as error:
        pytest.skip(f"{SMOL} did not download: {error}")
    examples = [x["input_ids"] for x in finetune.conversations(tokenizer)]
    sequences = [ids for ids in examples if len(ids) <= 85][:3]
    exact = logits_in_torch(in_torch(SMOL).to(torch.double), sequences)
    # Logits reach 41. By the CPU, float32's rounding moves them 1e-4 to 2e-4.
    assert abs(packed_logits(SMOL, sequences) - exact).max() < 3e-4


def test_another_architecture_is_refused(tmp_path):
    transformers.LlamaConfig(tie_word_embeddings=False).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="must be a Llama with tied embeddings"):
        llama.load(tmp_path)


def test_an_accumulated_step_is_one_padded_step_of_transformers(tiny):
    import torch

    model = llama.load(tiny)
    theirs = in_torch(tiny)
    (batches,) = PackedBatches(EXAMPLES, buckets=72, pad_to=72, rows=2)
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
    loss = finetune.train_step(model, optimizer, batches, 72)
    padded = {
        name: torch.nn.utils.rnn.pad_sequence([torch.tensor(x[name]) for x in EXAMPLES], True, fill)
        for name, fill in (("input_ids", 0), ("labels", -100))
    }
    expected = theirs(**padded).loss
    expected.backward()
    table = theirs.model.embed_tokens.weight
    chex.assert_trees_all_close(
        (loss, model.embed_tokens.embedding[...]),
        (expected.detach().numpy(), (table - table.grad).detach().numpy()),
        atol=1e-4,
    )


@pytest.mark.heavy
def test_the_held_out_loss_is_the_mean_over_all_labels(tiny):
    import torch

    batches = PackedBatches(EXAMPLES, buckets=72, pad_to=72, shuffle=False)
    theirs = in_torch(tiny)
    alone = [theirs(**{k: torch.tensor(v)[None] for k, v in x.items()}).loss for x in EXAMPLES]
    counts = [(x["labels"] != -100).sum() for x in EXAMPLES]
    expected = np.average([loss.item() for loss in alone], weights=counts)
    assert finetune.evaluate(llama.load(tiny), batches, 72) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_run_resumes_exactly(tiny, tmp_path):
    program = """
import sys
from examples.finetune import main

def run(folder, steps):
    options = ["--folder", sys.argv[2] + "/" + folder, "--steps", str(steps), "--capacity", "256"]
    return main(["--model", sys.argv[1], "--epochs", "1", *options])

straight, stopped, resumed = run("straight", 4), run("stopped", 2), run("stopped", 4)
assert resumed == straight < stopped
"""
    output = output_of("-c", program, tiny, tmp_path, JAX_PLATFORMS="cpu")
    steps = [line for line in output.splitlines() if ": loss" in line]
    assert len(steps) == 8 and steps[:4] == steps[4:]
