"""A whole RL update, in micro-batches by a budget of tokens, planning included."""

import heapq
import itertools
from collections.abc import Iterator
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers
from flax import nnx

import jaxpack
import torch_bridge
from benchmarks.harness import Figure, Race, race
from benchmarks.padded import log_probs as padded_log_probs
from benchmarks.padded import with_each_attention
from benchmarks.suites.prefixes import distinct, grids
from jaxpack._cli.demo import baseline
from jaxpack._cli.demo.model import LanguageModel
from jaxpack._core.sizes import round_up
from torch_bridge.hf import response_log_probs

SHARED = "micro-batches with shared prompts"
PACKED = "packing with a budget alone"
PADDED = "padded micro-batches"
PLANNING = "planning 512 x 4,096"
WIDTH = 768
BUDGET = 3072


def rollouts(prompts: int, prompt: int, response: int, width: int, seed: int = 0):
    """8 responses to each prompt, with log-normal lengths around `response`, cut off at `width`."""
    rng = np.random.default_rng(seed)
    pairs = []
    for length in rng.integers(prompt * 3 // 4, prompt * 5 // 4, prompts):
        start = rng.integers(1, 256, length).tolist()
        for more in rng.lognormal(np.log(response), 0.8, 8).clip(1, width - length).astype(int):
            pairs.append((start, rng.integers(1, 256, more).tolist()))
    return grids(pairs)


def differenced(weights: list[int], count: int) -> list[list[int]]:
    """Karmarkar and Karp's method: merge the two most uneven partitions, heavy side to light."""
    nothing = [(0, [])] * (count - 1)
    heap = [(-weight, at, [(weight, [at]), *nothing]) for at, weight in enumerate(weights)]
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, at, first), (_, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        sides = zip(first, reversed(second), strict=True)
        merged = sorted(((a + b, x + y) for (a, x), (b, y) in sides), reverse=True)
        heapq.heappush(heap, (merged[-1][0] - merged[0][0], at, merged))
    return [members for _, members in heap[0][2]]


def parts_by_verls_method(lengths: np.ndarray, budget: int) -> int:
    """`rearrange_micro_batches` balances this work and ignores the budget, so parts are added."""
    work = (24_576 * lengths + lengths**2).tolist()
    return next(
        count
        for count in itertools.count(-(-int(lengths.sum()) // budget))
        if all(lengths[rows].sum() <= budget for rows in differenced(work, count))
    )


def micro_batch_count(device: str) -> Iterator[Figure]:
    for budget in (8192, 16_384):
        ratios, fills, shared_fills = [], [], []
        for seed in range(10):
            ids, mask, _ = rollouts(64, 400, 400, 4096, seed)
            lengths = mask.sum(1)
            count = len(jaxpack.plan_micro_batches(mask, capacity=budget))
            ratios.append(count / parts_by_verls_method(lengths, budget))
            fills.append(lengths.sum() / (count * budget))
            shared = jaxpack.plan_micro_batches(mask, capacity=budget, input_ids=ids)
            shared_fills.append(np.mean([part.layout.branches.ids > 0 for part in shared]))
        work = f"10 batches of 512 long-tailed rollouts, budget {budget:,}"
        yield Figure(work, "most micro-batches against verl's method", max(ratios), at_most=1)
        yield Figure(work, "mean micro-batches against verl's method", np.mean(ratios), at_most=1)
        for name, found in (("", fills), (" with shared prompts", shared_fills)):
            yield Figure(work, f"least fill{name}", 100 * min(found), "%", at_least=95)
            yield Figure(work, f"mean fill{name}", 100 * np.mean(found), "%", at_least=95)


def _plan(lib, ids, mask):
    parts = lib.plan_micro_batches(mask, capacity=16_384, input_ids=ids)
    return [part.layout.slots for part in parts]


def _planner(lib=jaxpack, convert=np.asarray):
    return partial(_plan, lib, *map(convert, rollouts(64, 400, 400, 4096)[:2]))


def planning(device: str) -> Iterator[Figure]:
    """How much search a batch needs is luck, so the whole is set against the mean of its tenths."""
    ids, mask, _ = rollouts(640, 400, 400, 4096)
    tenths = list(zip(np.split(ids, 10), np.split(mask, 10), strict=True))
    calls = {
        "whole": partial(_plan, jaxpack, ids, mask),
        "tenths": lambda: [_plan(jaxpack, *tenth) for tenth in tenths],
    }
    work = "plan_micro_batches with shared prompts, 512 x 4,096"
    whole, each = race(work, {}, limits=calls).rounds.values()
    yield Figure(work, "time", 1e3 * np.median(each) / 10, "ms")
    yield Figure(work, "time of ten times the rows", 10 * np.median(whole / each), at_most=12)


def _batch() -> dict[str, np.ndarray]:
    ids, mask, scored = rollouts(8, 400, 100, WIDTH)
    advantages = np.random.default_rng(0).normal(size=len(ids)).astype(np.float32)
    old = np.full(ids.shape, -np.log(256), np.float32)
    return {"ids": ids, "mask": mask, "scored": scored, "advantages": advantages, "old": old}


def _clipped(library, log_probs, old, advantages):
    ratios = library.exp(log_probs - old)
    return -library.minimum(ratios * advantages, ratios.clip(0.5, 2) * advantages)


def _padded_parts(batch: dict, rows: int) -> Iterator[dict]:
    for start in range(0, len(batch["ids"]), rows):
        yield {name: x[start : start + rows] for name, x in batch.items()}


def _rows_for(memory: int, held_by) -> int:
    """The fewest rows with which a padded micro-batch holds that much."""
    return next(rows for rows in itertools.count(BUDGET // WIDTH) if held_by(rows) >= memory)


def _figures(timed: Race, batch: dict, memory: float) -> Iterator[Figure]:
    tokens = distinct(batch["ids"], batch["mask"])
    padded = timed.fastest(timed.rounds.keys() - {SHARED, PACKED, PLANNING})
    saved = batch["mask"].size / tokens
    yield timed.speedup(SHARED, padded, tokens_saved=saved, at_least=0.85 * saved)
    yield timed.speedup(SHARED, PACKED, tokens_saved=float(batch["mask"].sum() / tokens))
    yield Figure(timed.work, f"{SHARED}: memory against {PADDED}", memory, tokens_saved=saved)
    yield timed.cost(PLANNING, SHARED, at_most=0.05)


def _in_jax(features: int) -> Iterator[Figure]:
    """The model knows nothing of packing. Memory is what XLA allots for one part."""
    batch = _batch()
    structure, params = nnx.split(LanguageModel(256, WIDTH, features, rngs=nnx.Rngs(0)))

    def loss(params, batch):
        ids, scored = batch["ids"], batch["scored"][:, 1:]
        causal = nnx.make_causal_mask(ids[:1], dtype=bool)
        logits = nnx.merge(structure, params)(ids, jnp.arange(WIDTH)[None], causal)
        nll = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
        losses = _clipped(jnp, -nll, batch["old"][:, 1:], batch["advantages"][:, None])
        return losses.sum(where=scored), scored.sum()

    def part_loss(params, batch, layout):
        return jaxpack.packed(loss, layout, argnums=1)(params, batch)

    def plan(**options):
        return jaxpack.plan_micro_batches(batch["mask"], capacity=BUDGET, **options)

    def update(**options):
        return jaxpack.accumulate(part_loss, plan(**options))(params, batch)

    def padded_loss(params, rows, slots):
        model = nnx.merge(structure, params)
        hidden = baseline.hidden_states(model, rows["ids"], rows["mask"])
        ids, old = (rows[name].ravel()[slots] for name in ("ids", "old"))
        nll = optax.softmax_cross_entropy_with_integer_labels(model.head(hidden[slots - 1]), ids)
        losses = _clipped(jnp, -nll, old, rows["advantages"][slots // WIDTH])
        return losses.sum(where=slots > 0) / batch["scored"].sum()

    @partial(jax.jit, donate_argnums=0)
    def add(totals, *arguments):
        return jax.tree.map(jnp.add, totals, jax.value_and_grad(padded_loss)(*arguments))

    def micro_batches(size):
        for rows in _padded_parts(batch, size):
            slots = np.flatnonzero(rows["scored"]).astype(np.int32)
            yield rows, np.pad(slots, (0, round_up(len(slots), 512) - len(slots)))

    def padded():
        totals = jax.tree.map(jnp.zeros_like, (np.float32(0), params))
        for rows, slots in micro_batches(size):
            totals = add(totals, params, rows, slots)
        return totals

    def allotted(step, *arguments):
        return jax.jit(step).lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    part = plan(input_ids=batch["ids"])[0]
    ours = allotted(jax.grad(part_loss, has_aux=True), params, part.take(batch), part.layout)
    theirs = cache(lambda n: allotted(jax.grad(padded_loss), params, *next(micro_batches(n))))
    size = _rows_for(ours, theirs)
    contenders = {PADDED: padded, PACKED: update, SHARED: partial(update, input_ids=batch["ids"])}
    work = f"Flax, 2 layers of width {features}, a GRPO update of 64 rollouts"
    timed = race(work, contenders, limits={PLANNING: _planner()}, tolerance=1e-4, min_rounds=3)
    yield from _figures(timed, batch, ours / theirs(size))


def _in_torch(device: str, features: int) -> Iterator[Figure]:
    """Memory is the most that one part saves for its backward pass."""
    arrays = _batch()
    batch = {name: torch.tensor(x, device=device) for name, x in arrays.items()}
    batch["ids"] = batch["ids"].long()
    torch.manual_seed(0)
    sizes = {"hidden_size": features, "intermediate_size": features * 43 // 16}
    config = transformers.LlamaConfig(
        vocab_size=256, num_hidden_layers=2, num_attention_heads=features // 64, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    weights = {x.untyped_storage().data_ptr() for x in model.parameters()}

    def packed(share: bool):
        ids = batch["ids"] if share else None
        for part in torch_bridge.plan_micro_batches(batch["mask"], capacity=BUDGET, input_ids=ids):
            rows = part.take(batch)
            inputs = rows["ids"], rows["mask"], rows["scored"]
            log_probs, _ = response_log_probs(model, *inputs, share_prefixes=share)
            losses = _clipped(torch, log_probs, rows["old"], rows["advantages"][:, None])
            yield (losses * rows["scored"]).sum()

    def padded(twin, size):
        for rows in _padded_parts(batch, size):
            scored = rows["scored"]
            log_probs = padded_log_probs(twin, rows["ids"], rows["mask"], scored)
            advantages = rows["advantages"][:, None].expand_as(scored)
            yield _clipped(torch, log_probs, rows["old"][scored], advantages[scored]).sum()

    def update(losses):
        model.zero_grad()
        for loss in losses():
            (loss / batch["scored"].sum()).backward()
        return [x.grad for x in model.parameters()]

    def most_saved(losses) -> int:
        saved = {}

        def note(x):
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        most = 0
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            for loss in itertools.islice(losses(), 4):
                most = max(most, sum(size for at, size in saved.items() if at not in weights))
                saved.clear()
                loss.backward()
        return most

    twins = with_each_attention(model)
    ways = {PACKED: partial(packed, False), SHARED: partial(packed, True)}
    ours = most_saved(ways[SHARED])
    theirs = cache(lambda n: most_saved(partial(padded, twins["padded, with sdpa"], n)))
    size = _rows_for(ours, theirs)
    ways |= {name: partial(padded, twin, size) for name, twin in twins.items()}
    timed = race(
        f"Llama, 2 layers of width {features}, a GRPO update of 64 rollouts",
        {name: partial(update, losses) for name, losses in ways.items()},
        limits={PLANNING: _planner(torch_bridge, partial(torch.tensor, device=device))},
        tolerance=1e-4,
        min_rounds=3,
    )
    yield from _figures(timed, arrays, ours / theirs(size))


def flax(device: str) -> Iterator[Figure]:
    return _in_jax(256)


def llama(device: str) -> Iterator[Figure]:
    return _in_torch(device, 256)


def wider_flax(device: str) -> Iterator[Figure]:
    return _in_jax(768)


def wider_llama(device: str) -> Iterator[Figure]:
    return _in_torch(device, 768)


PARTS = (micro_batch_count, planning, flax, llama, wider_flax, wider_llama)
