"""Arguments that are given per key, per axis, or both."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Number, Rational, Real
from typing import Any

import numpy as np

from fe_slicing.config._arguments import Key, KeyPath, integer, is_many, key
from fe_slicing.config._traceable import describe
from fe_slicing.errors import SlicingError


@dataclass(frozen=True)
class ByKey:
    """An argument with one value for every key, or a dict by key. Other keys get its entry `...`, or the default.

    An entry may also be a path into a key's nest. A tensor gets the entry with the longest matching path.
    """

    name: str
    default: Any
    named: Mapping[KeyPath, Any]

    @classmethod
    def parse(cls, value: Any, name: str, check: Callable[[Any], Any], default: Any) -> "ByKey":
        if not isinstance(value, Mapping):
            return cls(name, check(value), {})
        default, value = value.get(..., default), {entry: own for entry, own in value.items() if entry is not ...}
        paths = (entry if isinstance(entry, tuple) and entry else (entry,) for entry in value)
        named = {(key(path[0], name), *path[1:]): check(own) for path, own in zip(paths, value.values(), strict=True)}
        return cls(name, check(default), named)

    def __getitem__(self, where: Key | KeyPath) -> Any:
        path = where if isinstance(where, tuple) else (where,)
        return next((self.named[path[:n]] for n in range(len(path), 0, -1) if path[:n] in self.named), self.default)

    def values(self) -> list[Any]:
        return [*self.named.values(), self.default]

    def within(self, key: Key) -> list[Any]:
        """The values that some tensor of a key may get."""
        return [self[key], *(value for path, value in self.named.items() if path[0] == key)]

    def check_keys(self, known: Iterable[Key], advice: str = "") -> None:
        known = list(dict.fromkeys(known))
        if strangers := [as_written(path) for path in self.named if path[0] not in known]:
            raise SlicingError(
                f"{self.name} has an entry for {strangers}, but applies only to the keys {known}. "
                f"Correct the key, or remove the entry. {advice}".rstrip()
            )

    def check_paths(self, known: Sequence[KeyPath]) -> None:
        """Refuse a path that leads to no tensor. `known` has the paths of all the tensors of one key."""
        for path in (path for path in self.named if known and path[0] == known[0][0]):
            if all(own[: len(path)] != path for own in known):
                raise SlicingError(
                    f"{self.name} has an entry for {path}, but the paths to that output's tensors are {list(known)}. "
                    "Correct the path, or remove the entry."
                )


def as_written(path: KeyPath) -> Key | KeyPath:
    """A path as a user writes it in a dict by key, where a path of one step is just the key."""
    return path if path[1:] else path[0]


def number(value: Any, name: str) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, Number):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if isinstance(value, Rational) and abs(Fraction(value)) > sys.float_info.max:
        raise SlicingError(f"{name} is above the limit of {sys.float_info.max:.1e}. Give a number that a float holds.")
    return value


def function(value: Any, name: str) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, but got {value!r}.")
    return value


def fraction(value: Any, name: str) -> Fraction:
    """The simple fraction that a number stands for, so that 0.1 is a tenth exactly."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not np.isfinite(float(number(value, name))):
        raise SlicingError(f"{name} must be finite, but got {value!r}.")
    return value if isinstance(value, Fraction) else Fraction(float(value)).limit_denominator(10**6)


def sizes(value: Any, name: str, may_be_open: bool = True) -> tuple[Any, ...]:
    """A window or tile size: one entry for each input axis, where `...` stands for any number of uncut axes."""
    if not is_many(value):
        raise TypeError(f"{name} needs one entry per input axis, such as (-1, -1, 64, 64), but got {value!r}.")
    value = [... if isinstance(e, str) and e == "..." else e for e in value]  # As JSON and YAML must write it.
    entries = tuple(e if e is ... and may_be_open else integer(e, f"Each entry of {name}") for e in value)
    if any(entry < 1 and entry != -1 for entry in numbered(entries, name).values()) or not entries:
        raise SlicingError(
            f"{name}={describe(entries)} is not valid. Each entry must be at least 1, or -1 for an uncut axis."
        )
    return entries


def numbered(entries: Sequence[Any], name: str = "") -> dict[int, Any]:
    """The entries by axis. An entry after a `...` gets a negative axis, which counts from the end."""
    gaps = [at for at, entry in enumerate(entries) if entry is ...]
    if len(gaps) > 1:
        raise SlicingError(f"{name}={describe(entries)} has more than one `...`. Give -1 for the axes in between.")
    return {at - len(entries) * any(at > gap for gap in gaps): own for at, own in enumerate(entries) if own is not ...}


def per_axis(
    value: Any, name: str, size: Sequence[Any], cut: Sequence[int], check: Callable[[Any], Any], neutral: Any
) -> dict[int, Any]:
    """One value, or entries like those of the window or tile `size`, as a value for each cut axis."""
    if not is_many(value):
        return dict.fromkeys(cut, check(value))
    given, axes = list(value), list(numbered(size))
    entries = numbered(given, name)
    if len(entries) == len(given) == len(axes):
        entries = dict(zip(axes, given, strict=True))
    elif len(entries) < len(given) and len(entries) <= len(axes) == len(size):
        entries = {axis % len(size): entry for axis, entry in entries.items()}
    elif len(entries) == len(given):
        entries = {}
    if not entries.keys() >= set(cut):
        each = f"each of the {len(size)} input axes" if len(axes) == len(size) else f"each size in {describe(size)}"
        raise SlicingError(f"{name}={describe(value)} must be one number, or have one entry for {each}.")
    for axis, entry in entries.items():
        if axis not in cut and neutral is not None and entry not in (neutral, 0, -1, None):
            raise SlicingError(f"{name}={value!r} sets axis {axis}, which is not cut. Give that axis {neutral}.")
    return {axis: check(entries[axis]) for axis in cut}


def from_start(by_axis: Mapping[int, Any], rank: int) -> dict[int, Any]:
    return {axis % rank: value for axis, value in by_axis.items()}


def written_out(by_axis: Mapping[int, Any], size: Sequence[Any], neutral: Any) -> Any:
    """The reverse of `per_axis`: one value if the cut axes agree, unless that is a pair and would be misread."""
    if len(values := set(by_axis.values())) == 1 and not is_many(next(iter(values))):
        return values.pop()
    axes = iter(numbered(size))
    return tuple(entry if entry is ... else by_axis.get(next(axes), neutral) for entry in size)
