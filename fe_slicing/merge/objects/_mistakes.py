"""Common mistakes in a detector's records, which show in the values. `check=False` turns all of these checks off.

Coordinates here count cells of their own piece.
"""

import re
from collections.abc import Sequence

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge.objects._found import Found, Part
from fe_slicing.merge.objects._records import Columns, title

_IF_MEANT = "If the records are right as they are, pass check=False."


def are_padding(found: Found, coordinates: np.ndarray) -> np.ndarray:
    """Which rows only fill a record up to a fixed length: their coordinates are all 0, or all one negative number.

    For a point, and for a model whose boxes have no size, a row of zeros may also be an object at the piece's corner.
    """
    rank, first = len(found.axes), coordinates[:, 0]
    is_blank = (first == 0) | (first <= -1)
    is_blank[is_blank] = (coordinates[is_blank] == first[is_blank, None]).all(1)
    if not is_blank.any():
        return is_blank
    others = coordinates[~is_blank]
    if coordinates.shape[1] > rank and not (others[:, :rank] == others[:, rank:]).all(1).any():
        return is_blank
    at_corner = np.flatnonzero(is_blank & (first == 0))
    if len(at_corner) > 1:
        numbers = (column[at_corner] for column in found.columns.values() if column.dtype.kind not in "OSUc")
        rows = np.column_stack([found.part_numbers[at_corner], *(own.reshape(len(own), -1) for own in numbers)])
        if len(np.unique(rows.astype(float), axis=0)) < len(rows):
            raise SlicingError(
                f"a piece has several equal rows that begin {coordinates[at_corner[0]].tolist()}. They look like "
                f"padding, and each would count as an object. Have the model return only the real rows. {_IF_MEANT}"
            )
    return is_blank & (first < 0)


def refuse_normalised_boxes(found: Found, low: np.ndarray, high: np.ndarray) -> None:
    """No box reaches much beyond the first cell of its piece, and some box is only a part of that cell."""
    if high.max() < 1.5 and ((high <= 1).all(1) & ((low % 1 != 0) | (high % 1 != 0)).any(1)).any():
        _refuse_normalised(found, high)


def refuse_normalised_points(found: Found, points: np.ndarray) -> None:
    """All points lie within the first cell of their pieces. A sample's only point may be that cell's centre."""
    if points.max() >= 1.5 or (not (points % 0.5).any() and np.bincount(found.samples).max() == 1):
        return
    if ((points <= 1).all(1) & (points % 1 != 0).any(1)).any():
        _refuse_normalised(found, points)


def _refuse_normalised(found: Found, coordinates: np.ndarray) -> None:
    if (lengths := found.lengths[found.lengths.max(1).argmax()]).max() >= 4:
        seconds = "; or if they are seconds, by the sample rate" * (len(lengths) == 1)
        raise SlicingError(
            f"no coordinate is above {coordinates.max():.3g}, in pieces of {lengths.tolist()} cells, so they look "
            f"normalised. Multiply them by the piece's size in the model{seconds}. {_IF_MEANT}"
        )


def refuse_resized(found: Found, low: np.ndarray, high: np.ndarray, format: str) -> None:
    """An object lies outside its piece; or a box goes far past the piece's end, while none goes past its start.

    A model that completes the objects which a piece cuts off goes past both. One that enlarges the piece does not.
    """
    lengths = found.lengths
    if low.min() >= -1 and (high <= lengths + 1).all():
        return
    slack = np.maximum(1, lengths / 20)
    is_stray = (low > lengths + slack) | (high < -slack)
    if not (low < -slack).any():
        is_stray |= high > lengths + np.maximum(4, lengths / 4)
    if len(rows := np.flatnonzero(is_stray.any(1))):
        start, stop = low[rows[0]].tolist(), high[rows[0]].tolist()
        place = f"at {start} lies" if start == stop else f"from {start} to {stop} reaches far"
        raise SlicingError(
            f"an object {place} outside its piece, of {lengths[rows[0]].tolist()} cells. Give coordinates in cells of "
            f"the piece, before any resizing, and see that the model has format={format!r}. {_IF_MEANT}"
        )


