"""The rules of `check_slicer` for a plan: its pieces must lie where it says, and have valid weights."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number, to_tensor
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece, as_range, flipped_axes
from fe_slicing.geometry._plan import Plan, has_own_piece, input_shape
from fe_slicing.testing._rules import Broken, abridged

# Cells are numbered from this unusual value, which padding or arithmetic is unlikely to imitate.
_FIRST_NUMBER = 4099.25
MOST_CELLS = 4_000_000  # With more cells, float32 could not hold their numbers exactly.


def _located(plan: Plan, indices: Iterable[int]) -> list[Piece]:
    """The pieces; or an empty list, if the plan refuses to say where they lie."""
    try:
        return [plan.piece(index) for index in indices]
    except SlicingError:
        return []


def coverage(plan: Plan, indices: Iterable[int]) -> np.ndarray | None:
    """Which cells of the input these pieces hold; or None, if the plan refuses to say."""
    pieces, covered = _located(plan, indices), np.zeros(input_shape(plan), bool)
    for piece in pieces:
        covered[piece.window] = True
    return covered if pieces else None


def check_pieces(plan: Plan, backend: str) -> None:
    """Check each piece's stated position, by cutting an array in which every cell holds a different number."""
    shape = input_shape(plan)
    cells = (np.arange(math.prod(shape)).reshape(shape) + _FIRST_NUMBER).astype("float32")
    tensor = to_tensor(cells.copy(), backend)
    for index, piece in enumerate(_located(plan, range(len(plan)))):
        _check_fields(plan, index, piece, cells)
        try:
            cut = to_number(plan.cut(tensor, index))
            numbers = cut.astype(float) - _FIRST_NUMBER
        except Exception:  # The plan may need another dtype. The other rules try it on the example.
            continue
        if not ((numbers % 1 == 0) & (numbers >= 0) & (numbers < cells.size)).any():
            continue  # `cut` changes the values, so they no longer show where they came from.
        if not np.isin(cells[piece.window], cut).all():
            raise Broken(f"piece {index} is said to hold the cells {piece.window}, but `cut` gives others")
        if _lies_at_origin(piece, cut, cells):
            continue
        if has_own_piece(plan):
            raise Broken(
                f"the cells of piece {index} do not run from its origin, {piece.origin}, through its window in "
                "order, or backwards from an origin at the far end. If they cannot, have `piece` raise SlicingError"
            )
        if cut.flat[0] != cells[piece.window].flat[0] or _is_padded_before(piece, cut, cells):
            raise Broken(
                f"its plan's `cut` moves the cells of piece {index}, so it does not begin where its window does, and "
                "`origin` would be wrong. Override `piece` to say where it lies, or to raise SlicingError if a Piece "
                "cannot"
            )


def _is_padded_before(piece: Piece, cut: np.ndarray, cells: np.ndarray) -> bool:
    """Whether the piece holds the window's cells as a box, with padding before it.

    Edge padding repeats the window's first cell, so the box starts at the last copy of that cell.
    """
    window = cells[piece.window]
    if cut.ndim != window.ndim or any(have < need for have, need in zip(cut.shape, window.shape, strict=True)):
        return False
    start = np.argwhere(cut == window.flat[0])[-1]
    return np.array_equal(cut[tuple(map(slice, start, start + window.shape))], window)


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
    """Whether each input cell's index in the piece is its offset from the origin. Axes of length 1 may be gone."""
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
    pieces = _located(plan, range(len(plan)))
    if not pieces and type(plan).weight is Plan.weight:
        return
    weights = np.array([float(plan.weight(index)) for index in range(len(plan))])
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise Broken(f"weights must be finite, 0 or more, and not all 0, but are {abridged(weights)}")
    covered = np.zeros(input_shape(plan), int)
    for piece in pieces:
        covered[piece.window] += 1
    if by_size and covered.max() == 1:
        sizes = np.array([covered[piece.window].size for piece in pieces])
        if not np.allclose(weights / weights.sum(), sizes / sizes.sum()):
            raise Broken(
                f"its windows have {abridged(sizes)} cells, but weigh {abridged(weights)}, so a mean of their means is "
                "not the whole mean. If that is meant, pass weights_by_size=False"
            )
