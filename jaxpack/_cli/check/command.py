"""`python -m jaxpack check`."""

import argparse
import importlib
import importlib.util
import itertools
import platform

import jaxpack
from jaxpack._cli.check import on_jax
from jaxpack._cli.check.cases import TOLERANCES
from jaxpack._cli.check.results import HEADER

PURPOSE = (
    "Run every attention kernel and packing route of this machine against a plain loop, in JAX and "
    "in torch. The exit status is 1 if a number is wrong."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    backends = [on_jax]
    has_torch = importlib.util.find_spec("torch") is not None
    if has_torch:
        # Importing the bridge before JAX starts keeps JAX from taking most of a GPU's memory.
        backends.append(importlib.import_module("jaxpack._cli.check.on_torch"))
    limits = " and ".join(f"{limit:.0e} in {dtype}" for dtype, limit in TOLERANCES.items())
    print(
        f"jaxpack {jaxpack.__version__}, Python {platform.python_version()}, {platform.machine()}\n"
        f"Errors are shares of the largest right value, and pass up to {limits}.\n"
        "Speed is against padded causal attention, forward and backward, with 30% real tokens."
    )
    results = []
    for title, section in itertools.chain(*(backend.sections() for backend in backends)):
        print(f"\n{title}\n{HEADER}")
        for result in section:
            print(result, flush=True)
            results.append(result)
    if not has_torch:
        print("\ntorch is not installed, so the bridge was not checked.")
    ran = [result for result in results if result.refusal is None]
    if failed := sum(result.failed for result in ran):
        raise ValueError(f"{failed} of {len(ran)} checks failed. Please report this table.")
    print(f"\nAll {len(ran)} checks passed.")
