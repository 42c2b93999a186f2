"""Check a transformers model, and give it a verdict if it has code that is not listed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from jaxpack._core.fills import IGNORED_LABEL
from torch_bridge._ops.attention.choice import Implementation
from torch_bridge.hf._call.call import POOLED, ModelCall
from torch_bridge.hf._call.inputs import LABELS, SPANS, Batch, read_mask
from torch_bridge.hf._call.padding import refuse_reading_padding
from torch_bridge.hf._check.compare import (
    STRICT,
    Inputs,
    differences_of,
    exact_sides,
    refuse_equal_lengths,
)
from torch_bridge.hf._check.conditions import evaluating, revealing, widened
from torch_bridge.hf._forward import run_packed
from torch_bridge.hf._model.foreign import foreign_code
from torch_bridge.hf._model.hooks import changing_hooks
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
from torch_bridge.hf._options import PackingOptions
from torch_bridge.hf._patches import routed


def check_model(
    model: nn.Module,
    inputs: Inputs,
    tolerance: float | None,
    implementation: Implementation | None,
) -> dict[str, float]:
    inputs = inputs | {"return_dict": True}
    whole = unwrap(model)
    try:
        known = verdict_on(whole)
    except Unpackable:
        known = None
    target = packable(model, known or Verdict())
    options = PackingOptions(implementation).check(target)
    pooled = POOLED if target.head in (Head.SEQUENCE, Head.CHOICE) else ("pooler_output",)

    def scored(given: Inputs) -> Inputs:
        return _scoring_real_tokens(target, given) if target.model is whole else given

    def padded(given: Inputs = inputs) -> Any:
        with routed(target.padded_routes):
            return model(**scored(given))

    def compare(given: Inputs, verdict: Verdict, limit: float, options: PackingOptions) -> Any:
        def make_call(batch: Batch) -> ModelCall:
            refuse_reading_padding(batch)
            return ModelCall(batch, options)

        got = run_packed(model, packable(model, verdict), scored(given), make_call)
        return differences_of(got, padded(given), given, limit, pooled)

    strictly = functools.partial(
        compare, limit=STRICT if tolerance is None else tolerance, options=PackingOptions()
    )
    with evaluating(model, padded) as survey:
        own_inputs = () if is_stock(whole) else inputs.keys() - target.stock_parameters
        verdict = dataclasses.replace(
            target.verdict,
            hooks=target.verdict.hooks.union(changing_hooks(target, padded)),
            inputs=target.verdict.inputs.union(own_inputs),
            code=target.verdict.code.union(foreign_code(target)),
        )
        if verdict != known:
            refuse_equal_lengths(type(whole).__name__, inputs)
            with revealing(survey):
                verdict = _narrowed(verdict, strictly, widened(inputs))
        elif VERDICT in vars(whole):
            with revealing(survey):
                strictly(widened(inputs), verdict)
        differences = compare(inputs, verdict, survey.tolerance(tolerance), options)
    if verdict != known:
        vars(whole)[VERDICT] = verdict
    return differences


def _narrowed(
    verdict: Verdict, compare: Callable[[Inputs, Verdict], object], inputs: Inputs
) -> Verdict:
    """As much of `verdict` as holds. It is an error if nothing does."""
    # Unknown code may fail in any way on what stands in for its mask.
    try:
        compare(inputs, verdict)
    except Exception:
        verdict = dataclasses.replace(verdict, by_segment=False)
        compare(inputs, verdict)
    sides = exact_sides(lambda given: compare(given, verdict), inputs)
    return dataclasses.replace(verdict, sides=sides)


def _scoring_real_tokens(target: Packable, inputs: Inputs) -> Inputs:
    """The inputs without what would score padding, since such a call is never packed."""
    real = torch.from_numpy(read_mask(inputs["attention_mask"], target.head))
    inputs = {name: x for name, x in inputs.items() if name not in SPANS}
    for name in LABELS:
        if name in inputs and inputs[name].shape == real.shape:
            is_next = target.head is Head.NEXT_TOKEN and name == "labels"
            is_scored = real & nn.functional.pad(real, (1, -1)) if is_next else real
            inputs[name] = inputs[name].where(is_scored.to(inputs[name].device), IGNORED_LABEL)
    return inputs
