"""The rules of `check_slicer` for a plan: that its pieces lie where it says, and weigh what they should."""

import math
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number, to_tensor
from fe_slicing.errors import SlicingError, warn
from fe_slicing.geometry._piece import Piece, as_range, flipped_axes
from fe_slicing.geometry._plan import Plan, has_own_piece, input_shape


class Broken(Exception):
    """A rule is broken, in the way that the message says."""


def _located(plan: Plan) -> list[Piece]:
    """The pieces; or none, if the plan refuses to say where they lie."""
    try:
        return [plan.piece(index) for index in range(len(plan))]
    except SlicingError:
        return []


def check_pieces(slicer: Any, plan: Plan, backend: str) -> None:
    shape = input_shape(plan)
    # Each cell holds its own number, offset so that no padding or arithmetic is likely to give one of them.
    cells = (np.arange(math.prod(shape)).reshape(shape) + 4099.25).astype("float32")
    for index, piece in enumerate(_located(plan)):
        _check_fields(plan, index, piece, cells)
        try:
            cut = to_number(plan.cut(to_tensor(cells.copy(), backend), index))
            is_marked = np.isin(cut, cells).any()
        except Exception:  # It is for other dtypes. The other rules try it on the example.
            continue
        if not is_marked:  # It changes the values, so they say nothing of their places.
            continue
        if not np.isin(cells[piece.window], cut).all():
            raise Broken(f"piece {index} is said to hold the cells {piece.window}, but `cut` gives others")
        if _lies_at_origin(piece, cut, cells):
            continue
        if has_own_piece(plan):
            raise Broken(
                f"the cells of piece {index} do not run from its origin, {piece.origin}, through its window in "
                "order, or backwards from an origin at the far end. If they cannot, have `piece` raise SlicingError"
            )
        warn(
            slicer,
            "origins",
            f"{type(slicer).__name__}: its plan's `cut` moves the cells of piece {index}, so it does not begin "
            f"where its window does. Override `piece` to say where it lies, or to raise SlicingError if a Piece "
            "cannot. Otherwise `origin=` will be wrong.",
        )


def _check_fields(plan: Plan, index: int, piece: Any, cells: np.ndarray) -> None:
    if not isinstance(piece, Piece) or piece.index != index:
        raise Broken(f"piece({index}) should be a Piece with that index, but is {piece!r}")
    if {len(piece.window), len(piece.origin), len(piece.core)} != {cells.ndim}:
        raise Broken(f"the window, origin and core of piece {index} need an entry for each of {cells.ndim} axes")
    for axis, (window, core, length) in enumerate(zip(piece.window, piece.core, cells.shape, strict=True)):
        if window.start is None or window.stop is None or not 0 <= window.start <= window.stop <= length:
            raise Broken(f"the window of piece {index} is {window} on axis {axis}, which is not within 0 to {length}")
        if not set(range(length)[core]) <= set(as_range(window)):
            raise Broken(f"the core of piece {index} is {core} on axis {axis}, which is not within its window")
        if axis not in piece.axes and len(as_range(window)) != length:
            raise Broken(f"piece {index} is cut on axis {axis}, which is not among its axes, {piece.axes}")
    if not np.array_equal(np.sort(cells[plan.window(index)], None), np.sort(cells[piece.window], None)):
        raise Broken(f"piece {index} has the window {piece.window}, but window({index}) is {plan.window(index)}")


def _lies_at_origin(piece: Piece, cut: np.ndarray, cells: np.ndarray) -> bool:
    """Whether each real cell is as far into the piece as it is from the origin. Axes of length 1 may be dropped."""
    offsets = []
    for axis, (window, origin) in enumerate(zip(piece.window, piece.origin, strict=True)):
        step = (window.step or 1) * (-1 if axis in flipped_axes(piece) else 1)
        offsets.append((np.array(as_range(window), int) - origin) / step)
    if any((own < 0).any() or (own % 1).any() for own in offsets):
        return False
    kept = offsets if cut.ndim == len(offsets) else [own for own in offsets if own.tolist() != [0]]
    cut = cut if cut.ndim == len(offsets) else cut.squeeze()
    if cut.ndim != len(kept) or any(own.max(initial=0) >= n for own, n in zip(kept, cut.shape, strict=True)):
        return False
    return np.array_equal(np.ravel(cut[np.ix_(*(own.astype(int) for own in kept))]), cells[piece.window].ravel())


def check_weights(plan: Plan, by_size: bool) -> None:
    pieces = _located(plan)
    if not pieces and type(plan).weight is Plan.weight:
        return
    weights = np.array([float(plan.weight(index)) for index in range(len(plan))])
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise Broken(f"weights must be finite, 0 or more, and not all 0, but are {_some(weights)}")
    covered = np.zeros(input_shape(plan), int)
    for piece in pieces:
        covered[piece.window] += 1
    if by_size and covered.max() == 1:
        sizes = np.array([covered[piece.window].size for piece in pieces])
        if not np.allclose(weights / weights.sum(), sizes / sizes.sum()):
            raise Broken(
                f"its windows have {_some(sizes)} cells, but weigh {_some(weights)}, so a mean of their means is not "
                "the whole mean. If that is meant, pass weights_by_size=False"
            )


def _some(values: np.ndarray) -> str:
    return np.array2string(values, threshold=8, separator=", ")
