"""Applying `finish` to a region, and checking that it is one that can be applied region by region."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import differing, disagree, snapshot
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Workspace, as_tensor, shape_of
from fe_slicing.backend._registry import backend_of, is_traced
from fe_slicing.errors import SlicingError, settled, warn
from fe_slicing.geometry._piece import Window
from fe_slicing.merge._base import MergeContext

_SAMPLED_VALUES = 1 << 16
_BOX = 8
_MOST_TRIES = 4


class Finisher:
    """One output's `finish`. `owner` is its slicer, which remembers the checks that have passed."""

    def __init__(
        self,
        finish: Callable[[Tensor], Tensor],
        owner: object,
        workspace: Workspace,
        axes: Sequence[int],
        context: MergeContext,
    ) -> None:
        self._finish, self._owner, self._workspace, self._axes, self._context = finish, owner, workspace, axes, context
        self._topic = ("cell by cell", context.key, *context.path)
        self._laid_out: Any = workspace.backend.channels_innermost(axes) if workspace.in_place else None
        self._is_checked, self._tries = self._topic in settled(owner), 0
        self._blank: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, slab: Tensor, is_whole: bool) -> Tensor:
        before, workspace = shape_of(slab), self._workspace
        is_due = not (self._is_checked or is_whole or is_traced(slab) or 0 in before)
        parts, self._dtype = self._parts(slab) if is_due else {}, workspace.backend.dtype(slab)
        if workspace.in_place:
            slab = self._laid_out(slab)
            # The ring is about to be reused, and a tracer or a tape may keep what `finish` is given.
            if not workspace.origin.mutable or self._context.gradients:
                slab = workspace.backend.copy(slab)
        result = as_tensor(workspace.origin.user_code(self._finish)(workspace.give(slab)))
        after = shape_of(result)
        if len(after) != len(before) or any(after[axis] != before[axis] for axis in self._axes):
            raise SlicingError(
                f"finish must keep the rank and the cut axes {list(self._axes)}, but turned shape {before} "
                f"into {after}. For a reduction over channels, pass keepdims=True."
            )
        if is_traced(result):
            return result
        if parts:
            result = backend_of(result).copy(result)  # `finish` may reuse its buffer.
            self._check_parts([(cells, snapshot(result[index])) for index, cells in parts.values()])
        if self._context._averaged_by is not None and math.prod(after) < math.prod(before):
            self._refuse_labels(result, math.prod(before) // max(1, math.prod(after)))
        return result

    def _index(self, parts: Sequence[slice], rank: int) -> Window:
        chosen = dict(zip(self._axes, parts, strict=True))
        return tuple(chosen.get(axis, slice(None)) for axis in range(rank))

    def _sample(self, x: Tensor) -> tuple[np.ndarray, int]:
        """Every `step`th cell, with the cut axes first and all the others as one."""
        shape = shape_of(x)
        cut_down = max(1, sum(shape[axis] > 1 for axis in self._axes))
        step = math.ceil((math.prod(shape) / _SAMPLED_VALUES) ** (1 / cut_down))
        cells = snapshot(x[self._index([slice(None, None, step)] * len(self._axes), len(shape))])
        cells = np.moveaxis(cells, self._axes, range(len(self._axes)))
        return cells.reshape(*cells.shape[: len(self._axes)], -1), step

    def _parts(self, slab: Tensor) -> dict[str, tuple[Window, np.ndarray]]:
        """The cells of the lowest, highest and middle value, one of which any statistic moves; then a small box."""
        shape, (cells, step) = shape_of(slab), self._sample(slab)
        values = np.nan_to_num(np.real(cells).astype("float64"))
        values = values - values[(0,) * len(self._axes)]
        positions, chosen = {"low": values.argmin(), "high": values.argmax()}, {}
        if len(firsts := np.unique(values, return_index=True)[1]) > 2:
            positions["middle"] = firsts[len(firsts) // 2]
        for name, position in positions.items():
            corner = np.unravel_index(position, values.shape)[:-1]
            chosen[name] = [slice(int(n) * step, int(n) * step + 1) for n in corner]
        if values.any():
            starts = (max(0, part.start - _BOX // 2) for part in chosen["high"])
            chosen["box"] = [slice(start, start + _BOX) for start in starts]
        indices = {name: self._index(parts, len(shape)) for name, parts in chosen.items()}
        return {name: (index, snapshot(slab[index])) for name, index in indices.items()}

    def _check_parts(self, parts: list[tuple[np.ndarray, np.ndarray]]) -> None:
        """`parts` holds cells, and what they became within their region."""
        if len(parts) < 3:  # The region is blank, or one cell. It is tried together with the next one that differs.
            self._blank = self._blank or parts[0]
            if not disagree(self._blank[0], parts[0][0]):
                return
            cells, became = (np.concatenate(pair, self._axes[0]) for pair in zip(self._blank, parts[0], strict=True))
            parts = [(cells, became)]
        self._tries += 1
        # Scaling by the minimum and maximum leaves a region of two values as it is, so another is tried after that.
        self._is_checked = len(parts) != 3 or self._tries == _MOST_TRIES
        try:
            is_bent = self._is_bent(parts)
        except Exception:  # It needs more cells than these, which shows nothing.
            self._is_checked = True
            return
        if is_bent:
            raise SlicingError(
                "finish gives a cell another value when it sees less of the region around it, but it is applied "
                "region by region, and so must work cell by cell. Apply a step that needs other cells, such as "
                "dividing by the maximum or a filter, to the merged result."
            )
        if self._is_checked:
            settled(self._owner).add(self._topic)

    def _is_bent(self, parts: list[tuple[np.ndarray, np.ndarray]]) -> bool:
        workspace = self._workspace

        def alone() -> np.ndarray:
            with np.errstate(all="ignore"), workspace.origin.no_gradients():
                given = (workspace.origin.from_numpy(cells.copy(), workspace.origin_device) for cells, _ in parts)
                results = [snapshot(self._finish(workspace.origin.cast(cells, self._dtype))) for cells in given]
            return np.concatenate(
                [r.reshape(became.shape).ravel() for r, (_, became) in zip(results, parts, strict=True)]
            )

        within, first = np.concatenate([became.ravel() for _, became in parts]), alone()
        differs, singles = differing(within, first), sum(became.size for _, became in parts[:-1] or parts)
        # In a box, rounding may move one value across a threshold.
        if not differs[:singles].any() and differs.sum() <= 1:
            return False
        return not any(disagree(first, alone()) for _ in range(8))  # Else it is random.

    def _refuse_labels(self, result: Tensor, channels: int) -> None:
        """It has reduced the channels, and an outer level is to average what is left."""
        outer, dtype = self._context._averaged_by, backend_of(result).dtype(result)
        topic = ("averaged", outer, self._context.key, *self._context.path)
        if topic in settled(self._owner) or dtypes.kind(dtype) not in "iuf":
            return
        values = self._sample(result)[0]
        if not (values == np.round(values)).all():
            settled(self._owner).add(topic)
        elif values.min() != values.max():
            inner = type(self._owner).__name__
            message = (
                f"finish turns the scores into whole numbers, and the outer {outer} then averages those, which makes "
                f"nonsense of labels. Put the slicer with finish outermost, as in NestedSlicer({inner}(..., "
                f"finish=...), {outer}(...)), or give finish to the outer level."
            )
            if dtypes.is_exact(dtype) and values.min() >= 0 and values.max() < channels:
                raise SlicingError(message)
            warn(self._owner, topic, f"{inner}, key {self._context.key!r}: {message}")
