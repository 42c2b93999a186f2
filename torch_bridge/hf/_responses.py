"""Log-probabilities of response tokens, for reinforcement learning."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from jaxpack._core.runtime.warn import warn_once
from jaxpack._core.sizes import static_int
from torch_bridge._interop.exchange import from_host, to_host
from torch_bridge._ops.attention.choice import Implementation
from torch_bridge._ops.moves import repeat_rows, take_rows
from torch_bridge.hf import _compat
from torch_bridge.hf._call.alone import Alone
from torch_bridge.hf._call.call import ModelCall
from torch_bridge.hf._call.inputs import Batch
from torch_bridge.hf._forward import run_packed
from torch_bridge.hf._micro_batches import in_parts, most_on_any_rank
from torch_bridge.hf._model.packable import Packable, packable
from torch_bridge.hf._options import PackingOptions
from torch_bridge.hf._patches import Redirected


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
    max_tokens: int | None = None,
    implementation: Implementation | None = None,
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
        model: a causal language model, bare or inside `DistributedDataParallel`, FSDP,
            DeepSpeed's engine, `torch.compile` or a `PeftModel`.
        input_ids: `(batch, seq_len)`.
        attention_mask: `(batch, seq_len)`, with the padding on any side.
        response_mask: `(batch, seq_len)`, 1 on the tokens to score.
        temperature: divides the logits.
        entropy: also work out the entropy.
        chunk_size: logits exist for at most this many tokens at a time, in the backward pass too.
        share_prefixes: run a beginning that several rows have in common, such as a prompt, once.
            Their positions, token types and images must be equal too. Those rows then also share
            that prefix's dropout.
        max_tokens: run the batch in micro-batches of at most this many tokens, as
            `plan_micro_batches` cuts it. That bounds the memory under `no_grad`. With gradients,
            the graphs of all micro-batches are kept until `backward`, so to train, loop over the
            micro-batches yourself.
        implementation: the attention kernel, as in `segment_attention`.
        **inputs: the model's own, such as `position_ids` or `pixel_values`.

    Returns:
        A `ResponseScores` of `(batch, seq_len)` tensors.

    Raises:
        ValueError: if the model cannot run packed, or `response_mask` marks padding or a sequence's
            first token. With `max_tokens`, also if a row is longer, or there are images.
    """
    target = packable(model)
    target.refuse_unless_language_model("Load it with AutoModelForCausalLM.")
    options = PackingOptions(implementation, share_prefixes).check(target)
    chunk_size = static_int("chunk_size", chunk_size, minimum=1)
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be above 0 and finite, got {temperature}.")
    for name in (
        "labels",
        "shift_labels",
        "inputs_embeds",
        "output_hidden_states",
        "logits_to_keep",
    ):
        if torch.is_tensor(value := inputs.get(name)) or value:
            raise ValueError(f"{name} has no use in response_log_probs. Leave it out.")
    score = functools.partial(_from_logits, temperature=temperature, entropy=entropy)

    def scores_of(inputs: dict[str, Any], marks: torch.Tensor) -> torch.Tensor:
        def make_call(batch: Batch) -> ModelCall:
            slots = _response_slots(marks, batch)
            return _Scoring(batch, options, slots, score, chunk_size, max_tokens)

        return run_packed(model, target, inputs, make_call)["hidden_states"][0]

    inputs |= {"input_ids": input_ids, "attention_mask": attention_mask, "return_dict": True}
    if max_tokens is None:
        scores = scores_of(inputs, response_mask)
    else:
        max_tokens = static_int("max_tokens", max_tokens, minimum=1)
        whole = Batch(target, inputs)
        _response_slots(response_mask, whole)
        scores = in_parts(scores_of, model, whole, response_mask, max_tokens, share_prefixes)
    grids = [x.contiguous() for x in scores.to(attention_mask.device).unbind(2)]
    return ResponseScores(grids[0], grids[1] if entropy else None)


