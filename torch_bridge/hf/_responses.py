"""Log-probabilities of response tokens, for reinforcement learning."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from jaxpack._core.sizes import static_int
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._ops.moves import repeat_rows, take_rows
from torch_bridge._ops.packing import pack
from torch_bridge.hf._batch import Batch, pack_batch
from torch_bridge.hf._models import Packable, finish_logits, packable
from torch_bridge.hf._packed import around_base, call, row_inputs
from torch_bridge.hf._shared import shared, unshared

# The output layer is fastest on many rows, and a softmax on as few as stay in the cache.
_CPU_SOFTMAX_ROWS, _CPU_SOFTMAX_LOGITS = 16, 1 << 19


class ResponseScores(NamedTuple):
    """What `response_log_probs` returns, in float32 or wider, with 0 outside the responses.

    Attributes:
        log_probs: `(batch, seq_len)`, the log-probability of each response token.
        entropy: `(batch, seq_len)`, or `None` if it was not asked for.
    """

    log_probs: torch.Tensor
    entropy: torch.Tensor | None


ResponseScores.__module__ = "torch_bridge.hf"


@torch.compiler.disable
def response_log_probs(
    model: nn.Module,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    response_mask: torch.Tensor,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    chunk_size: int = 512,
    share_prefixes: bool = False,
    **inputs: object,
) -> ResponseScores:
    """Score the response tokens of a padded batch of prompts plus responses, running packed.

    Nothing is shifted: `log_probs[i, j]` scores `input_ids[i, j]` given the tokens before it, and
    `entropy[i, j]` is that of the distribution it was drawn from.

    >>> import torch, transformers
    >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
    >>> model = transformers.GPT2LMHeadModel(config).eval()
    >>> ids = torch.tensor([[0, 5, 6, 7], [1, 2, 3, 0]])
    >>> responses = torch.tensor([[0, 0, 1, 1], [0, 0, 1, 0]])
    >>> response_log_probs(model, ids, ids != 0, responses).log_probs.sign()
    tensor([[ 0.,  0., -1., -1.],
            [ 0.,  0., -1.,  0.]], grad_fn=<SignBackward0>)

    Args:
        model: a causal language model, bare or inside `DistributedDataParallel`, `torch.compile` or
            a `PeftModel`.
        input_ids: `(batch, seq_len)`.
        attention_mask: `(batch, seq_len)`, with the padding on any side.
        response_mask: `(batch, seq_len)`, 1 on the tokens to score.
        temperature: divides the logits.
        entropy: also work out the entropy.
        chunk_size: logits exist for at most this many tokens at a time, in the backward pass too.
        share_prefixes: run a beginning that several rows have in common, such as a prompt, once.
            Their positions, token types and images must be equal too. Those rows then also share
            that prefix's dropout.
        **inputs: the model's own, such as `position_ids` or `pixel_values`.

    Returns:
        A `ResponseScores` of `(batch, seq_len)` tensors.

    Raises:
        ValueError: if the model cannot run packed, or `response_mask` marks padding or a sequence's
            first token.
    """
    target = packable(model)
    if not target.is_language_model:
        raise ValueError(
            "model must be a decoder that predicts the next token, got "
            f"{type(target.model).__name__}. Load it with AutoModelForCausalLM."
        )
    chunk_size = static_int("chunk_size", chunk_size, minimum=1)
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be above 0 and finite, got {temperature}.")
    for name in ("labels", "shift_labels", "inputs_embeds", "output_hidden_states"):
        if inputs.get(name) is not None:
            raise ValueError(f"{name} has no use in response_log_probs. Leave it out.")
    batch = pack_batch(target, attention_mask, {"input_ids": input_ids, **inputs})
    slots = _response_slots(response_mask, attention_mask, batch)

    outputs: list[Any] = []
    packed = {**batch.others, **row_inputs(target, batch.row, batch.tokens)}
    tree = shared(target, batch.row, packed) if share_prefixes else unshared(batch.row, packed)
    with around_base(target, tree.row, after=outputs.append):
        call(target, tree.row, {**tree.inputs, "logits_to_keep": 1})
    hidden, ids = outputs.pop().last_hidden_state.squeeze(0), tree.inputs["input_ids"][0]
    scored, ranks = np.unique(tree.slots[slots], return_inverse=True)
    # One upload holds the slots to score, those that predict them, and where each score goes.
    places = np.full(batch.layout.capacity, len(scored))
    places[slots] = ranks
    plan = from_host(np.concatenate([scored, tree.parents[scored], places]), ids)
    own, parents, sources = plan.split([len(scored), len(scored), len(places)])
    hidden, targets = repeat_rows(hidden, parents), ids.index_select(0, own).long()

    score: Callable[..., torch.Tensor] = functools.partial(_score, target, temperature, entropy)
    if torch.is_grad_enabled():
        score = functools.partial(checkpoint, score, use_reentrant=False)
    count = max(1, math.ceil(len(scored) / chunk_size))
    chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
    scores = torch.cat([score(*chunk) for chunk in chunks]).to(attention_mask.device)
    every_slot = take_rows(torch.cat([scores, scores.new_zeros(1, scores.shape[1])]), sources)
    grids = [batch.unpack(column[None]) for column in every_slot.unbind(1)]
    return ResponseScores(grids[0], grids[1] if entropy else None)


def _response_slots(response_mask: object, mask: torch.Tensor, batch: Batch) -> np.ndarray:
    """Where the response tokens lie in the packed row."""
    if not isinstance(response_mask, torch.Tensor):
        raise TypeError(
            f"response_mask must be a tensor, got {type(response_mask).__name__}. Use torch.tensor."
        )
    if response_mask.shape != mask.shape:
        raise ValueError(
            f"response_mask has shape {tuple(response_mask.shape)}, but attention_mask has "
            f"{tuple(mask.shape)}. Give it zeros for the prompt's columns."
        )
    if ((response_mask != 0) & (response_mask != 1)).any():
        raise ValueError("response_mask holds values other than 0 and 1. Apply weights afterwards.")
    chosen = pack(response_mask.to(mask.device) != 0, batch.layout).cpu()
    if (on_padding := int((response_mask != 0).sum()) - int(chosen.sum())) > 0:
        raise ValueError(
            f"response_mask marks {on_padding} columns that are padding. "
            "Multiply it by attention_mask."
        )
    if (first := chosen & (batch.layout.positions.cpu() == 0)).any():
        row = int(batch.layout.segment_ids.cpu()[first][0]) - 1
        raise ValueError(
            f"response_mask marks the first token of row {row}, which nothing predicts. "
            "Give every response a prompt of at least one token."
        )
    return np.flatnonzero(to_host(chosen))


def _score(
    target: Packable, temperature: float, entropy: bool, hidden: torch.Tensor, targets: torch.Tensor
) -> torch.Tensor:
    """(tokens, 1) log-probabilities, with the entropy as a second column if asked for."""
    logits = finish_logits(target.model.config, target.model.get_submodule("lm_head")(hidden))
    fitting = max(_CPU_SOFTMAX_ROWS, _CPU_SOFTMAX_LOGITS // logits.shape[1])
    rows = fitting if logits.is_cpu else max(1, len(logits))
    blocks = zip(logits.split(rows), targets.split(rows), strict=True)
    return torch.cat([_from_logits(*block, temperature, entropy) for block in blocks])


def _from_logits(
    logits: torch.Tensor, targets: torch.Tensor, temperature: float, entropy: bool
) -> torch.Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    chosen = log_probs.gather(-1, targets.to(log_probs.device)[:, None])
    if not entropy:
        return chosen
    # A banned token has probability 0 and a logarithm of -inf, whose product is NaN.
    finite = log_probs.clamp(min=-1e3)
    return torch.cat([chosen, -(log_probs.exp() * finite).sum(-1, keepdim=True)], dim=1)
