"""Taking a leaf apart along an axis, and joining such parts, whatever kind of leaf it is."""

from collections.abc import Sequence
from typing import Any

from fe_slicing.backend._functions import resolve_axis
from fe_slicing.backend._places import along, as_tensor, read, shape_of
from fe_slicing.backend._registry import common_backend
from fe_slicing.errors import SlicingError


def part(x: Any, axis: int, index: int | slice) -> Any:
    """One row (which drops the axis) or a range of rows. It may be a view."""
    if isinstance(x, list):
        return x[index]
    return read(x, (*along(axis, index), ...))


def join(values: Sequence[Any], axis: int, stack: bool) -> Any:
    """A new leaf: the values along a new axis if `stack`, else along an existing one."""
    if all(value is None for value in values):
        return None
    if not stack and axis == 0 and all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    tensors = [as_tensor(value) for value in values]
    backend = common_backend(tensors)
    first = shape_of(tensors[0])
    axis = joining_axis(axis, first, stack)
    for tensor in tensors:
        shape = backend.shape(tensor)
        if backend.dtype(tensor) != backend.dtype(tensors[0]):
            raise SlicingError(
                f"expected dtype {backend.dtype(tensors[0])}, like the first piece, but got "
                f"{backend.dtype(tensor)}. Return the same dtype for every piece."
            )
        if shape != first and (stack or len(shape) != len(first) or _without(shape, axis) != _without(first, axis)):
            raise shape_mismatch(first, shape)
    return (backend.stack if stack else backend.concat)(tensors, axis)


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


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
        f"expected shape {expected}, going by the first piece, but got {came}. Return matching shapes for every piece."
    )
