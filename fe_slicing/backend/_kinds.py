"""Leaves that are not dense arrays: sparse tensors, ragged tensors and datasets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._base import Backend, Tensor

Reader = Callable[[int | slice], Any]
_RAGGED_ROW = "_fe_ragged_row"


class Kind(ABC):
    """One framework's sparse or ragged type. Only axis 0 is ever cut or joined, and nothing is made dense."""

    name: str
    framework: str

    def shape(self, x: Any) -> tuple[Any, ...]:
        """The shape, with None for a ragged axis."""
        return tuple(x.shape)

    @abstractmethod
    def reader(self, x: Any) -> Reader:
        """A function from a row's index, or a range of rows, to those rows."""

    @abstractmethod
    def join(self, xs: Sequence[Any], stack: bool) -> Any: ...

    def put(self, x: Any, device: Any, floats: str | None, private: bool) -> Any:
        """As `Place.put`, within the leaf's own framework."""
        return x

    def detach(self, x: Any) -> Any:
        return x

    def as_tensor(self, x: Any) -> Any:
        """`x` as a tensor. This converts TensorFlow's `SparseTensorValue` and `RaggedTensorValue`."""
        return x


class Sparse(Kind):
    """A sparse type. To cut or join it, its coordinates go to the host, while its values stay in their framework."""

    name = "sparse"

    @property
    @abstractmethod
    def backend(self) -> Backend:
        """The backend of the stored values."""

    @abstractmethod
    def entries(self, x: Any) -> tuple[np.ndarray, Tensor]:
        """The coordinates (one row for each stored value) and the stored values, sorted by their position on axis 0."""

    @abstractmethod
    def make(self, coordinates: np.ndarray, values: Tensor, shape: tuple[int, ...], like: Any) -> Any: ...

    def reader(self, x: Any) -> Reader:
        (coordinates, values), (length, *rest) = self.entries(x), self.shape(x)
        rows = np.ascontiguousarray(coordinates[:, 0])

        def read(index: int | slice) -> Any:
            start, stop = index.indices(length)[:2] if isinstance(index, slice) else (index, index + 1)
            low, high = map(int, np.searchsorted(rows, (start, stop)))
            own = coordinates[low:high].copy()
            own[:, 0] -= start
            if isinstance(index, slice):
                return self.make(own, values[low:high], (stop - start, *rest), x)
            return self.make(own[:, 1:], values[low:high], tuple(rest), x)

        return read

    def join(self, xs: Sequence[Any], stack: bool) -> Any:
        all_coordinates, all_values, length = [], [], 0
        for x in xs:
            coordinates, values = self.entries(x)
            coordinates = np.insert(coordinates, 0, 0, axis=1) if stack else coordinates.copy()
            coordinates[:, 0] += length
            length += 1 if stack else self.shape(x)[0]
            all_coordinates.append(coordinates)
            all_values.append(values)
        # Callers have checked the shapes. Any that still differ are padded with zeros to the largest.
        rest = map(max, zip(*(self.shape(x)[not stack :] for x in xs), strict=True))
        return self.make(np.concatenate(all_coordinates), self.backend.concat(all_values, 0), (length, *rest), xs[0])


class Ragged(Kind):
    name = "ragged"

    @abstractmethod
    def from_rows(self, rows: Sequence[Tensor]) -> Any:
        """Dense rows of different lengths as one ragged tensor."""


def mark_ragged_row(row: Tensor, kind: Ragged | None) -> Tensor:
    """Mark `row` as cut from a ragged tensor, so that joining such rows gives a ragged tensor again.

    In both torch and TensorFlow, the row itself is a plain dense tensor.
    """
    if kind is not None:
        setattr(row, _RAGGED_ROW, kind)
    return row


def ragged_origin(row: Any) -> Ragged | None:
    return getattr(row, _RAGGED_ROW, None)


class Datasets(ABC):
    """One framework's datasets and loaders."""

    @abstractmethod
    def owns(self, x: Any) -> bool: ...

    @abstractmethod
    def is_batched(self, x: Any) -> bool:
        """Whether a Pipeline should take what it yields as batches, not as samples."""

    def is_stream(self, x: Any) -> bool:
        """Whether `x` must be iterated rather than indexed, even if its class defines `__getitem__`."""
        return True

    def set_epoch(self, x: Any, epoch: int) -> None:  # noqa: B027 - only torch's samplers ask to be told.
        """Called before each pass over `x`."""

    def own_samples(self, x: Any) -> int | None:
        """The number of samples in this rank's loader, without the repeats that a DistributedSampler pads it with.

        None for any other kind of loader.
        """
        return None

    def declared_spec(self, x: Any, make: Callable[..., Any]) -> Any:
        """A nest with `make(kind, framework, shape, dtype, element_spec)` for each leaf of an element of `x`.

        None if `x` does not declare this, so that an element must be read to find out.
        """
        return None

    def iterate(self, x: Any) -> Any:
        """Its elements, with leaves in the forms that the rest of the library knows."""
        return iter(x)
