"""The figures that `docs/performance.md` shows, in a user's words. The JSON holds them all."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from benchmarks.harness import Figure


class Headline(NamedTuple):
    work: str
    against: str
    part: str
    pattern: str
    """Matches `f"{figure.full_work}: {figure.measure}"` within the part, with `*` for any text."""

    def find(self, parts: dict) -> list[Figure]:
        """`parts` is what the JSON holds for one device."""
        figures = [Figure(**x) for x in parts.get(self.part, {}).get("figures", [])]
        return [x for x in figures if fnmatchcase(f"{x.full_work}: {x.measure}", self.pattern)]


_STEP = "Flax language model, 2 layers of width 256, 16 x 512"
_LLAMA = "Llama, 2 layers of width 256, 16 x 512, 30% real"
_MINILM = "all-MiniLM-L6-v2 (23M parameters)"
_SMOL = "SmolLM2-135M, log-probabilities of 16 x 256, 40% real"
_HIDDEN = "hidden states of 32 x 512 x 768"
_PADDED = "the padded step"
_OWN = "the model's own padded step"
_PORT = "the same model ported by hand"
_STOCK = "the stock padded step"
_TRAINER = "the stock trainer"
_UPDATE = "2 layers of width 768, 64 rollouts"
_SAME_MEMORY = "padded micro-batches of that memory"
_SORTED = "batches sorted by length, then padded"
_LOOP = "MindSpeed-RL's method: a loop over the rows"
_VECTORISED = "vectorised torch with no checks"
_BOOLEAN = "vLLM's method: assignment by a boolean mask"

# fmt: off
_TABLES = {
    "Stock JAX trainers with `trainers.enable_packing`, on 2 layers of width 256": [
        ("tunix's `PeftTrainer` on Qwen 3, 200 steps of 8 x 512", _TRAINER,
         "in_tunix.sft", "*without compiling"),
        ("Keras' `fit` on keras-hub's GPT-2, 200 steps of 16 x 128", _TRAINER,
         "fit.gpt2", "*without compiling"),
        ("tunix's `DPOTrainer`, 4 pairs, with the reference's pass", _TRAINER, "in_tunix.dpo", "*"),
        ("tunix's `GRPOLearner`, 2 prompts with 8 responses each, with the reference's pass",
         _TRAINER, "in_tunix.grpo", "*the stock trainer"),
        ("the same", "tunix's own packing, at its fastest row length",
         "in_tunix.grpo", "*own packing*"),
    ],
    "`jaxpack.packed` on unchanged models, forward and backward": [
        ("tunix's Llama 3, 2 layers of width 256, 16 x 512, 30% real", _PADDED,
         "unchanged.llama", "*30% real*speed against the padded step"),
        ("the same", _OWN, "unchanged.llama", "*30% real*speed against the model's*"),
        ("the same, memory", _PADDED, "unchanged.llama", "*memory against the padded step"),
        ("the same with no padding", _PADDED, "unchanged.llama", "*100% real*the padded step"),
        ("keras-hub's GPT-2 of that size, 30% real", _PADDED,
         "unchanged.gpt2", "*30% real*speed against the padded step"),
        ("a GRPO step of that Llama: 2 prompts of 400 with 8 responses each", _PADDED,
         "unchanged.grpo", "*against the padded step"),
        ("tracing and compiling that Llama with 30 layers", _OWN,
         "unchanged.compiling", "*against the model's*"),
        ("the 20 steps of `make demo`, on full batches from `pad_to`", _SORTED,
         "training.demo", "*against sorted*"),
        ("one layer with a causal and a padding mask, 32 x 1,024, 5% real", _PORT,
         "ports.layer", "*"),
        ("memory of one small layer, with 2,048 tokens on a grid of 16 x 8,192",
         "the same tokens on a grid of 16 x 512", "ports.grid", "*and backward*memory*"),
    ],
    "Operations that `packed` saves on an accelerator's path, 16 x 1,024, 25% real": [
        ("tunix's Qwen3-30B-A3B, with its experts on megablox", _OWN,
         "unchanged.operations", "*Qwen 3 with megablox, *"),
        ("the same with splash attention", _OWN, "unchanged.operations", "*megablox and splash*"),
        ("keras-hub's Llama, of the size of Llama 3.2 1B, with cuDNN", _OWN,
         "unchanged.operations", "keras-hub's*"),
    ],
    "Training steps": [
        (f"{_STEP}, 30% real", _PADDED, "training.by_fill", "* 30% real: packed*"),
        ("the same with no padding", _PADDED, "training.by_fill", "*100% real: packed*"),
        ("SmolLM2-135M in Flax, a step on 8 chats in hand-packed rows", _PADDED,
         "finetune.one_step", "*"),
        ("8 such steps", _SORTED, "finetune.against_sorted", "*"),
        ("Flax vision tower and decoder, 4 layers of width 256, 12 examples with ragged images",
         "images and text both padded", "vision.step", "vision-language step: *"),
        (f"{_LLAMA}, by `hf.packed_forward`", _PADDED,
         "models.training", "* 30% real: packed_forward*"),
        ("the same by a padding collator and `hf.enable_packing`",
         "stock transformers: `DataCollatorWithFlattening`, whose mask is dense under SDPA",
         "models.training", "*against DataCollator*"),
        (f"{_MINILM}, 8 queries with 5 documents each", "stock sentence-transformers",
         "sentences.training", "*embed_columns_packed: speed against sentence*"),
        ("the same", _SORTED, "sentences.training", "*against sorted*"),
    ],
    "Stock trainers, with `hf.enable_packing`": [
        ("`SFTTrainer`, SmolLM2-135M, 12 x 256, 30% real", _STOCK,
         "trainers.sft", "*30% real*speed against the padded step"),
        ("the same", "trl's `padding_free`", "trainers.sft", "*padding_free"),
        ("the same, peak memory", _STOCK, "trainers.sft", "*peak memory*"),
        ("`DPOTrainer`, SmolLM2-135M, 3 pairs that share prompts of 160", _STOCK,
         "trainers.dpo", "*"),
        ("`GRPOTrainer`'s update, 8 responses that share a prompt of 160", _STOCK,
         "trainers.grpo", "*"),
    ],
    "Shared prefixes, forward and backward": [
        ("Flax, 2 layers of width 256: 2 prompts of 400 with 8 responses each", "packing alone",
         "prefixes.flax", "*GRPO*without sharing"),
        ("SmolLM2-135M, 8 responses to one prompt of 400", "packing alone",
         "prefixes.smollm_grpo", "*without sharing"),
    ],
    "A GRPO update in micro-batches, with shared prompts": [
        (f"Flax, {_UPDATE}, by `accumulate` and `packed`", _SAME_MEMORY,
         "updates.wider_flax", "*speed against padded*"),
        ("the same", "packing with a budget alone", "updates.wider_flax", "*budget alone"),
        (f"Llama, {_UPDATE}, in torch", _SAME_MEMORY,
         "updates.wider_llama", "*speed against padded*"),
        ("the number of micro-batches for 512 long-tailed rollouts, with nothing shared",
         "verl's method", "updates.micro_batch_count", "*8,192: mean micro-batches*"),
    ],
    "Scoring and embedding": [
        (_SMOL, "the padded batch", "models.scoring", "*speed against padded*"),
        (f"{_MINILM}, `hf.encode` of 64 sentences",
         "stock `model.encode`, which sorts by length, at its best batch size",
         "sentences.encoding", "*"),
    ],
    "Attention and the output layer, forward and backward": [
        ("JAX, causal, 16 x 512, 30% real", "the fastest kernel on whole padded rows",
         "attention.in_jax", "* 30% real*against whole*"),
        ("the same", "our kernel on padded rows, told their lengths",
         "attention.in_jax", "* 30% real*known lengths"),
        ("torch, the same", "`scaled_dot_product_attention` on whole padded rows",
         "attention.in_torch", "* 30% real*against whole*"),
        ("the same", "one such call on each padded row's real tokens",
         "attention.in_torch", "* 30% real*real tokens"),
        ("`token_log_probs`, 4,096 tokens, vocabulary of 50,000", "forming all logits",
         "attention.output_layer", "*: time*"),
        ("the same, peak memory", "forming all logits", "attention.output_layer", "*: peak*"),
    ],
    "On several devices": [
        ("Attention on a row of 65,536 tokens with 8 heads: the memory of each of 4 devices",
         "one device", "devices.memory", "a row of*8 for keys*of 4 devices*"),
    ],
    "In bfloat16, with new lengths at every step": [
        ("torch attention, chat lengths", "the fastest bare kernel",
         "kernels.torch_kernels", "*chat*"),
        ("Llama training step, 30% real", _PADDED, "steps.llama", "* 30% real*"),
        ("JAX decoder training step, 30% real", _PADDED, "steps.jax_decoder", "* 30% real*"),
        ("the same with no padding", _PADDED, "steps.jax_decoder", "*100% real*"),
    ],
    "Moving tokens": [
        ("`preprocess_packed_seqs` under `jit`, 64 x 1,024", _LOOP,
         "packing.by_size", "*64 x 1024: jit: *loop"),
        ("`preprocess_packed_seqs` in torch, 256 x 2,048", _LOOP,
         "packing.by_size", "*256 x 2048: bridge*per-row loop"),
        ("the same", _VECTORISED, "packing.by_size", "*256 x 2048: bridge*vectorised torch"),
        ("the same for 8 x 128", _VECTORISED,
         "packing.by_size", "*, 8 x 128: bridge*vectorised torch"),
        ("`bert_padding.unpad_input`, 8 x 128 x 768", "`nonzero` and `gather`",
         "moves.as_bert_padding", "*unpad_input, 8 x*gather"),
        (f"merging images into {_HIDDEN}, under `jit`", _BOOLEAN,
         "moves.large", "merge*: jit: speed*"),
        ("the same in torch", "a copy of the images' rows", "moves.large", "merge*: bridge: time*"),
    ],
    "Preparing data": [
        ("`bin_pack`, a million lengths", "seqpacker on all cores",
         "data.against_seqpacker", "*on all*"),
        ("`PackedBatches`, an epoch of 10,000 examples", "Grain's packing, with 16 open rows",
         "data.epoch", "*against Grain, 16 bins"),
    ],
}

_CURVES = {
    "A Flax training step, 16 x 512": [(_PADDED, "training.by_fill", "*: packed*")],
    "Attention in JAX, 16 x 512": [
        ("whole padded rows", "attention.in_jax", "*against whole*"),
        ("padded rows of known lengths", "attention.in_jax", "*known lengths"),
    ],
}
# fmt: on
TABLES = {title: [Headline(*row) for row in rows] for title, rows in _TABLES.items()}
CURVES = {title: [Headline(title, *row) for row in rows] for title, rows in _CURVES.items()}
PARTS = {x.part for rows in (*TABLES.values(), *CURVES.values()) for x in rows}
"""The parts that the page shows."""
