"""Taking a leaf apart along an axis, and joining such parts, whatever kind of leaf it is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fe_slicing.backend import _registry as registry
from fe_slicing.backend._functions import resolve_axis
from fe_slicing.backend._kinds import Reader, ragged_origin
from fe_slicing.backend._places import along, as_tensor, dtype_of, read, shape_of
from fe_slicing.errors import SlicingError


def reader(x: Any, axis: int) -> Reader:
    """A function from an index (which drops the axis) or a slice to that part. It may give views."""
    if isinstance(x, list):
        return x.__getitem__
    if (kind := registry.kind_of(x)) is not None:
        return kind.reader(kind.as_tensor(x))
    if axis == 0 and len(shape_of(x)) == 1 and dtype_of(x) == "object":
        return x.__getitem__
    before = along(axis, None)[:-1]
    if (backend := registry.find(x)) is None:
        return lambda index: read(x, (*before, index, ...))
    return backend._rows(x, before)


def join(values: Sequence[Any], axis: int, stack: bool, may_be_ragged: bool = False) -> Any:
    """Join the values into a new leaf: along a new axis if `stack`, else along an existing axis.

    Rows that were cut from a ragged tensor stack to a ragged tensor again. With `may_be_ragged`, so do any other rows
    of unequal lengths.
    """
    first = values[0]
    if all(value is None for value in values):
        return None
    if not stack and axis == 0 and all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    if stack and axis == 0 and registry.find(first) is None and _is_opaque(first):
        if not all(map(_is_opaque, values)):
            raise SlicingError(
                f"expected a {type(first).__name__}, like the first, but got another type. Do not mix them."
            )
        return np.fromiter(values, object)
    if (kind := registry.kind_of(first)) is not None:
        if joining_axis(axis, shape_of(first), stack) or any(registry.kind_of(value) is not kind for value in values):
            raise SlicingError(f"{kind.name} tensors are joined only with their own kind, and on axis 0.")
        _check_alike(values, None if stack and kind.name == "sparse" else 0, kind.name == "ragged")
        return kind.join(values, stack)
    return _join_dense([as_tensor(value) for value in values], axis, stack, may_be_ragged)


def _is_opaque(value: Any) -> bool:
    """Strings and datasets are stacked as objects: NumPy's own string types would drop trailing zero bytes."""
    return isinstance(value, str | bytes) or registry.datasets_of(value) is not None


def _join_dense(tensors: Sequence[Any], axis: int, stack: bool, may_be_ragged: bool) -> Any:
    backend = registry.common_backend(tensors)
    axis = joining_axis(axis, shape_of(tensors[0]), stack)
    if stack and axis == 0:
        ragged = ragged_origin(tensors[0])
        if ragged is None and may_be_ragged and len({shape_of(tensor)[:1] for tensor in tensors}) > 1:
            ragged = registry.ragged_kind(backend)
        if ragged is not None:
            _check_alike(tensors, 0)
            return ragged.from_rows(tensors)
    _check_alike(tensors, None if stack else axis)
    return (backend.stack if stack else backend.concat)(tensors, axis)


def _check_alike(values: Sequence[Any], free_axis: int | None, is_ragged: bool = False) -> None:
    first, dtype = shape_of(values[0]), dtype_of(values[0])
    for value in values:
        if dtype_of(value) != dtype:
            raise SlicingError(
                f"expected dtype {dtype}, like the first piece, but got {dtype_of(value)}. "
                "Return the same dtype for every piece."
            )
        if (shape := shape_of(value)) != first and (
            len(shape) != len(first)
            or any(
                a != b and axis != free_axis and not (is_ragged and None in (a, b))
                for axis, (a, b) in enumerate(zip(first, shape, strict=True))
            )
        ):
            raise shape_mismatch(first, shape)


def joining_axis(axis: int, shape: tuple[int, ...], stack: bool) -> int:
    try:
        return resolve_axis(axis, len(shape) + stack)
    except SlicingError:
        raise SlicingError(
            f"values of shape {shape} cannot be joined on axis {axis}. Merge a value that each piece has "
            "one of, such as a loss, with MeanUnslicer or StackUnslicer."
        ) from None


def shape_mismatch(expected: tuple[int, ...], came: tuple[int, ...]) -> SlicingError:
    return SlicingError(
        f"expected shape {expected}, going by the first piece, but got {came}. Return matching shapes for every piece. "
        "If each is padded to a length of its own, pad them all to one length, as by padding the whole batch before "
        "it is cut; or return the rows at their own lengths, in a 1-D NumPy array of dtype object."
    )
