"""Checks on shapes and values, written once for every kind of array.

A check on values is a generator that yields `(is_faulty, message)` pairs. `message` is called only
on concrete values, so the same generator also serves under `jit`.
"""

from collections.abc import Callable, Iterator

import numpy as np

from jaxpack._core.arrays import AnyArray, Shape

Faults = Iterator[tuple[AnyArray | np.bool_ | bool, Callable[[], str]]]


def raise_first(faults: Faults) -> None:
    for is_faulty, message in faults:
        if is_faulty:
            raise ValueError(message())


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}.")


def check_leading(name: str, shape: Shape, expected: Shape, of: str) -> None:
    if shape[: len(expected)] != expected:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but must start with {tuple(expected)}, {of}."
        )


def check_same_shape(name: str, shape: Shape, other: str, expected: Shape) -> None:
    if shape != expected:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but must have the shape of {other}, "
            f"{tuple(expected)}."
        )
