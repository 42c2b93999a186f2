"""One dtype for each field in every batch, so that a jitted step does not compile again."""

import numbers

import numpy as np

from jaxpack._core.runtime.warn import warn_once

_OBJECT = np.dtype(object)
_INT64 = np.dtype(np.int64)


def as_numbers(value: object) -> np.ndarray | None:
    """`value` as an array with the same numbers, or None if it is anything else."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.dtype == np.float64 and isinstance(value, list) and (array >= 2.0**63).any():
        # NumPy reads a mix of small and very large ints as floats.
        exact = np.array(value, object)
        if all(isinstance(item, numbers.Integral) for item in exact.flat):
            return exact.astype(np.uint64) if array.min() >= 0 else None
    return None if array.dtype.kind in "OUSMm" else array


class Dtypes:
    """What each field has held so far. A field's dtype is one that holds all of it."""

    def __init__(self) -> None:
        self._seen: dict[str, frozenset[np.dtype]] = {}
        self._first: dict[str, np.dtype] = {}
        self._said: set[str] = set()

    def see(self, name: str, value: object) -> None:
        before = self._seen.get(name, frozenset())
        if (dtype := _dtype_of(value)) is not None and dtype not in before:
            self._seen[name] = before | {dtype}

    def is_mixed(self, name: str) -> bool:
        """Whether the field has held both numbers and other objects."""
        return self.has_objects(name) and len(self._seen[name]) > 1

    def get_state(self) -> dict[str, list[str]]:
        return {name: sorted(x.name for x in seen) for name, seen in self._seen.items()}

    def set_state(self, state: dict[str, list[str]]) -> None:
        self._seen = {name: frozenset(map(np.dtype, seen)) for name, seen in state.items()}

    def has_objects(self, name: str) -> bool:
        return _OBJECT in self._seen.get(name, ())

    def settle(self, name: str, arrays: list[np.ndarray]) -> np.dtype:
        """The dtype for a batch that has these values. No other batch has a say in it."""
        own = {array.dtype for array in arrays}
        # A field with one bad example, which is refused in its own batch, stays numbers in others.
        seen = self._seen.get(name, frozenset()) | own
        dtype = _common(seen if _OBJECT in own else seen - {_OBJECT})
        if dtype != (first := self._first.setdefault(name, dtype)):
            warn_once(
                f"The field {name!r} was {first} in earlier batches, and is {dtype} in this one, "
                "so a jitted step will compile again. Give it one type in every example.",
                said=self._said,
                logger="jaxpack.data",
            )
        return dtype


def _dtype_of(value: object) -> np.dtype | None:
    """None for an empty list, which shows no type."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.dtype if value.size else None
    if isinstance(value, list) and (not value or _are_small_ints(value)):
        return _INT64 if value else None
    array = as_numbers(value)
    return _OBJECT if array is None else array.dtype if array.size else None


def _are_small_ints(values: list) -> bool:
    """A sum has the widest type of its terms, and takes a tenth of the time of an array."""
    try:
        return type(values[0]) is int and type(total := sum(values)) is int and abs(total) < 2**62
    except TypeError:
        return False


def _common(dtypes: frozenset[np.dtype]) -> np.dtype:
    if len(dtypes) == 1:
        return next(iter(dtypes))
    dtype = np.result_type(*dtypes)
    are_whole = all(each.kind in "biu" for each in dtypes)
    return np.dtype(np.uint64) if are_whole and dtype.kind == "f" else dtype


def is_unchanged_in(dtype: np.dtype, array: np.ndarray) -> bool:
    """Whether each integer survives. A float has 53 bits for one, and an unsigned type no sign."""
    if array.dtype.kind not in "iu" or dtype.kind == "O":
        return True
    return array.astype(dtype).tolist() == array.tolist()
