"""Arguments that are given per key, per axis, or both."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Number, Real
from typing import Any

import numpy as np

from fe_slicing.config._arguments import Key, integer, is_many, keys
from fe_slicing.errors import SlicingError


@dataclass(frozen=True)
class ByKey:
    """One value for every key, or a dict in which the keys that are left out get the default."""

    name: str
    default: Any
    named: Mapping[Key, Any]

    @classmethod
    def parse(cls, value: Any, name: str, check: Callable[[Any], Any], default: Any) -> "ByKey":
        if not isinstance(value, Mapping):
            return cls(name, check(value), {})
        return cls(name, check(default), dict(zip(keys(list(value), name), map(check, value.values()), strict=True)))

    def __getitem__(self, key: Key) -> Any:
        return self.named.get(key, self.default)

    def values(self) -> list[Any]:
        return [*self.named.values(), self.default]

    def check_keys(self, known: Iterable[Key]) -> None:
        known = list(dict.fromkeys(known))
        if strangers := [key for key in self.named if key not in known]:
            raise SlicingError(
                f"{self.name} has an entry for {strangers}, but applies only to the keys {known}. "
                "Correct the key, or remove the entry."
            )


def number(value: Any, name: str) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, Number):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    return value


def function(value: Any, name: str) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, but got {value!r}.")
    return value


def fraction(value: Any, name: str) -> Fraction:
    """The simple fraction that a number stands for, so that 0.1 is a tenth exactly."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not np.isfinite(float(value)):
        raise SlicingError(f"{name} must be finite, but got {value!r}.")
    return value if isinstance(value, Fraction) else Fraction(float(value)).limit_denominator(10**6)


def sizes(value: Any, name: str) -> tuple[int, ...]:
    """A window or tile size: one entry for each input axis."""
    if not is_many(value):
        raise TypeError(f"{name} needs one entry per input axis, such as (-1, -1, 64, 64), but got {value!r}.")
    entries = tuple(integer(entry, f"Each entry of {name}") for entry in value)
    if any(entry < 1 and entry != -1 for entry in entries) or not entries:
        raise SlicingError(f"{name}={entries} is not valid. Each entry must be at least 1, or -1 for an uncut axis.")
    return entries


def per_axis(
    value: Any, name: str, rank: int, cut: Sequence[int], check: Callable[[Any], Any], neutral: Any
) -> dict[int, Any]:
    """One number, or one entry for each input axis, as a value for each cut axis."""
    if not is_many(value):
        return dict.fromkeys(cut, check(value))
    entries = list(value)
    if len(entries) != rank:
        raise SlicingError(f"{name}={value!r} must be one number, or have one entry for each of the {rank} input axes.")
    for axis, entry in enumerate(entries):
        if axis not in cut and neutral is not None and entry not in (neutral, 0, -1, None):
            raise SlicingError(f"{name}={value!r} sets axis {axis}, which is not cut. Give that axis {neutral}.")
    return {axis: check(entries[axis]) for axis in cut}
