"""Putting separated sources, such as voices, into the same order in every window."""

import math
from fractions import Fraction

import numpy as np

from fe_slicing.backend._agreement import snapshot
from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._places import as_tensor, shape_of
from fe_slicing.backend._registry import backend_of, refuse_under_tracing
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._grid import grid_of
from fe_slicing.merge._base import BlockNeeds, MergeContext, Merger

MOST_SOURCES = 16


class Orders:
    """The orders chosen so far for one output. The blocks of `store` and of a stream share these.

    Attributes:
        by_piece: The order of each piece, by its index in the whole plan.
        last: The input cell at which the latest piece starts, and its result in the chosen order.
    """

    def __init__(self) -> None:
        self.by_piece: dict[int, np.ndarray] = {}
        self.last: tuple[int, np.ndarray] | None = None


class SourceMerger(Merger):
    """Reorders one axis of each result to agree with the result before it, and passes it on to the slicer's merger."""

    def __init__(self, context: MergeContext, axis: int) -> None:
        if (blending := context._blending) is None or (grid := grid_of(context.plan)) is None:
            raise SlicingError(
                "SourceUnslicer compares each window with the one before, so it needs the built-in windows of a "
                "SlidingSlicer or a HaloSlicer beside it. Put both into one list."
            )
        cut = [at for at, own in grid.axes.items() if own.count > 1] or list(grid.axes)[-1:]
        if len(cut) > 1:
            raise SlicingError(
                f"SourceUnslicer follows the sources along one axis, but the axes {cut} are cut. Give all but one a "
                "window of -1; or cut the others in an outer sliced(...), with this function as its model."
            )
        self._context, self._axis, self._locate = context, axis, blending.locate
        self._cut, self._windows = cut[0], grid.axes[cut[0]]
        self._inner = blending.merger(context)
        self.borrows, self.fills_block = self._inner.borrows, self._inner.fills_block
        shared = {} if context._orders is None else context._orders
        self._orders: Orders = shared.setdefault((context.key, *context.path), Orders())

    def _fe_needs(self, width: int) -> BlockNeeds:
        return self._inner._fe_needs(width)

    def add(self, index: int, value: Tensor) -> None:
        refuse_under_tracing("SourceUnslicer", value := as_tensor(value))
        shape, known = shape_of(value), self._orders.by_piece
        time, scale = self._locate(self._context, self._cut, shape)
        axis = self._checked_axis(shape, time)
        is_full = self._windows.size(index) == self._windows.size(0)
        if self._windows.count > 1 and is_full and shape[time] <= self._windows.step * scale:
            raise SlicingError(
                f"SourceUnslicer compares the results of neighbouring windows, but on axis {self._cut} those do not "
                "overlap. Give the slicer an overlap, such as 0.25."
            )
        offset = self._context._offset
        if (number := index + offset // self._windows.step) not in known:
            known[number] = self._order(snapshot(value), offset + self._windows.start(index), axis, time, scale)
        if offset:  # A stream never goes back to the pieces before its offset.
            for old in [own for own in known if own < number - index]:
                del known[old]
        self._inner.add(index, _reordered(value, known[number], axis, time))

    def _checked_axis(self, shape: Shape, time: int) -> int:
        if not -len(shape) <= self._axis < len(shape) or (axis := self._axis % len(shape)) == time:
            raise SlicingError(
                f"SourceUnslicer has axis={self._axis}, but a result has shape {shape} and is cut on axis {time}. Name "
                "the axis that holds the sources. If they are separate outputs, stack them into one array."
            )
        if shape[axis] == 1 and any(length > 1 for at, length in enumerate(shape) if at != time):
            raise SlicingError(
                f"SourceUnslicer has axis={self._axis}, but a result of shape {shape} has only one source there. Name "
                "the axis that holds the sources; after a batch axis, that is axis=1."
            )
        if shape[axis] > MOST_SOURCES:
            raise SlicingError(
                f"a result of shape {shape} has {shape[axis]} sources on axis {axis}, and SourceUnslicer's limit is "
                f"{MOST_SOURCES}. Name the axis that holds the sources."
            )
        return axis

    def _order(self, values: np.ndarray, start: int, axis: int, time: int, scale: Fraction) -> np.ndarray:
        """The order of the sources, with a row for each sample. The uncut axes before `axis` hold the samples."""
        values = np.moveaxis(values, time, -1)
        at = axis - (time < axis)
        samples, count = math.prod(values.shape[:at]), values.shape[at]
        values = np.nan_to_num(values.reshape(samples, count, -1, values.shape[-1]), posinf=0, neginf=0)
        orders = np.tile(np.arange(count), (samples, 1))
        if (last := self._orders.last) is not None:
            before = last[1][..., int((start - last[0]) * scale) :][..., : values.shape[-1]]
            shared = values[..., : before.shape[-1]].astype(np.result_type(values, float))
            # The order with the largest sum of these products has the least squared difference.
            orders = np.array(list(map(best_order, np.einsum("nact,nbct->nab", before.conj(), shared).real)))
        self._orders.last = start, np.take_along_axis(values, orders[:, :, None, None], 1)
        return orders

    def all_skipped(self, index: int, sample: Tensor) -> None:
        self._inner.all_skipped(index, sample)

    def result(self) -> Tensor:
        result = self._inner.result()
        self.out_axes = self._inner.out_axes
        return result


def _reordered(value: Tensor, orders: np.ndarray, axis: int, time: int) -> Tensor:
    """The value with its sources in these orders. The framework's own operations let gradients pass through."""
    backend, shape = backend_of(value), shape_of(value)
    if (orders == orders[0]).all():
        return backend.take(value, orders[0], axis)
    # Number the rows of the axes up to `axis` as if they were one. A time axis among those repeats each order.
    lengths = [1 if at == time else length for at, length in enumerate(shape[: axis + 1])]
    rows = np.arange(math.prod(shape[: axis + 1])).reshape(shape[: axis + 1])[..., :1] + orders.reshape(lengths)
    return backend.reshape(
        backend.take(backend.reshape(value, (rows.size, *shape[axis + 1 :])), rows.ravel(), 0), shape
    )


def best_order(gains: np.ndarray) -> list[int]:
    """For each row, the column that it gets when the sum of the gains is largest. A tie keeps the order as it is."""
    count = len(gains)
    choices = np.where(gains.max(1) > gains.diagonal(), gains.argmax(1), np.arange(count)).tolist()
    if len(set(choices)) == count:
        return choices
    # For each set of columns, as bits: the best sum for giving them to the first rows, and the order that has it.
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for row in gains.tolist():
        following: dict[int, tuple[float, list[int]]] = {}
        for taken, (total, order) in best.items():
            for column in (own for own in range(count) if not taken >> own & 1):
                if (bits := taken | 1 << column) not in following or total + row[column] > following[bits][0]:
                    following[bits] = total + row[column], [*order, column]
        best = following
    return best[(1 << count) - 1][1]
