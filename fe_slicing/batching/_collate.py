"""Checking elements against each other, and stacking them into a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._places import Place, as_tensor, in_memory, shape_of
from fe_slicing.backend._rows import join
from fe_slicing.batching._spec import leaf_spec
from fe_slicing.errors import SlicingError, blaming

Row = list[Any]
_IMMUTABLE = frozenset({int, float, bool, complex, str, bytes, type(None), *np.sctypeDict.values()} - {np.void})
_HERE = Place()


def private(leaf: Any) -> Any:
    """A copy of a mutable leaf, in case its producer reuses the buffer."""
    cls = type(leaf)
    if cls in _IMMUTABLE:
        return leaf
    if cls is np.ndarray:
        return leaf.copy()
    return _HERE.put(in_memory(leaf), private=True)


PAD_THEM = "Give pad_value to pad them to the largest."


class Collator:
    """Stacks elements into batches. A row is an element's leaves; a column is one leaf from each element.

    The first element fixes the structure, and the first batch fixes each leaf's kind and dtype. `remedy` is the advice
    in the error message for elements of different shapes.
    """

    def __init__(self, first: Any, pad_value: Any = None, remedy: str = PAD_THEM) -> None:
        self.structure, self._remedy = nest.Structure(first), remedy
        self._paths = [path or "the element" for path in self.structure.paths()]
        self._pads = self.structure.leaves(pad_value) if nest.is_nest(pad_value) else [pad_value] * len(self._paths)
        self._sorts: list[str | None] = [None] * len(self._paths)
        self._shapes: list[Any] | None = None

    def row(self, element: Any) -> Row:
        return [private(leaf) for leaf in self.structure.leaves(element)]

    def check(self, row: Row) -> None:
        """Refuse now an element that could not be stacked with the others later."""
        specs = [leaf_spec(leaf) for leaf in row]
        shapes = [len(spec.shape) if spec.kind in ("ragged", "sparse") else spec.shape for spec in specs]
        for position, (spec, shape) in enumerate(zip(specs, shapes, strict=True)):
            self._check_sort(position, spec.sort)
            if self._shapes is not None and shape != self._shapes[position]:
                raise SlicingError(
                    f"Cannot queue {self._paths[position]}: expected shape {self._shapes[position]}, like the first "
                    f"element, but got {shape}. Pad the elements first, as batch does with pad_value."
                )
        self._shapes = shapes

    def stack(self, rows: Sequence[Row]) -> Any:
        return self.structure.build([self._column(n, column) for n, column in enumerate(zip(*rows, strict=True))])

    def concat(self, chunks: Sequence[Row]) -> Any:
        """One batch from slices of other batches, each given as its leaves."""
        columns = enumerate(zip(*chunks, strict=True))
        return self.structure.build([self._joined(position, column, stack=False) for position, column in columns])

    def _column(self, position: int, column: Sequence[Any]) -> Any:
        if (array := self._plain_column(column)) is not None:
            self._check_sort(position, leaf_spec(array).sort)
            return array
        if any(isinstance(leaf, list) for leaf in column):
            with blaming(f"Cannot batch {self._paths[position]}"):
                column = _as_arrays(column)
        is_sparse = (kind := registry.kind_of(column[0])) is not None and kind.name == "sparse"
        if self._pads[position] is not None or is_sparse:
            column = self._padded(position, column)
        # Sparse tensors may differ in shape. The batch takes the largest shape, which needs no extra storage.
        if kind is not None and is_sparse:
            self._check_column(position, column, leading=len(shape_of(column[0])))
            return kind.join(column, True)
        return self._joined(position, column, stack=True)

    @staticmethod
    def _plain_column(column: Sequence[Any]) -> np.ndarray | None:
        """A fast path for numbers of one type, or NumPy arrays of one shape and dtype. Otherwise returns None."""
        if len(classes := set(map(type, column))) > 1:
            return None
        cls = classes.pop()
        if cls is np.ndarray:
            is_alike = len({(leaf.shape, leaf.dtype) for leaf in column}) == 1 and column[0].dtype.kind != "O"
            return np.array(column) if is_alike else None
        if cls is int:
            return _whole_numbers(column)
        return np.array(column) if cls in (float, bool, complex) or issubclass(cls, np.number | np.bool_) else None

    def _joined(self, position: int, column: Sequence[Any], stack: bool) -> Any:
        self._check_column(position, column, leading=0 if stack else 1)
        with blaming(f"Cannot batch {self._paths[position]}"):
            return join(column, 0, stack)

    def _check_sort(self, position: int, sort: str) -> None:
        expected = self._sorts[position] = self._sorts[position] or sort
        if sort != expected:
            raise SlicingError(
                f"Cannot batch {self._paths[position]}: expected {expected}, like the first element, but got "
                f"{sort}. Give every element the same type and dtype there."
            )

    def _check_column(self, position: int, column: Sequence[Any], leading: int) -> None:
        specs = [leaf_spec(leaf) for leaf in column]
        for spec in specs:
            self._check_sort(position, spec.sort)
            if spec.kind not in ("ragged", "none") and spec.shape[leading:] != specs[0].shape[leading:]:
                raise SlicingError(
                    f"Cannot batch {self._paths[position]}: it has shape {specs[0].shape[leading:]} in one element "
                    f"and {spec.shape[leading:]} in another. {self._remedy}"
                )

    def _padded(self, position: int, column: Sequence[Any]) -> Sequence[Any]:
        value, path = self._pads[position], self._paths[position]
        shapes = [shape_of(leaf) for leaf in column]
        if len({len(shape) for shape in shapes}) > 1:
            raise SlicingError(
                f"Cannot batch {path}: its rank differs between elements, in {set(shapes)}. Padding cannot mend that."
            )
        if not shapes[0] or any(registry.find(leaf) is None for leaf in column):
            if value not in (0, None) and len(set(shapes)) > 1 and leaf_spec(column[0]).kind == "sparse":
                raise SlicingError(f"Cannot batch {path}: a sparse tensor can only be padded with pad_value=0.")
            return column
        largest = tuple(map(max, zip(*shapes, strict=True)))
        with blaming(f"Cannot batch {path}"):
            return [_pad(leaf, largest, value) for leaf in column]


def _whole_numbers(column: Sequence[int]) -> np.ndarray:
    array = np.array(column)
    if array.dtype.kind in "iu":
        return array
    if 0 <= min(column) <= max(column) < 2**64:
        return np.array(column, np.uint64)
    raise SlicingError(
        f"No integer dtype holds both {min(column)} and {max(column)}. Convert them to floats or strings."
    )


def _as_array(values: list[Any]) -> Any:
    try:
        array = as_tensor(values)
    except ValueError:
        raise SlicingError("a list holds rows of different lengths. Pad them to one length, or use a tuple.") from None
    if array.dtype.kind in "SU" and not all(isinstance(item, str | bytes) for item in np.array(values, object).flat):
        raise SlicingError("a list holds both numbers and text, and the numbers would become text. Use a tuple.")
    return array


def _as_arrays(column: Sequence[Any]) -> list[Any]:
    """Convert the lists to arrays. An empty list has no dtype, so it takes the dtype of the other arrays."""
    arrays = [_as_array(leaf) if isinstance(leaf, list) and leaf else leaf for leaf in column]
    like = next((array for array in arrays if isinstance(array, np.ndarray)), np.zeros(0))
    return [np.zeros((0, *like.shape[1:]), like.dtype) if isinstance(array, list) else array for array in arrays]


def _pad(x: Any, shape: tuple[int, ...], value: Any) -> Any:
    backend = registry.backend_of(x)
    x = backend.reshape(x, backend.shape(x))  # The reshape drops the attribute that marks a row of a ragged tensor.
    for axis, length in enumerate(shape):
        if (have := backend.shape(x))[axis] < length:
            x = backend.concat([x, _padding(x, (*have[:axis], length - have[axis], *have[axis + 1 :]), value)], axis)
    return x


def _padding(like: Any, shape: tuple[int, ...], value: Any) -> Any:
    backend = registry.backend_of(like)
    dtype, is_text = backend.dtype(like), isinstance(value, str | bytes)
    if dtypes.kind(dtype) == "O":
        return backend.from_numpy(np.full(shape, value if is_text else b"" if dtype == "bytes" else ""))
    if is_text:
        raise SlicingError(f"pad_value={value!r} does not fit dtype {dtype}. Give a nest with a value for each leaf.")
    return backend.full(shape, dtypes.representable(value, dtype, "pad_value"), dtype, backend.device(like))
