"""Marking the cells with no data in a result, with a value that no real cell has."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import Place, shape_of
from fe_slicing.backend._registry import backend_of
from fe_slicing.config._arguments import KeyPath
from fe_slicing.engine._job import Job
from fe_slicing.engine._nodata import FILLED, MASKED, Holes
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Window
from fe_slicing.geometry._plan import Shape, input_shape
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.sources._missing import holes_in
from fe_slicing.wrappers._base import ResultAxis

_FAR_FROM_SCORES = 999


class Marker(NamedTuple):
    """How one output array shows its holes.

    Attributes:
        value: What those cells get; or None if the dtype has no value to spare.
        is_declared: Whether the result says that this value means no data.
        is_ours: Whether we chose it, and so must refuse a real cell that has it too.
    """

    value: Any
    is_declared: bool
    is_ours: bool

    @property
    def declared(self) -> Any:
        return self.value if self.is_declared else None


def spare_value(dtype: str, own: Any, is_alike: bool) -> Any:
    """A nodata value for a result. `own` is the input's, and `is_alike` says that the result is of the input's kind."""
    kind = dtypes.kind(dtype)
    if kind not in "iufc":
        return None
    if own is not None and (is_alike or not (abs(own) < _FAR_FROM_SCORES if kind in "fc" else 0 <= own < 255)):
        try:
            return dtypes.representable(own, dtype, "nodata")
        except SlicingError:
            pass
    # Files keep a nodata value as a float64, which cannot hold the extremes of 64 bits.
    return math.nan if kind in "fc" else dtypes.extremes(dtype.replace("64", "32"))[kind == "u"]


def marker_for(job: Job, owner: KeyedSlicer, path: KeyPath, dtype: str, shape: Shape) -> Marker:
    nodata: Any = job.nodata
    fill = next((own for level in owner.leading if (own := level.declared.given_fill(path)) is not None), None)
    if owner.declared.follows_scale:  # Instance ids, where 0 is no object.
        return Marker(0, False, False)
    if fill is not None or nodata.kind == FILLED:
        value = dtypes.representable(fill or 0, dtype, "fill")
        return Marker(value, nodata.kind != FILLED and dtype != "bool", False)
    is_alike = (dtype, shape) == (nodata.dtype, input_shape(job.plans[0])) and not owner.finishes(path)
    return Marker(value := spare_value(dtype, nodata.value, is_alike), value is not None, True)


def holes_at(job: Job, pieces: Iterable[Holes], axes: Sequence[ResultAxis], region: Window) -> np.ndarray:
    """For a region of a result: where the nearest input cell has no data, or no piece ran. It broadcasts."""
    whole, cut = input_shape(job.plans[0]), job.plans[0].piece(0).axes
    nearest = {}
    for at, axis in enumerate(axes):
        if axis.source is not None and (axis.centres is not None or axis.source in cut):
            spread = (np.arange(axis.length) + 0.5) * whole[axis.source] / max(1, axis.length) - 0.5
            centres = (spread if axis.centres is None else axis.centres)[region[at]]
            nearest[at] = np.floor(centres + 0.5).astype(np.intp).clip(0, whole[axis.source] - 1)
    sources: list[Any] = [axes[at].source for at in nearest]
    others = tuple(at for at in range(len(whole)) if at not in sources)
    canvas: Any = np.ones(list(map(len, nearest.values())), bool)
    for piece in pieces:
        parts = [piece.window[source] for source in sources]
        spans = [
            slice(*own.searchsorted([part.start, part.stop])) for own, part in zip(nearest.values(), parts, strict=True)
        ]
        if piece.bits is None:
            canvas[(*spans, ...)] = False
            continue
        holes = np.transpose(piece.unpacked().any(others), np.argsort(np.argsort(sources)))
        for number, (own, part, span) in enumerate(zip(nearest.values(), parts, spans, strict=True)):
            holes = holes.take(own[span] - part.start, number)
        canvas[(*spans, ...)] &= holes
    return canvas.reshape([len(nearest[at]) if at in nearest else 1 for at in range(len(axes))])


def marked(values: Tensor, holes: np.ndarray, marker: Marker) -> Tensor:
    """`values`, which may be overwritten, with the marker's value at the holes."""
    backend = backend_of(values)
    dtype = backend.dtype(values)
    if marker.is_ours and has_clash(values, holes, marker):
        raise SlicingError(
            f"the result has real cells with the value {marker.value}, which is also its nodata value. Give the "
            "slicer, or `resampled`, a `fill` that no real cell has; or return a wider dtype."
        )
    if not holes.any():
        return values
    if marker.value is None:
        raise SlicingError(
            f"the input has cells with no data, and a result of dtype {dtype} has no value to spare for them. Return "
            "uint8, or say what they should be with `fill`."
        )
    if isinstance(values, np.ndarray) and values.flags.writeable:
        np.copyto(values, marker.value, "unsafe", holes)
        return values
    blank = backend.full((), marker.value, dtype, backend.device(values))
    return backend.where(Place.of(values).put(holes), blank, values)


def has_clash(values: Tensor, holes: np.ndarray, marker: Marker) -> bool:
    """Whether a real cell has the marker's value. A NaN from the model is no data, whatever we call it."""
    if marker.value is None or marker.value != marker.value:
        return False
    return bool((to_number(holes_in(values, [marker.value])) & ~holes).any())


def in_memory(job: Job, values: Tensor, holes: np.ndarray, marker: Marker) -> tuple[Any, Any]:
    """A whole result in the kind that the job gives, and the nodata value that it is to declare."""
    if job.nodata.kind == MASKED and isinstance(values, np.ndarray):  # type: ignore[union-attr]
        values = marked(values, holes, marker._replace(value=marker.value or 0, is_ours=False))
        return np.ma.MaskedArray(
            values, np.broadcast_to(holes, shape_of(values)).copy(), fill_value=marker.declared
        ), None
    if not holes.any() and has_clash(values, holes, marker):
        return values, None
    return marked(values, holes, marker), marker.declared
