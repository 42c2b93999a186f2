"""The fastest padded programs that we can write for a transformers model.

They follow `jaxpack._cli.demo.baseline`: the layers run on every slot, attention may be told each
row's length, and the output layer runs on the tokens that are scored. The padding is on the right.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from torch_bridge import hf

BY_ROW = "sdpa_by_row"


def attend_by_row(q, k, v, lengths: list[int], **options: Any) -> torch.Tensor:
    """From `(rows, heads, width, dim)` to `(rows, width, heads, dim)`, skipping the padding."""
    rows = []
    for length, *qkv in zip(lengths, q, k, v, strict=True):
        real = (x[None, :, :length] for x in qkv)
        out = torch.nn.functional.scaled_dot_product_attention(*real, enable_gqa=True, **options)
        rows.append(torch.nn.functional.pad(out[0], (0, 0, 0, q.shape[2] - length)).transpose(0, 1))
    return torch.stack(rows)


def _attention(module, q, k, v, mask, *, row_lengths, dropout=0.0, scaling=None, **_):
    options = {"is_causal": module.is_causal, "dropout_p": dropout, "scale": scaling}
    return attend_by_row(q, k, v, row_lengths, **options), None


transformers.AttentionInterface.register(BY_ROW, _attention)


def twin(model: Any) -> Any:
    """A copy with settings of its own, and the very same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def with_each_attention(model: Any) -> dict[str, Any]:
    """A twin for each attention that may be the fastest, under the name of its contender."""
    names = ["sdpa", BY_ROW]
    is_half_on_gpu = model.device.type == "cuda" and model.dtype != torch.float32
    if is_half_on_gpu and transformers.utils.is_flash_attn_2_available():
        names.append("flash_attention_2")
    twins = {}
    for name in names:
        twins[f"padded, with {name}"] = each = twin(model)
        each.set_attn_implementation(name)
    return twins


def mask_inputs(model: Any, mask: torch.Tensor, causal: bool) -> dict[str, Any]:
    """What the model's attention needs to know of the padding."""
    attention = model.config._attn_implementation
    if attention == BY_ROW:
        return {"row_lengths": mask.sum(1).tolist()}
    # Causality hides the padding, and with no mask SDPA takes its fastest kernel.
    return {} if causal and attention == "sdpa" else {"attention_mask": mask}


def log_probs(model: Any, ids: torch.Tensor, mask: torch.Tensor, scored: torch.Tensor):
    """A causal model's score for each token that `scored` marks, in one flat tensor."""
    inputs = mask_inputs(model, mask, causal=True)
    hidden = model.model(ids, use_cache=False, **inputs).last_hidden_state.flatten(0, 1)
    slots = scored.flatten().nonzero()[:, 0]
    states = hidden.index_select(0, slots - 1).split(1024)
    targets = ids.flatten()[slots].split(1024)
    losses = [
        torch.nn.functional.cross_entropy(model.lm_head(x).float(), y, reduction="none")
        for x, y in zip(states, targets, strict=True)
    ]
    return -torch.cat(losses)


def causal_loss(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return -log_probs(model, ids, mask, (mask != 0) & (mask.cumsum(1) > 1)).mean()


@contextlib.contextmanager
def watching(embeddings: torch.nn.Embedding) -> Iterator[list[torch.Tensor]]:
    """Collects the mask of each batch that a model embeds, for a program that pads by itself."""
    masks: list[torch.Tensor] = []
    with embeddings.register_forward_pre_hook(
        lambda _, args: masks.append(args[0] != embeddings.padding_idx)
    ):
        yield masks


def check_ran_packed(model: Any) -> None:
    """After `enable_packing`, a call may run padded, and its figure would then be mislabelled."""
    if not (counts := hf.stats(model)).packed:
        raise RuntimeError(f"No call ran packed:\n{counts}")
