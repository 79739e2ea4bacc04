"""The rules of `check_slicer` that repeat the round trip: nested, with other lengths, and with other results.

The made-up values stay within the example's range, since a merger may be meant for probabilities or labels only.
"""

from collections.abc import Iterator

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.geometry._grid import grid_of
from fe_slicing.testing._plans import coverage
from fe_slicing.testing._rules import Broken, case, compare
from fe_slicing.testing._trial import Cut, Trial

_MOST_CELLS_LESS = 3


def check_nesting(trial: Trial) -> None:
    try:
        compare(trial.round_trip(trial.cut(), is_nested=True), trial.example)
    except Exception as error:
        raise Broken(
            f"its merger fails inside an outer piece ({str(error).rstrip('.')}). context.piece counts cells of the "
            "whole input: place results by context.plan.piece"
        ) from error


def check_other_lengths(trial: Trial) -> None:
    """Try shorter examples, since a slicer that drops a remainder passes if its pieces divide the example evenly."""
    if trial.others or trial.has_levels:  # Other keys and masks are made for the example's shape.
        return
    for shorter in _shorter(trial.example, trial.cut()):
        try:
            result = trial.round_trip(cut := trial.cut(array=shorter))
        except Exception:  # A slicer may refuse a length.
            continue
        if cut.plan is not None and grid_of(cut.plan) is not None and not np.all(coverage(cut.plan, cut.indices)):
            continue  # Built-in windows leave cells out only when asked to.
        with case(f"for the example cut down to shape {shorter.shape}"):
            compare(result, shorter)


def _shorter(example: np.ndarray, cut: Cut) -> Iterator[np.ndarray]:
    """The example with a few cells removed on one axis. It stays longer than its pieces, so fixed windows still fit."""
    keeps_axes = all(piece.ndim == example.ndim for piece in cut.pieces)
    for axis, length in enumerate(example.shape):
        longest = max(piece.shape[axis] for piece in cut.pieces) if keeps_axes else 1
        for shorter in range(length - 1, max(longest, length - _MOST_CELLS_LESS - 1), -1):
            yield example.take(range(shorter), axis)


def check_results(trial: Trial) -> None:
    """The merger must use the model's results, in their own dtype, and not values that it kept from the input."""
    example, cut = trial.example, trial.cut()
    if example.dtype.kind not in "iuf" or not np.isfinite(example).all() or not _only_moves_cells(example, cut):
        return
    values, places, counts = np.unique(example, return_inverse=True, return_counts=True)

    def mirrored(array: np.ndarray) -> np.ndarray:
        """The example's lowest value becomes its highest, and so on."""
        return np.asarray(values[::-1][np.searchsorted(values, array).clip(0, len(values) - 1)])

    # Compare only unique values. A repeated value may be a background that the slicer leaves out.
    is_unique = (counts[places] == 1).reshape(example.shape)
    with case("for results that differ from the pieces"):
        compare(trial.round_trip(cut._replace(pieces=list(map(mirrored, cut.pieces)))), mirrored(example), is_unique)
    if example.dtype.kind == "f":
        _check_integer_input(trial, cut)


def _only_moves_cells(example: np.ndarray, cut: Cut) -> bool:
    """Whether the pieces hold all the example's values, and at most one other value, which would be padding."""
    found = np.concatenate([piece.ravel() for piece in cut.pieces])
    if found.dtype != example.dtype:
        return False
    return bool(np.isin(example, found).all()) and len(np.setdiff1d(found, example)) <= 1


def _check_integer_input(trial: Trial, cut: Cut) -> None:
    """Float results must stay floats when the input has integers, as when a model turns pixels into scores."""
    scale = 100 / (float(np.abs(trial.example).max()) or 1)

    def rounded(array: np.ndarray) -> np.ndarray:
        return np.asarray(array * scale).astype("int32")

    try:
        of_integers = trial.cut(array=rounded(trial.example))
        result = to_number(trial.merged(of_integers, trial.results(cut, marks=False)))
    except Exception:  # A slicer may refuse integers.
        return
    pairs = zip(of_integers.pieces, map(rounded, cut.pieces), strict=False)
    if of_integers.indices == cut.indices and all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs):
        with case("for an input of integers and results of floats"):
            compare(result, trial.example)
