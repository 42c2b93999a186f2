"""The lengths and token ids that a field holds, as JSON values or as the text of a cell."""

import contextlib
import re
from decimal import Decimal
from typing import Any

import numpy as np

from jaxpack._cli import files
from jaxpack._core.sizes import MAX_SLOTS

# 1.000 is one in some countries, and a thousand in others.
_SEPARATED = re.compile(r"[1-9]\d{0,2}(\.\d{3})+|[\d.]+([,'\u2019\s][\d.]+)+")


def parsed(value: object, what: str) -> object:
    """A cell of a table, or a line of text, holds its list as JSON."""
    return files.parse_json(value, what) if isinstance(value, str) else value


def as_length(value: Any, what: str) -> int:
    if isinstance(value, str) and _SEPARATED.fullmatch(value.strip()):
        raise ValueError(
            f"{what} is {value!r:.40}, with a separator that may mark thousands, decimals or the "
            "next number. Write one length in plain digits, such as 1200."
        )
    with contextlib.suppress(ValueError):
        if _is_whole(number := float(value) if isinstance(value, str) else value, MAX_SLOTS):
            return int(number)
    raise ValueError(f"{what} must be a whole number from 0 to {MAX_SLOTS}, got {value!r:.40}.")


def as_ints(value: object, what: str, most: int) -> np.ndarray:
    values = parsed(value, what)
    if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
        (values,) = values
    wrong = [x for x in values if not _is_whole(x, most)] if isinstance(values, list) else [values]
    if wrong:
        raise ValueError(f"{what} must be a list of ints from 0 to {most}, got {wrong[0]!r:.40}.")
    return np.array(values, np.int32)


def _is_whole(value: Any, most: int) -> bool:
    """pandas and spreadsheets write 3 as 3.0."""
    is_number = type(value) in (int, float, Decimal) or (most == 1 and type(value) is bool)
    return is_number and 0 <= value <= most and value == int(value)
