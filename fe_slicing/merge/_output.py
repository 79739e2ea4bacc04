"""An output that is written in order along one axis."""

from typing import Any

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._places import Place, Workspace, along


class Output:
    """Allocated once and written in place where that is possible; otherwise joined once, at the end."""

    def __init__(self, workspace: Workspace, shape: Shape, axis: int, home: Place | None, blank: Any = None) -> None:
        """`blank` is what its cells hold before they are written, if it is written in place."""
        self._workspace, self._axis, self._before = workspace, axis, along(axis, None)[:-1]
        self._parts: list[Tensor] = []
        self._array: Tensor = None
        self._downloader = None
        if workspace.in_place and dtypes.kind(workspace.dtype) != "O":
            self._array = workspace.backend.buffer(shape, blank, workspace.dtype, workspace.resting_device(home))
            self._downloader = workspace.downloader(self._array)
        self._target = self._array if self._downloader is None else self._downloader

    def write(self, rows: int | slice, x: Tensor) -> None:
        """For one row by its number, `x` lacks the axis."""
        if self._array is not None:
            self._target[(*self._before, rows) if self._before else rows] = x
        else:
            self._parts.append(self._workspace.backend.copy(x if isinstance(rows, slice) else x[(*self._before, None)]))

    @property
    def cells(self) -> Tensor:
        """The array itself, if any part of it may be written at any time."""
        return self._array if self._downloader is None else None

    def result(self) -> Tensor:
        if self._downloader is not None:
            self._downloader.flush()
        if self._array is not None:
            return self._workspace.give(self._array)
        return self._workspace.give(self._workspace.backend.concat(self._parts, self._axis))