def refuse_seconds(found: Found, high: np.ndarray) -> None:
    """In several long pieces that overlap, every span lies at the very start."""
    lengths = found.lengths
    if len(found.axes) == 1 and len(found.parts) > 1 and lengths.min() >= 1000 and (high <= lengths / 16).all():
        raise SlicingError(
            f"no span ends after {high.max():.4g}, in pieces of {lengths.max()} cells, so the times look like "
            f"seconds. Give them in cells of the input: multiply them by the sample rate in the model. {_IF_MEANT}"
        )


def refuse_stray_masks(name: object, is_stray: np.ndarray) -> None:
    if 3 * is_stray.sum() > len(is_stray):
        raise SlicingError(
            f"in {title(name)}, {is_stray.sum()} of {len(is_stray)} masks lie wholly outside their boxes. See that the "
            f"boxes have the right `format`, and that the masks come in their order and are not transposed. {_IF_MEANT}"
        )


def refuse_degrees(angles: np.ndarray) -> None:
    if abs(largest := angles[np.abs(angles).argmax()]) > 2 * np.pi + 0.01:
        raise SlicingError(
            f"a box has the angle {largest:.4g}, which is more than a full turn in radians, so the angles look like "
            f"degrees. Convert them in the model, with np.radians. {_IF_MEANT}"
        )


def refuse_uncut_axes(table: np.ndarray, cut: Sequence[int], whole: Sequence[int], corners: int) -> None:
    """A bare array's further columns may be coordinates too, as from np.argwhere on a volume with two cut axes."""
    further = table[:, corners * len(cut) :]
    if not further.size or (table.dtype.kind not in "iu" and (further[:, 0] <= 1).all()):  # Those are scores.
        return
    long = [at for at, length in enumerate(whole) if length > 1 or at in cut]
    for axes in (list(range(len(whole))), sorted({*range(1, len(whole)), *cut}), long):
        lengths = np.tile([np.inf if at in cut else whole[at] + corners - 1 for at in axes], corners)
        is_harmless = axes == cut or (corners == 1 and axes[: len(cut)] == cut)
        if not is_harmless and table.shape[1] == len(lengths) and ((table >= 0) & (table < lengths)).all():
            raise SlicingError(
                f"the format has coordinates for the cut axes {cut} only, but the rows look as if they had some for "
                f"the axes {axes}. Give each of those a window, even if it is the whole length. {_IF_MEANT}"
            )


def refuse_missing_samples(shape: Sequence[int], cut: Sequence[int], records: int | None) -> None:
    """With two axes that have no coordinates, the first is taken for a batch. `records` is None for a bare record."""
    if 0 not in cut and len(shape) - len(cut) > 1 and shape[0] not in (1, records):
        raise SlicingError(
            f"a piece of shape {tuple(shape)} seems to hold {shape[0]} samples, but the model returned "
            f"{'one record' if records is None else f'a list of {records}'}. Return a list with a record for every "
            f"sample, even one without objects. {_IF_MEANT}"
        )


def refuse_masks(columns: Columns, part: Part, cut: Sequence[int], whole: Sequence[int]) -> None:
    """An entry with a value for each cell of the piece is of no use without the position of that piece."""
    if all(part.shape[at] == whole[at] and not part.piece.origin[at] for at in cut):
        return
    lengths = [part.shape[at] for at in sorted(cut) if part.shape[at] > 1]
    for name, column in columns.items():
        if name is None or [length for length in column.shape[1:] if length > 1] != lengths or not lengths:
            continue
        # On one axis, or in a tiny piece, other entries have such a shape by chance.
        if re.search("mask|seg", str(name), re.IGNORECASE) or (len(lengths) > 1 and min(lengths) > 4):
            raise SlicingError(
                f"{title(name)} has a piece-sized mask for each object, which would be neither moved nor joined. "
                f"Use BoxUnslicer(masks={name!r}), or leave the entry out of the record. {_IF_MEANT}"
            )


def refuse_boxes_beside_points(found: Found, points: object) -> None:
    for name, column in found.columns.items():
        if name != points and re.search("box(es)?$", str(name)) and column.shape[1:] == (2 * len(found.axes),):
            raise SlicingError(
                f"{title(name)} would stay in its piece's coordinates. Use BoxUnslicer(boxes={name!r}, "
                f"points={points!r}), which moves both. {_IF_MEANT}"
            )
