"""Dtypes by name, so that one rule serves every framework."""

import math
from functools import cache
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError


@cache
def kind(dtype: str) -> str:
    """One of b(ool), i(nt), u(nsigned), f(loat), c(omplex), or O for anything that is not a number."""
    prefixes = {"bool": "b", "int": "i", "uint": "u", "float": "f", "bfloat": "f", "complex": "c"}
    return next((letter for prefix, letter in prefixes.items() if dtype.startswith(prefix)), "O")


@cache
def bits(dtype: str) -> int:
    digits = "".join(filter(str.isdigit, dtype.partition("_")[0]))
    return int(digits) if digits else 8 if dtype == "bool" else 64


def is_exact(dtype: str) -> bool:
    return kind(dtype) in "biu"


def may_bend(dtype: str, other: str) -> bool:
    """Whether promoting `dtype` and `other` to a common dtype may round or wrap the integers of `dtype`.

    Promotion rules differ, so this is true if it can happen in any framework.
    """
    is_crossing = (kind(dtype) in "iu" and kind(other) in "fc") or (kind(dtype), kind(other)) == ("u", "i")
    return is_crossing and bits(dtype) >= bits(other) // (2 if kind(other) == "c" else 1)


def sum_dtype(dtype: str) -> str:
    if is_exact(dtype):
        return "uint64" if dtype == "uint64" else "int64"
    if kind(dtype) == "O":
        raise SlicingError(
            f"values of dtype {dtype} cannot be added up. Merge them with ConcatUnslicer or StackUnslicer."
        )
    if kind(dtype) == "c":
        return dtype if bits(dtype) >= 64 else "complex64"
    return dtype if bits(dtype) >= 32 else "float32"


def mean_dtype(dtype: str) -> str:
    if not is_exact(dtype):
        return dtype
    return "float64" if bits(dtype) >= 32 else "float32"


def extremes(dtype: str) -> tuple[Any, Any]:
    """The lowest and the highest value."""
    if kind(dtype) == "b":
        return False, True
    if kind(dtype) == "f":
        return -math.inf, math.inf
    if kind(dtype) in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    raise SlicingError(f"values of dtype {dtype} have no order. Choose a rule other than max, min or vote.")


def representable(value: Any, dtype: str, argument: str) -> Any:
    """`value` as a scalar that `dtype` holds without wrapping, truncating or overflowing."""
    if kind(dtype) in "cO":
        return value
    if kind(dtype) == "f":
        largest = 65504.0 if dtype == "float16" else 3.4028235e38 if bits(dtype) <= 32 else math.inf
        if not isinstance(value, complex) and not (math.isfinite(value) and abs(value) > largest):
            return float(value)
    elif not isinstance(value, complex) and math.isfinite(value) and value == int(value):
        lowest, highest = extremes(dtype)
        if lowest <= int(value) <= highest:
            return bool(value) if dtype == "bool" else int(value)
    raise SlicingError(
        f"{argument}={value!r} does not fit dtype {dtype}. Give a {argument} that does (it can be a dict "
        "by key), or use a wider dtype."
    )
