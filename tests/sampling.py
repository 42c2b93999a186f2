"""Which cases of a product of options `make test` runs. `make test-all` runs the others."""

import collections
import random

import pytest


def leave_the_rest_to_the_slow_tests(items):
    by_test = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("slow"):
            by_test[item.nodeid.partition("[")[0]].append(item)
    for name, cases in by_test.items():
        kept = sample([_choices(case) for case in cases], seed=name)
        for at, case in enumerate(cases):
            if at not in kept or _traces_each_example(case):
                case.add_marker(pytest.mark.slow)


def sample(cases, seed):
    """The indices of a few `cases`, each a set of choices, that hold every choice between them."""
    order = list(range(len(cases)))
    random.Random(seed).shuffle(order)
    missing = set().union(*cases)
    kept = set()
    while missing:
        best = max(order, key=lambda at: len(cases[at] & missing))
        kept.add(best)
        missing -= cases[best]
    return kept


def _traces_each_example(item):
    """Eager JAX runs the same jitted code on a property's examples, and traces it only once."""
    backend = item.callspec.params.get("backend")
    return hasattr(item.obj, "hypothesis") and getattr(backend, "is_traced", False)


def _choices(item):
    """One for each `parametrize` and each fixture with parameters. A table's row is one choice."""
    values = dict(item.callspec.params)
    choices = set()
    for mark in item.iter_markers("parametrize"):
        names = (
            mark.args[0].replace(",", " ").split() if type(mark.args[0]) is str else mark.args[0]
        )
        choices.add(tuple((name, id(values.pop(name))) for name in names))
    return choices | {(name, id(value)) for name, value in values.items()}
