"""Check a module or a function of the user's, which calls transformers models."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from jaxpack._core.runtime.extras import require
from jaxpack._core.stats import Stats
from torch_bridge._ops.attention.choice import Implementation
from torch_bridge.hf._call.callers import Caller, as_outermost
from torch_bridge.hf._check.compare import (
    STRICT,
    Inputs,
    differences_of,
    exact_sides,
    refuse_equal_lengths,
)
from torch_bridge.hf._check.conditions import Survey, evaluating, revealing, widened
from torch_bridge.hf._entry import SETTINGS, TRIAL, Settings, listening
from torch_bridge.hf._model.hooks import users_hooks
from torch_bridge.hf._model.packable import VERDICT, Verdict, packable
from torch_bridge.hf._options import PackingOptions
from torch_bridge.hf._patches import routed


def check_caller(
    code: Callable[..., Any],
    inputs: Inputs,
    tolerance: float | None,
    implementation: Implementation | None,
) -> dict[str, float]:
    name = getattr(code, "__name__", type(code).__name__)
    refuse_equal_lengths(name, inputs)
    callers: list[Caller] = []
    with_new_hooks: dict[nn.Module, Verdict] = {}

    def run(given: Inputs, swap: Callable[..., Settings | None]) -> Any:
        with routed({TRIAL: swap}):
            return as_outermost(functools.partial(_call, code, given))

    def padded(given: Inputs) -> Any:
        return run(given, lambda *_: None)

    def compare(given: Inputs, limit: float, kernel: Implementation | None) -> dict[str, float]:
        stats = Stats()

        def on_trial(model: nn.Module, own: Settings | None) -> Settings | None:
            if (settings := own or spare.get(model)) is None:
                return None
            verdict = vars(model).get(VERDICT, settings.verdict)
            hooks = {key for _, key in users_hooks(packable(model, verdict))}
            if not hooks <= verdict.hooks:
                verdict = dataclasses.replace(verdict, hooks=verdict.hooks | hooks)
                with_new_hooks[model] = verdict
            options = dataclasses.replace(settings.options, implementation=kernel)
            return Settings(verdict, options, stats, on_trial=callers)

        with contextlib.ExitStack() as context:
            for model in spare:
                context.enter_context(listening(model))
            got = run(given, on_trial)
        if not stats.packed:
            raise ValueError(f"{name} made no call of a model that could run packed.\n{stats}")
        return differences_of(got, padded(given), given, limit, ("pooler_output",))

    with evaluating(code, functools.partial(padded, inputs)) as survey:
        spare = _spare_settings(survey)
        with revealing(survey):
            limit = STRICT if tolerance is None else tolerance
            strictly = functools.partial(compare, limit=limit, kernel=None)
            strictly(widened(inputs))
            sides = exact_sides(strictly, widened(inputs))
        differences = compare(inputs, survey.tolerance(tolerance), implementation)
    for caller in callers:
        caller.vouch(sides)
    for model, verdict in with_new_hooks.items():
        vars(model)[VERDICT] = dataclasses.replace(verdict, sides=verdict.sides & sides)
    return differences


def _call(code: Callable[..., Any], inputs: Inputs) -> Any:
    """By keywords, as a model is called. Code with other names gets the ids and the mask first."""
    keywords = dict(inputs)
    first = []
    try:
        inspect.signature(code.forward if isinstance(code, nn.Module) else code).bind(**inputs)
    except TypeError:
        first = [keywords.pop(name) for name in ("input_ids", "attention_mask") if name in inputs]
    return code(*first, **keywords)


def _spare_settings(survey: Survey) -> dict[nn.Module, Settings]:
    """If packing is enabled on none of the models yet, the settings that each would get."""
    if any(SETTINGS in vars(module) for module in survey.modules):
        return {}
    pretrained = require("transformers", "transformers").PreTrainedModel
    found: dict[nn.Module, Settings] = {}
    inside: set[nn.Module] = set()
    for module in survey.modules:
        if isinstance(module, pretrained) and module not in inside:
            inside.update(module.modules())
            target = packable(module)
            settings = Settings(target.verdict, PackingOptions())
            found |= dict.fromkeys((target.model, *target.inner), settings)
    return found
