"""Plain data to JSON and back. A type that JSON lacks is written as an object with one key, such as `$tuple`."""

import math
import os
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError

_COLLECTIONS: dict[str, type] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


def encode(value: Any, other: Callable[[Any], Any]) -> Any:
    """`value` as strict JSON data. `other` encodes whatever is not plain data."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufcU":
        value = value.item()
    if isinstance(value, range):
        value = tuple(value)
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"$float": str(value)}
    if type(value) is list:
        return [encode(item, other) for item in value]
    if type(value) is dict:
        if all(type(name) is str and not name.startswith("$") for name in value):
            return {name: encode(item, other) for name, item in value.items()}
        return {"$dict": [[encode(name, other), encode(item, other)] for name, item in value.items()]}
    if type(value) in _COLLECTIONS.values():
        items = value if isinstance(value, tuple) else sorted(value, key=repr)
        return {f"${type(value).__name__}": [encode(item, other) for item in items]}
    if isinstance(value, Fraction | complex):
        return {f"${type(value).__name__.lower()}": str(value)}
    if value is ...:
        return {"$ellipsis": None}
    if isinstance(value, os.PathLike):
        return {"$path": os.fspath(value)}
    if type(value) is np.ndarray and value.dtype.kind in "biufU" and value.size <= 4096:
        return {"$array": [value.dtype.str, list(value.shape), encode(value.ravel().tolist(), other)]}
    return other(value)


def decode(data: Any, other: Callable[[str, Any], Any]) -> Any:
    """The inverse of `encode`. `other` takes an unknown tag and its body."""
    if isinstance(data, list):
        return [decode(item, other) for item in data]
    if not isinstance(data, dict):
        return data
    if len(data) != 1 or not str(next(iter(data))).startswith("$"):
        return {name: decode(item, other) for name, item in data.items()}
    [(tag, body)] = data.items()
    readers: dict[str, Callable[[Any], Any]] = {
        **_COLLECTIONS,
        "$float": float,
        "$fraction": Fraction,
        "$complex": complex,
        "$path": Path,
        "$ellipsis": lambda body: ...,
        "$dict": dict,
        "$array": lambda parts: np.array(parts[2], parts[0]).reshape(parts[1]),
    }
    if tag not in readers:
        return other(tag, body)
    body = decode(body, other)
    try:
        return readers[tag](body)
    except (TypeError, ValueError, LookupError, ZeroDivisionError) as error:
        raise SlicingError(f"{data!r} is not a well-formed {tag[1:]}.") from error