class _Scoring(Alone):
    """Scores the tokens at `slots` as soon as the backbone returns, which is inside every wrapper.

    The scores leave the model as its `hidden_states`, so that DDP and FSDP find them in its output.
    """

    def __init__(
        self,
        batch: Batch,
        options: PackingOptions,
        slots: np.ndarray,
        score: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        chunk_size: int,
        max_tokens: int | None,
    ) -> None:
        super().__init__(batch, options)
        self._slots = slots
        self._score = score
        self._chunk_size = chunk_size
        self._max_tokens = max_tokens or math.inf

    def make_head(self) -> None:
        return None

    def after_backbone(self, output: Any) -> None:
        self.has_left_grid = True
        tree = self.stack.tree
        if self.stack.tokens > self._max_tokens:
            warn_once(
                "A micro-batch ran more than max_tokens, because rows with equal ids could not "
                "share them, as under dropout. Call model.eval(), or leave out share_prefixes."
            )
        states = output["last_hidden_state"]
        cells = np.flatnonzero(self.batch.real)[self._slots]
        alike = cells if tree is None else tree.slots.ravel()[cells]
        _, first, ranks = np.unique(alike, return_index=True, return_inverse=True)
        # One upload holds the cells to score, and the score that goes to each cell of the grid.
        places = np.full(math.prod(states.shape[:2]), len(first))
        places[cells] = ranks
        plan = from_host(np.concatenate([cells[first], places]), states)
        scored, sources = plan.split([len(first), len(places)])
        if not len(first):
            # The output layer must still run, for its gradient and for the other ranks.
            scored = scored.new_zeros(1)
            sources = sources + 1
        hidden = take_rows(states.flatten(0, 1), (scored - 1).clamp(min=0))
        targets = take_rows(self.inputs["input_ids"].flatten(), scored).long()

        score: Callable[..., torch.Tensor] = functools.partial(
            _score, self.target, self.backbone, type(output), self._score
        )
        if torch.is_grad_enabled():
            score = functools.partial(checkpoint, score, use_reentrant=False)
        count = math.ceil(len(scored) / self._chunk_size)
        if _compat.gathers_weights(self.target.model.get_output_embeddings()):
            # Each call of the output layer waits for the other ranks.
            count = most_on_any_rank(count, states.device)
        chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
        scores = torch.cat([score(*chunk) for chunk in chunks])
        grid = repeat_rows(torch.cat([scores, scores.new_zeros(1, scores.shape[1])]), sources)
        output["hidden_states"] = (grid.unflatten(0, states.shape[:2]),)
        output["last_hidden_state"] = states[:1, :1]

    def outputs(self, output: Any) -> dict[str, Any]:
        """Scores are zero outside the responses, so a loss may read all of them."""
        scores = super().outputs({"scores": output["hidden_states"]})["scores"]
        return {"hidden_states": scores, "logits": None}


def _response_slots(response_mask: object, batch: Batch) -> np.ndarray:
    """Which of the real tokens are to be scored."""
    if not isinstance(response_mask, torch.Tensor):
        raise TypeError(
            f"response_mask must be a tensor, got {type(response_mask).__name__}. Use torch.tensor."
        )
    if response_mask.shape != batch.real.shape:
        raise ValueError(
            f"response_mask has shape {tuple(response_mask.shape)}, but attention_mask has "
            f"{batch.real.shape}. Give it zeros for the prompt's tokens."
        )
    marks = to_host(response_mask).ravel()
    if ((marks != 0) & (marks != 1)).any():
        raise ValueError("response_mask holds values other than 0 and 1. Apply weights afterwards.")
    slots = np.flatnonzero(marks[batch.real.ravel()])
    if on_padding := np.count_nonzero(marks) - len(slots):
        raise ValueError(
            f"response_mask marks {on_padding} grid positions that are padding. "
            "Multiply it by attention_mask."
        )
    is_first = batch.real & (batch.real.cumsum(1) == 1)
    if len(first := np.flatnonzero(marks * is_first.ravel())):
        row = first[0] // batch.real.shape[1]
        raise ValueError(
            f"response_mask marks the first token of row {row}, which nothing predicts. "
            "Give every response a prompt of at least one token."
        )
    return slots


def _score(
    target: Packable,
    backbone: nn.Module | None,
    output_kind: type,
    score: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    hidden: torch.Tensor,
    targets: torch.Tensor,
) -> torch.Tensor:
    """The model's own `forward` makes the logits, from a backbone that only hands it `hidden`."""
    states = output_kind(last_hidden_state=hidden[None])
    head = _with_stub(target.model, backbone, target.model.get_output_embeddings(), states)
    output = head(input_ids=targets[None], return_dict=True)
    return score(output.logits.squeeze(0), targets)


def _with_stub(module: nn.Module, backbone: Any, output_layer: Any, states: Any) -> Any:
    """A copy of `module` without its hooks, in which the backbone returns `states` at once."""
    if output_layer not in module.modules():
        return Redirected(module, lambda *_, **__: states)
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    for name, child in module.named_children():
        if backbone in child.modules():
            vars(twin)[name] = _with_stub(child, backbone, output_layer, states)
    return Redirected(module, functools.partial(type(module).forward, twin))


def _from_logits(
    logits: torch.Tensor, targets: torch.Tensor, temperature: float, entropy: bool
) -> torch.Tensor:
    """(tokens, 1) log-probabilities, with the entropy as a second column if asked for."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    chosen = log_probs.gather(-1, targets.to(log_probs.device)[:, None])
    if not entropy:
        return chosen
    # A banned token has probability 0 and a logarithm of -inf, whose product is NaN.
    finite = log_probs.clamp(min=-1e3)
    return torch.cat([chosen, -(log_probs.exp() * finite).sum(-1, keepdim=True)], dim=1)
