"""Cutting the pieces of one call in one go."""

from functools import partial

from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._registry import backend_of
from fe_slicing.geometry._corners import IRREGULAR, Corners
from fe_slicing.geometry._grid import Axis
from fe_slicing.kernels import _compiled as compiled
from fe_slicing.slicer._plans import GridPlan


def _start_inside(axis: Axis, position: int) -> int:
    start = axis.start(position)
    return start if 0 <= start <= axis.length - axis.size(position) else IRREGULAR


class GroupCutter:
    """For an array in memory, whose backend writes in place."""

    def __init__(self, plan: GridPlan, array: Tensor) -> None:
        self._plan, self._array, self._backend = plan, array, backend_of(array)
        self._shape = self._backend.shape(array)
        starts = {at: partial(_start_inside, axis) for at, axis in plan.axes.items()}
        self._corners = Corners(len(self._shape), plan.counts, starts)
        self._unsqueeze = (slice(None), *(None if at in plan.dropped else slice(None) for at in range(array.ndim)))
        self._alike, self._piece_shape = range(0), self._shape

    def __call__(self, indices: range, user: Backend | None) -> Tensor:
        """Copies of equal-shaped pieces on a new first axis, for a model of the backend `user`."""
        plan, array, backend = self._plan, self._array, self._backend
        if indices.start not in self._alike:
            self._alike = range(indices.start, plan.alike_until(indices.start))
            self._piece_shape = plan.piece_shape(self._shape, indices.start)
        group = backend.buffer((len(indices), *self._piece_shape), None, backend.dtype(array), backend.device(array))
        memory, pieces = backend.host_view(array), backend.host_view(group)
        if memory is None or pieces is None or not compiled.can_copy(pieces, memory):
            self._assign(group, indices, indices.start)
            return group
        pieces, team = pieces[self._unsqueeze], (user or backend)._team()
        for own, stretch in self._corners.split(indices):
            if stretch is None:
                self._assign(group, own, indices.start)
            else:
                rows = slice(own.start - indices.start, own.stop - indices.start)
                compiled.gather(pieces[rows], memory, stretch.page.corners[stretch.rows], team)
        return group

    def _assign(self, group: Tensor, indices: range, first: int) -> None:
        for own, windows in self._plan.cut_runs(self._array, indices):
            group[own.start - first : own.stop - first] = windows
