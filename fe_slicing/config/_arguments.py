"""Checks that constructors share."""

import math
import operator
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from fe_slicing.errors import SlicingError

Key = str | int
KeyPath = tuple[Any, ...]  # A key, followed by the path to a leaf of the nest under that key.


def integer(value: Any, name: str, minimum: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but got {value!r}.") from None
    if minimum is not None and number < minimum:
        raise SlicingError(f"{name} must be at least {minimum}, but got {number}.")
    return number


def choice(value: Any, name: str, options: Iterable[str]) -> str:
    if isinstance(value, str) and value in options:
        return value
    error = SlicingError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {list(options)}, but got {value!r}.")


def is_many(value: Any) -> bool:
    return (
        isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) and getattr(value, "ndim", 1) > 0
    )


def listed(value: Any) -> list[Any]:
    """`value` as a list: None gives no items, a collection gives its items, and anything else is one item."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return [] if value is None else list(value) if is_many(value) else [value]


def keys(value: Any, name: str) -> list[Key]:
    return [key(item, name) for item in listed(value)]


def key(value: Any, name: str) -> Key:
    if not isinstance(value, str):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} takes keys, which are strings or positions, but got {value!r}.")
        return integer(value, f"A position in {name}", 0)
    if not value or ":" in value or ";" in value or value.count("|") > 1:
        raise SlicingError(
            f"{name} has the key {value!r}. A key must be non-empty, with no ':' or ';' and at most one '|'."
        )
    return value


def parse_memory(memory: Any) -> int:
    if isinstance(memory, bool) or not isinstance(memory, str | Real):
        raise TypeError(f"memory must be a number of bytes, or a size such as '2GB', but got {memory!r}.")
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(memory), re.IGNORECASE)
    if match is None:
        raise SlicingError(f"memory={memory!r} is not a size. Give one such as '256MB', '2GiB' or a number of bytes.")
    power = " kmgt".index((match[2] or " ").lower())
    if math.isinf(size := float(match[1]) * (1024 if match[3] else 1000) ** power):
        raise SlicingError(f"memory={memory!r} is above the limit of what a float holds. Give a size such as '2GB'.")
    return int(size)
