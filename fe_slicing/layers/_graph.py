"""A model as a graph of layers, in a form that is the same for every framework."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._places import Place
from fe_slicing.layers._reach import Reach

Box = tuple[range, ...]  # The cells of an array on each of its axes.
Run = Callable[[Sequence[Tensor], Box], Tensor]
_numbers = itertools.count()


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def with_cells(box: Box, axis: int, cells: range) -> Box:
    return (*box[:axis], cells, *box[axis + 1 :])


def index_of(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """The box as an index into the whole array, or into the part `within`."""
    firsts = [0] * len(box) if within is None else [cells.start for cells in within]
    return tuple(slice(cells.start - first, cells.stop - first) for cells, first in zip(box, firsts, strict=True))


def cropped(x: Tensor, has: Box, box: Box) -> Tensor:
    return x if has == box else x[index_of(box, has)]


class Spec(NamedTuple):
    """A layer's name in errors, and the shape and dtype of its whole output."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class Operand(NamedTuple):
    """One input of a layer.

    Attributes:
        layer: The layer that makes it.
        links: For some of its axes, the axis of the output that each follows, and how. Other axes are read whole.
    """

    layer: "Layer"
    links: Mapping[int, tuple[int, Reach]]

    def box_for(self, box: Box) -> Box:
        """The cells of this input that a box of the output needs."""
        needed = list(map(range, self.layer.shape))
        for axis, (out, reach) in self.links.items():
            needed[axis] = reach.cells(box[out])
        return tuple(needed)


class Reduction(NamedTuple):
    """How a layer that reduces its one input can be gathered band by band.

    Attributes:
        axes: The axes that it reduces.
        kind: What to gather: "mean", "moments" (the mean and the variance), "max" or "min".
        finish: Makes the layer's output from what was gathered, which has the input's rank.
    """

    axes: tuple[int, ...]
    kind: str
    finish: Callable[..., np.ndarray]


@dataclass(eq=False, repr=False)
class Layer:
    """One step of a model. `_kinds.py` makes these.

    Attributes:
        run: Computes a box of the output from each operand's `box_for` it. Inputs and constants have None.
        free: The axes on which that box may be less than the whole.
        in_place: Like `run`, but it overwrites the first operand.
        is_fresh: Whether `run` gives new memory, which the next layer may overwrite.
        cost: About the multiplications for each output value. It is 0 if the layer is no slower than a copy.
        scratch: The memory that `run` takes meanwhile, as a multiple of its output's.
        space: The axes that this kind of layer shows to be spatial; `batch` and `channels`, likewise.
        joins: The axis along which it concatenates its operands, if that is what it does.
        value: A constant's tensor.
        is_array: False for a tuple of tensors, whose shape is then its size in bytes.
        number: Every layer's number is above those of its operands.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    operands: Sequence[Operand] = ()
    run: Run | None = None
    free: Collection[int] = ()
    in_place: Run | None = None
    is_fresh: bool = False
    cost: float = 0
    scratch: float = 0
    reduction: Reduction | None = None
    space: Collection[int] = ()
    batch: Collection[int] = ()
    channels: Collection[int] = ()
    joins: int | None = None
    value: Any = None
    is_array: bool = True
    number: int = field(default_factory=_numbers.__next__)

    def __post_init__(self) -> None:
        self.box, self._itemsize = whole_box(self.shape), max(1, dtypes.bits(self.dtype) // 8)
        self.nbytes = self.bytes_in(self.box)

    def bytes_in(self, box: Box) -> int:
        return math.prod(map(len, box)) * self._itemsize

    @property
    def spec(self) -> Spec:
        return Spec(self.name, self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"<Layer {self.name}: {self.dtype} {self.shape}>"


def needed_by(outputs: Iterable[Layer]) -> list[Layer]:
    """The outputs and every layer that they depend on, each after its operands."""
    found, waiting = set[Layer](), list(outputs)
    while waiting:
        if (layer := waiting.pop()) not in found:
            found.add(layer)
            waiting += (operand.layer for operand in layer.operands)
    return sorted(found, key=lambda layer: layer.number)


class WrongShape(Exception):
    """The model fails on inputs of these shapes, and may take others. The cause is the model's own error."""


class Reader(ABC):
    """Reads one model's layers, and has the few operations that `Backend` lacks.

    Attributes:
        place: Where the model takes its inputs.
        backend: That place's.
    """

    place: Place
    backend: Backend

    @abstractmethod
    def read(self, inputs: Sequence[Layer]) -> tuple[nest.Structure, list[Any]]:
        """The structure of the model's output and its leaves, with a layer for each tensor. May raise WrongShape."""

    @abstractmethod
    def can_call(self, inputs: Sequence[Layer]) -> bool:
        """Whether the model itself takes such inputs."""

    @abstractmethod
    def call(self, tensors: Sequence[Tensor]) -> Any:
        """The whole call."""

    @abstractmethod
    def usual_space(self, rank: int) -> range:
        """The spatial axes of an input, as far as can be told without reading the layers."""

    @abstractmethod
    def strides(self) -> list[int]:
        """The strides of the layers that shrink their input, in the order in which the model lists them."""

    @abstractmethod
    def pad(self, x: Tensor, widths: Sequence[tuple[int, int]], value: Any) -> Tensor:
        """`widths` has a pair for every axis."""

    @abstractmethod
    def extreme(self, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The "max" or "min", with the axes kept."""

    def total(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The sum, with the axes kept. One axis at a time is faster where channels are innermost, and rounds less."""
        for axis in sorted(axes):
            x = self.backend.sum(x, [axis], keepdims=True)
        return x

    def multiply_add(self, x: Tensor, gain: Tensor, shift: Tensor, in_place: bool = False) -> Tensor:
        return x * gain + shift

    def tensor(self, array: np.ndarray, dtype: str) -> Tensor:
        """A host array in the model's place. `dtype` may be one that NumPy lacks."""
        array = array.astype(host_dtype(dtype), copy=False)
        return self.backend.cast(self.backend.from_numpy(array, self.place.device), dtype)

    def assign(self, target: np.ndarray, x: Tensor) -> None:
        target[...] = self.array(x)

    def array(self, x: Tensor) -> np.ndarray:
        return self.backend.to_numpy(self.backend.cast(x, host_dtype(self.backend.dtype(x))))


def host_dtype(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else dtype


def host_bytes(layer: Layer) -> int:
    return layer.nbytes * (1 if host_dtype(layer.dtype) == layer.dtype else 2)
