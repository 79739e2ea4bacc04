"""The unslicers of objects: boxes, points and instance ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from fe_slicing.config._arguments import Key, choice, integer, key, keys, listed
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError, require
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._resized import resized
from fe_slicing.merge.objects._boxes import FORMATS, BoxMerger, BoxOptions
from fe_slicing.merge.objects._instances import InstanceMerger
from fe_slicing.merge.objects._points import PointMerger
from fe_slicing.merge.objects._runs import differing_objects
from fe_slicing.slicer._base import Keys, Slicer
from fe_slicing.slicer._declaration import Declaration


class BoxUnslicer(Slicer):
    """Merges the boxes that a detector finds in overlapping pieces, so that each object comes once.

    Two boxes of one class are one object if they agree inside the region that both their pieces see. Where there is a
    mask, a rotated box or corners, that shape is compared. An object that some piece saw whole keeps its best-scoring
    row; otherwise its fragments are united.

    The model returns a record, or a list with one for each sample. A record is an array with a row for each object
    (its box, then any score and class), or a dict of such arrays. The result has the same form, in the whole input's
    coordinates, by falling score.

    Args:
        unslice: The keys to merge. None, for `sliced` only, means the model's whole output.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        format: "xyxy", "xywh" or "cxcywh", with x on the last cut axis. "xywhr" is a rotated box's centre, its size,
            and its angle in radians, clockwise; it needs Shapely. "ijij" is the starts and then the stops on any number
            of cut axes. Coordinates count cells of the piece.
        boxes: The entry of a dict that has the boxes.
        scores: The entry that has the scores, if any. By default a usual name such as "confidence" does too. None
            ignores scores.
        labels: The entry that has the classes, if any. By default a usual name such as "classes" does too, and so does
            any entry that is text. None merges across classes.
        masks: The entry that has a piece-sized mask for each box, if any. The result has an object array there, with a
            NumPy crop for each box that spans floor(start):ceil(stop). None means that there are no such masks.
        points: Further entries that are to be shifted with their box, such as its four corners. Entries named
            "keypoints", "landmarks" or "corners" are shifted unasked.
        threshold: The intersection over union from which two boxes agree. None only shifts the boxes.
        check: Drop rows of padding, and refuse records that show a common mistake, such as normalised coordinates.
            False takes every row as it is.

    Example:
        >>> def bursts(signal): return np.flatnonzero(np.diff(signal, prepend=0, append=0)).reshape(-1, 2)
        >>> find = fs.sliced(bursts, [fs.SlidingSlicer((4,), overlap=0.5), fs.BoxUnslicer(format="ijij")])
        >>> find(np.array([0, 1, 1, 1, 1, 1, 0, 0, 1, 0])).tolist()
        [[1, 6], [8, 9]]
    """

    takes_records = True

    def __init__(
        self,
        unslice: Keys = None,
        mode: Filter = None,
        ds_id: Filter = None,
        *,
        format: str = "xyxy",
        boxes: Key = "boxes",
        scores: Key | None = "scores",
        labels: Key | None = "labels",
        masks: Key | None = "masks",
        points: Key | Iterable[Key] = (),
        threshold: float | None = 0.5,
        check: bool = True,
    ) -> None:
        super().__init__(None, unslice, mode, ds_id)
        self._fe_options = options = BoxOptions(
            choice(format, "format", FORMATS),
            key(boxes, "boxes"),
            None if scores is None else key(scores, "scores"),
            None if labels is None else key(labels, "labels"),
            None if masks is None else key(masks, "masks"),
            tuple(keys(points, "points")),
            None if threshold is None else _share(threshold),
            _flag(check),
        )
        named = (options.boxes, options.scores, options.labels, options.masks, *options.points)
        names = [name for name in named if name is not None]
        if len(set(names)) < len(names):
            raise SlicingError(f"boxes, scores, labels, masks and points name the entries {names}. Name each once.")

    def _merger(self, context: MergeContext) -> Merger:
        return BoxMerger(context, self._fe_options, partial(require, "shapely", "polygons"))


class PointUnslicer(Slicer):
    """Keeps each point from the one piece whose core holds it, in the whole input's coordinates.

    The model returns records, as for BoxUnslicer: each row begins with a point. Near a core's border, the points of
    neighbouring pieces are matched, so an error of under a cell neither doubles nor loses one.

    Args:
        unslice: The keys to merge. None, for `sliced` only, means the model's whole output.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        format: "xy", with x on the last cut axis; or "ij", which follows any number of cut axes in order, as
            `np.argwhere` does. It has no default, since both are common and the points do not show which they are.
        points: The entry of a dict that has the points.
        check: As for BoxUnslicer.

    Example:
        >>> find = fs.sliced(np.argwhere, [fs.SlidingSlicer((2, 2), overlap=0.5), fs.PointUnslicer(format="ij")])
        >>> find(np.eye(3)).tolist()
        [[0, 0], [1, 1], [2, 2]]
    """

    takes_records = True

    def __init__(
        self,
        unslice: Keys = None,
        mode: Filter = None,
        ds_id: Filter = None,
        *,
        format: str,
        points: Key = "points",
        check: bool = True,
    ) -> None:
        super().__init__(None, unslice, mode, ds_id)
        self._fe_options = choice(format, "format", ("xy", "ij")), key(points, "points"), _flag(check)

    def _merger(self, context: MergeContext) -> Merger:
        return PointMerger(context, *self._fe_options)


class InstanceUnslicer(Slicer):
    """Joins the instance ids of overlapping pieces, so that each object has one id in the whole array.

    The model returns an id for each cell, with 0 for the background, and may leave out an axis of channels. The
    `scale` and `valid` of the slicer beside it apply. A cell is taken from the piece whose core holds it. The result
    has the ids 1 to n, in row-major order of their first cells, in the model's integer dtype or int32, whichever is
    wider.

    Args:
        unslice: The keys to merge. None, for `sliced` only, means every output that nobody names.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        threshold: Two ids are one object if, in the region that both pieces see, they share this much of the smaller.
            Ids that touch in a piece's core stay apart even so. With 0, any shared cell joins them, which gives
            exact connected components. Beside an AxisSlicer, it is the IoU from which the ids of neighbouring planes
            are one object.
        batch_axes: The result's axes of independent samples, each numbered from 1; or `()`. It must be given if an
            axis that is not cut is longer than 1, or if one is cut into single planes.
        check: Refuse a model that seems to return a mask in place of ids, and one that finds other objects when
            `store` runs a piece again. False takes the ids as they are.

    Example:
        >>> def runs(x): return np.cumsum(np.diff(x, prepend=0) > 0) * x
        >>> fs.sliced(runs, [fs.HaloSlicer((3,), halo=1), fs.InstanceUnslicer()])(np.array([1, 0, 1, 1, 1, 0, 1, 0]))
        array([1, 0, 2, 2, 2, 0, 3, 0])
    """

    def __init__(
        self,
        unslice: Keys = None,
        mode: Filter = None,
        ds_id: Filter = None,
        *,
        threshold: float = 0.5,
        batch_axes: int | Sequence[int] | None = None,
        check: bool = True,
    ) -> None:
        super().__init__(None, unslice, mode, ds_id)
        axes = tuple(integer(axis, "Each entry of batch_axes") for axis in listed(batch_axes))
        self._fe_options = _share(threshold), None if batch_axes is None else axes, _flag(check)
        self._fe_declared = _Instances(follows_scale=True, batch_axes=axes)

    def _merger(self, context: MergeContext) -> Merger:
        other = resized(context)
        cropped = [at for at, own in other.resizing.items() if any(own.cropped)] if other else []
        return InstanceMerger(context, *self._fe_options, other, cropped)


@dataclass(frozen=True, kw_only=True)
class _Instances(Declaration):
    batch_axes: tuple[int, ...]

    def count_differences(self, whole: np.ndarray, in_pieces: np.ndarray) -> int:
        axes = self.batch_axes
        one, other = (np.moveaxis(ids, axes, range(len(axes))) for ids in (whole, in_pieces))
        return sum(differing_objects(one[sample], other[sample]) for sample in np.ndindex(one.shape[: len(axes)]))


def _flag(check: Any) -> bool:
    if not isinstance(check, bool | np.bool_):
        raise TypeError(f"check must be True or False, but got {check!r}.")
    return bool(check)


def _share(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"threshold must be a number from 0 to 1, but got {value!r}.")
    if value < 0 or not value <= 1:
        raise SlicingError(f"threshold must be from 0 to 1, but got {value!r}.")
    return float(value)
