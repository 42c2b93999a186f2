"""Compare packed with padded on the user's own model and batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from torch_bridge._interop import compat
from torch_bridge.hf._call import Call
from torch_bridge.hf._entry import served
from torch_bridge.hf._forward import run_packed
from torch_bridge.hf._inputs import MEDIA, Batch, read_mask
from torch_bridge.hf._models import VERDICT, Head, Packable, is_vouched_for, packable, unwrap

_POOLED = ("pooler_output", "rope_deltas")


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
    model gives each sequence the positions it would have alone. A model that is not listed, such as
    a subclass or remote code, may be packed once it has passed. Give it sequences of different
    lengths, some longer than its attention windows.

    >>> import torch, transformers
    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2))
    >>> ids = torch.tensor([[0, 0, 5, 6], [1, 2, 3, 4]])
    >>> sorted(check_packed(model, ids, ids != 0, labels=ids))
    ['logits', 'loss']

    Args:
        model: a transformers model, bare or inside `DistributedDataParallel`, FSDP,
            `torch.compile` or a `PeftModel`.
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
    inputs |= {"input_ids": input_ids, "attention_mask": attention_mask, "return_dict": True}
    if is_vouched_for(model):
        return _compare(model, packable(model), inputs, tolerance)
    targets = [packable(model, by_segment) for by_segment in (True, False)]
    if len(set(read_mask(attention_mask).sum(1).tolist()) - {0}) < 2:
        raise ValueError(
            f"{type(unwrap(model)).__name__} is not listed, and this batch cannot show that it is "
            "exact. Give at least two sequences of different lengths."
        )
    # Unknown code may fail in any way on what stands in for its mask.
    with contextlib.suppress(Exception):
        differences = _compare(model, targets[0], inputs, tolerance)
        vars(unwrap(model))[VERDICT] = True
        return differences
    differences = _compare(model, targets[1], inputs, tolerance)
    vars(unwrap(model))[VERDICT] = False
    return differences


def _compare(
    model: nn.Module, target: Packable, inputs: dict[str, Any], tolerance: float | None
) -> dict[str, float]:
    dtypes, grids = {target.model.dtype}, []

    def padded(forward: Callable[..., Any], given: dict[str, Any]) -> Any:
        call = Call(Batch(target, given))
        call.head = None
        grids.append(call.batch.inner.shape)
        return call.run(forward, target.as_usual)

    def note_autocast(module: nn.Module, args: object) -> None:
        if torch.is_autocast_enabled(kind := target.model.device.type):
            dtypes.add(torch.get_autocast_dtype(kind))

    with torch.no_grad(), _evaluating(model):
        got = run_packed(model, target, inputs)
        with (
            served(target, padded),
            target.layers[0].module.register_forward_pre_hook(note_autocast),
        ):
            expected = model(**{name: x for name, x in inputs.items() if x is not None})
    differences, ours, (rows, width) = {}, _tensors(got), grids[0]
    for name, theirs in _tensors(expected).items():
        is_pooled = target.head is Head.SEQUENCE if name == "logits" else name in _POOLED
        if not is_pooled and theirs.shape in ((rows, width), (rows, width - 1)):
            raise ValueError(
                f"the output {name} seems to have one number for each token, and a packed call "
                "could not tell it from one with features for each row. Give it a last axis."
            )
        if theirs.numel():
            scale = theirs.float().abs().max().clamp(min=1)
            difference = ours[name].float() - theirs.float()
            differences[name] = float(difference.abs().max() / scale)
    if tolerance is None:
        tolerance = max(1e-4, *(8 * torch.finfo(dtype).eps for dtype in dtypes))
    if wrong := [f"{k} by {v:.2g}" for k, v in differences.items() if not v <= tolerance]:
        raise ValueError(
            f"packed and padded differ past the tolerance of {tolerance:.2g}: {', '.join(wrong)}. "
            "If they do in float32 too, something in this model mixes tokens without taking a "
            "mask. Run it padded."
        )
    return differences


def _tensors(output: Any) -> dict[str, torch.Tensor]:
    named = (
        output.items()
        if isinstance(output, dict)
        else enumerate(compat.pytree().tree_leaves(output))
    )
    return {str(k): x for k, x in named if torch.is_tensor(x) and not MEDIA.search(str(k))}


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
