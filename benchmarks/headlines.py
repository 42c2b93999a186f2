"""The figures that `docs/performance.md` shows, in a user's words. The JSON holds them all."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from benchmarks.harness import Figure


class Headline(NamedTuple):
    work: str
    against: str
    pattern: str
    """Matches `f"{figure.full_work}: {figure.measure}"`, with `*` for any text."""

    def find(self, figures: list[Figure]) -> list[Figure]:
        return [x for x in figures if fnmatchcase(f"{x.full_work}: {x.measure}", self.pattern)]


_STEP = "Flax language model, 2 layers of width 256, 16 x 512"
_LLAMA = "Llama, 2 layers of width 256, 16 x 512, 30% real"
_MINILM = "all-MiniLM-L6-v2 (23M parameters)"
_SMOL = "SmolLM2-135M, log-probabilities of 16 x 256, 40% real"
_HIDDEN = "hidden states of 32 x 512 x 768"

# fmt: off
_TABLES = {
    "Training steps": [
        (f"{_STEP}, 30% real", "the padded step", "training step*30% real: packed*"),
        ("the same with no padding", "the padded step", "training step*100% real: packed*"),
        ("SmolLM2-135M in Flax, a step of `make example` on 8 chats", "the padded step",
         "SmolLM2-135M in Flax, 8 x*one axis"),
        ("8 such steps", "batches sorted by length, then padded", "SmolLM2-135M in Flax, 8 steps*"),
        ("Flax vision tower and decoder, 4 layers of width 256, 12 examples with ragged images",
         "images and text both padded", "vision-language step*"),
        (f"{_LLAMA}, by `hf.packed_forward`", "the padded step", "Llama of*: packed_forward*"),
        (f"{_MINILM}, 8 queries with 5 documents each", "sentence-transformers",
         "all-MiniLM*embed_columns_packed: speed against sentence*"),
    ],
    "Stock trainers, with `hf.enable_packing`": [
        ("`SFTTrainer`, SmolLM2-135M, 12 x 256, 30% real", "the padded step",
         "SFTTrainer*30% real*speed against the padded step"),
        ("the same", "trl's `padding_free`", "SFTTrainer*padding_free"),
        ("the same, peak memory", "the padded step", "SFTTrainer*peak memory*"),
        ("the same on 2 x 128 with no padding", "the padded step", "SFTTrainer*no padding*"),
        ("`DPOTrainer`, SmolLM2-135M, 3 pairs that share prompts of 160", "the padded step",
         "DPOTrainer*"),
        ("`GRPOTrainer`'s update, 8 responses that share a prompt of 160", "the padded step",
         "GRPOTrainer*"),
        ("all-mpnet-base-v2 with the cached loss, 16 pairs", "the padded step", "all-mpnet*"),
        ("the MiniLM reranker, 16 pairs", "the padded step", "the MiniLM reranker*"),
        ("Qwen3.5, 4 layers of width 256, 16 x 256", "the padded step", "Qwen3.5*"),
    ],
    "Shared prefixes, forward and backward": [
        ("Flax, 2 layers of width 256: 2 prompts of 400 with 8 responses each, a third distinct",
         "packing alone", "Flax, GRPO*without sharing"),
        ("Llama, the same", "packing alone", "Llama, GRPO*without sharing"),
        ("the same with nothing to share", "packing alone", "Llama, nothing*"),
        ("SmolLM2-135M, 8 responses to one prompt, a fifth distinct", "packing alone",
         "SmolLM2*GRPO*without sharing"),
    ],
    "Scoring and embedding": [
        (_SMOL, "the padded batch", "SmolLM2*16 x 256*response_log_probs*padded batch"),
        (f"{_MINILM}, `hf.encode` of 64 sentences", "`model.encode`", "*, 64 sentences*default*"),
        ("the same", "`model.encode` at its best batch size", "*, 64 sentences*best*"),
    ],
    "Attention and the output layer, forward and backward": [
        ("JAX, causal, 16 x 512, 30% real", "padded attention",
         "causal attention*30% real: segment_attention*"),
        ("torch, the same", "padded `scaled_dot_product_attention`", "causal attention*: bridge*"),
        ("JAX, 65,536 tokens, peak memory", "", "65,536 tokens*memory"),
        ("`token_log_probs`, 4,096 tokens, vocabulary of 50,000", "forming all logits",
         "*token_log_probs: time*"),
        ("the same, peak memory", "forming all logits", "*token_log_probs: peak*"),
    ],
    "On several devices": [
        ("Attention on a row of 65,536 tokens with 8 heads: the memory of each of 4 devices",
         "one device", "a row of*8 for keys*of 4 devices*"),
        ("the same with one head of keys", "one device", "a row of*1 for keys*of 4 devices*"),
    ],
    "In bfloat16, with new lengths at every step": [
        ("torch attention, chat lengths", "the fastest bare kernel", "torch attention*chat*"),
        ("Llama training step, 30% real", "the padded step", "a * Llama*30% real: packed*"),
        ("the same with no padding", "the padded step", "a * Llama*100% real: packed*"),
        ("BERT training step, 30% real", "the padded step", "*BERT*30% real: packed*"),
        ("the same with no padding", "the padded step", "*BERT*100% real: packed*"),
        ("JAX decoder training step, 30% real", "the padded step", "an 8-layer*30% real: packed*"),
        ("the same with no padding", "the padded step", "an 8-layer*100% real: packed*"),
    ],
    "Moving tokens": [
        ("`preprocess_packed_seqs` under `jit`, 256 x 2,048", "a loop over the rows",
         "preprocess*, 256 x 2048: jit: *per-row loop"),
        ("the same in torch", "vectorised torch with no checks",
         "preprocess*, 256 x 2048: bridge*vectorised torch"),
        ("the same for 8 x 128", "vectorised torch with no checks",
         "preprocess*, 8 x 128: bridge*vectorised torch"),
        (f"`unpad_input` in torch, {_HIDDEN}", "transformers' own",
         "unpad_input, 32 x 512 x 768: bridge*transformers"),
        ("`bert_padding.unpad_input`, 8 x 128 x 768", "`nonzero` and `gather`",
         "bert_padding.unpad_input, 8 x*gather"),
        (f"merging images into {_HIDDEN}, in torch", "plain torch indexing",
         "merge_multimodal_embeddings, 32*: bridge: speed*"),
        ("the same under `jit`", "plain torch indexing",
         "merge_multimodal_embeddings, 32*: jit: speed*"),
        ("100 tiny calls through `wrap`", "calling the jitted function", "100 bridge calls*wrap*"),
    ],
    "Preparing data": [
        ("`bin_pack`, a million lengths", "seqpacker on all cores", "*against seqpacker on all*"),
        ("`PackedBatches` in order 2, an epoch of 10,000 examples",
         "Grain's packing, with 16 open rows", "PackedBatches*version 2*against Grain, 16 bins"),
        ("`pack_sequences`, 64 lists of up to 512 ids", "padding them with NumPy",
         "pack_sequences*any lengths*"),
    ],
}
# fmt: on
TABLES = {title: [Headline(*row) for row in rows] for title, rows in _TABLES.items()}

CURVES = {
    "A Flax training step, 16 x 512": "training step, 16 x 512*: packed*",
    "Attention in JAX, 16 x 512": "causal attention, 16 x 512*: segment_attention*",
}
