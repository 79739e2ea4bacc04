"""The model's output arrays: applying `finish` to them, and placing their axes in the input."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Workspace, dtype_of, shape_of
from fe_slicing.backend._registry import backend_of
from fe_slicing.config._arguments import KeyPath
from fe_slicing.errors import blaming
from fe_slicing.layers._graph import Box, Layer, Reader, whole_box
from fe_slicing.layers._odd_sizes import Steps
from fe_slicing.merge._base import MergeContext
from fe_slicing.merge.canvas._finishing import Finisher
from fe_slicing.slicer._options import as_written
from fe_slicing.wrappers._base import ResultAxis


class Output:
    """One array of the result.

    Args:
        path: Its key, and any further steps into a nest.
        layer: Makes its values.
        steps: How its axes follow those of the main input.
        axes: Those along which it may come in parts.
        finish: The user's function, and `owner`, who remembers that it has been checked.

    Attributes:
        shape: After `finish`; and `dtype`, likewise.
    """

    def __init__(
        self,
        path: KeyPath,
        layer: Layer,
        steps: Steps,
        axes: Sequence[int],
        finish: Callable[[Tensor], Tensor] | None,
        owner: object,
        reader: Reader,
    ) -> None:
        self.name, self.layer, self.axes = as_written(path), layer, sorted(axes)
        self.shape, self.dtype, self._steps = layer.shape, layer.dtype, steps
        self._finisher: Finisher | None = None
        if finish is not None:
            shape = [min(2, length) if axis in axes else length for axis, length in enumerate(layer.shape)]
            blank = reader.backend.full(tuple(shape), 0, layer.dtype, reader.place.device)
            workspace, lengths = Workspace(blank, False), {axis: layer.shape[axis] for axis in self.axes}
            context = MergeContext(key=path[0], count=1, gradients=False, path=path[1:])
            self._workspace, self._finisher = workspace, Finisher(finish, owner, workspace, lengths, context)
            sample = self._finished(whole_box(shape), blank)
            self.shape = tuple(lengths.get(axis) or int(own) for axis, own in enumerate(shape_of(sample)))
            self.dtype = dtype_of(sample)

    def _finished(self, box: Box, values: Tensor) -> Tensor:
        def place_of(position: Sequence[int]) -> str:
            return (
                f"at cell {[box[axis][at] for axis, at in zip(self.axes, position, strict=True)]} of axes {self.axes}"
            )

        with blaming(f"layerwise, output {self.name!r}"):
            if self._finisher is None:
                return values
            # `finish` may overwrite what it is given, and other layers may still need these rows.
            return self._finisher(self._workspace.take(backend_of(values).copy(values)), place_of)

    def finished(self, box: Box, values: Tensor) -> tuple[Box, Tensor]:
        """A box of the layer as a box of the result, with its values."""
        return self.box_in(self.shape, box), self._finished(box, values)

    def flush(self) -> None:
        """Complete the checks of `finish`, which on a device lag behind. Call it before any value is handed out."""
        if self._finisher is not None:
            with blaming(f"layerwise, output {self.name!r}"):
                self._finisher.flush()

    def box_in(self, shape: Sequence[int], box: Box) -> Box:
        """The same cells in an array that may have other channels: the layer's, or the result."""
        return tuple(box[axis] if axis in self.axes else range(length) for axis, length in enumerate(shape))

    def placed(self, source: Sequence[int], lopsided: Collection[int]) -> list[ResultAxis]:
        """Where each axis lies in an input of the shape `source`, for its metadata.

        An axis that has gained or lost cells has a known place only if it lost as many at both ends. On the input's
        axes in `lopsided`, it may not have.
        """
        steps = self._steps
        axes: list[Any] = [ResultAxis(length) for length in self.shape]
        if len(self.shape) == len(source):
            taken = {at for at, _ in steps.values()}
            for axis in set(range(len(source))) - taken - steps.keys():
                is_same = self.shape[axis] == source[axis]
                axes[axis] = ResultAxis(self.shape[axis], axis, *((0.0, 1.0, True) if is_same else ()))
        for axis, (at, step) in steps.items():
            length, old = self.shape[axis], source[at]
            is_shorter, is_longer = length < math.floor(old / step), length > math.ceil(old / step) + 1
            if length == old:
                axes[axis] = ResultAxis(length, at, 0.0, 1.0, True)
            elif is_longer or (at in lopsided and abs(length - old / step) >= 1):
                axes[axis] = ResultAxis(length, at)
            else:
                lost = old - length * step if is_shorter else 0
                axes[axis] = ResultAxis(length, at, float((lost + step - 1) / 2), float(step))
        return axes
