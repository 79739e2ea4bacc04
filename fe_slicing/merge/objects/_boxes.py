"""The merger of boxes: their formats, scores and classes."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge._base import MergeContext
from fe_slicing.merge.objects._collecting import Found, RecordMerger
from fe_slicing.merge.objects._matching import Sightings, objects_among
from fe_slicing.merge.objects._points import refuse_flips
from fe_slicing.merge.objects._records import Columns, title
from fe_slicing.merge.objects._seams import axis_without_overlap, windows_of

FORMATS = ("xyxy", "xywh", "cxcywh", "ijij")
_ALIASES = {"scores": "score|conf|prob", "labels": "label|class|cls|categ"}


class BoxOptions(NamedTuple):
    """The arguments of BoxUnslicer, which explains them."""

    format: str
    boxes: Any
    scores: Any
    labels: Any
    points: Sequence[Any]
    threshold: float | None


class BoxMerger(RecordMerger):
    def __init__(self, owner: object, context: MergeContext, options: BoxOptions) -> None:
        super().__init__(owner, context, options.format, "boxes", options.boxes, 2)
        self._options, self._has_checked_overlap = options, options.threshold is None

    def add(self, index: int, value: Any) -> None:
        super().add(index, value)
        if not self._has_checked_overlap:
            self._has_checked_overlap = True
            if (axis := axis_without_overlap(self.context, windows_of(self.context), self.axes)) is not None:
                self.warn(
                    "overlap",
                    f"the pieces do not overlap on axis {axis}, so an object on a border comes back in parts. Give the "
                    "slicer an overlap or a halo; or pass threshold=None, which only shifts the boxes.",
                )

    def merged(self, found: Found, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, Columns]:
        low, high = self._corners_of(coordinates)
        self.warn_of_strays(found, low, high)
        origins, (starts, stops) = found.origins, found.bounds("window")
        if (flips := origins > starts).any():
            low, high = np.where(flips, 1 - high, low), np.where(flips, 1 - low, high)
        low, high, whole = low + origins, high + origins, np.array([self.context.shape[at] for at in self.axes])
        is_outside = ((high <= 0) & (low < 0)) | (low >= whole)  # In the padding.
        rows = np.flatnonzero(~is_outside.any(1))
        low, high = low[rows].clip(0, whole), high[rows].clip(0, whole)
        if self._options.threshold is not None and len(rows):
            pieces, scores = found.each([part.piece.index for part in found.parts]), self._scores(found)
            columns = (column[rows] for column in (starts, stops, pieces, self._kinds(found), scores))
            chosen, low, high = objects_among(Sightings(low, high, *columns), whole, self._options.threshold)
            rows = rows[chosen]
        shifted = {name: self._shifted(found, name, rows, origins[rows]) for name in self._options.points}
        return rows, self._formatted(low, high), shifted

    def _corners_of(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, second = np.hsplit(coordinates, 2)
        low = first - second / 2 if self.format == "cxcywh" else first
        high = low + second if self.format.endswith("wh") else second
        if len(rows := np.flatnonzero((high < low).any(1))):
            raise SlicingError(
                f"the box {coordinates[rows[0]].tolist()} ends before it starts, if it has format={self.format!r}. "
                f"Give the model's format, of {list(FORMATS)}."
            )
        return low, high

    def _formatted(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        first = (low + high) / 2 if self.format == "cxcywh" else low
        return np.hstack([first, high - low if self.format.endswith("wh") else high])

    def _column(self, found: Found, argument: str, position: int) -> np.ndarray | None:
        """The scores or the classes, if there are any. In a bare array, they have that position after the box."""
        name, columns, ours = getattr(self._options, argument), found.columns, self._options
        if name is None:
            return None
        if None in columns and name == argument:
            return next(iter(columns[None].T[2 * len(self.axes) + position :]), None)
        if name not in columns and name != argument:
            raise self._missing(found, argument, name)
        if name not in columns:
            for other in set(columns) - {ours.boxes, ours.scores, ours.labels, *ours.points}:
                if re.search(_ALIASES[argument], str(other), re.IGNORECASE):
                    self.warn(
                        argument,
                        f"the record has no entry {name!r}, so boxes are merged without {argument}, but it has "
                        f"{other!r}. Pass {argument}={other!r} to use that, or {argument}=None.",
                    )
            return None
        if columns[name].size != len(columns[name]):
            raise SlicingError(
                f"{title(name)} has rows of shape {columns[name].shape[1:]}. Give each object one value."
            )
        return columns[name].ravel()

    def _missing(self, found: Found, argument: str, name: Any) -> SlicingError:
        has = "is a bare array" if None in found.columns else f"has only {list(found.columns)}"
        return SlicingError(f"`{argument}` names the entry {name!r}, but the record {has}. Correct one or the other.")

    def _scores(self, found: Found) -> np.ndarray:
        if (scores := self._column(found, "scores", 0)) is None:
            return np.zeros(len(found.samples))
        self.refuse_nan(found, "a score", scores := scores.astype(float))
        return scores

    def _kinds(self, found: Found) -> np.ndarray:
        """A number for each pair of a sample and a class."""
        if (labels := self._column(found, "labels", 1)) is None:
            return found.samples
        if labels.dtype.kind in "fV" and len(odd := labels[labels.astype(float) % 1 != 0]):
            raise SlicingError(
                f"an object has the class {odd[0]}, which is no whole number. In an array, the box comes first, then "
                "the score, then the class. To merge across classes, pass labels=None."
            )
        distinct, numbers = np.unique(labels, return_inverse=True)
        return found.samples * len(distinct) + numbers

    def _shifted(self, found: Found, name: Any, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """A point may have one more column, such as its visibility."""
        if name not in found.columns:
            raise self._missing(found, "points", name)
        refuse_flips(found, f"the points in {name!r}")
        given, rank = found.columns[name], len(self.axes)
        width = given.shape[-1] if given.ndim > 1 else 1
        is_flat = given.ndim == 2 and width % rank == 0 and width % (rank + 1) != 0
        if given.dtype.kind in "OSU" or not (is_flat or width in (rank, rank + 1)):
            raise SlicingError(
                f"`points` names {name!r}, which has dtype {given.dtype} and rows of shape {given.shape[1:]}. Give it "
                f"numbers, in the shape (objects, points, {rank})."
            )
        width = rank if is_flat else width
        points = given[rows].astype(float).reshape(len(rows), given[0].size // width, width)
        points[..., :rank] += origins[:, None]
        return points.astype(self.widened(given.dtype, points)).reshape(len(rows), *given.shape[1:])
