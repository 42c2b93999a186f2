"""Which cases of a parametrised test `make test` runs. `make test-all` runs the others.

The cases outside a test's sample are marked `slow`. Where each case is costly, all but one of the
sample are marked `heavy`, so the runs on other versions of JAX still have the whole sample.
"""

import collections
import random

import pytest

# Each case here compiles a program, starts a process, trains a model or packs a large dataset.
COSTLY = (
    "tests/examples/",
    "tests/jaxpack/cli/test_demo.py",
    "tests/jaxpack/data/test_batches.py",
    "tests/jaxpack/data/test_resume.py",
    "tests/jaxpack/data/test_stream.py",
    "tests/jaxpack/jax/",
    "tests/jaxpack/nn/",
    "tests/jaxpack/transform/",
    "tests/parity/",
    "tests/test_package.py",
    "tests/torch_bridge/hf/test_trainers.py",
    "tests/torch_bridge/interop/test_widths.py",
)


def leave_the_rest_to_the_slow_tests(items):
    by_test = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("slow"):
            by_test[item.nodeid.partition("[")[0]].append(item)
    for name, cases in by_test.items():
        kept = sample([_choices(case) for case in cases], seed=name)
        by_library = collections.defaultdict(list)
        for at, case in enumerate(cases):
            if at not in kept or _traces_each_example(case):
                case.add_marker(pytest.mark.slow)
            elif name.startswith(COSTLY) and not case.get_closest_marker("heavy"):
                by_library[_library(case)].append(case)
        for alike in by_library.values():
            for case in random.Random(name).sample(alike, len(alike) - 1):
                case.add_marker(pytest.mark.heavy)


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


def _library(item):
    """Tells JAX, torch and the reference apart, in a test that runs on several backends."""
    name = getattr(item.callspec.params.get("backend"), "name", "")
    return "jax" if name in ("eager", "jit", "wrap") else name.partition("-")[0]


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
