"""How `check_slicer` compares values, and reports a broken rule."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._functions import to_number
from fe_slicing.errors import MissingKeyError
from fe_slicing.slicer._base import Slicer


class Broken(Exception):
    """A rule is broken, in the way that the message says."""


@contextlib.contextmanager
def rule(slicer: Slicer, name: str, backend: str) -> Iterator[None]:
    """Turn any failure inside into an AssertionError that names the rule."""
    start = f'{type(slicer).__name__} breaks the rule "{name}" with {backend}'
    try:
        yield
    except Broken as error:
        raise AssertionError(f"{start}: {error}.") from error.__cause__
    except MissingKeyError as error:
        raise AssertionError(f"{start}: it raised {error!r}. Pass the keys that its plan reads as `batch`.") from error
    except Exception as error:
        advice = " If it does not support that framework, say which it does with `backends`."
        raise AssertionError(f"{start}: it raised {error!r}.{advice if name == 'backends agree' else ''}") from error


@contextlib.contextmanager
def case(description: str) -> Iterator[None]:
    """Put the description of the case in front of the message of any failure inside."""
    try:
        yield
    except Broken as error:
        raise Broken(f"{description}, {error}") from error.__cause__
    except Exception as error:
        raise Broken(f"{description}, it raised {error!r}") from error


def abridged(values: Any) -> str:
    return np.array2string(np.array(values), threshold=8, separator=", ")


def as_array(result: Any) -> np.ndarray:
    """A copy of a merger's result in NumPy. The leaves of a nest are flattened and concatenated."""
    if not nest.is_nest(result):
        return np.array(to_number(result))
    return np.concatenate([np.empty(0), *(np.ravel(to_number(leaf)) for leaf in nest.leaves(result))])


def agreement(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each cell, whether the values are equal, within a tolerance that suits the expected dtype."""
    if expected.dtype.kind in "OSU":
        return np.asarray(actual == expected)
    tolerance = 1e-2 if expected.itemsize == 2 and expected.dtype.kind not in "iu" else 1e-5
    return np.isclose(actual.astype(complex), expected.astype(complex), tolerance, tolerance, equal_nan=True)


def compare(actual: np.ndarray, expected: np.ndarray, where: np.ndarray | None = None) -> None:
    if actual.shape != expected.shape:
        raise Broken(f"expected shape {expected.shape}, but got {actual.shape}")
    differs = ~agreement(actual, expected) & (True if where is None else where)
    if differs.any():
        cell = tuple(np.argwhere(differs)[0].tolist())
        raise Broken(f"expected {expected[cell]} at {cell}, but got {actual[cell]}")


def compare_all(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    if len(actual) != len(expected):
        raise Broken(f"the number of pieces differs, by {abs(len(actual) - len(expected))}")
    for ours, theirs in zip(actual, expected, strict=True):
        compare(ours, theirs)


def compare_ids(actual: np.ndarray, expected: np.ndarray) -> None:
    """The objects must have the same cells, but may be numbered in another order."""
    compare(actual != 0, expected != 0)
    pairs = np.unique(np.stack([actual.ravel(), expected.ravel()]), axis=1)
    for ids, fault in zip(pairs, ("several objects share the id", "several ids stand for the object"), strict=True):
        values, counts = np.unique(ids, return_counts=True)
        if (counts > 1).any():
            raise Broken(f"{fault} {values[counts > 1][0]}")
