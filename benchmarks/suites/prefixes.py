"""Shared prefixes: GRPO and DPO, forward and backward, planning included."""

import random
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx

import jaxpack
import torch_bridge
from benchmarks.harness import Figure, Race, race
from benchmarks.padded import log_probs as padded_log_probs
from benchmarks.padded import with_each_attention
from benchmarks.ported import ported
from benchmarks.suites.models import SMOL_LM, pretrained
from jaxpack._cli.corpus import docstrings
from jaxpack._cli.demo.baseline import along_one_axis
from jaxpack._cli.demo.model import LanguageModel
from jaxpack._core.sizes import round_up
from jaxpack.nn import SegmentMask
from torch_bridge.hf import response_log_probs

SHARED = "shared"
PACKED = "packed without sharing"
PADDED = "the padded step"
Pair = tuple[list[int], list[int]]


def flax(device: str) -> Iterator[Figure]:
    return on_random_ids(in_jax)


def llama(device: str) -> Iterator[Figure]:
    return on_random_ids(partial(in_torch, device))


def on_random_ids(backend) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    prompts = rng.integers(1, 256, (16, 400)).tolist()
    for row, prompt in enumerate(prompts):
        prompt[0] = row + 1
    responses = [rng.integers(1, 256, n).tolist() for n in [256, *rng.integers(16, 257, 15)]]
    grouped = grids([(prompts[row // 8], x) for row, x in enumerate(responses)])
    apart = grids(list(zip(prompts, responses, strict=True)))
    yield from gains(backend("GRPO, 2 prompts of 400 with 8 responses", *grouped), grouped, 0.9)
    timed = backend("nothing to share", *apart, padded=False)
    yield timed.cost(SHARED, PACKED, tokens_saved=1.0, at_most=1.03)


def grids(pairs: list[Pair]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ids, their mask and the responses' mask, padded on the right."""
    ids = np.zeros((len(pairs), max(len(a) + len(b) for a, b in pairs)), np.int32)
    mask, scored = np.zeros((2, *ids.shape), bool)
    for row, (prompt, response) in enumerate(pairs):
        end = len(prompt) + len(response)
        ids[row, :end] = prompt + response
        mask[row, :end] = 1
        scored[row, len(prompt) : end] = 1
    return ids, mask, scored


def distinct(ids: np.ndarray, mask: np.ndarray) -> int:
    return int(jaxpack.data.shared_lengths([map(np.compress, mask, ids)])[0])


def gains(timed: Race, batch: tuple[np.ndarray, ...], share: float) -> Iterator[Figure]:
    ids, mask, _ = batch
    tokens = distinct(ids, mask)
    saved = float(mask.sum() / tokens)
    yield timed.speedup(SHARED, PACKED, tokens_saved=saved, at_least=share * saved)
    if rivals := timed.rounds.keys() - {SHARED, PACKED}:
        yield timed.speedup(SHARED, timed.fastest(rivals), tokens_saved=mask.size / tokens)


def planning(device: str) -> Iterator[Figure]:
    rng = np.random.default_rng(0)

    def plan(rows: int, group: int):
        ids = rng.integers(1, 50_000, (rows, 4096), np.int32)
        ids[:, :2048] = ids[::group, :2048].repeat(group, 0)
        mask = np.arange(4096) < rng.integers(2049, 4097, (rows, 1))
        return partial(jaxpack.plan_shared, ids[rng.permutation(rows)], mask)

    for name, group in (("groups of 8", 8), ("nothing shared", 1)):
        work = f"plan_shared, 512 x 4,096, {name}"
        timed = race(
            work, {}, limits={"512 rows": plan(512, group), "5,120 rows": plan(5120, group)}
        )
        yield Figure(work, "time", 1e3 * np.median(timed.rounds["512 rows"]), "ms", at_most=50)
        yield timed.cost("5,120 rows", "512 rows", at_most=12)


def grpo_loss(library, log_probs, scored):
    """The clipped objective at its first update, where the old policy is the current one."""
    stop = jax.lax.stop_gradient if library is jnp else torch.detach
    advantages = library.cos(scored.sum(1))[:, None]
    ratios = library.exp(log_probs - stop(log_probs))
    objective = library.minimum(ratios * advantages, ratios.clip(0.8, 1.2) * advantages)
    return -(objective * scored).sum() / scored.sum()


def in_jax(work: str, ids, mask, scored, padded: bool = True) -> Race:
    """Every contender forms logits for the scored tokens alone."""
    structure, parameters = nnx.split(
        ported(LanguageModel(256, ids.shape[1], 256, rngs=nnx.Rngs(0)))
    )

    @jax.jit
    @partial(jax.grad, has_aux=True)
    def step(parameters, inputs, predictors, targets, responses):
        model = nnx.merge(structure, parameters)
        hidden = model.hidden(*inputs)
        logits = model.head(hidden[predictors])
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[:, None], 1)[:, 0]
        log_probs = jaxpack.unpack(chosen, responses)
        return grpo_loss(jnp, log_probs, jnp.asarray(scored)), log_probs

    def scoring(inputs, predictors):
        responses = jaxpack.plan(scored, capacity=round_up(int(scored.sum()), 64))
        return step(parameters, inputs, *jaxpack.pack((predictors, ids), responses), responses)

    def shared():
        layout = jaxpack.plan_shared(ids, mask, capacity=shared_size)
        inputs = (
            jaxpack.pack(ids, layout),
            layout.positions,
            SegmentMask(layout.branches, causal=True),
        )
        return scoring(inputs, jaxpack.unpack(np.asarray(layout.parents), layout))

    def packed():
        layout = jaxpack.plan(mask, capacity=round_up(int(mask.sum()), 64))
        segments = SegmentMask(layout.segment_ids, causal=True)
        predictors = jaxpack.unpack(np.arange(layout.capacity, dtype=np.int32) - 1, layout)
        return scoring((jaxpack.pack(ids, layout), layout.positions, segments), predictors)

    shared_size = round_up(distinct(ids, mask), 64)
    contenders = {PACKED: packed, SHARED: shared}
    if padded:
        segment_ids, positions = along_one_axis(mask)
        inputs = ids.ravel(), positions, SegmentMask(segment_ids, causal=True)
        before = np.arange(ids.size, dtype=np.int32).reshape(ids.shape) - 1
        contenders[PADDED] = partial(scoring, inputs, before)
    return race(f"Flax, {work}", contenders, tolerance=1e-4, min_rounds=15)


def in_torch(device: str, work: str, *batch: np.ndarray, padded: bool = True) -> Race:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    contenders = steps(model, batch, partial(grpo_loss, torch), padded)
    return race(f"Llama, {work}", contenders, tolerance=1e-4, min_rounds=15)


def steps(model, batch, loss, padded: bool):
    ids, mask, scored = (torch.tensor(x, device=model.device) for x in batch)
    ids = ids.long()

    def step(score):
        log_probs = score()
        return log_probs, torch.autograd.grad(loss(log_probs, scored), list(model.parameters()))

    def packed(**options):
        return response_log_probs(model, ids, mask, scored, **options).log_probs

    def with_padding(twin):
        chosen = padded_log_probs(twin, ids, mask, scored)
        return torch_bridge.unpack(chosen, torch_bridge.plan(scored))

    scores = {PACKED: packed, SHARED: partial(packed, share_prefixes=True)}
    if padded:
        scores |= {name: partial(with_padding, x) for name, x in with_each_attention(model).items()}
    return {name: partial(step, score) for name, score in scores.items()}


def dpo_loss(log_probs: torch.Tensor, scored: torch.Tensor) -> torch.Tensor:
    """With the reference model's margin taken as 0."""
    chosen, rejected = log_probs.sum(1).view(-1, 2).unbind(1)
    return -torch.nn.functional.logsigmoid(0.01 * (chosen - rejected)).mean()


def smollm_grpo(device: str) -> Iterator[Figure]:
    return on_real_text(device, "a GRPO group of 8", 8, 8, partial(grpo_loss, torch))


def smollm_dpo(device: str) -> Iterator[Figure]:
    return on_real_text(device, "3 DPO pairs", 6, 2, dpo_loss)


def on_real_text(device: str, name: str, rows: int, group: int, loss) -> Iterator[Figure]:
    """Prompts of 400 tokens, and responses of up to 256, are Python's docstrings."""
    model, tokenizer = pretrained(SMOL_LM, device)
    sequences = tokenizer(docstrings()).input_ids
    sampler = random.Random(0)
    prompts = sampler.sample([x[:400] for x in sequences if len(x) >= 400], 3)
    answers = [x[:256] for x in sampler.sample(sequences, 8)]
    batch = grids([(prompts[at // group], x) for at, x in enumerate(answers[:rows])])
    scores = []

    def view(result):
        scores.append(result[0].detach())
        return result[0]

    contenders = steps(model, batch, loss, padded=False)
    timed = race(f"SmolLM2-135M, {name}", contenders, view=view, tolerance=1e-4, min_rounds=3)
    gap = float((scores[0] - scores[1]).abs().max())
    yield Figure(timed.work, "largest difference", gap, "", at_most=1e-4)
    yield from gains(timed, batch, 0.85)


PARTS = (planning, flax, llama, smollm_grpo, smollm_dpo)
