"""Compare packed with padded on the user's own model and batch."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from jaxpack._core.fills import IGNORED_LABEL
from torch_bridge._interop import compat
from torch_bridge._ops.attention.choice import Implementation
from torch_bridge.hf._call.call import Call
from torch_bridge.hf._call.inputs import LABELS, SPANS, Batch, read_mask
from torch_bridge.hf._call.padding import refuse_reading_padding
from torch_bridge.hf._forward import run_packed
from torch_bridge.hf._model import foreign
from torch_bridge.hf._model.packable import (
    VERDICT,
    Head,
    Packable,
    Unpackable,
    Verdict,
    is_stock,
    packable,
    unwrap,
    verdict_on,
)
from torch_bridge.hf._options import Options
from torch_bridge.hf._patches import routed


def check_packed(
    model: nn.Module,
    input_ids: Tensor | None,
    attention_mask: Tensor,
    *,
    tolerance: float | None = None,
    implementation: Implementation | None = None,
    **inputs: Any,
) -> dict[str, float]:
    """Confirm that your model gives the same numbers packed as it does untouched.

    Both runs have dropout and gradients off, and leave out labels that are predicted from padding.
    A model that is not listed, such as a subclass or remote code, may be packed once it has passed,
    and so may one with modules, patches or hooks of your own. Give it sequences of different
    lengths, some longer than its attention windows, and every input that it will get later.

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
        implementation: the attention kernel, as in `segment_attention`.
        **inputs: the model's own, such as `labels`, `token_type_ids` or `pixel_values`.

    Returns:
        Each output's largest difference on real tokens, as a share of its largest value where that
        is above 1.

    Raises:
        ValueError: if a difference is past the tolerance, or this call cannot run packed.
    """
    inputs |= {"input_ids": input_ids, "attention_mask": attention_mask, "return_dict": True}
    inputs = {name: x for name, x in inputs.items() if x is not None}
    whole = unwrap(model)
    try:
        known = verdict_on(whole)
    except Unpackable:
        known = None
    target = packable(model, known or Verdict())
    options = Options(implementation).check(target)
    hooks = {key for _, key in foreign.users_hooks(target)}
    own_inputs = () if is_stock(whole) else inputs.keys() - target.stock_parameters
    verdict = dataclasses.replace(
        target.verdict,
        hooks=target.verdict.hooks.union(hooks),
        inputs=target.verdict.inputs.union(own_inputs),
        code=target.verdict.code.union(foreign.foreign_code(target)),
    )

    def compare(verdict: Verdict, mask: Tensor = attention_mask) -> dict[str, float]:
        given = inputs | {"attention_mask": mask}
        return _compare(model, packable(model, verdict), given, options, tolerance)

    if verdict == known:
        return compare(verdict)
    if len(set(read_mask(attention_mask, target.head).sum(1).tolist()) - {0}) < 2:
        raise ValueError(
            f"{type(whole).__name__} is not listed as it is, and this batch cannot show that it is "
            "exact. Give at least two sequences of different lengths."
        )
    # Unknown code may fail in any way on what stands in for its mask.
    try:
        differences = compare(verdict)
    except Exception:
        verdict = dataclasses.replace(verdict, by_segment=False)
        differences = compare(verdict)
    try:
        for mask in _other_sides(attention_mask):
            compare(verdict, mask)
    except Exception:
        verdict = dataclasses.replace(verdict, any_side=False)
    vars(whole)[VERDICT] = verdict
    return differences


def _other_sides(mask: Tensor) -> list[Tensor]:
    """The same lengths with the padding on the left, and in the middle."""
    columns = torch.arange(mask.shape[-1], device=mask.device)
    lengths = (mask != 0).sum(-1, keepdim=True)
    left = columns >= len(columns) - lengths
    middle = (columns < lengths // 2) | (columns >= len(columns) - (lengths + 1) // 2)
    return [left.to(mask.dtype), middle.to(mask.dtype)]


def _compare(
    model: nn.Module,
    target: Packable,
    inputs: dict[str, Any],
    options: Options,
    tolerance: float | None,
) -> dict[str, float]:
    real = torch.from_numpy(read_mask(inputs["attention_mask"], target.head))
    if target.model is unwrap(model):
        inputs = _scoring_real_tokens(target, inputs, real)
    dtypes = {target.model.dtype}

    def make_call(batch: Batch) -> Call:
        refuse_reading_padding(batch)
        return Call(batch, options)

    def note_autocast(module: nn.Module, args: object) -> None:
        if torch.is_autocast_enabled(kind := target.model.device.type):
            dtypes.add(torch.get_autocast_dtype(kind))

    with torch.no_grad(), _evaluating(model):
        got = _tensors(run_packed(model, target, inputs, make_call))
        with (
            routed(target.padded_routes),
            target.layers[0].module.register_forward_pre_hook(note_autocast),
        ):
            expected = _tensors(model(**inputs))
    differences = {}
    for name, theirs in expected.items():
        ours = got.get(name)
        if ours is None or ours.shape != theirs.shape:
            differences[name] = math.inf
            continue
        ours, theirs = (
            _on_real_tokens(target, name, x.float().cpu(), real) for x in (ours, theirs)
        )
        if theirs.numel():
            differences[name] = float((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1))
    if tolerance is None:
        tolerance = max(1e-4, *(8 * torch.finfo(dtype).eps for dtype in dtypes))
    if wrong := [f"{k} by {v:.2g}" for k, v in differences.items() if not v <= tolerance]:
        raise ValueError(
            f"packed and padded differ past the tolerance of {tolerance:.2g}: {', '.join(wrong)}. "
            "If they do in float32 too, something in this model reads the padding, or mixes tokens "
            "without taking a mask. Run it padded."
        )
    return differences


def _scoring_real_tokens(target: Packable, inputs: dict[str, Any], real: Tensor) -> dict[str, Any]:
    """The inputs without what would score padding, since such a call is never packed."""
    inputs = {name: x for name, x in inputs.items() if name not in SPANS}
    for name in LABELS:
        if name in inputs and inputs[name].shape == real.shape:
            is_next = target.head is Head.NEXT_TOKEN and name == "labels"
            is_scored = real & nn.functional.pad(real, (1, -1)) if is_next else real
            inputs[name] = inputs[name].where(is_scored.to(inputs[name].device), IGNORED_LABEL)
    return inputs


def _on_real_tokens(target: Packable, name: str, x: Tensor, real: Tensor) -> Tensor:
    pools = target.head in (Head.SEQUENCE, Head.CHOICE)
    if not (name == "pooler_output" or (name == "logits" and pools)):
        if x.shape[:2] == real.shape:
            return x[real]
        if x.shape[1:3] == real.shape:
            return x[:, real]
    return x[real.any(1)] if x.shape[:1] == real.shape[:1] else x


def _tensors(output: Any) -> dict[str, Tensor]:
    named = (
        output.items()
        if isinstance(output, dict)
        else enumerate(compat.pytree().tree_leaves(output))
    )
    return {str(name): x for name, x in named if torch.is_tensor(x)}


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
