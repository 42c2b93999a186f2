"""Compare packed with padded on the user's own model and batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from jaxpack._core.fills import IGNORED_LABEL
from torch_bridge._ops.packing import pack
from torch_bridge.hf._batch import pack_batch
from torch_bridge.hf._forward import run_batch
from torch_bridge.hf._models import packable

_COMPARED = ("loss", "logits", "last_hidden_state", "pooler_output")


def check_packed(
    model: nn.Module,
    input_ids: torch.Tensor | None,
    attention_mask: torch.Tensor,
    *,
    tolerance: float | None = None,
    **inputs: Any,
) -> dict[str, float]:
    """Run a batch padded and packed, to confirm that your model gives the same numbers.

    Both runs have dropout and gradients off. The padded one has its padding on the right, where a
    model gives each sequence the positions it would have alone.

    >>> import torch, transformers
    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2))
    >>> ids = torch.tensor([[0, 0, 5, 6], [1, 2, 3, 4]])
    >>> sorted(check_packed(model, ids, ids != 0, labels=ids))
    ['logits', 'loss']

    Args:
        model: a transformers model, bare or inside `DistributedDataParallel`, `torch.compile` or a
            `PeftModel`.
        input_ids: `(batch, seq_len)`, or `None` with `inputs_embeds`.
        attention_mask: `(batch, seq_len)`, with the padding on any side.
        tolerance: by default 1e-4, or 8 roundings of a 16-bit dtype.
        **inputs: the model's own, such as `labels`, `token_type_ids` or `pixel_values`.

    Returns:
        Each output's largest difference on real tokens, as a share of its largest value where that
        is above 1.

    Raises:
        ValueError: if a difference is past the tolerance, or the model cannot run packed.
    """
    target = packable(model)
    inputs.pop("return_dict", None)
    batch = pack_batch(target, attention_mask, {"input_ids": input_ids, **inputs})
    mask, layout = batch.right_padded()
    pad = target.text_config.pad_token_id or 0
    fills = {"input_ids": pad, "labels": IGNORED_LABEL, "shift_labels": IGNORED_LABEL}
    padded = {k: batch.unpack(v, layout, fills.get(k, 0)) for k, v in batch.tokens.items()}
    with torch.no_grad(), _evaluating(model):
        got = run_batch(target, batch)
        expected = model(
            **padded, **batch.others, attention_mask=mask.long(), use_cache=False, return_dict=True
        )
    differences = {}
    for name in (name for name in _COMPARED if expected.get(name) is not None):
        ours, theirs = got[name].to(mask.device), expected[name].to(mask.device)
        if theirs.ndim == 3:
            ours, theirs = pack(ours, batch.layout), pack(theirs, layout)
        elif theirs.ndim == 2 and len(theirs) == len(mask):
            real = mask[:, :1]
            ours, theirs = ours.where(real, 0), theirs.where(real, 0)
        if theirs.numel():
            scale = theirs.float().abs().max().clamp(min=1)
            differences[name] = float((ours.float() - theirs.float()).abs().max() / scale)
    if tolerance is None:
        tolerance = max(1e-4, 8 * torch.finfo(batch.row.dtype).eps)
    if wrong := [f"{k} by {v:.2g}" for k, v in differences.items() if not v <= tolerance]:
        raise ValueError(
            f"packed and padded differ past the tolerance of {tolerance:.2g}: {', '.join(wrong)}. "
            "If they do in float32 too, something in this model mixes tokens outside attention. "
            "Run it padded."
        )
    return differences


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
