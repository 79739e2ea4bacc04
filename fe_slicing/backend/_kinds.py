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
        """`x` in the framework's tensor type, if it also has a type for plain values."""
        return x


class Sparse(Kind):
    """A sparse type. It is cut and joined as coordinates, on the host, and values, which stay in their framework."""

    name = "sparse"

    @property
    @abstractmethod
    def backend(self) -> Backend:
        """The backend of the stored values."""

    @abstractmethod
    def entries(self, x: Any) -> tuple[np.ndarray, Tensor]:
        """One row of coordinates for each stored value, in order of their first axis; and those values."""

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
        # Callers have checked the shapes. They differ only if zeros are to pad them.
        rest = map(max, zip(*(self.shape(x)[not stack :] for x in xs), strict=True))
        return self.make(np.concatenate(all_coordinates), self.backend.concat(all_values, 0), (length, *rest), xs[0])


class Ragged(Kind):
    name = "ragged"

    @abstractmethod
    def from_rows(self, rows: Sequence[Tensor]) -> Any:
        """Dense rows of different lengths as one ragged tensor."""


def mark_ragged_row(row: Tensor, kind: Ragged | None) -> Tensor:
    """A row of a ragged tensor is a plain tensor in both frameworks. The mark lets a join restore the type."""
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
        """Whether it can only be iterated, though its class may have indexing."""
        return True

    def set_epoch(self, x: Any, epoch: int) -> None:  # noqa: B027 - only torch's samplers ask to be told.
        """Called before each pass over `x`."""

    def own_samples(self, x: Any) -> int | None:
        """For one rank's loader that is padded with repeats of other ranks' samples, how many samples are its own."""
        return None

    def declared_spec(self, x: Any, make: Callable[..., Any]) -> Any:
        """A nest of `make(kind, framework, shape, dtype, element_spec)`, if it is known without reading."""
        return None

    def iterate(self, x: Any) -> Any:
        """Its elements, with leaves in the forms that the rest of the library knows."""
        return iter(x)
